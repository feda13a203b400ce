"""What the runtime does with every kind of target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from limphome.runtime.common.types import Bools, Floats, Ints
from limphome.runtime.rig.targets import Target
from limphome.runtime.subsets import names_of, subset_of, text_of

MOST_NAMED = 20  # subsets in one message

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Fit(Protocol):
    """How one subset's outputs become answers."""

    @property
    def sensors(self) -> list[str]: ...

    @property
    def windows(self) -> int:
        """How many it was fitted on, which is none if it is borrowed."""

    @property
    def expected(self) -> float | None:
        """The score that it promises, as measured on groups that the model had not seen."""

    @property
    def knows_nothing(self) -> bool: ...


class Estimates(NamedTuple):
    """One target's calibrated answers at some ticks, as arrays."""

    values: NDArray[Any]  # probabilities, numbers or tensors; NaN where there is no answer
    margins: NDArray[Any] | None  # label sets, or half the widths of intervals

    @property
    def answered(self) -> Bools:
        values_in_tick = math.prod(self.values.shape[1:])
        answered: Bools = ~np.isnan(self.values.reshape(-1, values_in_tick)[:, 0])
        return answered


F = TypeVar("F", bound=Fit)
A = TypeVar("A")


class Answerer(ABC, Generic[F, A]):
    """Looks up each subset's fit `F` for one target, and applies it to give answers `A`."""

    # For messages: what a subset answers if it knows nothing, and the target's key for its floor.
    blind_answer: ClassVar[str] = ""
    floor_words: str = ""

    def __init__(
        self, target: Target, sensors: Sequence[str], fits: Sequence[F], coverage: float
    ) -> None:
        self.target = target
        self.sensors = sensors
        self.coverage = coverage
        self.fits = {subset_of(fit.sensors, sensors): fit for fit in fits}

    def of(self, subset: int) -> F:
        fit = self.fits.get(subset)
        if fit is not None:
            return fit
        smaller = [fit for other, fit in self.fits.items() if other & subset == other]
        larger = [fit for other, fit in self.fits.items() if other & subset == subset]
        return self.borrowed(names_of(subset, self.sensors), smaller, larger)

    def withheld(self, subsets: Ints) -> Bools:
        """Tell at which ticks the subset is expected to be too poor to give an answer."""
        distinct, places = np.unique(subsets, return_inverse=True)
        poor = [bool(subset) and self.is_too_poor(self.of(subset)) for subset in distinct.tolist()]
        withheld: Bools = np.array(poor, bool)[places]
        return withheld

    def problem(self) -> str | None:
        """Say why the fits cannot be this target's, if they cannot."""
        singles = (1 << index for index in range(len(self.sensors)))
        return None if self.fits.keys() >= set(singles) else "a sensor has no calibration"

    @abstractmethod
    def borrowed(self, sensors: list[str], smaller: Sequence[F], larger: Sequence[F]) -> F:
        """Return a cautious fit for a subset that has none of its own, as among many sensors.

        `smaller` are the fits of the subsets that it contains, and `larger` of those it is in.
        """

    @abstractmethod
    def is_too_poor(self, fit: F) -> bool:
        """Tell whether the target's floor forbids this subset to answer."""

    @abstractmethod
    def estimate(self, subsets: Ints, outputs: Floats) -> Estimates:
        """Calibrate the model's outputs. A tick whose output is not finite has no answer."""

    @abstractmethod
    def answers(self, estimates: Estimates, reasons: Sequence[str]) -> list[A]:
        """Return each tick's answer. One that has none is given its reason."""

    @abstractmethod
    def add_truth(self, answer: A, truth: float) -> None:
        """Note in an answer what the reference signal gives."""

    @abstractmethod
    def estimates_of(self, answers: Sequence[A | None]) -> Estimates:
        """The inverse of `answers`."""

    @abstractmethod
    def truth_in(self, answer: A) -> float:
        """The inverse of `add_truth`, with NaN for none."""

    @abstractmethod
    def output_error(self, found: Floats, expected: Floats) -> float:
        """Return how far two back ends' outputs are apart, on the scale of the tolerances."""

    @abstractmethod
    def difference(self, one: A, other: A, *, same_backend: bool) -> float:
        """Return how far two answers are apart on that scale, or 0 if either is missing."""


def worst_of(errors: NDArray[Any]) -> float:
    """Return the largest error. One that is NaN is infinite."""
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def named(fits: Sequence[Fit]) -> str:
    """List some subsets for a message."""
    names = ", ".join(text_of(fit.sensors) for fit in fits[:MOST_NAMED])
    return names if len(fits) <= MOST_NAMED else f"{names} and {len(fits) - MOST_NAMED} more"
