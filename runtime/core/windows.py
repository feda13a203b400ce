"""A sensor's window is its newest rows."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from limphome.runtime.common.types import NEVER, NO_TIMES, Bools, Floats, Ints
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.feeds import Sensor


@dataclass(slots=True)
class Windows:
    """One sensor's window at each of some ticks.

    The windows share their rows until they are taken.
    """

    rows: Floats  # [rows, signals]
    starts: Ints
    length: int

    @classmethod
    def of(cls, taken: Floats) -> "Windows":
        """The inverse of `take`."""
        count, signals, length = taken.shape
        return cls(taken.transpose(0, 2, 1).reshape(-1, signals), np.arange(count) * length, length)

    def compact(self) -> "Windows":
        """Return the same windows, without the rows that none of them holds."""
        edges = np.bincount(self.starts, minlength=len(self.rows))
        used = (
            edges - np.concatenate((np.zeros(self.length, np.int64), edges[: -self.length]))
        ).cumsum() > 0
        return Windows(self.rows[used], used.cumsum()[self.starts] - 1, self.length)

    def one(self, tick: int) -> Floats:
        """Return [signals, rows], as a view."""
        start = self.starts.item(tick)
        return self.rows[start : start + self.length].T

    def take(self, ticks: Ints | Bools | slice) -> Floats:
        """Return [ticks, signals, rows]."""
        return np.ascontiguousarray(
            sliding_window_view(self.rows, self.length, axis=0)[self.starts[ticks]]
        )


class WindowCutter:
    def __init__(self, sensor: Sensor) -> None:
        self._length = sensor.window_rows
        self._rows = np.full((self._length, sensor.width), np.nan, np.float32)
        self._row_ns = np.full(self._length, NEVER)

    def add(self, arrivals: SensorRows, made_ns: Ints, ticks_ns: Ints) -> tuple[Windows, Ints]:
        """Return the window at each tick, and the time of its oldest row after each arrival."""
        if not len(arrivals.t_ns):
            return Windows(self._rows, np.zeros(len(ticks_ns), np.int64), self._length), NO_TIMES
        rows = np.concatenate((self._rows, arrivals.rows), dtype=np.float32)
        if arrivals.unrecorded is not None:  # as unknown as the rows before the first
            rows[self._length :][arrivals.unrecorded] = np.nan
        row_ns = np.concatenate((self._row_ns, made_ns))
        self._rows = rows[-self._length :]
        self._row_ns = row_ns[-self._length :]
        starts = arrivals.row_ns.searchsorted(ticks_ns, "right")
        return Windows(rows, starts, self._length), row_ns[arrivals.row_count]
