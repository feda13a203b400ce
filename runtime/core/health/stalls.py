"""Stalls of the host, which are no sensor's fault."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from limphome.runtime.common.types import SECOND, Ints
from limphome.runtime.core.health.rate import LEAVE_FACTOR
from limphome.runtime.core.health.states import State
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.feeds import Sensor


def backdate_stalled_rows(
    sensor: Sensor, arrivals: SensorRows, stalls_ns: Sequence[tuple[int, int]]
) -> tuple[SensorRows, Ints]:
    """Return the arrivals, and the time from which each row's age counts.

    What waited during a stall of the host is stamped with the stall's end. If that is too few rows
    to fill the stall, the sensor stopped or a buffer overflowed, and they may be as old as the
    stall. Then they are no sign of life, and age from its start.
    """
    made_ns = arrivals.row_ns
    for start_ns, end_ns in stalls_ns:
        waited = arrivals.row_ns == end_ns
        vouched_ns = waited.sum() * LEAVE_FACTOR / sensor.rate_hz * SECOND + sensor.timeouts_ns[0]
        if waited.any() and vouched_ns < end_ns - start_ns:
            made_ns = np.where(waited, start_ns, made_ns)
            arrivals = replace(
                arrivals,
                deadline_ns=np.where(arrivals.t_ns == end_ns, end_ns, arrivals.deadline_ns),
            )
    return arrivals, made_ns


def drop_stall_transitions(
    before: State, at_ns: Ints, states: Ints, stalls_ns: Sequence[tuple[int, int]]
) -> tuple[Ints, Ints]:
    """Drop the changes of state that only a stall of the host caused.

    Those are the ones within a stall that the sensor leaves present, or in the state in which it
    entered: its data was only waiting to be read.
    """
    kept = np.ones(len(at_ns), bool)
    held = np.concatenate(([before], states))
    for span_ns in stalls_ns:
        first, last = at_ns.searchsorted(span_ns, "right")
        if first < last and held[last] in (held[first], State.PRESENT):
            kept[first:last] = False
            kept[last - 1] = held[last] != held[first]
    return at_ns[kept], states[kept]
