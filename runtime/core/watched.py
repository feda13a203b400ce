"""Following a signal that the model need not see: that of a regime, or of a reference."""

from collections.abc import Sequence

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.common.types import NEVER, Doubles, Ints
from limphome.runtime.core.rows import Rows
from limphome.runtime.rig.feeds import Feed


class SignalFollower:
    def __init__(self, feed: Feed) -> None:
        self._rows = Rows(feed)
        self._value = np.nan
        self._deadline_ns = NEVER

    def at(self, ticks_ns: Ints, messages: Sequence[Samples]) -> Doubles:
        """Return the signal's latest value at each tick, or NaN where it is old or unrecorded."""
        arrivals = self._rows.add(messages)
        if not len(arrivals.t_ns):
            return np.where(ticks_ns < self._deadline_ns, self._value, np.nan)
        values = np.concatenate(([self._value], arrivals.rows[:, 0]), dtype=np.float64)
        if arrivals.unrecorded is not None:
            values[1:][arrivals.unrecorded] = np.nan
        deadlines_ns = np.concatenate(([self._deadline_ns], arrivals.deadline_ns))
        self._value = values.item(-1)
        self._deadline_ns = deadlines_ns.item(-1)
        latest = arrivals.t_ns.searchsorted(ticks_ns, "right")
        at_ticks: Doubles = np.where(ticks_ns < deadlines_ns[latest], values[latest], np.nan)
        return at_ticks
