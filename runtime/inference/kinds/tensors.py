"""Tensors, such as detections or a mask. They pass through as the model gives them."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.inference.kinds.base import Answerer, Estimates
from limphome.runtime.inference.prediction import TensorAnswer
from limphome.runtime.rig.targets import TensorTarget

# Rounding may tip a pixel of a mask, or swap two detections. So some values are not judged: this
# share of those that stand out from the background, which is the median.
TIPPED_SHARE = 0.02


class TensorFit(msgspec.Struct, frozen=True):
    """A tensor has no truth to be fitted on, and promises nothing."""

    sensors: list[str]
    windows: int = 0
    expected: None = None
    knows_nothing: bool = False


class TensorFits(msgspec.Struct, frozen=True, tag_field="kind", tag="tensor"):
    subsets: list[TensorFit] = []


class TensorAnswerer(Answerer[TensorFit, TensorAnswer]):
    def __init__(
        self, target: TensorTarget, sensors: Sequence[str], fits: TensorFits, coverage: float
    ) -> None:
        super().__init__(target, sensors, fits.subsets, coverage)
        self._shape = target.shape

    def problem(self) -> None:
        return None

    def borrowed(
        self, sensors: list[str], smaller: Sequence[TensorFit], larger: Sequence[TensorFit]
    ) -> TensorFit:
        return TensorFit(sensors)

    def is_too_poor(self, fit: TensorFit) -> bool:
        return False

    def estimate(self, subsets: Ints, outputs: Floats) -> Estimates:
        finite = np.isfinite(outputs).all(axis=tuple(range(1, outputs.ndim)))
        if not finite.all():
            outputs = outputs.copy()
            outputs[~finite] = np.nan
        return Estimates(outputs, None)

    def answers(self, estimates: Estimates, reasons: Sequence[str]) -> list[TensorAnswer]:
        ticks = zip(estimates.values, estimates.answered.tolist(), reasons, strict=True)
        # Each is copied, so that keeping one tick does not keep its whole block.
        return [
            TensorAnswer().holding(value.copy()) if answered else TensorAnswer(reason)
            for value, answered, reason in ticks
        ]

    def add_truth(self, answer: TensorAnswer, truth: float) -> None:
        raise AssertionError("A tensor has no reference signal.")

    def truth_in(self, answer: TensorAnswer) -> float:
        return math.nan

    def estimates_of(self, answers: Sequence[TensorAnswer | None]) -> Estimates:
        values = np.full((len(answers), *self._shape), np.nan, np.float32)
        for tick, answer in enumerate(answers):
            if answer and answer.value is not None:
                values[tick] = answer.value
        return Estimates(values, None)

    def output_error(self, found: Floats, expected: Floats) -> float:
        standing_out = np.count_nonzero(expected != np.median(expected))
        return _error(found, expected, unjudged=int(TIPPED_SHARE * standing_out))

    def difference(self, one: TensorAnswer, other: TensorAnswer, *, same_backend: bool) -> float:
        if one.value is None or other.value is None:
            return 0.0
        if same_backend:
            return _error(other.value, one.value, unjudged=0)
        return self.output_error(other.value, one.value)


def _error(found: Floats, expected: Floats, unjudged: int) -> float:
    """Return the worst error but for so many, as a share of the largest value."""
    errors = np.abs(found - expected).ravel() / (np.abs(expected).max() or 1)
    if not np.isfinite(errors).all():
        return math.inf
    return float(np.partition(errors, -1 - unjudged)[-1 - unjudged])
