"""Numbers: fitting conformal intervals, and scoring by error, coverage and width."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from limphome.calibration.kinds.base import Assessor, Figure, Fitter
from limphome.calibration.metrics import (
    OWN,
    STATED,
    Measure,
    Outcomes,
    Truth,
    coverage_of,
    per_window,
    summed,
)
from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.inference.kinds.numbers import (
    NumberAnswerer,
    NumberFit,
    NumberFits,
    as_columns,
)
from limphome.runtime.rig.targets import NumberTarget

# How far a model's own scale is believed. One that it never learned gets the first.
POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)
LEAST_SCALE_QUANTILE = 0.02  # an interval is never narrower than at this scale
# A value is replaced by the truth's mean if its error is this many times that of the mean. It is
# well above 1, since calibration drives often cover less of the range than the field does.
MISLEADING_FACTOR = 1.5
# Drives whose truth varies by less than this share of the known deviation cannot refit a target.
MIN_DEVIATION_SHARE = 0.2

ABSOLUTE_ERRORS = OWN


class NumberFitter(Fitter[NumberFit]):
    def __init__(self, target: NumberTarget, known: NumberFits | None = None) -> None:
        """`known` is the calibration in use, whose deviation stays."""
        self._known_deviation = known.deviation if known else 0.0

    def problem(self, truth: Doubles) -> str | None:
        return "one value only" if len(np.unique(truth)) < 2 else None

    def lack(self, truth: Doubles, groups: Ints) -> str | None:
        deviation = float(truth.std()) if len(truth) else 0.0
        if deviation <= MIN_DEVIATION_SHARE * self._known_deviation:
            return (
                f"too little variety: a standard deviation of {deviation:.3g}, where the bundle "
                f"was calibrated on {self._known_deviation:.3g}"
            )
        return None

    def fit(
        self, sensors: list[str], outputs: Floats, truth: Doubles, coverage: float
    ) -> NumberFit:
        outputs = as_columns(outputs)
        plain = self.measured(NumberFit(sensors, 0, 0, 0, 0), outputs, truth, coverage)
        if plain.rmse > MISLEADING_FACTOR * max(self._known_deviation, float(truth.std())):
            blind = msgspec.structs.replace(plain, constant=float(truth.mean()))
            return self.measured(blind, outputs, truth, coverage)
        if outputs.shape[1] == 1:
            return plain
        least = float(np.quantile(outputs[:, 1], LEAST_SCALE_QUANTILE))
        scaled = (
            msgspec.structs.replace(plain, power=power, least_log_scale=least) for power in POWERS
        )
        fits = [self.measured(fit, outputs, truth, coverage) for fit in scaled]
        return min(fits, key=lambda fit: self.loss(fit, outputs, truth, coverage))

    def measured(
        self, fit: NumberFit, outputs: Floats, truth: Doubles, coverage: float
    ) -> NumberFit:
        outputs = as_columns(outputs)
        errors = np.abs(fit.values(outputs) - truth)
        widenings = fit.widenings(outputs)
        # Split conformal prediction: the interval must hold the truth in this many windows.
        held = min(len(truth), math.ceil((len(truth) + 1) * coverage))
        half_width = float(np.partition(errors / widenings, held - 1)[held - 1])
        return msgspec.structs.replace(
            fit,
            half_width=half_width,
            rmse=float(np.sqrt(np.square(errors).mean())),
            width=float(2 * half_width * widenings.mean()),
            windows=len(truth),
        )

    def loss(self, fit: NumberFit, outputs: Floats, truth: Doubles, coverage: float) -> float:
        """This is Winkler's interval score: the width, and a charge for how far it misses."""
        outputs = as_columns(outputs)
        half_widths = fit.half_width * fit.widenings(outputs)
        misses = (np.abs(fit.values(outputs) - truth) - half_widths).clip(0)
        return float(2 * (half_widths + misses / (1 - coverage)).mean())

    def blind_loss(self, truth: Doubles, coverage: float) -> float:
        outputs = np.zeros(len(truth), np.float32)
        blind = NumberFit([], 0, 0, 0, 0, constant=float(truth.mean()))
        return self.loss(self.measured(blind, outputs, truth, coverage), outputs, truth, coverage)

    def collected(self, fits: Sequence[NumberFit], truth: Doubles) -> NumberFits:
        return NumberFits(list(fits), self._known_deviation or float(truth.std()))


class NumberAssessor(Assessor):
    own_sums = 1

    def __init__(self, target: NumberTarget, answerer: NumberAnswerer) -> None:
        super().__init__(answerer)
        self.measure = Measure("rmse", target.unit, answerer.deviation)
        self.floor = target.max_error if math.isfinite(target.max_error) else None

    def outcomes(self, estimates: Estimates, truth: Truth) -> Outcomes:
        values, half_widths = estimates
        half_widths = np.zeros(len(values)) if half_widths is None else half_widths
        errors = np.abs(values - truth.values)
        return Outcomes(
            estimates.answered,
            values,
            half_widths,
            stated=2 * half_widths,
            covered=errors <= half_widths,
            score=np.square(errors),
        )

    def _own_sums(self, outcomes: Outcomes, scored: Bools, cells: Ints, count: int) -> Doubles:
        return summed(cells, count, np.sqrt(outcomes.score))[:, None]

    def _own_scores(self, sums: Doubles) -> dict[str, Doubles]:
        return {
            "rmse": self.measure.of_sums(sums),
            "mae": per_window(sums, ABSOLUTE_ERRORS),
            "coverage": coverage_of(sums),
            "width": per_window(sums, STATED),
        }

    def figures(self) -> dict[str, Figure]:
        aim = self.answerer.coverage
        return super().figures() | {
            "overconfidence": Figure(lambda sums: aim - coverage_of(sums), lowest=-1),
            "coverage": Figure(coverage_of),
        }

    def baseline_values(self, outputs: Floats) -> Doubles:
        return as_columns(outputs)[:, 0].astype(np.float64)

    def label_free(self, stated: float | None, nearness: float | None) -> dict[str, Any]:
        return {"mean_width": stated, **super().label_free(stated, nearness)}

    def unanswered_scores(self, truth: Doubles) -> Doubles:
        scores: Doubles = np.square(truth - truth.mean())
        return scores

    def columns(self, outcomes: Outcomes, truth: Doubles) -> dict[str, NDArray[Any]]:
        values = np.where(outcomes.answered, outcomes.values, np.nan)
        return {
            "value": values,
            "low": values - outcomes.margins,
            "high": values + outcomes.margins,
            "truth": truth,
            "covered": np.ma.array(outcomes.covered, mask=~outcomes.scored),
        }
