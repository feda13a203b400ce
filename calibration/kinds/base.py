"""What calibration and the audit do with every kind of target."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from limphome.calibration.metrics import (
    ALL_STATED,
    ANSWERED,
    COVERED,
    OWN,
    SCORE,
    STATED,
    WINDOWS,
    Bin,
    Measure,
    Outcomes,
    Scores,
    Truth,
    summed,
)
from limphome.runtime.common.types import Doubles, Floats, Ints
from limphome.runtime.inference.calibration import AnyAnswerer, Fits
from limphome.runtime.inference.kinds.base import Estimates, Fit

MIN_WINDOWS = 20
MIN_GROUPS = 2  # for a refit, so that it can be tried on a group that it never saw

F = TypeVar("F", bound=Fit)


class Fitter(ABC, Generic[F]):
    """Fits one target's subsets, each on a model's outputs and their truth."""

    @abstractmethod
    def problem(self, truth: Doubles) -> str | None:
        """Say why nothing can be fitted on this truth, if nothing can."""

    @abstractmethod
    def lack(self, truth: Doubles, groups: Ints) -> str | None:
        """Say what these windows have too few of, to replace a fit that is in use."""

    @abstractmethod
    def fit(self, sensors: list[str], outputs: Floats, truth: Doubles, coverage: float) -> F: ...

    @abstractmethod
    def measured(self, fit: F, outputs: Floats, truth: Doubles, coverage: float) -> F:
        """Return the fit with the same answers, and its margin and promise as measured here."""

    @abstractmethod
    def loss(self, fit: F, outputs: Floats, truth: Doubles, coverage: float) -> float:
        """Return a proper score of the fit, for which lower is better."""

    @abstractmethod
    def blind_loss(self, truth: Doubles, coverage: float) -> float:
        """Return the `loss` of answering with no regard to the model."""

    @abstractmethod
    def collected(self, fits: Sequence[F], truth: Doubles) -> Fits:
        """Return the subsets' fits as a calibration stores them."""


@dataclass(frozen=True)
class Figure:
    """A figure of the sums, of which the audit gives a 95% interval."""

    of: Callable[[Doubles], Doubles]
    lowest: float = 0
    highest: float = 1
    inflated: bool = False  # whether noise can only raise it


class Assessor(ABC):
    """Scores one target's answers."""

    own_sums: ClassVar[int] = 0  # how many it has, from OWN on
    measure: Measure
    floor: float | None = None  # the worst expected score with which the rig lets a subset answer

    def __init__(self, answerer: AnyAnswerer) -> None:
        self.answerer = answerer
        self.target = answerer.target

    @property
    def width(self) -> int:
        """How many sums a cell has."""
        return OWN + self.own_sums

    def sums(self, outcomes: Outcomes, cells: Ints | None = None, count: int = 1) -> Doubles:
        """Return [cells, width], with the sums that follow from the outcomes alone."""
        cells = np.zeros(len(outcomes.score), np.int64) if cells is None else cells
        sums = np.zeros((count, self.width))
        scored = outcomes.scored
        by_tick = {ANSWERED: outcomes.answered, ALL_STATED: outcomes.stated}
        if scored.any():
            outcomes = dataclasses.replace(outcomes, score=np.where(scored, outcomes.score, 0))
            by_tick[WINDOWS] = scored
            by_tick[SCORE] = outcomes.score
            by_tick[STATED] = scored * outcomes.stated
            by_tick[COVERED] = scored & outcomes.covered
            sums[:, OWN:] = self._own_sums(outcomes, scored, cells, count)
        for place, values in by_tick.items():
            sums[:, place] = summed(cells, count, values)
        return sums

    def scores(self, sums: Doubles) -> Scores:
        windows = round(sums[WINDOWS])
        if not windows:
            return Scores(0)
        figures = {"score": self.measure.of_sums(sums), **self._own_scores(sums)}
        return Scores(windows, **{name: float(value) for name, value in figures.items()})

    def figures(self) -> dict[str, Figure]:
        return {self.measure.name: Figure(self.measure.of_sums, highest=self.measure.highest)}

    def reliability(self, sums: Doubles) -> list[Bin]:
        return []

    def baseline_values(self, outputs: Floats) -> NDArray[Any]:
        """Return the `values` of estimates, from the calibrated outputs of a baseline."""
        return outputs

    def nearness(self, ours: Outcomes, theirs: Outcomes) -> Doubles:
        """Return how near two answers are at each tick: here, their mean squared difference."""
        squares = np.square(ours.values - theirs.values, dtype=np.float64)
        means = squares.mean(axis=tuple(range(1, squares.ndim)))
        nearness: Doubles = np.where(ours.answered & theirs.answered, means, 0)
        return nearness

    def label_free(self, stated: float | None, nearness: float | None) -> dict[str, Any]:
        """Name the means of ALL_STATED and NEARNESS, as the audit's results do."""
        return {"distance": None if nearness is None else nearness**0.5}

    def unanswered_scores(self, truth: Doubles) -> Doubles:
        """Return what each tick scores in a curve if it has no answer."""
        return np.zeros(len(truth))

    def blind_scores(self, truth: Doubles) -> Doubles:
        """Return what each tick scores by the best guess that takes no sensor."""
        return self.unanswered_scores(truth)

    @abstractmethod
    def outcomes(self, estimates: Estimates, truth: Truth) -> Outcomes: ...

    @abstractmethod
    def columns(self, outcomes: Outcomes, truth: Doubles) -> dict[str, NDArray[Any]]:
        """Return the columns of a row for each tick. What is missing is NaN, or None."""

    def _own_sums(
        self, outcomes: Outcomes, scored: NDArray[Any], cells: Ints, count: int
    ) -> Doubles:
        """Return [cells, own_sums]. The score is 0 at the ticks that are not `scored`."""
        return np.zeros((count, 0))

    def _own_scores(self, sums: Doubles) -> dict[str, Doubles]:
        return {}
