"""Classes: from a subset's logits to probabilities that can be believed."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Annotated

import msgspec
import numpy as np

from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.inference.kinds.base import Answerer, Estimates, Fraction, worst_of
from limphome.runtime.inference.prediction import ClassAnswer
from limphome.runtime.rig.targets import ClassTarget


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
    def expected(self) -> float:
        return self.accuracy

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


class ClassFits(msgspec.Struct, frozen=True, tag_field="kind", tag="class"):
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


class ClassAnswerer(Answerer[SubsetFit, ClassAnswer]):
    blind_answer = "the classes' shares"

    def __init__(
        self, target: ClassTarget, sensors: Sequence[str], fits: ClassFits, coverage: float
    ) -> None:
        super().__init__(target, sensors, fits.subsets, coverage)
        self._classes = target.classes
        self._floor = target.accuracy_floor
        self.floor_words = f"below the rig's accuracy_floor of {self._floor:g}"

    def problem(self) -> str | None:
        by_class = (values for fit in self.fits.values() for values in (fit.shares, fit.biases))
        if any(len(values) != len(self._classes) for values in by_class if values is not None):
            return "its calibration is for other classes"
        return super().problem()

    def is_too_poor(self, fit: SubsetFit) -> bool:
        return fit.accuracy < self._floor

    def estimate(self, subsets: Ints, outputs: Floats) -> Estimates:
        finite = np.isfinite(outputs)
        if np.count_nonzero(finite) < outputs.size:
            outputs = np.where(finite, outputs, np.float32("nan"))
        fits = {
            subset: self.of(subset) if subset else _NO_SENSORS
            for subset in sorted(set(subsets.tolist()))
        }
        if len(fits) == 1:
            (fit,) = fits.values()
            probs = fit.probs(outputs)
            return Estimates(probs, label_sets(probs, fit.threshold))
        places = np.searchsorted(list(fits), subsets)
        temperatures = np.array([fit.temperature for fit in fits.values()], np.float64)
        thresholds = np.array([fit.threshold for fit in fits.values()], np.float64)
        probs = softmax(outputs, temperatures[places, None])
        for subset, fit in fits.items():
            if not fit.plain:
                ticks = subsets == subset
                probs[ticks] = fit.probs(outputs[ticks])
        return Estimates(probs, label_sets(probs, thresholds[places, None]))

    def answers(self, estimates: Estimates, reasons: Sequence[str]) -> list[ClassAnswer]:
        assert estimates.margins is not None
        classes = self._classes
        positions = range(len(classes))
        answers = []
        ticks = zip(estimates.values.tolist(), estimates.margins.tolist(), reasons, strict=True)
        for probs, in_set, reason in ticks:
            ranked = sorted(compress(positions, in_set), key=probs.__getitem__, reverse=True)
            if ranked:
                label_set = [classes[index] for index in ranked]
                answers.append(ClassAnswer(label_set[0], probs[ranked[0]], probs, label_set))
            else:
                answers.append(ClassAnswer(no_answer=reason))
        return answers

    def add_truth(self, answer: ClassAnswer, truth: float) -> None:
        answer.truth = self._classes[int(truth)]

    def truth_in(self, answer: ClassAnswer) -> float:
        return math.nan if answer.truth is None else self._classes.index(answer.truth)

    def estimates_of(self, answers: Sequence[ClassAnswer | None]) -> Estimates:
        probs = np.full((len(answers), len(self._classes)), np.nan)
        in_set = np.zeros(probs.shape, bool)
        for tick, answer in enumerate(answers):
            if answer and answer.probs:
                probs[tick] = answer.probs
                in_set[tick] = [name in answer.label_set for name in self._classes]
        return Estimates(probs, in_set)

    def output_error(self, found: Floats, expected: Floats) -> float:
        """A logit's error is a share of its window's largest, or of 1 if that is more."""
        scale = np.abs(expected).max(axis=-1, keepdims=True).clip(1)
        return worst_of(np.abs(found - expected) / scale)

    def difference(self, one: ClassAnswer, other: ClassAnswer, *, same_backend: bool) -> float:
        pairs = zip(one.probs or (), other.probs or (), strict=False)
        return max((abs(first - second) for first, second in pairs), default=0.0)

    def borrowed(
        self, sensors: list[str], smaller: Sequence[SubsetFit], larger: Sequence[SubsetFit]
    ) -> SubsetFit:
        """Biases belong to the subset that they were fitted on.

        So the logits are believed only if a temperature serves some smaller subset and every
        larger one. The most doubtful of those temperatures is then taken.
        """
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
        last_in_set = np.searchsorted(np.cumsum(falling[:-1]), self.coverage)
        return SubsetFit(
            sensors, 1.0, falling[last_in_set], accuracy=falling[0], windows=0, shares=shares
        )
