"""The records of a bag's file, up to a cut. rosbags needs the index that a recorder writes last."""

import bz2
import contextlib
import io
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import zstandard

from limphome.runtime.drives.formats.gzipped import length_without_zeros

ROS1_MAGIC = b"#ROSBAG V2.0\n"
ROS1_MESSAGE = b"\x02"
ROS1_CHUNK = b"\x05"
ROS1_CONNECTION = b"\x07"

MCAP_MAGIC = b"\x89MCAP0\r\n"
MCAP_SCHEMA = 3
MCAP_CHANNEL = 4
MCAP_MESSAGE = 5
MCAP_CHUNK = 6

SQLITE_MAGIC = b"SQLite format 3\0"

LZ4_BLOCK_BYTES = 4 * 2**20  # at most


def _unpack_lz4(data: bytes) -> bytes:
    """Unpack a frame that may be cut. The library holds back the end until asked again."""
    unpacker = lz4.frame.LZ4FrameDecompressor()
    start: bytes = unpacker.decompress(data)
    rest: bytes = b"" if unpacker.eof else unpacker.decompress(b"", LZ4_BLOCK_BYTES)
    return start + rest


_UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"bz2": lambda data: bz2.BZ2Decompressor().decompress(data),
    b"lz4": _unpack_lz4,
    b"zstd": lambda data: zstandard.ZstdDecompressor().decompressobj().decompress(data),
}
_DAMAGE_ERRORS = (
    EOFError,
    LookupError,
    ValueError,
    struct.error,
    OSError,  # of bz2
    RuntimeError,  # of lz4
    zstandard.ZstdError,
    sqlite3.DatabaseError,
)


class Topic(NamedTuple):
    number: int
    name: str
    type: str
    encoding: str  # of the definition, in MCAP's words
    definition: str


class Message(NamedTuple):
    topic: int
    t_ns: int
    data: bytes


Records = Iterator[Topic | Message]


@dataclass
class _Bytes:
    """Reads what is asked in full, or raises EOFError."""

    file: BinaryIO
    left: int

    @classmethod
    def of(cls, data: bytes) -> "_Bytes":
        return cls(io.BytesIO(data), len(data))

    def read(self, count: int) -> bytes:
        if count > self.left:
            raise EOFError
        self.left -= count
        return self.file.read(count)

    def number(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def sized(self) -> bytes:
        return self.read(self.number(4))

    def chunk(self, size: int, compression: bytes) -> "_Bytes":
        """Unpack as much of a chunk as there is."""
        data = self.read(min(size, self.left))
        return _Bytes.of(_UNPACKERS[compression](data) if compression else data)


def records_in(path: Path) -> Records:
    """Yield each topic before its messages, and end at the first record that is cut or damaged."""
    with path.open("rb") as file:
        source = _Bytes(file, length_without_zeros(file))
        start = file.read(len(SQLITE_MAGIC))
        file.seek(0)
        with contextlib.suppress(*_DAMAGE_ERRORS):
            if start.startswith(ROS1_MAGIC):
                source.read(len(ROS1_MAGIC))
                yield from _ros1_records(source)
            elif start.startswith(MCAP_MAGIC):
                source.read(len(MCAP_MAGIC))
                yield from _mcap_records(source, {})
            elif start == SQLITE_MAGIC:
                yield from _sqlite_records(path)


def _ros1_fields(data: bytes) -> dict[bytes, bytes]:
    source = _Bytes.of(data)
    fields = {}
    while source.left:
        name, _, value = source.sized().partition(b"=")
        fields[name] = value
    return fields


def _ros1_records(source: _Bytes) -> Records:
    while source.left:
        header = _ros1_fields(source.sized())
        size = source.number(4)
        number = int.from_bytes(header.get(b"conn", b""), "little")
        if header[b"op"] == ROS1_CHUNK:
            # The records of a plain chunk simply follow. The chunk that was being written has no
            # size yet.
            if header[b"compression"] != b"none":
                yield from _ros1_records(source.chunk(size or source.left, header[b"compression"]))
        elif header[b"op"] == ROS1_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            yield Message(number, seconds * 10**9 + nanoseconds, source.read(size))
        elif header[b"op"] == ROS1_CONNECTION:
            about = _ros1_fields(source.read(size))
            type_name = about[b"type"].decode().replace("/", "/msg/")
            yield Topic(
                number,
                header[b"topic"].decode(),
                type_name,
                "ros1msg",
                about[b"message_definition"].decode(),
            )
        else:
            source.read(size)


def _mcap_records(source: _Bytes, schemas: dict[int, list[str]]) -> Records:
    while source.left:
        kind = source.number(1)
        size = source.number(8)
        if kind == MCAP_CHUNK:
            yield from _mcap_records(_mcap_chunk(source), schemas)
            continue
        record = _Bytes.of(source.read(size))
        if kind == MCAP_SCHEMA:
            number = record.number(2)
            schemas[number] = [record.sized().decode() for _ in ("name", "encoding", "definition")]
        elif kind == MCAP_CHANNEL:
            number, schema = struct.unpack("<HH", record.read(4))
            name = record.sized().decode()
            if record.sized() == b"cdr" and schema in schemas:
                yield Topic(number, name, *schemas[schema])
        elif kind == MCAP_MESSAGE:
            number, _, t_ns, _ = struct.unpack("<HIQQ", record.read(22))
            yield Message(number, t_ns, record.read(record.left))


def _mcap_chunk(source: _Bytes) -> _Bytes:
    _, _, whole_size, checksum = struct.unpack("<QQQI", source.read(28))
    compression = source.sized()
    chunk = source.chunk(source.number(8), compression)
    data = chunk.read(chunk.left)
    if checksum and len(data) == whole_size and zlib.crc32(data) != checksum:
        raise ValueError("a chunk does not match its checksum")
    return _Bytes.of(data)


def _sqlite_records(path: Path) -> Records:
    with contextlib.closing(
        sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)
    ) as database:
        # Without this, SQLite refuses a file that is shorter than it says.
        database.execute("PRAGMA writable_schema = ON")
        definitions = {}
        with contextlib.suppress(sqlite3.OperationalError):  # there are none before ROS 2 Iron
            query = (
                "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
            )
            definitions = {row[0]: row[1:] for row in database.execute(query)}
        query = "SELECT id, name, type FROM topics WHERE serialization_format = 'cdr'"
        for number, name, type_name in database.execute(query).fetchall():
            yield Topic(number, name, type_name, *definitions.get(type_name, ("", "")))
        yield from map(
            Message._make,
            database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"),
        )


def journal_of(path: Path) -> Path | None:
    """Return the file with a database's newest messages, which SQLite merges on closing."""
    journal = path.with_name(f"{path.name}-wal")
    return journal if journal.is_file() and journal.stat().st_size else None


def _page_bytes(path: Path) -> int | None:
    with path.open("rb") as file:
        header = file.read(18)
    size = int.from_bytes(header[16:], "big")
    if not header.startswith(SQLITE_MAGIC) or not size:
        return None
    return 2**16 if size == 1 else size


def is_unfinished_database(path: Path) -> bool:
    """rosbags would pass over a journal, and take the missing part of a cut page for zeros."""
    page_bytes = _page_bytes(path)
    return page_bytes is not None and bool(journal_of(path) or path.stat().st_size % page_bytes)


def unpacked(path: Path, scratch: Path) -> Path:
    """Return the file or, if it is compressed as a whole, as much as can be unpacked."""
    if path.suffix.lower() != ".zstd":
        return path
    copy = scratch / path.stem
    with (
        path.open("rb") as packed,
        copy.open("wb") as file,
        contextlib.suppress(zstandard.ZstdError),
    ):
        zstandard.ZstdDecompressor().copy_stream(packed, file)
    return copy


def mended(path: Path, scratch: Path) -> Path:
    """Return the file or, of a database, a copy with its journal merged and only whole pages."""
    page_bytes = _page_bytes(path)
    if page_bytes is None:
        return path
    copy = scratch / f"mended-{path.name}"
    shutil.copyfile(path, copy)
    journal = journal_of(path)
    if journal:
        shutil.copyfile(journal, f"{copy}-wal")
        with (
            contextlib.closing(sqlite3.connect(copy)) as database,
            contextlib.suppress(sqlite3.DatabaseError),
        ):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return copy
    with copy.open("r+b") as file:
        file.truncate(length_without_zeros(file) // page_bytes * page_bytes)
    return copy
