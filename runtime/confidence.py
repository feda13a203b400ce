"""Applying a calibration: from a subset's logits to probabilities that can be believed."""

import logging
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from limphome.runtime.subsets import names_of, subset_of
from limphome.runtime.units import Bools, Doubles, Floats, Ints

log = logging.getLogger(__name__)

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class SubsetFit(msgspec.Struct, frozen=True):
    sensors: list[str]
    temperature: Annotated[float, msgspec.Meta(gt=0)]
    threshold: Fraction  # a class is in the label set from this probability up
    accuracy: Fraction  # on groups that the model had not seen
    windows: int


class Calibration(msgspec.Struct, frozen=True):
    coverage: Fraction  # the share of label sets that is meant to hold the truth
    groups: list[str]
    subsets: list[SubsetFit]


def softmax(logits: Floats | Doubles, temperature: float | Doubles) -> Doubles:
    probs: Doubles = logits.astype(np.float64) / temperature
    probs -= np.maximum.reduce(probs, axis=-1, keepdims=True)
    np.exp(probs, out=probs)
    probs /= np.add.reduce(probs, axis=-1, keepdims=True)
    return probs


def label_sets(probs: Doubles, threshold: float | Doubles) -> Bools:
    """Tell which classes are in each label set. The likeliest always is."""
    in_set: Bools = probs >= np.minimum(threshold, np.maximum.reduce(probs, axis=-1, keepdims=True))
    return in_set


def warn_of_floor(calibration: Calibration, floor: float) -> None:
    if silent := ["+".join(fit.sensors) for fit in calibration.subsets if fit.accuracy < floor]:
        which = "Every subset" if len(silent) == len(calibration.subsets) else ", ".join(silent[:20])
        log.warning("%s: expected below the rig's accuracy_floor of %g, and so to give no answer.", which, floor)


class Confidence:
    """Looks up each subset's fit, and applies it."""

    def __init__(self, calibration: Calibration, sensors: Sequence[str]) -> None:
        self._sensors = sensors
        self._fits = {subset_of(fit.sensors, sensors): fit for fit in calibration.subsets}

    def apply(self, subsets: Ints, logits: Floats) -> tuple[Doubles, Bools]:
        """Return each tick's probabilities, which are NaN where there is no finite output, and its label set."""
        temperature, threshold, _ = self._by_tick(subsets)
        if np.count_nonzero(finite := np.isfinite(logits)) < logits.size:
            logits = np.where(finite, logits, np.float32("nan"))
        probs = softmax(logits, temperature)
        return probs, label_sets(probs, threshold)

    def below(self, floor: float, subsets: Ints) -> Bools:
        """Tell at which ticks the subset is expected to be less accurate than the floor."""
        return np.broadcast_to(self._by_tick(subsets)[2], (len(subsets), 1))[:, 0] < floor

    def _by_tick(self, subsets: Ints) -> Sequence[float | Doubles]:
        """Return the temperature, threshold and accuracy: each a column, or one number if the subset never changes."""
        if len(known := sorted(set(subsets.tolist()))) == 1:
            return self._numbers(known[0])
        table = np.array(list(map(self._numbers, known)), np.float64).reshape(-1, 3)
        return list(table[np.searchsorted(known, subsets)].T[:, :, None])

    def _numbers(self, subset: int) -> tuple[float, float, float]:
        fit = self.of(subset) if subset else None
        return (fit.temperature, fit.threshold, fit.accuracy) if fit else (1, 1, 1)

    def of(self, subset: int) -> SubsetFit:
        if fit := self._fits.get(subset):
            return fit
        # Not every subset is fitted, as among many sensors. One that is not takes the most doubtful confidence of the
        # fitted subsets that it contains or lies within, and the accuracy of the largest that it contains.
        related = [fit for other, fit in self._fits.items() if other & subset in (other, subset)]
        within = [fit for other, fit in self._fits.items() if other & subset == other]
        return SubsetFit(
            names_of(subset, self._sensors),
            max(fit.temperature for fit in related),
            min(fit.threshold for fit in related),
            max(within, key=lambda fit: (len(fit.sensors), fit.accuracy)).accuracy,
            windows=0,
        )
