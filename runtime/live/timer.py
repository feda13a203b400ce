"""The live timer: reads the links as data comes, and hands the core one block at each tick.

One thread does both, and drains every link before each tick. So after a stall of the host, the data
that was waiting is seen before any sensor is judged.
"""

import threading
import time
from collections.abc import Iterator

import numpy as np

from limphome.runtime.blocks import Block
from limphome.runtime.common.ticks import Tick, due_ns, last_due
from limphome.runtime.common.types import MILLISECOND, NO_TIMES, SECOND
from limphome.runtime.links.supervisor import Links

# The longest sleep, for links with nothing to wait on and to bound a stall's start.
POLL_NS = 10 * MILLISECOND
STALL_NS = 20 * MILLISECOND  # links unread for longer than this are a stall
# A tick this late keeps its due time; a later one takes the true time.
ON_TIME_NS = 10 * MILLISECOND
# Between slow ticks, data is handed over this often, so that it reaches the disk.
HANDOVER_NS = 200 * MILLISECOND
QUICK_READ_NS = 5 * MILLISECOND
MAX_READS = 3


class Timer:
    def __init__(self, tick_hz: float) -> None:
        self._tick_hz = tick_hz
        self.start_monotonic_ns = time.monotonic_ns()

    def now_ns(self) -> int:
        return time.monotonic_ns() - self.start_monotonic_ns

    def ticks(self, links: Links, end_ns: int, stop: threading.Event) -> Iterator[Tick]:
        number = 1
        read_ns = 0
        handed_ns = 0
        stalls: list[tuple[int, int]] = []
        while True:
            next_ns = due_ns(number, self._tick_hz)
            links.wait(max(0, min(POLL_NS, next_ns - self.now_ns())) / SECOND)
            now_ns = self._drain(links)
            last_read_ns = read_ns
            read_ns = now_ns
            due = last_due(min(now_ns, end_ns), self._tick_hz)
            ticking = due >= number
            if ticking and now_ns - due_ns(due, self._tick_hz) <= ON_TIME_NS:
                now_ns = due_ns(due, self._tick_hz)
            if now_ns - last_read_ns > STALL_NS:
                stalls.append((last_read_ns, now_ns))
            links.stamp(now_ns, self.start_monotonic_ns)
            ending = stop.is_set() or read_ns >= end_ns
            if ticking or ending or now_ns - handed_ns >= HANDOVER_NS:
                packets, events = links.take()
                ticks_ns = np.array([now_ns]) if ticking else NO_TIMES
                block = Block(now_ns, ticks_ns, packets, link_events=events, stalls_ns=stalls)
                yield (
                    Tick(due, due - number, block, ending)
                    if ticking
                    else Tick(None, 0, block, ending)
                )
                number = due + 1
                stalls = []
                handed_ns = now_ns
            if ending:
                return

    def _drain(self, links: Links) -> int:
        """Return a time by which all that had arrived has been read.

        A backlog, or a stall, takes a second go.
        """
        after_ns = self.now_ns()
        for _ in range(MAX_READS):
            now_ns = after_ns
            links.drain(now_ns)
            after_ns = self.now_ns()
            if after_ns - now_ns <= QUICK_READ_NS:
                break
        return now_ns
