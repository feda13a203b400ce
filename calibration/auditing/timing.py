"""Whether the ticks came on time, as the recordings of live runs have it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.recording.reader import Stretch
from limphome.runtime.units import SECOND, Floats


@dataclass(frozen=True)
class Timing:
    ticks: int
    missed_ticks: int
    stalls: int
    longest_stall_s: float
    latency_ms: dict[str, float]  # median, p99 and max; empty if no model ran
    hottest_c: float | None
    throttled_share: float | None  # of the times that the host was asked


class TimingWatch:
    def __init__(self) -> None:
        self._ticks = self._missed = 0
        self._hottest_c: list[float] = []
        self._throttled: list[bool] = []
        self._latencies_ms: list[Floats] = [np.empty(0, np.float32)]

    def add(self, stretch: Stretch) -> None:
        self._ticks += sum(tick.tick is not None for tick in stretch.ticks)
        self._missed += sum(tick.skipped for tick in stretch.ticks)
        hosts = stretch.host_states()
        self._hottest_c += sorted(each.temperature_c for each in hosts if each.temperature_c is not None)[-1:]
        self._throttled += [each.throttled for each in hosts if each.throttled is not None]
        found = [each.latency_ms for each in stretch.predictions() if each.latency_ms is not None]
        self._latencies_ms.append(np.array(found, np.float32))

    def timing(self, stalls_ns: Sequence[tuple[int, int]]) -> Timing | None:
        if not self._ticks:
            return None
        latency_ms = {}
        if len(found := np.concatenate(self._latencies_ms)):
            shares = {"median": 0.5, "p99": 0.99, "max": 1}
            latency_ms = {name: round(float(np.quantile(found, share)), 3) for name, share in shares.items()}
        longest_s = max((end - start for start, end in stalls_ns), default=0) / SECOND
        host = max(self._hottest_c, default=None), float(np.mean(self._throttled)) if self._throttled else None
        return Timing(self._ticks, self._missed, len(stalls_ns), longest_s, latency_ms, *host)
