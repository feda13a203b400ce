"""What a program pushes for one sensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from limphome.runtime.blocks import Values, as_floats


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

    def filled(self, values: Values) -> Values:
        if self.fill is None or values.dtype.kind != "f":
            return values
        return np.where(np.isfinite(values), values, values.dtype.type(self.fill))

    def from_log(self, values: Values) -> Values:
        """Return a log's rows, filled. Numbers of up to 32 bits keep their type."""
        kind = values.dtype.kind
        if kind == "f" and self.fill is not None:  # which float16 may not hold
            return self.filled(as_floats(values))
        if kind == "b" or values.itemsize > 4:
            return as_floats(values)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)
