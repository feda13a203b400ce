"""Recording a run. The tick only queues its block; a thread encodes, compresses and syncs."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from limphome.runtime.common.files import printable
from limphome.runtime.common.ticks import Tick
from limphome.runtime.common.types import MILLISECOND, SECOND
from limphome.runtime.errors import InputError, cause_of
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.recording import records
from limphome.runtime.recording.array_budget import BUDGET_KEY, SOME_ARRAYS, Budget
from limphome.runtime.recording.backlog import (
    EVERYTHING,
    KEEPS,
    NO_RAW_DATA,
    NOTHING,
    SLOW_DISK,
    Backlog,
    Entry,
)
from limphome.runtime.recording.records import Event, Header, TickRecord, encode_prediction
from limphome.runtime.recording.room import MB, RoomMaker
from limphome.runtime.recording.segment import Segment
from limphome.runtime.recording.storage import FolderLock, Storage, segment_name
from limphome.runtime.rig.spec import Rig

log = logging.getLogger(__name__)

SYNC_NS = 400 * MILLISECOND
RETRY_NS = 5 * SECOND
RAW_FLOOR = 2  # as a multiple of the free space to keep
INDEX_MB = 0.25  # about what closing a segment writes


@dataclass(frozen=True)
class DiskState:
    keeps: str  # everything, all but some arrays, no raw data or nothing
    cause: str
    free_mb: float | None
    synced_s: float  # on the drive's clock
    over_budget: tuple[str, ...] = ()  # the sensors and targets whose arrays are being left out


class _Disk:
    """The thread's side. After a fault it begins a new segment, as soon as it can."""

    def __init__(self, storage: Storage, lock: FolderLock | None, rig: Rig, header: Header) -> None:
        self._storage = storage
        self._rig = rig
        self._header = header
        self.lock = lock
        self._segment: Segment | None = None
        self._segments = self._retry_ns = self._written_ns = 0
        self._lost_to = ""  # the cause, while blocks are being left out
        self.verdict = EVERYTHING, ""
        self.free_mb: float | None = None
        self.synced_ns = 0
        self.deleted: deque[Path] = deque()
        self._room_maker = RoomMaker()
        self._headroom_mb = INDEX_MB + 2 * sum(map(len, rig.files.values())) / MB

    def save(self, backlog: Backlog, now_ns: int, *, closing: bool) -> None:
        entries = backlog.take()
        try:
            if now_ns >= self._retry_ns or closing:
                self._make_room(backlog.raw_bytes / MB, now_ns)
                self._save(entries, closing)
        except (OSError, InputError) as error:
            self.verdict = NOTHING, cause_of(error)
            self._lost_to = self.verdict[1]
            self._retry_ns = now_ns + RETRY_NS
            if self._segment:
                self._segment.abandon()
            self._segment = None
            if isinstance(error, FileNotFoundError) and self.lock:  # someone has removed the drive
                self.lock.release()
                self.lock = None
        deque(entries, maxlen=0)

    def _save(self, entries: Iterator[Entry], closing: bool) -> None:
        keeps, cause = self._room()
        if keeps != NOTHING:
            self._segment = self._segment or self._next_segment()
        for entry in entries if self._segment else ():
            # The last block is a few bytes, and tells a reader how far the gap reaches.
            if keeps != NOTHING or entry.tick.last:
                entry.tick.gap = cause or self._lost_to or entry.tick.gap
                self._lost_to = ""
                if keeps != EVERYTHING:
                    entry.drop_raw_data()
                self._write(entry)
        if self._segment:
            (self._segment.close if closing else self._segment.sync)()
        self._lost_to = cause if keeps == NOTHING else self._lost_to
        self.verdict = (keeps, cause)
        self.synced_ns = self._written_ns

    def _write(self, entry: Entry) -> None:
        assert self._segment is not None
        if self._segment.is_full(entry.tick.t_ns):
            self._segment.close()
            self._segment = self._next_segment()
        self._segment.write(entry)
        self._written_ns = entry.tick.t_ns

    def _make_room(self, coming_mb: float, now_ns: int) -> None:
        self.lock = self.lock or FolderLock(self._storage)
        if self._storage.delete_old:
            floor_mb = self._storage.min_free_mb
            goals_mb = [RAW_FLOOR * floor_mb + self._headroom_mb, floor_mb + self._headroom_mb]
            writing = self._segment.path if self._segment else None
            self.deleted += self._room_maker.make_room(
                self.lock, goals_mb, writing, coming_mb, now_ns
            )

    def _room(self) -> tuple[str, str]:
        assert self.lock is not None
        floor_mb = self._storage.min_free_mb
        self.free_mb = self.lock.free_mb()
        for keeps, limit_mb in ((NOTHING, floor_mb), (NO_RAW_DATA, RAW_FLOOR * floor_mb)):
            if self.free_mb < limit_mb:
                return keeps, f"under {limit_mb:g} MB of the disk is free"
        return EVERYTHING, ""

    def _next_segment(self) -> Segment:
        assert self.lock is not None
        while (path := self.lock.folder / segment_name(self._segments)).exists():
            # Left by a try that failed.
            self._segments += 1
        segment = Segment(path, self._rig, self._header)
        self._segments += 1
        self.lock.sync_names()
        return segment


class Recorder:
    """Nothing here but `close` waits for the disk. With no claim, it goes on trying to make one."""

    def __init__(self, storage: Storage, lock: FolderLock | None, rig: Rig, header: Header) -> None:
        self._storage = storage
        self._run = header.start_monotonic_ns
        self._budget = Budget(rig)
        self._backlog = Backlog()
        self._disk = _Disk(storage, lock, rig, header)
        self._since_ns = self._woken_ns = 0
        self._down: list[str] = []
        self._told = EVERYTHING, ""
        self._over_budget: tuple[str, ...] = ()
        self.problem: str | None = None  # the first cause of a gap
        # The ticks wake the thread: before Python 3.11, a timed wait follows the wall clock when
        # that is set back.
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="limphome-record")
        self._thread.start()

    @property
    def folder(self) -> Path:
        return self._disk.lock.folder if self._disk.lock else Path(self._storage.folder)

    def state(self) -> DiskState:
        keeps, cause = self._with_budgets(self._verdict())
        return DiskState(
            keeps, cause, self._disk.free_mb, self._disk.synced_ns / SECOND, self._over_budget
        )

    def _verdict(self) -> tuple[str, str]:
        """Return what the disk lets us keep, and why not more."""
        verdicts = (self._disk.verdict, (self._backlog.keeps, SLOW_DISK))
        return max(verdicts, key=lambda verdict: KEEPS.index(verdict[0]))

    def _with_budgets(self, verdict: tuple[str, str]) -> tuple[str, str]:
        if verdict[0] != EVERYTHING or not self._over_budget:
            return verdict
        return SOME_ARRAYS, f"the {BUDGET_KEY} of {' and '.join(self._over_budget)} is spent"

    def notices(self, t_ns: int) -> list[Event]:
        """Return what has happened to the disk and the budgets since the last call."""
        deleted = self._disk.deleted
        paths = [deleted.popleft() for _ in range(len(deleted))]
        events = [
            Event(t_ns, "deleted", printable(path), "segment" if path.suffix else "drive")
            for path in paths
        ]
        verdict = self._verdict()
        # A spent budget is none: the rig asked for it.
        self.problem = self.problem or verdict[1] or None
        self._over_budget = self._budget.take_left_out(self._since_ns)
        verdict = self._with_budgets(verdict)
        if verdict != self._told:
            self._told = verdict
            events.append(Event(t_ns, "disk", *verdict))
        return events

    def add(
        self,
        tick: Tick,
        events: Sequence[Event],
        messages: Sequence[tuple[str, bytes]],
        prediction: Prediction | None = None,
    ) -> None:
        block = tick.block
        consumed = {link: len(packets) for link, packets in block.packets.items()}
        record = TickRecord(
            self._run,
            self._since_ns,
            block.until_ns,
            consumed,
            tick.number,
            tick.skipped,
            self._down,
            last=tick.last,
        )
        timed = [(records.EVENTS_TOPIC, event.t_ns, msgspec.json.encode(event)) for event in events]
        packets = self._budget.apply(block.packets)
        tensors = {}
        if prediction:
            timed.append((records.PREDICTIONS_TOPIC, block.until_ns, encode_prediction(prediction)))
            tensors = self._budget.tensors_of(block.until_ns, prediction)
        timed += [(topic, block.until_ns, content) for topic, content in messages]
        self._backlog.put(Entry(record, packets, timed, tensors))
        self._since_ns = block.until_ns
        for event in block.link_events:
            self._down = [link for link in self._down if link != event.link] + [event.link] * (
                not event.up
            )
        if block.until_ns - self._woken_ns >= SYNC_NS:
            self._woken_ns = block.until_ns
            self._wake.set()

    def close(self, *, discard: bool = False) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        for event in self.notices(self._since_ns):  # too late for the run's own log
            if event.kind == "deleted":
                log.warning("Deleted the old %s %s, to make room.", event.detail, event.name)
            elif event.name == SOME_ARRAYS:
                log.warning("The run ended recording %s: %s.", event.name, event.detail)
        if self._disk.lock:
            self._disk.lock.release(discard=discard)

    def _work(self) -> None:
        try:
            while True:
                closing = self._closing
                self._disk.save(self._backlog, self._since_ns, closing=closing)
                if closing:
                    return
                self._wake.wait()
                self._wake.clear()
        except Exception as error:  # whatever ends this thread, the run has to hear of it
            self._disk.verdict = NOTHING, f"the recorder has failed with {error!r}"
