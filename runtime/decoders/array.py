"""What a program pushes for one sensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Array:
    """One row of a sensor on a push link.

    Unless the rig names its values, they are one signal, named as the sensor.
    """

    sensor: str
    signals: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    bytes_per_minute: float  # that are recorded
    field: str = "data"  # of a ROS message
    fill: float | None = None  # stands in for each value that is not finite

    def filled(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.fill is None or values.dtype.kind != "f":
            return values
        return np.where(np.isfinite(values), values, values.dtype.type(self.fill))

    @property
    def size(self) -> int:
        return math.prod(self.shape)
