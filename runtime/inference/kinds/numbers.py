"""Numbers: from a subset's output to a value, and an interval that holds the truth as promised."""

import math
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from limphome.runtime.common.types import Doubles, Floats, Ints
from limphome.runtime.inference.kinds.base import Answerer, Estimates, Fraction, worst_of
from limphome.runtime.inference.prediction import NumberAnswer
from limphome.runtime.rig.targets import NumberTarget

MAX_WIDENING = 1e6  # so that a wild scale cannot overflow
# A value is rounded in proportion to its size, so this share of that adds to the scale of errors.
SIZE_SHARE = 0.01

Size = Annotated[float, msgspec.Meta(ge=0)]


class NumberFit(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one subset's output becomes a value and an interval."""

    sensors: list[str]
    half_width: Size  # of the narrowest interval
    rmse: Size  # on groups that the model had not seen
    width: Size  # the intervals' mean there
    windows: int
    # Above `least_log_scale`, an interval widens as the model's own scale to this power.
    power: Fraction = 0.0
    least_log_scale: float = 0.0
    constant: float | None = None  # the value, where the model's is worse than the truth's mean

    @property
    def expected(self) -> float:
        return self.rmse

    @property
    def knows_nothing(self) -> bool:
        return self.constant is not None

    def values(self, outputs: Floats) -> Doubles:
        if self.constant is None:
            return outputs[:, 0].astype(np.float64)
        return np.full(len(outputs), self.constant)

    def widenings(self, outputs: Floats) -> Doubles:
        """Return how many times wider than the narrowest each window's interval is."""
        if not self.power:
            return np.ones(len(outputs))
        excess = self.power * (outputs[:, 1].astype(np.float64) - self.least_log_scale)
        widenings: Doubles = np.exp(np.minimum(np.maximum(excess, 0), math.log(MAX_WIDENING)))
        return widenings


class NumberFits(msgspec.Struct, frozen=True, tag_field="kind", tag="number"):
    subsets: list[NumberFit]
    # The truth's standard deviation, which is the scale of tolerances and of the audit's margins.
    deviation: Annotated[float, msgspec.Meta(gt=0)]


def as_columns(outputs: Floats) -> Floats:
    """Return [windows, 1 or 2], whichever shape the model gives."""
    return outputs[:, None] if outputs.ndim == 1 else outputs


class NumberAnswerer(Answerer[NumberFit, NumberAnswer]):
    blind_answer = "the truth's mean"

    def __init__(
        self, target: NumberTarget, sensors: Sequence[str], fits: NumberFits, coverage: float
    ) -> None:
        super().__init__(target, sensors, fits.subsets, coverage)
        self.deviation = fits.deviation
        self._max_error = target.max_error
        self.floor_words = f"above the rig's max_error of {target.max_error:g}"

    def is_too_poor(self, fit: NumberFit) -> bool:
        return fit.rmse > self._max_error

    def estimate(self, subsets: Ints, outputs: Floats) -> Estimates:
        outputs = as_columns(outputs)
        distinct = set(subsets.tolist())
        finite = np.isfinite(outputs)
        if len(distinct) == 1 and 0 not in distinct and np.count_nonzero(finite) == finite.size:
            fit = self.of(distinct.pop())
            return Estimates(fit.values(outputs), fit.half_width * fit.widenings(outputs))
        values = np.full(len(subsets), np.nan)
        half_widths = np.zeros(len(subsets))
        for subset in distinct - {0}:
            fit = self.of(subset)
            ticks = (subsets == subset) & finite.all(axis=1)
            values[ticks] = fit.values(outputs[ticks])
            half_widths[ticks] = fit.half_width * fit.widenings(outputs[ticks])
        return Estimates(values, half_widths)

    def answers(self, estimates: Estimates, reasons: Sequence[str]) -> list[NumberAnswer]:
        assert estimates.margins is not None
        ticks = zip(estimates.values.tolist(), estimates.margins.tolist(), reasons, strict=True)
        return [
            NumberAnswer(no_answer=reason)
            if math.isnan(value)
            else NumberAnswer(value, value - half_width, value + half_width)
            for value, half_width, reason in ticks
        ]

    def add_truth(self, answer: NumberAnswer, truth: float) -> None:
        answer.truth = truth

    def truth_in(self, answer: NumberAnswer) -> float:
        return math.nan if answer.truth is None else answer.truth

    def estimates_of(self, answers: Sequence[NumberAnswer | None]) -> Estimates:
        values = np.array([answer.value if answer else None for answer in answers], float)
        return Estimates(
            values, np.array([answer.half_width if answer else 0 for answer in answers])
        )

    def output_error(self, found: Floats, expected: Floats) -> float:
        """A value's error is a share of the truth's deviation, and a log scale's as a logit's."""
        found = as_columns(found)
        expected = as_columns(expected)
        scale = np.abs(expected).clip(1)
        scale[:, 0] = self._scale(expected[:, 0])
        return worst_of(np.abs(found - expected) / scale)

    def difference(self, one: NumberAnswer, other: NumberAnswer, *, same_backend: bool) -> float:
        if one.value is None or other.value is None:
            return 0.0
        in_value = abs(one.value - other.value) / float(self._scale(one.value))
        in_width = abs(one.half_width - other.half_width) / max(self.deviation, one.half_width)
        return max(in_value, in_width)

    def _scale(self, values: Floats | float) -> Doubles:
        return self.deviation + SIZE_SHARE * np.abs(np.asarray(values, np.float64))

    def borrowed(
        self, sensors: list[str], smaller: Sequence[NumberFit], larger: Sequence[NumberFit]
    ) -> NumberFit:
        """Its value is believed only if that of some smaller subset is, and of every larger one.

        It then promises no more than the worst of those that are nearest to it.
        """
        believed = [fit for fit in smaller if not fit.knows_nothing]
        if believed and not any(fit.knows_nothing for fit in larger):
            most = max(len(fit.sensors) for fit in believed)
            lenders = [*(fit for fit in believed if len(fit.sensors) == most), *larger]
        else:
            lenders = [fit for fit in (*larger, *smaller) if fit.knows_nothing]
        worst = max(lenders, key=lambda fit: fit.rmse)
        return msgspec.structs.replace(worst, sensors=sensors, windows=0)
