"""Gzipped files, read as far as they can be trusted.

Python's gzip module drops what it had read when it fails.
"""

import io
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

CHUNK_BYTES = 2**16
GZIP_FORMAT = 16 + zlib.MAX_WBITS
MAX_CLOSING_ZEROS = 16  # a whole file may end in zeros too: those of its length and checksum

# Damaged data unpacks to plausible text for a block or two before zlib notices. So this much before
# then is not used.
DOUBTFUL_BYTES = 2 * 2**20


def length_without_zeros(file: BinaryIO) -> int:
    """Return where a file's data ends.

    After a power cut, what was never written may read as zeros.
    """
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(0, end - CHUNK_BYTES))
        data = file.read(end - start).rstrip(b"\0")
        end = start + len(data)
        if data:
            break
    file.seek(0)
    return end


class Gzipped(io.RawIOBase):
    """Ends early at a cut or at damage, and `damage` then says which.

    Raises zlib.error if no part can be trusted.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.damage: str | None = None
        self._file = file
        self._chunks = filter(None, self._trusted())
        self._chunk = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._chunk or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(chunk))
        buffer[:count] = chunk[:count]
        self._chunk = chunk[count:]
        return count

    def _trusted(self) -> Iterator[bytes]:
        doubtful: deque[bytes] = deque()
        doubtful_bytes = 0
        trusted_bytes = 0
        try:
            for chunk, checked in self._unpacked():
                doubtful.append(chunk)
                doubtful_bytes += len(chunk)
                while doubtful and (checked or doubtful_bytes - len(doubtful[0]) >= DOUBTFUL_BYTES):
                    doubtful_bytes -= len(doubtful[0])
                    trusted_bytes += len(doubtful[0])
                    yield doubtful.popleft()
        except zlib.error as error:
            if "incorrect data check" in str(error) or "incorrect length check" in str(error):
                raise zlib.error("it is damaged, and its checksum does not tell where") from error
            if not trusted_bytes:
                raise zlib.error("it is damaged near its start, or is not gzipped") from error
            self.damage = "is damaged"
        else:
            yield from doubtful

    def _unpacked(self) -> Iterator[tuple[bytes, bool]]:
        """Yield chunks, each with whether a checksum has confirmed everything up to its end."""
        end = length_without_zeros(self._file)
        member = zlib.decompressobj(GZIP_FORMAT)
        data = b""
        while data or self._file.tell() < end:
            data = data or self._file.read(min(CHUNK_BYTES, end - self._file.tell()))
            if member.eof:  # a logger that appends starts another member
                data = data.lstrip(b"\0")
                if not data:
                    continue
                member = zlib.decompressobj(GZIP_FORMAT)
            yield member.decompress(data, CHUNK_BYTES), member.eof
            data = member.unused_data if member.eof else member.unconsumed_tail
        if not member.eof:
            yield self._ending(member), True

    def _ending(self, member: Any) -> bytes:
        """Return the last of a member that has had all but the file's closing zeros."""
        whole = member.copy()
        try:
            chunk = whole.decompress(self._file.read(MAX_CLOSING_ZEROS))
        except zlib.error:
            pass
        else:
            if whole.eof:
                return bytes(chunk)
        self.damage = "has been cut short"
        return bytes(member.flush())
