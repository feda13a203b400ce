"""What answers came to, as sums that can be added up block by block, for every kind of target.

Each tick has a score: 1 or 0 for a class, the squared error for a number, and the user's own for a
tensor. A target's score over many ticks is their mean or, for a number, the root of that.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from limphome.runtime.common.types import Bools, Doubles, Ints

T = TypeVar("T")

# The places of the sums. These are over all ticks,
TICKS, LABELLED, ANSWERED, ALL_STATED, NEARNESS = range(5)
# these are over the ticks with an answer and a truth, and from OWN on each kind has its own.
WINDOWS, SCORE, STATED, COVERED, OWN = range(5, 10)


@dataclass(frozen=True)
class Measure:
    """How one target is scored."""

    name: str  # accuracy, rmse or score
    unit: str = ""
    # What margins and limits are shares of: 1, or the standard deviation of a number's truth.
    scale: float = 1.0

    @property
    def is_error(self) -> bool:
        return self.name == "rmse"

    @property
    def sign(self) -> int:
        """Times this, a higher score is a better one."""
        return -1 if self.is_error else 1

    @property
    def highest(self) -> float:
        return math.inf if self.is_error else 1

    def as_accuracy(self, figure: T) -> T | None:
        """Return a figure for a field that only a class fills."""
        return figure if self.name == "accuracy" else None

    def of_total(self, total: Doubles | float, windows: Doubles | float) -> Doubles:
        """Return the score of some windows, from the total of their own."""
        mean: Doubles = np.asarray(total / windows)
        return np.sqrt(mean) if self.is_error else mean

    def of_sums(self, sums: Doubles) -> Doubles:
        return self.of_total(sums[..., SCORE], sums[..., WINDOWS])


class Truth(NamedTuple):
    """One target's truth at some ticks. For a tensor that the user scores, it is their times."""

    values: Doubles  # NaN where it is not known
    drives: Sequence[Path] = ()  # that each tick is of


@dataclass(frozen=True)
class Outcomes:
    """What one model said of one target at each of some ticks, and how good that was."""

    answered: Bools
    values: NDArray[Any]  # positions among the classes, numbers or tensors
    margins: NDArray[Any]  # label sets, or half the widths of intervals
    stated: Doubles  # its confidence, or its interval's width; 0 where there is no answer
    covered: Bools  # whether its label set or interval holds the truth
    score: Doubles  # NaN where there is no answer, or no truth

    @property
    def scored(self) -> Bools:
        scored: Bools = ~np.isnan(self.score)
        return scored

    def only(self, ticks: Bools) -> "Outcomes":
        return dataclasses.replace(
            self,
            answered=self.answered & ticks,
            stated=np.where(ticks, self.stated, 0),
            score=np.where(ticks, self.score, np.nan),
        )

    def overlaid(self, others: "Outcomes") -> "Outcomes":
        """Return these outcomes, with the `others` at the ticks that those have answered."""
        fields = {name: array.copy() for name, array in vars(self).items()}
        for name, array in fields.items():
            array[others.answered] = getattr(others, name)[others.answered]
        return Outcomes(**fields)


@dataclass(frozen=True)
class Bin:
    windows: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Scores:
    """A figure is None where there is no window, or where it is not of this kind of target."""

    windows: int
    score: float | None = None  # the accuracy, the RMSE, or the mean of a user's own score
    coverage: float | None = None  # the share of label sets or intervals that hold the truth
    # Of a class:
    accuracy: float | None = None
    confidence: float | None = None
    ece: float | None = None
    label_set_size: float | None = None
    # Of a number:
    rmse: float | None = None
    mae: float | None = None
    width: float | None = None


def summed(cells: Ints, count: int, values: ArrayLike) -> Doubles:
    """Add up each tick's value in its cell.

    `cells` is [ticks], or [ways, ticks] to count each tick in several.
    """
    totals = np.bincount(cells.ravel(), np.broadcast_to(values, cells.shape).ravel(), count)
    return totals.astype(np.float64)


def per_window(sums: Doubles, place: int) -> Doubles:
    mean: Doubles = sums[..., place] / sums[..., WINDOWS]
    return mean


def coverage_of(sums: Doubles) -> Doubles:
    return per_window(sums, COVERED)
