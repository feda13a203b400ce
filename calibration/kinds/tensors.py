"""Tensors: nothing is fitted, and only a function of the user's can score them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import Measure, Outcomes, Truth
from limphome.runtime.common.types import Doubles, Floats
from limphome.runtime.errors import InputError
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.inference.kinds.tensors import TensorAnswerer
from limphome.runtime.rig.targets import TensorTarget

# Given a tensor, its drive and its tick's time, it returns from 0 to 1, or None for no truth.
TensorScore = Callable[[Floats, Path, float], float | None]


class TensorAssessor(Assessor):
    measure = Measure("score")

    def __init__(self, target: TensorTarget, answerer: TensorAnswerer) -> None:
        super().__init__(answerer)
        self.own_score: TensorScore | None = None

    def outcomes(self, estimates: Estimates, truth: Truth) -> Outcomes:
        answered = estimates.answered
        nothing = np.zeros(len(answered))
        score = np.full(len(answered), np.nan)
        for tick in np.flatnonzero(answered & ~np.isnan(truth.values)).tolist():
            score[tick] = self._score(
                estimates.values[tick], truth.drives[tick], truth.values[tick]
            )
        return Outcomes(answered, estimates.values, nothing, nothing, nothing > 0, score)

    def _score(self, value: Floats, drive: Path, t_s: float) -> float:
        assert self.own_score is not None
        # It gets a copy, which it may change.
        score = self.own_score(value.copy(), drive, float(t_s))
        if score is None or math.isnan(score):
            return math.nan
        if not 0 <= score <= 1:
            raise InputError(
                f"The score of {self.target.name} must be from 0 to 1, with 1 the best. At "
                f"{t_s:.3f} s of {drive} it is {score:g}."
            )
        return score

    def columns(self, outcomes: Outcomes, truth: Doubles) -> dict[str, NDArray[Any]]:
        return {"answered": outcomes.answered, "score": outcomes.score}
