"""Reading what is sound in a segment, whatever a power cut or a bad sector has done to the rest.

Chunks are found by their first bytes, and not by following the file's lengths, so damage costs only the chunks in it.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import zstandard
from mcap.data_stream import RecordBuilder
from mcap.exceptions import McapError
from mcap.records import Attachment, Chunk, Header, McapRecord
from mcap.stream_reader import StreamReader, breakup_chunk

MAX_RECORD_BYTES = 64 * 2**20
MCAP_MAGIC = b"\x89MCAP0\r\n"
SEARCH_BYTES = 2**16
SECTOR_BYTES = 512

# A chunk from its opcode on: length, two times, unpacked size, CRC, the mark, and the packed size.
_CHUNK = struct.Struct("<xQ16xQI8xQ")
_MARK, _MARK_AT = b"\4\0\0\0zstd", 37
_OPCODE_AND_LENGTH = 9


def attachments_in(segment: Path) -> dict[str, bytes]:
    """Return the attachments at the start of a segment, up to the first that is not whole."""
    found = {}
    # mcap and struct each have their own errors.
    with segment.open("rb") as file, contextlib.suppress(Exception):
        for record in StreamReader(file, emit_chunks=True, record_size_limit=MAX_RECORD_BYTES).records:
            if isinstance(record, Attachment):
                record.write(anew := RecordBuilder())  # its reader passes over the CRC
                if os.pread(file.fileno(), 4, file.tell() - 4) != anew.end()[-4:]:
                    break
                found[record.name] = record.data
            elif not isinstance(record, Header):
                break
    return found


def is_closed(segment: Path) -> bool:
    with segment.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(MCAP_MAGIC)))
        return file.tell() > 0 and file.read() == MCAP_MAGIC


def _read(descriptor: int, size: int, at: int) -> bytes:
    """A sector that cannot be read gives zeros."""
    try:
        return os.pread(descriptor, size, at)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    if size <= SECTOR_BYTES:
        return bytes(max(0, min(size, os.fstat(descriptor).st_size - at)))
    return _read(descriptor, size // 2, at) + _read(descriptor, size - size // 2, at + size // 2)


def chunks_in(segment: Path) -> Iterator[list[McapRecord]]:
    """Yield the records of each chunk that passes its CRC."""
    with segment.open("rb") as file:
        descriptor, at = file.fileno(), _MARK_AT
        while len(window := _read(descriptor, SEARCH_BYTES, at)) >= len(_MARK):
            if (found := window.find(_MARK)) < 0:
                at += len(window) - len(_MARK) + 1
                continue
            records, size = _chunk_at(descriptor, at + found - _MARK_AT)
            yield records
            at += found + size


def _chunk_at(descriptor: int, start: int) -> tuple[list[McapRecord], int]:
    """Return its records, and how far on the next may begin."""
    with contextlib.suppress(struct.error, zstandard.ZstdError, ValueError, McapError):
        length, unpacked, crc, packed = _CHUNK.unpack(_read(descriptor, _CHUNK.size, start))
        if length + _OPCODE_AND_LENGTH == _CHUNK.size + packed and max(packed, unpacked) <= MAX_RECORD_BYTES:
            data = _read(descriptor, packed, start + _CHUNK.size)
            if zstandard.frame_content_size(data) in (unpacked, -1):
                return breakup_chunk(Chunk("zstd", data, 0, 0, crc, unpacked), validate_crc=True), _CHUNK.size + packed
    return [], 1
