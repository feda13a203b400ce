"""Reading what is sound in a segment, whatever a power cut or a bad sector has done to the rest.

Chunks are found by their first bytes, and not by following the file's lengths, so damage costs only
the chunks in it.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import zstandard
from mcap.exceptions import McapError
from mcap.records import Chunk, McapRecord
from mcap.stream_reader import breakup_chunk

MAX_RECORD_BYTES = 64 * 2**20
MCAP_MAGIC = b"\x89MCAP0\r\n"
SEARCH_BYTES = 2**16
SECTOR_BYTES = 512
OPCODE_AND_LENGTH = 9

# A chunk from its opcode on: length, two times, unpacked size, CRC, the mark, and the packed size.
_CHUNK = struct.Struct("<xQ16xQI8xQ")
_MARK = b"\4\0\0\0zstd"
_MARK_AT = 37


class SegmentFile:
    """A segment's bytes.

    One that has gone is empty, since a run may delete it while it is being read.
    """

    def __init__(self, segment: Path) -> None:
        try:
            self._descriptor = os.open(segment, os.O_RDONLY)
        except FileNotFoundError:
            if segment.is_symlink():
                raise
            self._descriptor = os.open(os.devnull, os.O_RDONLY)

    def __enter__(self) -> "SegmentFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, size: int, at: int) -> bytes:
        """A sector that cannot be read gives zeros."""
        try:
            return os.pread(self._descriptor, size, at)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        if size <= SECTOR_BYTES:
            return bytes(max(0, min(size, self.size() - at)))
        return self.read(size // 2, at) + self.read(size - size // 2, at + size // 2)

    def number(self, size: int, at: int) -> int:
        return int.from_bytes(self.read(size, at), "little")

    def find(self, mark: bytes, at: int) -> int | None:
        """Return where these bytes first are, from `at` on."""
        while len(window := self.read(SEARCH_BYTES, at)) >= len(mark):
            found = window.find(mark)
            if found >= 0:
                return at + found
            at += len(window) - len(mark) + 1
        return None


def is_closed(segment: Path) -> bool:
    with SegmentFile(segment) as file:
        last_at = file.size() - len(MCAP_MAGIC)
        return last_at > 0 and file.read(len(MCAP_MAGIC), last_at) == MCAP_MAGIC


def first_chunk_at(segment: Path) -> int:
    """Return where the data begins, or else the file's size."""
    with SegmentFile(segment) as file:
        mark_at = file.find(_MARK, _MARK_AT)
        return file.size() if mark_at is None else mark_at - _MARK_AT


def chunks_in(segment: Path) -> Iterator[list[McapRecord]]:
    """Yield the records of each chunk that passes its CRC."""
    with SegmentFile(segment) as file:
        at = _MARK_AT
        while (mark_at := file.find(_MARK, at)) is not None:
            records, size = _chunk_at(file, mark_at - _MARK_AT)
            yield records
            at = mark_at + size


def _chunk_at(file: SegmentFile, start: int) -> tuple[list[McapRecord], int]:
    """Return its records, and how far on the next may begin."""
    with contextlib.suppress(struct.error, zstandard.ZstdError, ValueError, McapError):
        length, unpacked, crc, packed = _CHUNK.unpack(file.read(_CHUNK.size, start))
        if (
            length + OPCODE_AND_LENGTH == _CHUNK.size + packed
            and max(packed, unpacked) <= MAX_RECORD_BYTES
        ):
            data = file.read(packed, start + _CHUNK.size)
            if zstandard.frame_content_size(data) in (unpacked, -1):
                return breakup_chunk(
                    Chunk("zstd", data, 0, 0, crc, unpacked), validate_crc=True
                ), _CHUNK.size + packed
    return [], 1
