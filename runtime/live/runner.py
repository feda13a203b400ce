"""Live runs: the links, the core and the recorder, with a model (`run`) or without (`record`)."""

import atexit
import contextlib
import gc
import logging
import platform
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from limphome.runtime.common.files import printable
from limphome.runtime.common.types import FOREVER, SECOND, PathLike, to_ns
from limphome.runtime.errors import InputError, cause_of
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.inference.backends.selection import open_for_run
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.links.push_port import Inlet
from limphome.runtime.links.supervisor import Links, check_links
from limphome.runtime.live.monitor import RunSummary, Status
from limphome.runtime.live.session import Hooks, Model, Session
from limphome.runtime.live.sinks.can import dbc_of
from limphome.runtime.live.timer import Timer
from limphome.runtime.recording.records import RECORDING_VERSION, Header, ModelFacts
from limphome.runtime.recording.storage import DISK_FAULTS, FolderLock, Storage
from limphome.runtime.recording.writer import Recorder
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import PushLink, Rig

__all__ = ["RunSummary", "duration_ns", "output_dbc", "record", "run", "stream"]

log = logging.getLogger(__name__)

# A run with no link by then is refused, unless its drives are numbered, as a service's are.
NO_LINK_NS = 5 * SECOND
SWITCH_S = 0.0002  # how long a busy thread may keep the tick's waiting, each time


def run(
    bundle: Bundle | PathLike,
    out: Storage | PathLike,
    *,
    rig: Rig | PathLike | None = None,
    duration_s: float | None = None,
    backend: str = "auto",
    group: str | None = None,
    on_prediction: Callable[[Prediction], object] | None = None,
    on_status: Callable[[Status], object] | None = None,
    on_ready: Callable[[], object] | None = None,
    heartbeat: Callable[[], object] | None = None,
    stop: threading.Event | None = None,
    inlet: Inlet | None = None,
) -> RunSummary:
    """Answer at every tick and record to a new folder, for `duration_s` or until `stop` is set.

    `rig` may differ from the bundle's in ports and timeouts. `on_ready` is called once the engines
    are built, and `heartbeat` after each tick. Only those two are called on the tick's thread.
    """
    plan = _Plan(
        _storage(out),
        duration_ns(duration_s),
        group,
        stop,
        inlet,
        Hooks(on_prediction, on_status, heartbeat),
    )
    bundle = as_bundle(bundle)
    live_rig = bundle.rig_for_run(rig)
    check_links(live_rig)  # before engines are built, which can take long
    with open_for_run(bundle, backend) as opened:
        if on_ready:
            on_ready()
        return plan.go(live_rig, opened)


def stream(
    bundle: Bundle | PathLike, out: Storage | PathLike, **options: Any
) -> Iterator[Prediction]:
    """Yield the predictions of a `run`, which goes on in a thread until the iterator is closed."""
    stop = options.pop("stop", None) or threading.Event()
    handed: queue.SimpleQueue[Prediction | None] = queue.SimpleQueue()
    asked = threading.Semaphore(0)
    failures = list[BaseException]()

    def hand(prediction: Prediction) -> None:
        handed.put(prediction)
        asked.acquire()

    def work() -> None:
        try:
            run(bundle, out, on_prediction=hand, stop=stop, **options)
        except BaseException as error:
            failures.append(error)
        handed.put(None)

    def end() -> None:
        stop.set()
        asked.release(2**16)
        thread.join()

    # A program that ends with the iterator still open must neither wait for the run nor cut its
    # recording short.
    thread = threading.Thread(target=work, name="limphome-run", daemon=True)
    thread.start()
    atexit.register(end)
    try:
        while prediction := handed.get():
            yield prediction
            asked.release()
    finally:
        end()
        atexit.unregister(end)
        if failures:
            raise failures[0]


def record(
    rig: Rig | PathLike,
    out: Storage | PathLike,
    *,
    duration_s: float | None = None,
    group: str | None = None,
    on_status: Callable[[Status], object] | None = None,
    stop: threading.Event | None = None,
    inlet: Inlet | None = None,
) -> RunSummary:
    """Record the rig's links to the new folder `out`, with no model."""
    return _Plan(
        _storage(out), duration_ns(duration_s), group, stop, inlet, Hooks(None, on_status)
    ).go(as_rig(rig))


def output_dbc(rig: Rig | PathLike) -> str:
    """Return the DBC of the CAN message that carries the predictions."""
    rig = as_rig(rig)
    output = rig.output
    if output is None:
        raise InputError(
            "This rig sends no predictions. Give it an [output] table, with a link and an id."
        )
    return dbc_of(rig, output.frame_id)


def duration_ns(duration_s: float | None) -> int:
    if duration_s is None:
        return FOREVER
    if not 0 < duration_s < FOREVER / SECOND:
        raise InputError(f"The duration must be a number of seconds above 0, not {duration_s}.")
    return to_ns(duration_s)


def _storage(out: Storage | PathLike) -> Storage:
    return out if isinstance(out, Storage) else Storage(out)


@contextlib.contextmanager
def _prompt_ticks() -> Iterator[None]:
    """Keep other threads and full garbage collections from holding up a tick."""
    with contextlib.ExitStack() as stack:
        if sys.getswitchinterval() > 2 * SWITCH_S:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_S)
        if not gc.get_freeze_count():
            stack.callback(gc.unfreeze)
            gc.freeze()
        yield


@dataclass(frozen=True)
class _Plan:
    storage: Storage
    end_ns: int
    group: str | None
    stop: threading.Event | None
    inlet: Inlet | None
    hooks: Hooks

    def go(self, rig: Rig, backend: Fallback | None = None) -> RunSummary:
        with contextlib.ExitStack() as stack:
            links = Links(rig, self._inlet_for(rig), unattended=self.storage.numbered)
            stack.callback(links.close)
            lock = self._lock_folder(needed=backend is None)
            timer = Timer(rig.tick_hz)
            recorder = Recorder(self.storage, lock, rig, self._header(timer, backend))
            stack.callback(lambda: recorder.close(discard=links.unopened is not None))
            model = Model(backend, timer.now_ns, links.send) if backend else None
            session = stack.enter_context(Session(rig, recorder, model, self.hooks))
            log.info("Recording to %s at %g ticks a second.", recorder.folder, rig.tick_hz)
            stack.enter_context(_prompt_ticks())
            for tick in timer.ticks(links, self.end_ns, self.stop or threading.Event()):
                session.add(tick)
                if links.unopened and (
                    tick.last or (tick.block.until_ns > NO_LINK_NS and not self.storage.numbered)
                ):
                    raise InputError(links.unopened)
        return session.result()

    def _lock_folder(self, *, needed: bool) -> FolderLock | None:
        """A model goes on answering with a disk that is full or read-only."""
        try:
            return FolderLock(self.storage)
        except OSError as error:
            if needed or error.errno not in DISK_FAULTS:
                raise InputError(
                    f"Cannot record to {self.storage.folder}: {cause_of(error)}."
                ) from error
            return None

    def _header(self, timer: Timer, backend: Fallback | None) -> Header:
        started = datetime.now().astimezone().isoformat()
        facts = None
        if backend:
            facts = ModelFacts(
                backend.bundle.graphs_hash,
                backend.name,
                backend.description,
                backend.bundle.calibration,
            )
        group = self.group and printable(self.group)
        return Header(
            RECORDING_VERSION, platform.node(), started, timer.start_monotonic_ns, group, facts
        )

    def _inlet_for(self, rig: Rig) -> Inlet:
        own = Inlet(rig)
        if self.inlet is None:
            for link in rig.links.values():
                if isinstance(link, PushLink) and not link.source:
                    log.warning(
                        "Nothing feeds the push link %s: the rig names no source for it.", link.name
                    )
        elif self.inlet.arrays != own.arrays:
            raise InputError("The inlet was made for a rig with other push links.")
        return self.inlet or own
