"""Which band of a regime its signal is in."""

from collections.abc import Sequence

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.common.types import NEVER, Ints
from limphome.runtime.core.rows import Rows
from limphome.runtime.rig.spec import Regime

UNKNOWN_BAND = -1


class BandFollower:
    """Follows which band of a regime its signal is in."""

    def __init__(self, regime: Regime) -> None:
        self._rows = Rows(regime)
        self._edges = np.array(regime.edges)
        self._band = UNKNOWN_BAND
        self._deadline_ns = NEVER

    def at(self, ticks_ns: Ints, messages: Sequence[Samples]) -> Ints:
        arrivals = self._rows.add(messages)
        if not len(arrivals.t_ns):
            return np.where(ticks_ns < self._deadline_ns, self._band, UNKNOWN_BAND)
        heard = self._edges.searchsorted(arrivals.rows[:, 0], "right")
        if arrivals.unrecorded is not None:
            heard[arrivals.unrecorded] = 0
        bands = np.concatenate(([self._band], heard))
        deadlines_ns = np.concatenate(([self._deadline_ns], arrivals.deadline_ns))
        self._band = bands.item(-1)
        self._deadline_ns = deadlines_ns.item(-1)
        latest = arrivals.t_ns.searchsorted(ticks_ns, "right")
        at_ticks: Ints = np.where(ticks_ns < deadlines_ns[latest], bands[latest], UNKNOWN_BAND)
        return at_ticks
