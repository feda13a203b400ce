"""A run's log lines.

They are written on a thread of their own, since a terminal or a journal can stall too.
"""

import logging
from collections import Counter
from collections.abc import Sequence

from limphome.runtime.common.ticks import Tick
from limphome.runtime.common.types import SECOND
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.live.consumer_queue import ConsumerQueue
from limphome.runtime.live.monitor import Status
from limphome.runtime.live.scoreboard import Scoreboard
from limphome.runtime.recording.array_budget import SOME_ARRAYS
from limphome.runtime.recording.backlog import EVERYTHING
from limphome.runtime.recording.records import Event, HostState

log = logging.getLogger(__name__)

MAX_WAITING_LINES = 1000
SUMMARY_EVERY_S = 60
COUNTS_EVERY_NS = 5 * SECOND

EVENT_LINES = {
    "sensor": (logging.INFO, "{name}: {detail}"),
    "link_up": (logging.INFO, "link {name} is up"),
    "link_down": (logging.WARNING, "link {name} is down, and will be tried again: {detail}"),
    "backend": (logging.ERROR, "{detail} The run goes on with {name}."),
    "disk": (logging.ERROR, "recording {name}: {detail}. The run goes on."),
    "deleted": (logging.WARNING, "deleted the old {detail} {name}, to make room"),
    "problem": (logging.ERROR, "{detail}"),
}


def host_line(host: HostState) -> str:
    facts = [
        f"{host.temperature_c:.0f} °C" if host.temperature_c is not None else "",
        f"throttled by {', '.join(host.throttled_by)}" if host.throttled else "",
        f"power mode {host.power_mode}" if host.power_mode else "",
    ]
    return ", ".join(filter(None, facts))


def answer_texts(prediction: Prediction) -> list[str]:
    """Return each target's answer in a few words."""
    texts = []
    for target, answer in prediction.answers().items():
        text = f"no answer ({answer.no_answer})" if answer.no_answer else answer.text()
        texts.append(f"{target}: {text}" if target else text)
    return texts


class Journal:
    def __init__(self) -> None:
        self._queue = ConsumerQueue[tuple[int, str]](
            "log", lambda line: log.log(*line), MAX_WAITING_LINES
        )
        self._scoreboard = Scoreboard()
        # What may happen at every tick is added up, and told now and then.
        self._counts = Counter[str]()
        self._counts_due_ns = 0
        self._summary_due_s = float(SUMMARY_EVERY_S)
        self._host = HostState()
        self._budgets_told: set[str] = set()

    def say(self, level: int, t_ns: float, line: str) -> None:
        self._queue.put((level, f"{t_ns / SECOND:8.3f} s  {line}"))

    def add(self, tick: Tick, events: Sequence[Event], prediction: Prediction | None) -> None:
        for event in events:
            if event.kind == "dropped":
                self._counts[f"link {event.name}: the kernel dropped {{}} frames"] += int(
                    event.detail
                )
            elif event.kind == "disk" and event.name == EVERYTHING:
                self.say(logging.INFO, event.t_ns, "recording everything again")
            elif event.kind == "disk" and event.name == SOME_ARRAYS:
                self._tell_budget(event)
            elif event.kind in EVENT_LINES and (event.t_ns or event.kind != "link_up"):
                level, line = EVENT_LINES[event.kind]
                self.say(level, event.t_ns, line.format(name=event.name, detail=event.detail))
        if tick.skipped:
            self._counts["the host or the model was too slow, and {} ticks were skipped"] += (
                tick.skipped
            )
        if self._counts and (tick.block.until_ns >= self._counts_due_ns or tick.last):
            for line, count in self._counts.items():
                self.say(logging.WARNING, tick.block.until_ns, line.format(count))
            self._counts = Counter()
            self._counts_due_ns = tick.block.until_ns + COUNTS_EVERY_NS
        if prediction:
            self._scoreboard.add(prediction)

    def _tell_budget(self, event: Event) -> None:
        """A budget may be spent in every minute, so it is a warning only the first time."""
        line = f"recording {event.name}: {event.detail}"
        if event.detail in self._budgets_told:
            self.say(logging.INFO, event.t_ns, line)
        else:
            self._budgets_told.add(event.detail)
            self.say(
                logging.WARNING,
                event.t_ns,
                f"{line}. To keep more of each minute, raise it in the rig.",
            )

    def add_status(self, status: Status) -> None:
        host = status.host
        before = self._host
        self._host = status.host
        if (host.throttled_by, host.power_mode) != (before.throttled_by, before.power_mode):
            self.say(
                logging.WARNING if host.throttled else logging.INFO,
                status.t * SECOND,
                f"host: {host_line(host)}",
            )
        if status.t >= self._summary_due_s:
            self._summary_due_s = status.t + SUMMARY_EVERY_S
            facts = [
                ", ".join(
                    f"{name} {sensor.state} at {sensor.rate_hz:.3g} Hz"
                    for name, sensor in status.sensors.items()
                ),
                *(answer_texts(status.prediction) if status.prediction else ()),
                f"latency {status.latency_ms['median']:.2f} ms" if status.latency_ms else "",
                f"recording {status.disk.keeps}" if status.disk.keeps != EVERYTHING else "",
                f"{status.disk.free_mb:.0f} MB free" if status.disk.free_mb is not None else "",
                host_line(host),
            ]
            self.say(logging.INFO, status.t * SECOND, "; ".join(filter(None, facts)))
            self._score()

    def _score(self) -> None:
        for table in self._scoreboard.tables():
            self._queue.put((logging.INFO, table))

    def close(self) -> None:
        self._score()
        self._queue.close()
