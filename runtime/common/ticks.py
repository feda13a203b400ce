"""When the timer ticks: tick `k`, from 1 on, is due `k / tick_hz` seconds after the start."""

from dataclasses import dataclass

import numpy as np

from limphome.runtime.blocks import Block
from limphome.runtime.common.types import SECOND, Ints


@dataclass(slots=True)
class Tick:
    """One block of a live run."""

    number: int | None  # None for a block that ends between two ticks
    skipped: int  # ticks that came due while the host or the model was busy, and were passed over
    block: Block
    last: bool = False


def due_ns(tick: int, tick_hz: float) -> int:
    return round(tick * (SECOND / tick_hz))


def last_due(elapsed_ns: int, tick_hz: float) -> int:
    """Return the number of the latest tick that is due by this time, or 0."""
    tick = round(elapsed_ns * tick_hz / SECOND)
    return max(0, tick - (due_ns(tick, tick_hz) > elapsed_ns))


def ticks_between(after_ns: int, until_ns: int, start_ns: int, tick_hz: float) -> Ints:
    ticks = (
        np.arange(last_due(after_ns - start_ns, tick_hz), last_due(until_ns - start_ns, tick_hz))
        + 1
    )
    times: Ints = start_ns + np.rint(ticks * (SECOND / tick_hz)).astype(np.int64)
    return times
