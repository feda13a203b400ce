"""What a model answers: classes, numbers and tensors.

A target's truth is an array of float64 with an entry for each tick, which is NaN where it is not
known. A class is its position in the target's classes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from limphome.runtime.common.types import Doubles, Ints
from limphome.runtime.rig.feeds import Reference

SHORT_NAME = "class"  # of the target that `[task] classes` stands for
SHORT_OUTPUT = "logits"
UNLABELLED = -1

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    kind: ClassVar[str]
    has_truth: ClassVar[bool] = True  # whether a drive can hold its truth

    name: str
    reference: Reference | None = None
    # Whether it comes from `[task] classes`, and so has its fields at the top of a prediction.
    short: bool = False

    @property
    def output(self) -> str:
        """The name of its output in a graph."""
        return SHORT_OUTPUT if self.short else f"out_{self.name}"

    @property
    @abstractmethod
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes in which a model may give it for one window. The last is the largest."""

    @property
    def size(self) -> int:
        return math.prod(self.shapes[-1])

    @property
    @abstractmethod
    def description(self) -> str:
        """All of the target that a model depends on, in words."""

    def truth_of(self, signal: Doubles) -> Doubles:
        """Return the truth that the values of the reference signal stand for."""
        return signal


@dataclass(frozen=True, kw_only=True)
class ClassTarget(Target):
    kind = "class"

    classes: tuple[str, ...]
    accuracy_floor: float = 0.0  # a subset that is expected below it gives no answer

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((len(self.classes),),)

    @property
    def description(self) -> str:
        return str(list(self.classes))

    def truth_of(self, signal: Doubles) -> Doubles:
        assert self.reference is not None
        names = (*self.reference.bands, "")  # an unknown band picks the last
        by_band = np.array([self.classes.index(name) if name else np.nan for name in names], float)
        truth: Doubles = by_band[self.reference.bands_of(signal)]
        return truth


@dataclass(frozen=True, kw_only=True)
class NumberTarget(Target):
    kind = "number"

    unit: str = ""
    max_error: float = math.inf  # a subset whose expected RMSE is above it gives no answer

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (), (1,), (2,)  # the second of two values is the log of its scale

    @property
    def description(self) -> str:
        return f"a number in {self.unit}" if self.unit else "a number"


@dataclass(frozen=True, kw_only=True)
class TensorTarget(Target):
    kind = "tensor"
    has_truth = False

    shape: Shape
    bytes_per_minute: float  # of the recording

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (self.shape,)

    @property
    def description(self) -> str:
        return f"a tensor of shape {list(self.shape)}"


def labels_of(truth: Doubles) -> Ints:
    """Return the truth of a class target as whole numbers, with UNLABELLED where it has none."""
    return np.nan_to_num(truth, nan=UNLABELLED).astype(np.int64)
