"""Writing one segment: an MCAP file that can always be read alone, up to its last sync."""

import contextlib
import os
from pathlib import Path

import msgspec
from mcap.writer import Writer

from limphome.runtime.common.types import SECOND
from limphome.runtime.recording import records
from limphome.runtime.recording.backlog import Entry
from limphome.runtime.recording.records import Header
from limphome.runtime.recording.schemas import schemas_of
from limphome.runtime.rig.spec import RIG_FILE, Rig

SEGMENT_NS = 300 * SECOND
SEGMENT_BYTES = 256 * 2**20
CHUNK_NS = SECOND
CHUNK_BYTES = 2**20
MESSAGE_BYTES = 16 * 2**20  # well within what a reader takes as one record
# The header and rig are written again once this much lies past them, so that no page of the disk
# holds both copies,
COPY_DISTANCE_BYTES = 4096
COPY_GROWTH = 16  # and then each time that the file has grown by this factor.


class Segment:
    """Every method raises OSError if the disk fails."""

    def __init__(self, path: Path, rig: Rig, header: Header) -> None:
        self.path = path
        self._file = path.open("xb")
        self._attachments = {records.HEADER_NAME: msgspec.json.encode(header), **rig.files}
        # A reader stops at a damaged one. With the rig's own file last, it cannot miss that it has.
        self._attachments[RIG_FILE] = self._attachments.pop(RIG_FILE)
        self._is_copied = False
        self._first_ns: int | None = None
        self._chunk_ns = self._chunk_bytes = 0
        try:
            self._begin(rig)
        except OSError:
            self.abandon()
            with contextlib.suppress(OSError):
                path.unlink()
            raise

    def _begin(self, rig: Rig) -> None:
        # We end each chunk ourselves, between two blocks.
        self._mcap = mcap = Writer(self._file, chunk_size=2**40)
        mcap.start(library="limphome")
        self._attach()
        self._copy_due_at = self._file.tell() + COPY_DISTANCE_BYTES
        schemas = {
            topic: mcap.register_schema(
                f"limphome.{topic[1:].title()}", "jsonschema", msgspec.json.encode(schema)
            )
            for topic, schema in schemas_of(rig).items()
        }
        self._channels = {
            topic: mcap.register_channel(topic, records.encoding_of(topic), schemas.get(topic, 0))
            for topic in records.topics_of(rig)
        }
        self.sync()

    def _attach(self) -> None:
        for name, content in self._attachments.items():
            self._mcap.add_attachment(0, 0, name, records.ATTACHMENT_TYPE, content)

    def is_full(self, t_ns: int) -> bool:
        return self._first_ns is not None and (
            t_ns - self._first_ns > SEGMENT_NS or self._file.tell() > SEGMENT_BYTES
        )

    def write(self, entry: Entry) -> None:
        t_ns = entry.tick.t_ns
        if self._first_ns is None:
            self._first_ns = entry.tick.since_ns
        for link, packets in entry.packets.items():
            while len(packets.data) > MESSAGE_BYTES:
                part, packets = packets.split(
                    max(1, int(packets.lengths.cumsum().searchsorted(MESSAGE_BYTES)))
                )
                self._put(records.RAW_PREFIX + link, t_ns, records.encode_packets(part))
                self._end_chunk()
            self._put(records.RAW_PREFIX + link, t_ns, records.encode_packets(packets))
            if self._chunk_bytes > MESSAGE_BYTES:
                self._end_chunk()
        for message in entry.messages:
            self._put(*message)
        for target, content in entry.tensors.items():
            self._put(records.TENSOR_PREFIX + target, t_ns, content)
        self._put(records.TICKS_TOPIC, t_ns, msgspec.json.encode(entry.tick))
        self._chunk_ns += t_ns - entry.tick.since_ns
        if self._chunk_bytes >= CHUNK_BYTES or self._chunk_ns >= CHUNK_NS:
            self._end_chunk()

    def _put(self, topic: str, t_ns: int, content: bytes) -> None:
        self._mcap.add_message(self._channels[topic], t_ns, content, t_ns)
        self._chunk_bytes += len(content)

    def _end_chunk(self) -> None:
        self._mcap.flush()  # type: ignore[no-untyped-call]
        self._chunk_ns = self._chunk_bytes = 0
        if self._file.tell() >= self._copy_due_at:
            self._copy_due_at = COPY_GROWTH * self._file.tell()
            self._attach()
            self._file.flush()
            self._is_copied = True

    def sync(self) -> None:
        self._end_chunk()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self._end_chunk()
            if not self._is_copied:
                self._attach()
            self._mcap.finish()  # type: ignore[no-untyped-call]
            self._file.flush()
            os.fsync(self._file.fileno())

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
