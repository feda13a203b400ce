"""Writing a recording. The tick only queues its block; a thread encodes, compresses and syncs."""

import contextlib
import fcntl
import logging
import os
import queue
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from mcap.writer import Writer

from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.files import require_unused
from limphome.runtime.predictor import Prediction
from limphome.runtime.recording import records
from limphome.runtime.recording.budget import Budget
from limphome.runtime.recording.records import Event, Header, TickRecord
from limphome.runtime.rig import Rig
from limphome.runtime.timer import Tick

log = logging.getLogger(__name__)

SYNC_S = 0.5
MESSAGE_BYTES = 16 * 2**20  # well within what a reader takes as one record
MIN_FREE_MB = 256  # left for the rest of the system
MAX_BACKLOG_S = 120  # of ticks that wait for the disk; later ones are dropped, and leave a gap

_Entry = tuple[Tick, dict[str, int], Sequence[Event], Sequence[bytes]]


class Recorder:
    def __init__(self, folder: Path, rig: Rig, header: Header) -> None:
        require_unused(folder).mkdir(parents=True, exist_ok=True)
        self._path = folder / records.FIRST_SEGMENT
        try:
            self._file = self._path.open("xb")
        except FileExistsError as error:
            raise InputError(f"{folder} has just been taken by another run.") from error
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(self._file, fcntl.LOCK_EX)  # shows `limphome label` that the drive is under way
        self._mcap = Writer(self._file)
        self._mcap.start(library="limphome")
        for name, content in {records.HEADER_NAME: msgspec.json.encode(header), **rig.files}.items():
            self._mcap.add_attachment(0, 0, name, "application/octet-stream", content)
        topics = dict.fromkeys((records.TICKS_TOPIC, records.EVENTS_TOPIC, records.PREDICTIONS_TOPIC), "json")
        topics |= {records.RAW_PREFIX + link: records.RAW_ENCODING for link in rig.links}
        self._channels = {topic: self._mcap.register_channel(topic, kind, 0) for topic, kind in topics.items()}
        self._consumed = dict.fromkeys(rig.links, 0)
        self._budget = Budget(rig)
        self._backlog = MAX_BACKLOG_S * rig.tick_hz
        self._queue: queue.SimpleQueue[_Entry] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._work, name="limphome-record")
        self._thread.start()

    def add(self, tick: Tick, events: Sequence[Event], predictions: Sequence[Prediction]) -> None:
        for link, packets in tick.block.packets.items():
            self._consumed[link] += len(packets)
        if self._queue.qsize() > self._backlog:
            self._report("the disk is too slow, so ticks are being left out")
        elif self._thread.is_alive():
            tick = replace(tick, block=replace(tick.block, packets=self._budget.apply(tick.block.packets)))
            # Encoded here, since the caller goes on to hand the predictions to the user's code.
            self._queue.put((tick, dict(self._consumed), events, list(map(msgspec.json.encode, predictions))))

    def close(self) -> None:
        """Finish the file. Raises CheckError if it does not hold the whole run."""
        self._closing.set()
        self._thread.join()
        if self._problem:
            raise CheckError(f"The recording {self._path} is incomplete: {self._problem}.")

    def _report(self, problem: str) -> None:
        if self._problem is None:
            self._problem = problem
            log.error("Cannot record to %s: %s. The run goes on.", self._path, problem)

    def _work(self) -> None:
        try:
            with self._file:
                self._write_until_closed()
                self._mcap.finish()  # type: ignore[no-untyped-call]
                self._file.flush()
                os.fsync(self._file.fileno())
        except Exception as error:  # whatever ends this thread, the run has to hear of it
            self._report(getattr(error, "strerror", None) or repr(error))

    def _write_until_closed(self) -> None:
        self._sync()
        for folder in (self._path.parent, self._path.parent.parent):  # or a power cut could lose their names
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)
        closing = False
        while not closing:
            closing = self._closing.wait(SYNC_S)
            if shutil.disk_usage(self._path).free < MIN_FREE_MB * 2**20:
                self._report(f"under {MIN_FREE_MB} MB of the disk is free")
                closing = True
            for _ in range(self._queue.qsize()):
                self._write(*self._queue.get())
                time.sleep(0)  # lets the tick's thread in, if it is waiting
            self._sync()

    def _sync(self) -> None:
        self._mcap.flush()  # type: ignore[no-untyped-call]
        os.fsync(self._file.fileno())

    def _write(
        self, tick: Tick, consumed: dict[str, int], events: Sequence[Event], predictions: Sequence[bytes]
    ) -> None:
        block, encode = tick.block, msgspec.json.encode

        def put(topic: str, content: bytes, t_ns: int = block.until_ns) -> None:
            self._mcap.add_message(self._channels[topic], t_ns, content, t_ns)

        for link, packets in block.packets.items():
            while len(packets):
                part, packets = packets.split(max(1, int(packets.lengths.cumsum().searchsorted(MESSAGE_BYTES))))
                put(records.RAW_PREFIX + link, records.encode_packets(part))
        for event in events:
            put(records.EVENTS_TOPIC, encode(event), event.t_ns)
        for prediction in predictions:
            put(records.PREDICTIONS_TOPIC, prediction)
        put(records.TICKS_TOPIC, encode(TickRecord(block.until_ns, tick.number, tick.skipped, consumed)))
