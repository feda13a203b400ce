"""Accuracy, confidence, ECE and coverage, from sums that can be added up block by block."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.rig.spec import UNLABELLED

ECE_BINS = 15
NO_ANSWER = -1

# The places of the sums. The first three are for each bin of confidence, over the labelled windows.
WINDOWS, CONFIDENCE, RIGHT = (slice(part * ECE_BINS, (part + 1) * ECE_BINS) for part in range(3))
COVERED, SET_SIZES, SUMS = range(3 * ECE_BINS, 3 * ECE_BINS + 3)


@dataclass(frozen=True)
class Answers:
    """What one model said at each of some ticks."""

    labels: Ints  # or NO_ANSWER
    confidence: Doubles
    in_set: Bools  # [ticks, classes]

    @classmethod
    def of(cls, probs: Doubles, in_set: Bools) -> "Answers":
        """A tick whose probabilities are NaN has no answer."""
        confidence = probs.max(axis=1)
        return cls(probs.argmax(axis=1), confidence, in_set).only(~np.isnan(confidence))

    def only(self, ticks: Bools) -> "Answers":
        return Answers(
            np.where(ticks, self.labels, NO_ANSWER),
            np.where(ticks, self.confidence, 0),
            self.in_set,
        )

    @property
    def answered(self) -> Bools:
        answered: Bools = self.labels != NO_ANSWER
        return answered

    def right(self, truth: Ints) -> Bools:
        right: Bools = (self.labels == truth) & self.answered
        return right


@dataclass(frozen=True)
class Bin:
    windows: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Scores:
    """All but `windows` are None where there is no window."""

    windows: int
    accuracy: float | None = None
    confidence: float | None = None
    ece: float | None = None
    coverage: float | None = None  # the share of label sets that hold the truth
    label_set_size: float | None = None


def summed(cells: Ints, count: int, values: ArrayLike) -> Doubles:
    """Add up each tick's value in its cell.

    `cells` is [ticks], or [ways, ticks] to count each tick in several.
    """
    return np.bincount(cells.ravel(), np.broadcast_to(values, cells.shape).ravel(), count).astype(
        np.float64
    )


def sums_of(answers: Answers, truth: Ints, cells: Ints | None = None, count: int = 1) -> Doubles:
    """Return [cells, SUMS], over the ticks that have both an answer and a label."""
    cells = np.zeros(len(truth), np.int64) if cells is None else cells
    scored = answers.answered & (truth != UNLABELLED)
    bins = cells * ECE_BINS + np.minimum(
        (answers.confidence * ECE_BINS).astype(np.int64), ECE_BINS - 1
    )
    by_bin = (scored, scored * answers.confidence, answers.right(truth))
    of_sets = (answers.in_set[np.arange(len(truth)), truth], answers.in_set.sum(axis=1))
    return np.column_stack(
        [
            *(summed(bins, count * ECE_BINS, values).reshape(count, ECE_BINS) for values in by_bin),
            *(summed(cells, count, scored * values) for values in of_sets),
        ]
    )


def accuracy_of(sums: Doubles) -> Doubles:
    return _per_window(sums[..., RIGHT], sums)


def overconfidence_of(sums: Doubles) -> Doubles:
    return _per_window(sums[..., CONFIDENCE] - sums[..., RIGHT], sums)


def ece_of(sums: Doubles) -> Doubles:
    return _per_window(np.abs(sums[..., CONFIDENCE] - sums[..., RIGHT]), sums)


def coverage_of(sums: Doubles) -> Doubles:
    return _per_window(sums[..., COVERED, None], sums)


def _per_window(parts: Doubles, sums: Doubles) -> Doubles:
    share: Doubles = parts.sum(axis=-1) / sums[..., WINDOWS].sum(axis=-1)
    return share


def scores_of(sums: Doubles) -> Scores:
    windows = round(sums[WINDOWS].sum())
    if not windows:
        return Scores(0)
    confidence = sums[CONFIDENCE].sum() / windows
    set_size = sums[SET_SIZES] / windows
    return Scores(
        windows,
        *map(float, (accuracy_of(sums), confidence, ece_of(sums), coverage_of(sums), set_size)),
    )


def reliability_of(sums: Doubles) -> list[Bin]:
    bins = zip(*(sums[part].tolist() for part in (WINDOWS, CONFIDENCE, RIGHT)), strict=True)
    return [
        Bin(round(windows), sure / windows, right / windows)
        for windows, sure, right in bins
        if windows
    ]
