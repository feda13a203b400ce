"""Classes: fitting confidence and label sets, and scoring by accuracy and ECE."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from limphome.calibration.kinds.base import MIN_GROUPS, MIN_WINDOWS, Assessor, Figure, Fitter
from limphome.calibration.kinds.scaling import cross_entropy, fit_scaling, shares_loss
from limphome.calibration.metrics import (
    OWN,
    SCORE,
    STATED,
    WINDOWS,
    Bin,
    Measure,
    Outcomes,
    Truth,
    coverage_of,
    per_window,
    summed,
)
from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.inference.kinds.classes import ClassAnswerer, ClassFits, SubsetFit, softmax
from limphome.runtime.rig.targets import UNLABELLED, ClassTarget, labels_of

ECE_BINS = 15

# Its own sums. The first three have a place for each bin of confidence.
BIN_WINDOWS, BIN_CONFIDENCE, BIN_RIGHT = (
    slice(OWN + part * ECE_BINS, OWN + (part + 1) * ECE_BINS) for part in range(3)
)
SET_SIZES = OWN + 3 * ECE_BINS


class ClassFitter(Fitter[SubsetFit]):
    def __init__(self, target: ClassTarget, known: ClassFits | None = None) -> None:
        self._classes = target.classes

    def problem(self, truth: Doubles) -> str | None:
        return "one class only" if len(np.unique(truth)) < 2 else None

    def lack(self, truth: Doubles, groups: Ints) -> str | None:
        classes = self._classes
        labels = labels_of(truth)
        needed = max(2, (len(classes) + 1) // 2)
        found = [classes[label] for label in np.flatnonzero(np.bincount(labels) >= MIN_WINDOWS)]
        if len(found) < needed:
            return (
                f"too few classes: {MIN_WINDOWS} windows or more of {', '.join(found) or 'none'}, "
                f"where {needed} of the rig's {len(classes)} are needed"
            )
        pairs = np.count_nonzero(np.bincount(groups * len(classes) + labels) >= MIN_WINDOWS)
        wanted = max(2 * MIN_GROUPS, len(classes))
        if pairs < wanted:
            return (
                "too few groups for their classes: a class in a group counts once, and "
                f"{pairs} is less than {wanted}"
            )
        return None

    def fit(
        self, sensors: list[str], outputs: Floats, truth: Doubles, coverage: float
    ) -> SubsetFit:
        scaling = fit_scaling(outputs, labels_of(truth))
        fit = SubsetFit(sensors, scaling.temperature, 0, 0, 0, scaling.shares, scaling.biases)
        return self.measured(fit, outputs, truth, coverage)

    def measured(
        self, fit: SubsetFit, outputs: Floats, truth: Doubles, coverage: float
    ) -> SubsetFit:
        labels = labels_of(truth)
        probs = fit.probs(outputs)
        of_truth = np.sort(probs[np.arange(len(labels)), labels])
        # Split conformal prediction: the truth may fall below the threshold in this many windows.
        misses = len(labels) - math.ceil((len(labels) + 1) * coverage)
        return msgspec.structs.replace(
            fit,
            threshold=float(of_truth[misses]) if misses >= 0 else 0.0,
            accuracy=float((probs.argmax(axis=1) == labels).mean()),
            windows=len(labels),
        )

    def loss(self, fit: SubsetFit, outputs: Floats, truth: Doubles, coverage: float) -> float:
        return cross_entropy(fit.probs(outputs), labels_of(truth))

    def blind_loss(self, truth: Doubles, coverage: float) -> float:
        return shares_loss(labels_of(truth), len(self._classes))

    def collected(self, fits: Sequence[SubsetFit], truth: Doubles) -> ClassFits:
        return ClassFits(list(fits))


def _overconfidence_of(sums: Doubles) -> Doubles:
    return per_window(sums, STATED) - per_window(sums, SCORE)


def _ece_of(sums: Doubles) -> Doubles:
    gaps = np.abs(sums[..., BIN_CONFIDENCE] - sums[..., BIN_RIGHT])
    ece: Doubles = gaps.sum(axis=-1) / sums[..., WINDOWS]
    return ece


class ClassAssessor(Assessor):
    own_sums = 3 * ECE_BINS + 1
    measure = Measure("accuracy")

    def __init__(self, target: ClassTarget, answerer: ClassAnswerer) -> None:
        super().__init__(answerer)
        self.floor = target.accuracy_floor or None
        self._classes = target.classes

    def outcomes(self, estimates: Estimates, truth: Truth) -> Outcomes:
        probs, in_set = estimates
        in_set = np.zeros(probs.shape, bool) if in_set is None else in_set
        answered = estimates.answered
        ticks = np.arange(len(probs))
        labels = probs.argmax(axis=1)
        known = answered & ~np.isnan(truth.values)
        return Outcomes(
            answered,
            labels,
            in_set,
            stated=np.where(answered, probs[ticks, labels], 0),
            covered=in_set[ticks, np.where(known, truth.values, 0).astype(np.int64)],
            score=np.where(known, labels == truth.values, np.nan),
        )

    def _own_sums(self, outcomes: Outcomes, scored: Bools, cells: Ints, count: int) -> Doubles:
        own_bin = np.minimum((outcomes.stated * ECE_BINS).astype(np.int64), ECE_BINS - 1)
        bins = cells * ECE_BINS + own_bin
        by_bin = [
            summed(bins, count * ECE_BINS, values).reshape(count, ECE_BINS)
            for values in (scored, scored * outcomes.stated, outcomes.score)
        ]
        set_sizes = summed(cells, count, scored * outcomes.margins.sum(axis=1))
        return np.column_stack([*by_bin, set_sizes])

    def _own_scores(self, sums: Doubles) -> dict[str, Doubles]:
        return {
            "accuracy": self.measure.of_sums(sums),
            "confidence": per_window(sums, STATED),
            "ece": _ece_of(sums),
            "coverage": coverage_of(sums),
            "label_set_size": per_window(sums, SET_SIZES),
        }

    def figures(self) -> dict[str, Figure]:
        return super().figures() | {
            "overconfidence": Figure(_overconfidence_of, lowest=-1),
            "ece": Figure(_ece_of, inflated=True),
            "coverage": Figure(coverage_of),
        }

    def reliability(self, sums: Doubles) -> list[Bin]:
        parts = (sums[part].tolist() for part in (BIN_WINDOWS, BIN_CONFIDENCE, BIN_RIGHT))
        return [
            Bin(round(windows), sure / windows, right / windows)
            for windows, sure, right in zip(*parts, strict=True)
            if windows
        ]

    def baseline_values(self, outputs: Floats) -> Doubles:
        return softmax(outputs, 1)

    def nearness(self, ours: Outcomes, theirs: Outcomes) -> Doubles:
        same: Bools = (ours.values == theirs.values) & ours.answered & theirs.answered
        return same.astype(np.float64)

    def label_free(self, stated: float | None, nearness: float | None) -> dict[str, Any]:
        return {"mean_confidence": stated, "agreement": nearness}

    def blind_scores(self, truth: Doubles) -> Doubles:
        commonest_share = np.bincount(labels_of(truth)).max() / len(truth)
        return np.full(len(truth), commonest_share)

    def columns(self, outcomes: Outcomes, truth: Doubles) -> dict[str, NDArray[Any]]:
        names = np.array([*self._classes, None])  # UNLABELLED picks the last
        in_set = outcomes.margins & outcomes.answered[:, None]
        sets, of_tick = np.unique(in_set, axis=0, return_inverse=True)
        set_names = np.array([" | ".join(names[:-1][members]) or None for members in sets], object)
        return {
            "label": names[np.where(outcomes.answered, outcomes.values, UNLABELLED)],
            "confidence": np.where(outcomes.answered, outcomes.stated, np.nan),
            "label_set": set_names[of_tick.ravel()],
            "truth": names[labels_of(truth)],
            "right": np.ma.array(outcomes.score == 1, mask=~outcomes.scored),
        }
