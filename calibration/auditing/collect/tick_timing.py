"""Whether the ticks came on time, as the recordings of live runs have it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from limphome.runtime.common.types import SECOND
from limphome.runtime.recording.reader import RecordedSpan


@dataclass(frozen=True)
class Timing:
    ticks: int
    missed_ticks: int
    stalls: int
    longest_stall_s: float
    latency_ms: dict[str, float]  # median, p99 and max; empty if no model ran
    hottest_c: float | None
    throttled_share: float | None  # of the times that the host was asked


@dataclass
class TimingWatch:
    ticks: int = 0
    missed: int = 0
    stalls_ns: list[int] = field(default_factory=list)
    latencies_us: dict[int, int] = field(default_factory=dict)  # how often each occurred
    hottest_c: list[float] = field(default_factory=list)
    throttled: list[bool] = field(default_factory=list)

    def add(self, span: RecordedSpan) -> None:
        hosts = span.host_states()
        latencies_ms = (prediction.latency_ms for prediction in span.predictions())
        latencies_us = [round(1000 * latency) for latency in latencies_ms if latency is not None]
        timing = TimingWatch(
            sum(tick.tick is not None for tick in span.ticks),
            sum(tick.skipped for tick in span.ticks),
            [event.until_ns - event.t_ns for event in span.events() if event.kind == "stall"],
            Counter(latencies_us),
            [host.temperature_c for host in hosts if host.temperature_c is not None],
            [host.throttled for host in hosts if host.throttled is not None],
        )
        self.merge(timing)

    def merge(self, other: "TimingWatch") -> None:
        self.ticks += other.ticks
        self.missed += other.missed
        self.stalls_ns += other.stalls_ns
        self.latencies_us |= {
            us: count + self.latencies_us.get(us, 0) for us, count in other.latencies_us.items()
        }
        self.hottest_c = sorted(self.hottest_c + other.hottest_c)[-1:]
        self.throttled += other.throttled

    def timing(self) -> Timing | None:
        if not self.ticks:
            return None
        latency_ms = {}
        if self.latencies_us:
            values, counts = np.array(sorted(self.latencies_us.items())).T
            ranks = np.column_stack([counts.cumsum() - counts, counts.cumsum() - 1]).ravel()
            for name, share in {"median": 0.5, "p99": 0.99, "max": 1}.items():
                latency_ms[name] = round(
                    float(np.interp(share * ranks[-1], ranks, values.repeat(2))) / 1000, 3
                )
        host = (
            max(self.hottest_c, default=None),
            float(np.mean(self.throttled)) if self.throttled else None,
        )
        longest_s = max(self.stalls_ns, default=0) / SECOND
        return Timing(self.ticks, self.missed, len(self.stalls_ns), longest_s, latency_ms, *host)
