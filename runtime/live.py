"""Live runs: the links, the core and the recorder, with a model (`run`) or without (`record`)."""

import contextlib
import logging
import platform
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from limphome.runtime.backends import open_for_run
from limphome.runtime.backends.fallback import Fallback
from limphome.runtime.bundle import Bundle, as_bundle
from limphome.runtime.core import Core, Step
from limphome.runtime.errors import InputError
from limphome.runtime.files import require_unused
from limphome.runtime.links import Links
from limphome.runtime.links.push_port import Inlet
from limphome.runtime.predictor import Prediction, Predictor
from limphome.runtime.recording.records import RECORDING_VERSION, Event, Header, ModelFacts, events_of
from limphome.runtime.recording.writer import Recorder
from limphome.runtime.rig import CanLink, PushLink, Rig
from limphome.runtime.rig_file import as_rig
from limphome.runtime.scoreboard import Scoreboard
from limphome.runtime.timer import Tick, Timer
from limphome.runtime.units import FOREVER, MILLISECOND, SECOND, PathLike, to_ns

log = logging.getLogger(__name__)

EVENT_LINES = {
    "sensor": (logging.INFO, "{name}: {detail}"),
    "link_up": (logging.INFO, "link {name} is up"),
    "link_down": (logging.WARNING, "link {name} is down, and will be tried again: {detail}"),
    "dropped": (logging.WARNING, "link {name}: the kernel dropped {detail} frames"),
    "backend": (logging.ERROR, "{detail} The run goes on with {name}."),
}


@dataclass
class RunSummary:
    duration_s: float = 0.0
    ticks: int = 0
    answered: int = 0
    skipped: int = 0  # ticks that came due during a stall of the host
    stalls: int = 0

    def add(self, tick: Tick, predictions: list[Prediction]) -> None:
        self.duration_s = tick.block.until_ns / SECOND
        self.ticks += len(tick.block.ticks_ns)
        self.answered += sum(prediction.label is not None for prediction in predictions)
        self.skipped += tick.skipped
        self.stalls += len(tick.block.stalls_ns)


def run(
    bundle: Bundle | PathLike,
    out: PathLike,
    *,
    rig: Rig | PathLike | None = None,
    duration_s: float | None = None,
    backend: str = "auto",
    group: str | None = None,
    on_prediction: Callable[[Prediction], object] | None = None,
    stop: threading.Event | None = None,
    inlet: Inlet | None = None,
) -> RunSummary:
    """Answer at every tick and record to the new folder `out`, for `duration_s` or until `stop` is set.

    `rig` may differ from the bundle's in ports and timeouts. `on_prediction` is called on the tick's thread.
    """
    session = _Session(require_unused(out), duration_ns(duration_s), group, stop, inlet)
    bundle = as_bundle(bundle)
    live_rig = bundle.fitting(rig)
    with open_for_run(bundle, backend) as opened:
        return session.go(live_rig, _Model(live_rig, opened), on_prediction)


def record(
    rig: Rig | PathLike,
    out: PathLike,
    *,
    duration_s: float | None = None,
    group: str | None = None,
    stop: threading.Event | None = None,
    inlet: Inlet | None = None,
) -> RunSummary:
    """Record the rig's links to the new folder `out`, with no model."""
    return _Session(require_unused(out), duration_ns(duration_s), group, stop, inlet).go(as_rig(rig))


def duration_ns(duration_s: float | None) -> int:
    if duration_s is None:
        return FOREVER
    if not 0 < duration_s < FOREVER / SECOND:
        raise InputError(f"The duration must be a number of seconds above 0, not {duration_s}.")
    return to_ns(duration_s)


class _Model:
    def __init__(self, rig: Rig, backend: Fallback) -> None:
        bundle = backend.bundle
        self.facts = ModelFacts(bundle.graphs_hash, backend.name, backend.description, bundle.calibration)
        self._backend = backend
        self._predictor = Predictor(rig, backend, bundle.calibration)

    def predict(self, step: Step, timer: Timer) -> tuple[list[Prediction], list[Event]]:
        predictions = self._predictor.predict(step)
        for prediction in predictions:
            prediction.latency_ms = round((timer.now_ns() - step.block.until_ns) / MILLISECOND, 3)
        failure = self._backend.take_failure()
        return predictions, [
            Event(step.block.until_ns, "backend", self._backend.description, failure)
        ] if failure else []


@dataclass(frozen=True)
class _Session:
    out: Path
    end_ns: int
    group: str | None
    stop: threading.Event | None
    inlet: Inlet | None

    def go(
        self, rig: Rig, model: _Model | None = None, on_prediction: Callable[[Prediction], object] | None = None
    ) -> RunSummary:
        core, summary, scoreboard = Core(rig), RunSummary(), Scoreboard()
        buses = [name for name, link in rig.links.items() if isinstance(link, CanLink)]
        with contextlib.closing(Links(rig.links, self._inlet_for(rig))) as links:
            timer = Timer(rig.tick_hz)
            started, facts = datetime.now().astimezone().isoformat(), model.facts if model else None
            header = Header(RECORDING_VERSION, platform.node(), started, timer.start_monotonic_ns, self.group, facts)
            with contextlib.closing(Recorder(self.out, rig, header)) as recorder:
                log.info("Recording to %s at %g ticks a second.", self.out, rig.tick_hz)
                for tick in timer.ticks(links, self.end_ns, self.stop or threading.Event()):
                    step = core.step(tick.block)
                    predictions, events = model.predict(step, timer) if model else ([], [])
                    events += events_of(step, buses)
                    recorder.add(tick, events, predictions)
                    summary.add(tick, predictions)
                    if on_prediction and predictions:
                        on_prediction(predictions[0])
                    _show(tick, events)
                    scoreboard.add(predictions)
        scoreboard.show()
        return summary

    def _inlet_for(self, rig: Rig) -> Inlet:
        own = Inlet(rig)
        if self.inlet is None:
            for link in rig.links.values():
                if isinstance(link, PushLink) and not link.source:
                    log.warning("Nothing feeds the push link %s: the rig names no source for it.", link.name)
        elif self.inlet.arrays != own.arrays:
            raise InputError("The inlet was made for a rig with other push links.")
        return self.inlet or own


def _show(tick: Tick, events: list[Event]) -> None:
    for event in events:
        if event.kind in EVENT_LINES and (event.t_ns or event.kind != "link_up"):
            level, line = EVENT_LINES[event.kind]
            log.log(level, "%8.3f s  %s", event.t_ns / SECOND, line.format(name=event.name, detail=event.detail))
    if tick.skipped:
        log.warning("%8.3f s  the host stalled, and %d ticks were skipped", tick.block.until_ns / SECOND, tick.skipped)
