"""What a run does with each block: decide, answer, and hand the rest to other threads."""

import contextlib
import os
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import msgspec

from limphome.runtime.common.files import printable
from limphome.runtime.common.ticks import Tick
from limphome.runtime.common.types import MILLISECOND, SECOND
from limphome.runtime.core.pipeline import Core, Step
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.inference.predictor import Prediction, Predictor
from limphome.runtime.live.consumer_queue import ConsumerQueue
from limphome.runtime.live.host import HostWatch
from limphome.runtime.live.monitor import Monitor, RunSummary, Status
from limphome.runtime.live.sinks.can import encode_output
from limphome.runtime.live.sinks.log import Journal
from limphome.runtime.live.status_socket import StatusServer
from limphome.runtime.recording import records
from limphome.runtime.recording.records import Event, HostState, encode_prediction, events_of
from limphome.runtime.recording.writer import Recorder
from limphome.runtime.rig.spec import CanLink, Rig
from limphome.runtime.subsets import subset_of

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
        consumers: dict[str, tuple[Callable[[Any], object] | None, int]] = {
            "on_prediction": (
                hooks.on_prediction,
                max(MIN_WAITING, round(CONSUMER_LAG_S * rig.tick_hz)),
            ),
            "on_status": (hooks.on_status, 1),
            "the watch on the host": (HostWatch.look, 1),
        }
        self._outlets = {
            name: self.enter_context(contextlib.closing(ConsumerQueue(name, consume, room)))
            for name, (consume, room) in consumers.items()
            if consume
        }
        self._status_due_ns = self._host_due_ns = 0
        self._recorded_host = self._host.state
        self._told = set[str]()

    def _note_failure(self, t_ns: int, problem: str) -> None:
        self._failures.append(Event(t_ns, "problem", detail=problem))

    def add(self, tick: Tick) -> None:
        t_ns = tick.block.until_ns
        step = self._core.step(tick.block)
        events = self._failures
        self._failures = []
        messages = []
        prediction = None if tick.number is None else self._answer(step, events)
        if prediction:
            messages.append((records.PREDICTIONS_TOPIC, encode_prediction(prediction)))
        events += events_of(step, self._buses)
        self._monitor.add(tick, step, prediction)
        if step.changes or t_ns >= self._status_due_ns or tick.last:
            messages += self._report(t_ns, events)
        self._journal.add(tick, events, prediction)
        self._recorder.add(tick, events, messages)
        if prediction and self._hooks.on_prediction:
            self._outlets["on_prediction"].put(copy(prediction))
        if self._hooks.heartbeat and tick.number is not None:
            self._hooks.heartbeat()

    def _answer(self, step: Step, events: list[Event]) -> Prediction | None:
        model = self._model
        if not model or not self._predictor:
            return None
        (prediction,) = self._predictor.predict(step)
        t_ns = step.block.until_ns
        prediction.latency_ms = round((model.now_ns() - t_ns) / MILLISECOND, 3)
        output = self._rig.output
        if output:
            frame = encode_output(self._rig, prediction, self.summary.ticks)
            self.summary.unsent += not model.send(output.link, output.frame_id, frame)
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
        if self._hooks.on_status:
            self._outlets["on_status"].put(status)
        if t_ns >= self._host_due_ns:
            self._host_due_ns = t_ns + HOST_NS
            self._outlets["the watch on the host"].put(self._host)
        messages = [(records.HEALTH_TOPIC, msgspec.json.encode(status.sensors))]
        if status.host is not self._recorded_host and status.host != HostState():
            self._recorded_host = status.host
            messages.append((records.HOST_TOPIC, msgspec.json.encode(status.host)))
        return messages

    def _problems(self) -> list[str]:
        found = [
            f"{name} has failed: {outlet.failure!r}."
            for name, outlet in self._outlets.items()
            if outlet.failure
        ]
        if self._hooks.on_prediction and self._outlets["on_prediction"].lost:
            found.append("The consumer of the predictions is too slow, and loses the oldest.")
        if self._rig.output and self.summary.unsent:
            found.append(
                f"Link {self._rig.output.link} has not taken every prediction: it is down, or its "
                "queue is full."
            )
        return found

    def _status(self, t_ns: int) -> Status:
        monitor = self._monitor
        backend = self._model.backend if self._model else None
        path = None
        if backend and monitor.prediction and monitor.prediction.label is not None:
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
        self.summary.undelivered = (
            self._outlets["on_prediction"].lost if self._hooks.on_prediction else 0
        )
        if self._recorder.problem:
            raise CheckError(
                f"The recording {self._recorder.folder} is incomplete: {self._recorder.problem}."
            )
        for name, outlet in self._outlets.items():
            if outlet.failure:
                raise CheckError(
                    f"During the run, {name} failed: {outlet.failure!r}."
                ) from outlet.failure
        return self.summary
