"""Reading a recording, also one that a kill or a power cut left unfinished."""

import fcntl
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from mcap.records import Attachment, Channel, McapRecord, Message
from mcap.stream_reader import StreamReader

from limphome.runtime.blocks import Block, LinkEvent
from limphome.runtime.bundle import decode_versioned
from limphome.runtime.errors import InputError
from limphome.runtime.predictor import Prediction
from limphome.runtime.recording import records
from limphome.runtime.recording.records import Event, Header, TickRecord
from limphome.runtime.rig_file import stored_rig
from limphome.runtime.units import SECOND

log = logging.getLogger(__name__)

MAX_RECORD_BYTES = 64 * 2**20
MCAP_MAGIC = b"\x89MCAP0\r\n"

_decode_tick = msgspec.json.Decoder(TickRecord).decode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_prediction = msgspec.json.Decoder(Prediction).decode


@dataclass
class Stretch:
    """The messages of some whole ticks."""

    messages: dict[str, list[bytes]] = field(default_factory=dict)  # by topic
    ticks: list[TickRecord] = field(default_factory=list)

    def events(self) -> list[Event]:
        return list(map(_decode_event, self.messages.get(records.EVENTS_TOPIC, ())))

    def block(self) -> Block:
        events = self.events()
        return Block(
            self.ticks[-1].t_ns,
            np.array([tick.t_ns for tick in self.ticks if tick.tick is not None], np.int64),
            {
                topic.removeprefix(records.RAW_PREFIX): records.decode_packets(messages)
                for topic, messages in self.messages.items()
                if topic.startswith(records.RAW_PREFIX)
            },
            link_events=[
                LinkEvent(event.t_ns, event.name, event.kind == "link_up", event.detail)
                for event in events
                if event.kind in ("link_up", "link_down")
            ],
            stalls_ns=[(event.t_ns, event.until_ns) for event in events if event.kind == "stall"],
        )

    def predictions(self) -> list[Prediction]:
        return list(map(_decode_prediction, self.messages.get(records.PREDICTIONS_TOPIC, ())))


def segments_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(records.SEGMENT_PATTERN))


class Recording:
    def __init__(self, folder: Path) -> None:
        self._segments = segments_in(folder)
        first, attachments = self._segments[0], {}
        for record in _records(first):
            if isinstance(record, Attachment):
                attachments[record.name] = record.data
            elif attachments:
                break
        if records.HEADER_NAME not in attachments:
            raise InputError(f"{first} is empty, or is not a Limphome recording.")
        self.header = decode_versioned(attachments[records.HEADER_NAME], Header, str(first), records.RECORDING_VERSION)
        self.rig = stored_rig(attachments, str(first))

    def is_under_way(self) -> bool:
        with self._segments[-1].open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def stretches(self, span_ns: int) -> Iterator[tuple[Block, Stretch]]:
        """Yield the recording in parts of about this length."""
        consumed = dict.fromkeys(self.rig.links, 0)
        try:
            for stretch in self._stretches(span_ns):
                block = stretch.block()
                for link, packets in block.packets.items():
                    consumed[link] += len(packets)
                if consumed != stretch.ticks[-1].consumed:
                    log.warning(
                        "%s lacks data that arrived before %.1f s.",
                        self._segments[0].parent,
                        block.until_ns / SECOND,
                    )
                    consumed = dict(stretch.ticks[-1].consumed)
                yield block, stretch
        except (ValueError, KeyError) as error:
            raise InputError(f"The recording {self._segments[0].parent} is damaged: {error}.") from error

    def _stretches(self, span_ns: int) -> Iterator[Stretch]:
        stretch = Stretch()
        for segment in self._segments:
            topics: dict[int, str] = {}
            pending: list[Message] = []
            for record in _records(segment):
                if isinstance(record, Channel):
                    topics[record.id] = record.topic
                elif isinstance(record, Message):
                    if topics[record.channel_id] != records.TICKS_TOPIC:
                        pending.append(record)
                        continue
                    for message in pending:
                        stretch.messages.setdefault(topics[message.channel_id], []).append(message.data)
                    pending = []
                    stretch.ticks.append(_decode_tick(record.data))
                    if stretch.ticks[-1].t_ns - stretch.ticks[0].t_ns >= span_ns:
                        yield stretch
                        stretch = Stretch()
        if stretch.ticks:
            yield stretch


def _records(segment: Path) -> Iterator[McapRecord]:
    with segment.open("rb") as file:
        try:
            yield from StreamReader(file, validate_crcs=True, record_size_limit=MAX_RECORD_BYTES).records
        except Exception as error:  # mcap, struct and the decompressors each have their own
            # A cut ends the file, or leaves zeros to its end. Anything else beyond this point would be lost unseen.
            at = file.tell()
            if any(rest.strip(b"\0") for rest in iter(lambda: file.read(2**20), b"")) or _is_closed(file):
                raise InputError(f"The recording {segment} is damaged near byte {at}: {error!r}.") from error
            log.warning("%s was not closed, so it is read up to its last whole tick.", segment)


def _is_closed(file: BinaryIO) -> bool:
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(MCAP_MAGIC)))
    return file.tell() > 0 and file.read() == MCAP_MAGIC
