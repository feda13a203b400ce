"""Applying a calibration: from a subset's logits to probabilities that can be believed."""

import logging
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.subsets import names_of, subset_of, text_of

log = logging.getLogger(__name__)

MOST_NAMED = 20  # subsets in one message

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class SubsetFit(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one subset's logits become an answer.

    Most subsets need only a temperature, and have no shares or biases.
    """

    sensors: list[str]
    temperature: Annotated[float, msgspec.Meta(gt=0)]
    threshold: Fraction  # a class is in the label set from this probability up
    accuracy: Fraction  # on groups that the model had not seen
    windows: int
    # Each class's share. Where there are no biases, the shares are the answer.
    shares: list[Fraction] | None = None
    # What is added to each class's logit, after the division by the temperature.
    biases: list[float] | None = None

    @property
    def plain(self) -> bool:
        """Whether the temperature serves alone."""
        return self.shares is None and self.biases is None

    @property
    def knows_nothing(self) -> bool:
        return self.shares is not None and self.biases is None

    def probs(self, logits: Floats) -> Doubles:
        """Return [windows, classes]. A window with a NaN logit gets NaN."""
        if self.biases is not None:
            return softmax(logits.astype(np.float64) / self.temperature + self.biases, 1)
        if self.shares is not None:
            return np.where(np.isnan(logits).any(axis=1, keepdims=True), np.nan, self.shares)
        return softmax(logits, self.temperature)


# For ticks with no sensor, whose logits are NaN.
_NO_SENSORS = SubsetFit([], temperature=1, threshold=1, accuracy=1, windows=0)


class Calibration(msgspec.Struct, frozen=True):
    coverage: Fraction  # the share of label sets that is meant to hold the truth
    groups: list[str]
    subsets: list[SubsetFit]

    @property
    def plain(self) -> bool:
        """Whether it has temperatures alone.

        Only then does a reader of format version 1 apply it rightly.
        """
        return all(fit.plain for fit in self.subsets)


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


def named(fits: Sequence[SubsetFit]) -> str:
    """List some subsets for a message."""
    names = ", ".join(text_of(fit.sensors) for fit in fits[:MOST_NAMED])
    return names if len(fits) <= MOST_NAMED else f"{names} and {len(fits) - MOST_NAMED} more"


def warn_of_weak_subsets(calibration: Calibration, floor: float) -> None:
    """Say which subsets know nothing, and which are expected to fall below the rig's floor."""
    ignorant = [fit for fit in calibration.subsets if fit.knows_nothing]
    if ignorant:
        log.warning(
            "These subsets know nothing, and will answer with the classes' shares: %s. "
            "Either their sensors do not tell the classes apart, or the model was not trained "
            "with the others absent.",
            named(ignorant),
        )
    silent = [fit for fit in calibration.subsets if fit.accuracy < floor]
    if silent:
        which = "Every subset" if len(silent) == len(calibration.subsets) else named(silent)
        log.warning(
            "%s: expected below the rig's accuracy_floor of %g, and so to give no answer.",
            which,
            floor,
        )


class Confidence:
    """Looks up each subset's fit, and applies it."""

    def __init__(self, calibration: Calibration, sensors: Sequence[str]) -> None:
        self._sensors = sensors
        self._coverage = calibration.coverage
        self._fits = {subset_of(fit.sensors, sensors): fit for fit in calibration.subsets}

    def apply(self, subsets: Ints, logits: Floats) -> tuple[Doubles, Bools]:
        """Return each tick's probabilities, NaN if its output is not finite, and its label set."""
        finite = np.isfinite(logits)
        if np.count_nonzero(finite) < logits.size:
            logits = np.where(finite, logits, np.float32("nan"))
        fits = self._fits_in(subsets)
        if len(fits) == 1:
            (fit,) = fits.values()
            probs = fit.probs(logits)
            return probs, label_sets(probs, fit.threshold)
        places = np.searchsorted(list(fits), subsets)
        temperatures = np.array([fit.temperature for fit in fits.values()], np.float64)
        thresholds = np.array([fit.threshold for fit in fits.values()], np.float64)
        probs = softmax(logits, temperatures[places, None])
        for subset, fit in fits.items():
            if not fit.plain:
                ticks = subsets == subset
                probs[ticks] = fit.probs(logits[ticks])
        return probs, label_sets(probs, thresholds[places, None])

    def below(self, floor: float, subsets: Ints) -> Bools:
        """Tell at which ticks the subset is expected to be less accurate than the floor."""
        fits = self._fits_in(subsets)
        weak = np.array([fit.accuracy < floor for fit in fits.values()], bool)
        below: Bools = weak[np.searchsorted(list(fits), subsets)]
        return below

    def of(self, subset: int) -> SubsetFit:
        return self._fits.get(subset) or self._borrowed(subset)

    def _fits_in(self, subsets: Ints) -> dict[int, SubsetFit]:
        """Return the fit of each subset that occurs, in rising order."""
        return {
            subset: self.of(subset) if subset else _NO_SENSORS
            for subset in sorted(set(subsets.tolist()))
        }

    def _borrowed(self, subset: int) -> SubsetFit:
        """Return a cautious fit for a subset that has none of its own, as among many sensors.

        Biases belong to the subset that they were fitted on. So the logits are believed only if a
        temperature serves some smaller subset and every larger one. The most doubtful of those
        temperatures is then taken.
        """
        sensors = names_of(subset, self._sensors)
        smaller = [fit for other, fit in self._fits.items() if other & subset == other]
        larger = [fit for other, fit in self._fits.items() if other & subset == subset]
        plain_smaller = [fit for fit in smaller if fit.plain]
        if plain_smaller and all(fit.plain for fit in larger):
            lenders = [*plain_smaller, *larger]
            return SubsetFit(
                sensors,
                max(fit.temperature for fit in lenders),
                min(fit.threshold for fit in lenders),
                max(plain_smaller, key=lambda fit: (len(fit.sensors), fit.accuracy)).accuracy,
                windows=0,
            )
        shares = next(fit.shares for fit in (*larger, *smaller) if fit.shares)
        falling = sorted(shares, reverse=True)
        last_in_set = np.searchsorted(np.cumsum(falling[:-1]), self._coverage)
        return SubsetFit(
            sensors, 1.0, falling[last_in_set], accuracy=falling[0], windows=0, shares=shares
        )
