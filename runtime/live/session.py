"""What a run does with each block: decide, answer, and hand the rest to other threads."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from limphome.runtime.common.files import printable
from limphome.runtime.common.ticks import Tick
from limphome.runtime.common.types import MILLISECOND, SECOND
from limphome.runtime.core.pipeline import Core, Step
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.inference.predictor import Predictor
from limphome.runtime.live.consumer_queue import ConsumerQueue
from limphome.runtime.live.host import HostWatch
from limphome.runtime.live.journal import Journal
from limphome.runtime.live.monitor import Monitor, RunSummary, Status
from limphome.runtime.live.sinks.base import Sink
from limphome.runtime.live.sinks.callback import CallbackSink
from limphome.runtime.live.sinks.can import CanSink
from limphome.runtime.live.status_socket import StatusServer
from limphome.runtime.recording import records
from limphome.runtime.recording.records import Event, HostState, events_of
from limphome.runtime.recording.writer import Recorder
from limphome.runtime.rig.spec import CanLink, Rig
from limphome.runtime.subsets import subset_of

T = TypeVar("T")

STATUS_NS = 200 * MILLISECOND
HOST_NS = 5 * SECOND
CONSUMER_LAG_S = 5  # a consumer further behind than this loses the oldest predictions
MIN_WAITING = 10


@dataclass(frozen=True)
class Hooks:
    on_prediction: Callable[[Prediction], object] | None = None
    on_status: Callable[[Status], object] | None = None
    heartbeat: Callable[[], object] | None = None


@dataclass(frozen=True)
class Model:
    """A model, with the clock that times it and the way onto the vehicle's bus."""

    backend: Fallback
    now_ns: Callable[[], int]
    send: Callable[[str, int, bytes], bool]


class Session(contextlib.ExitStack):
    def __init__(self, rig: Rig, recorder: Recorder, model: Model | None, hooks: Hooks) -> None:
        super().__init__()
        self._rig = rig
        self._recorder = recorder
        self._model = model
        self._hooks = hooks
        self._failures: list[Event] = []  # of plug-in protocols, in the block at hand
        self._core = Core(rig, report=self._note_failure)
        self._buses = [name for name, link in rig.links.items() if isinstance(link, CanLink)]
        self._predictor = (
            Predictor(rig, model.backend, model.backend.bundle.calibration) if model else None
        )
        self.summary = RunSummary(recorder.folder)
        self._monitor = Monitor(rig, self.summary)
        self._host = HostWatch()
        self._journal = self.enter_context(contextlib.closing(Journal()))
        self._server = self.enter_context(contextlib.closing(StatusServer()))
        self._queues: list[ConsumerQueue[Any]] = []
        self._sinks = self._open_sinks()
        self._status_queue = self._queue("on_status", hooks.on_status) if hooks.on_status else None
        self._host_queue = self._queue("the watch on the host", HostWatch.look)
        self._status_due_ns = self._host_due_ns = 0
        self._recorded_host = self._host.state
        self._told = set[str]()

    def _queue(self, name: str, consume: Callable[[T], object], room: int = 1) -> ConsumerQueue[T]:
        queue = self.enter_context(contextlib.closing(ConsumerQueue(name, consume, room)))
        self._queues.append(queue)
        return queue

    def _open_sinks(self) -> list[Sink]:
        """The vehicle's bus comes first, since each sink delays those after it."""
        sinks: list[Sink] = []
        if self._model and self._rig.output:
            sinks.append(CanSink(self._rig, self._rig.output, self._model.send))
        if self._hooks.on_prediction:
            room = max(MIN_WAITING, round(CONSUMER_LAG_S * self._rig.tick_hz))
            queue = self._queue("on_prediction", self._hooks.on_prediction, room)
            sinks.append(CallbackSink(queue))
        return sinks

    def _note_failure(self, t_ns: int, problem: str) -> None:
        self._failures.append(Event(t_ns, "problem", detail=problem))

    def add(self, tick: Tick) -> None:
        t_ns = tick.block.until_ns
        step = self._core.step(tick.block)
        events = self._failures
        self._failures = []
        messages = []
        prediction = None if tick.number is None else self._answer(step, events)
        events += events_of(step, self._buses)
        self._monitor.add(tick, step, prediction)
        if step.changes or t_ns >= self._status_due_ns or tick.last:
            messages += self._report(t_ns, events)
        self._journal.add(tick, events, prediction)
        self._recorder.add(tick, events, messages, prediction)
        if self._hooks.heartbeat and tick.number is not None:
            self._hooks.heartbeat()

    def _answer(self, step: Step, events: list[Event]) -> Prediction | None:
        model = self._model
        if not model or not self._predictor:
            return None
        (prediction,) = self._predictor.predict(step)
        t_ns = step.block.until_ns
        prediction.latency_ms = round((model.now_ns() - t_ns) / MILLISECOND, 3)
        for sink in self._sinks:
            sink.put(prediction)
        failure = model.backend.take_failure()
        if failure:
            events.append(Event(t_ns, "backend", model.backend.description, failure))
        return prediction

    def _report(self, t_ns: int, events: list[Event]) -> list[tuple[str, bytes]]:
        self._status_due_ns = t_ns + STATUS_NS
        for problem in sorted(set(self._problems()) - self._told):
            self._told.add(problem)
            events.append(Event(t_ns, "problem", detail=problem))
        events += self._recorder.notices(t_ns)
        status = self._status(t_ns)
        self._server.publish(status)
        self._journal.add_status(status)
        if self._status_queue:
            self._status_queue.put(status)
        if t_ns >= self._host_due_ns:
            self._host_due_ns = t_ns + HOST_NS
            self._host_queue.put(self._host)
        messages = [(records.HEALTH_TOPIC, msgspec.json.encode(status.sensors))]
        if status.host is not self._recorded_host and status.host != HostState():
            self._recorded_host = status.host
            messages.append((records.HOST_TOPIC, msgspec.json.encode(status.host)))
        return messages

    def _problems(self) -> list[str]:
        failed = [queue for queue in self._queues if queue.failure]
        problems = [f"{queue.name} has failed: {queue.failure!r}." for queue in failed]
        return problems + [problem for sink in self._sinks for problem in sink.problems()]

    def _status(self, t_ns: int) -> Status:
        monitor = self._monitor
        backend = self._model.backend if self._model else None
        path = None
        if backend and monitor.prediction and monitor.prediction.answered:
            graph = backend.bundle.path_for(
                subset_of(monitor.prediction.present, self._rig.sensor_names)
            ).graph
            path = graph.removeprefix("graphs/").removesuffix(".onnx")
        return Status(
            os.getpid(),
            t_ns / SECOND,
            printable(self._recorder.folder),
            backend.description if backend else None,
            monitor.health(t_ns),
            monitor.links_down,
            path,
            monitor.prediction,
            monitor.latency_ms(),
            self.summary.ticks,
            self.summary.skipped,
            self._recorder.state(),
            self._host.state,
        )

    def result(self) -> RunSummary:
        """Call this once all is closed.

        Raises CheckError if the recording has a gap, or a thread has failed.
        """
        self.summary.folder = self._recorder.folder
        for sink in self._sinks:
            sink.count_losses(self.summary)
        if self._recorder.problem:
            raise CheckError(
                f"The recording {self._recorder.folder} is incomplete: {self._recorder.problem}."
            )
        for queue in self._queues:
            if queue.failure:
                problem = f"During the run, {queue.name} failed: {queue.failure!r}."
                raise CheckError(problem) from queue.failure
        return self.summary
