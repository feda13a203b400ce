"""How a run stands: what the live view, the log and `limphome status` show."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

from limphome.runtime.common.ticks import Tick
from limphome.runtime.common.types import SECOND
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.recording.records import HostState, SensorHealth
from limphome.runtime.recording.writer import DiskState
from limphome.runtime.rig.spec import Rig

RATE_SPAN_S = 2.0  # or ten of the slowest sensor's periods
RECENT_TICKS = 200


@dataclass
class RunSummary:
    folder: Path
    duration_s: float = 0.0
    ticks: int = 0
    answered: int = 0
    skipped: int = 0  # ticks that came due while the host or the model was busy
    stalls: int = 0
    undelivered: int = 0  # predictions that a slow consumer lost
    unsent: int = 0  # predictions that the CAN link would not take


@dataclass(frozen=True)
class Status:
    pid: int
    t: float
    drive: str
    backend: str | None
    sensors: dict[str, SensorHealth]
    links_down: dict[str, str]  # each with why
    path: str | None  # the graph that gave the prediction
    prediction: Prediction | None
    latency_ms: dict[str, float]  # median and max, of the recent ticks
    ticks: int
    skipped: int
    disk: DiskState
    host: HostState
    age_s: float = 0.0  # of all this, when `status` asked for it


class Monitor:
    """Keeps count, at little cost to the tick."""

    def __init__(self, rig: Rig, summary: RunSummary) -> None:
        self._rig = rig
        self._summary = summary
        self._states = dict.fromkeys(rig.sensor_names, State.STARTING)
        self._rows = [0] * len(rig.sensors)
        self._newest_ns: list[int | None] = [None] * len(rig.sensors)
        self._span_ns = SECOND * max(
            RATE_SPAN_S, 10 / min(sensor.rate_hz for sensor in rig.sensors)
        )
        self._counts = deque([(0, list(self._rows))])
        self._latencies_ms: deque[float] = deque(maxlen=RECENT_TICKS)
        self.links_down: dict[str, str] = {}
        self.prediction: Prediction | None = None

    def add(self, tick: Tick, step: Step, prediction: Prediction | None) -> None:
        summary = self._summary
        summary.duration_s = tick.block.until_ns / SECOND
        summary.ticks += tick.number is not None
        summary.skipped += tick.skipped
        summary.stalls += len(tick.block.stalls_ns)
        for index, arrivals in enumerate(step.arrivals):
            count = len(arrivals.row_ns)
            if count:
                self._rows[index] += count
                self._newest_ns[index] = arrivals.row_ns.item(-1)
        for change in step.changes:
            self._states[change.sensor] = change.state
        for event in tick.block.link_events:
            self.links_down = {
                link: why for link, why in self.links_down.items() if link != event.link
            }
            self.links_down |= {} if event.up else {event.link: event.detail}
        if prediction:
            self.prediction = prediction
            summary.answered += prediction.answered
            self._latencies_ms.append(prediction.latency_ms or 0.0)

    def health(self, t_ns: int) -> dict[str, SensorHealth]:
        while len(self._counts) > 1 and t_ns - self._counts[1][0] >= self._span_ns:
            self._counts.popleft()
        then_ns, then = self._counts[0]
        self._counts.append((t_ns, list(self._rows)))
        sensors = zip(self._states.items(), self._rows, then, self._newest_ns, strict=True)
        return {
            name: SensorHealth(
                state == State.PRESENT,
                state.word,
                round((rows - before) * SECOND / max(1, t_ns - then_ns), 2),
                None if newest_ns is None else round((t_ns - newest_ns) / SECOND, 3),
            )
            for (name, state), rows, before, newest_ns in sensors
        }

    def latency_ms(self) -> dict[str, float]:
        ranked = sorted(self._latencies_ms)
        return {"median": ranked[len(ranked) // 2], "max": ranked[-1]} if ranked else {}
