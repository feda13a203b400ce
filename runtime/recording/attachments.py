"""Reading a segment's attachments.

Nothing is trusted that no CRC covers: not the magic, the opcodes or the records' lengths.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path

from limphome.runtime.recording.records import ATTACHMENT_TYPE
from limphome.runtime.recording.salvage import (
    MAX_RECORD_BYTES,
    MCAP_MAGIC,
    OPCODE_AND_LENGTH,
    SegmentFile,
)

FIRST_AT = 33  # after the magic, and an MCAP header that names the library "limphome"
MAX_NAME_BYTES = 255

_OPCODE = b"\x09"
_TIMES_BYTES = 16
_CRC_BYTES = 4
_CRC_POLYNOMIAL = 0xEDB88320
_LENGTH_BYTES = (4, 4, 8)  # before the name, the media type and the content
_TYPE_MARK = len(ATTACHMENT_TYPE).to_bytes(4, "little") + ATTACHMENT_TYPE.encode()


def attachments_at(segment: Path, start: int | None, *, repair: bool = False) -> dict[str, bytes]:
    """Return the consecutive attachments from `start` or the first, until one fails its CRC.

    With `repair`, one flipped bit in an attachment is put right.
    """
    found = {}
    with SegmentFile(segment) as file:
        if start is None:
            start = _first_at(file)
        while body := _sound_body(file, start) or (_repaired_body(file, start) if repair else None):
            name, _, content = _fields_of(body)
            found[name.decode(errors="replace")] = content
            start += OPCODE_AND_LENGTH + len(body) + _CRC_BYTES
    return found


def find_attachments(segment: Path) -> Iterator[tuple[int, str]]:
    """Yield the start and name of whatever looks like an attachment, anywhere in the file."""
    with SegmentFile(segment) as file:
        at = 0
        while (type_at := file.find(_TYPE_MARK, at)) is not None:
            at = type_at + 1
            for size in range(1, min(MAX_NAME_BYTES, type_at) + 1):
                start = type_at - size - 4 - _TIMES_BYTES - OPCODE_AND_LENGTH
                if start >= 0 and file.number(4, type_at - size - 4) == size:
                    yield start, file.read(size, type_at - size).decode(errors="replace")
                    break


def _first_at(file: SegmentFile) -> int:
    """Find the first attachment. A tool such as `mcap recover` changes the header's length."""
    body_at = len(MCAP_MAGIC) + OPCODE_AND_LENGTH
    length = file.number(8, len(MCAP_MAGIC) + 1)
    profile_size = file.number(4, body_at)
    library_size = file.number(4, body_at + 4 + profile_size)
    lengths_agree = length == 4 + profile_size + 4 + library_size
    return body_at + length if lengths_agree else FIRST_AT


def _fields_of(body: bytes) -> list[bytes]:
    fields = []
    at = _TIMES_BYTES
    for width in _LENGTH_BYTES:
        size = int.from_bytes(body[at : at + width], "little")
        fields.append(body[at + width : at + width + size])
        at += width + size
    return fields


def _sound_body(file: SegmentFile, start: int) -> bytes | None:
    """Return what the CRC covers, going by the lengths within it."""
    body_at = start + OPCODE_AND_LENGTH
    size = _TIMES_BYTES
    for width in _LENGTH_BYTES:
        size += width + file.number(width, body_at + size)
        if size > MAX_RECORD_BYTES:
            return None
    body = file.read(size, body_at)
    return body if zlib.crc32(body) == file.number(_CRC_BYTES, body_at + size) else None


def _repaired_body(file: SegmentFile, start: int) -> bytes | None:
    """Return what the CRC covers, if just one bit of it or of the CRC is wrong.

    The record's length is then right.
    """
    size = file.number(8, start + 1) - _CRC_BYTES
    body_at = start + OPCODE_AND_LENGTH
    if file.read(1, start) != _OPCODE or not 0 < size <= MAX_RECORD_BYTES:
        return None
    body = bytearray(file.read(size, body_at))
    if len(body) < size:
        return None
    difference = zlib.crc32(body) ^ file.number(_CRC_BYTES, body_at + size)
    if difference.bit_count() == 1:  # the bit is the CRC's own
        return bytes(body)
    # A CRC is linear, so what a flip does to it depends only on how far the bit is from the end.
    effect = 1
    for bit in reversed(range(8 * size)):
        effect = (effect >> 1) ^ (_CRC_POLYNOMIAL if effect & 1 else 0)
        if effect == difference:
            body[bit // 8] ^= 1 << bit % 8
            return bytes(body)
    return None
