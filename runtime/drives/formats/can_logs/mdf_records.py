"""The channel groups of an MDF 4 file, and the values in their records."""

import contextlib
import dataclasses
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.drives.formats.can_logs import mdf_blocks
from limphome.runtime.drives.formats.can_logs.mdf_blocks import Block, Blocks

# Kinds of channel. A virtual one is not stored: its raw value is the record's number.
VARIABLE_LENGTH = 1
MASTERS = (2, 3)
VIRTUAL = (3, 6)

BIG_ENDIAN_TYPES = (1, 3, 5)
SIGNED_TYPES = (2, 3)
FLOAT_TYPES = (4, 5)
HAS_INVALIDATION_BIT = 0x02  # a channel's flag
VARIABLE_LENGTH_GROUP = 0x01  # a group's flag: each record is a length and that many bytes
LENGTH = struct.Struct("<I")
BLOCK_ALIGNMENT = 8


@dataclass(frozen=True)
class Channel:
    name: str
    kind: int
    data_type: int
    byte_offset: int
    bit_offset: int
    bits: int
    invalidation_bit: int | None  # counted from the record's start
    conversion_address: int
    data_address: int  # where its samples are, if their length varies


@dataclass(frozen=True)
class Group:
    address: int
    record_id: int
    record_bytes: int | None  # None if each record gives its own length
    record_count: int
    # These include the members of structures. There are none if part of their description is lost.
    channels: tuple[Channel, ...]


def read_group(blocks: Blocks, block: Block) -> Group:
    record_id, count, flags, data_bytes, invalidation_bytes = blocks.fields(block, "<QQH6xII")
    record_bytes = None if flags & VARIABLE_LENGTH_GROUP else data_bytes + invalidation_bytes
    channels = []
    waiting = [block.links[1]]
    for address in filter(None, waiting):
        channel = blocks.at(address)
        if channel is None or not blocks.are_whole(
            channel.links[1], channel.links[2], channel.links[4]
        ):
            return Group(block.address, record_id, record_bytes, count, ())
        channels.append(_read_channel(blocks, channel, data_bytes))
        member = blocks.at(channel.links[1])
        links = channel.links[:2] if member and member.kind == b"CN" else channel.links[:1]
        waiting += [link for link in links if link not in waiting]
    return Group(block.address, record_id, record_bytes, count, tuple(channels))


def _read_channel(blocks: Blocks, block: Block, data_bytes: int) -> Channel:
    kind, data_type, bit_offset, byte_offset, bits, flags, invalidation = blocks.fields(
        block, "<BxBBIIII"
    )
    array = blocks.at(block.links[1])
    if array and array.kind == b"CA":
        (elements,) = blocks.fields(array, "<16xQ")
        bits *= elements
    return Channel(
        name=blocks.text(block.links[2]),
        kind=kind,
        data_type=data_type,
        byte_offset=byte_offset,
        bit_offset=bit_offset,
        bits=bits,
        invalidation_bit=8 * data_bytes + invalidation if flags & HAS_INVALIDATION_BIT else None,
        conversion_address=block.links[4],
        data_address=block.links[5],
    )


@dataclass(frozen=True)
class Records:
    """Some of the records in a chunk of one group's data."""

    data: bytes  # the chunk, with room to read a word at its last byte
    record_bytes: int
    first: int  # the number of the chunk's first record in its group
    places: Ints

    def __getitem__(self, which: Ints | Bools) -> "Records":
        return dataclasses.replace(self, places=self.places[which])

    def __len__(self) -> int:
        return len(self.places)

    def _column(self, dtype: str, byte_offset: int) -> NDArray[Any]:
        count = (len(self.data) - 8) // self.record_bytes
        column: NDArray[Any] = np.ndarray(
            count, dtype, self.data, byte_offset, (self.record_bytes,)
        )
        return column if len(self.places) == count else column[self.places]

    def raw(self, channel: Channel) -> NDArray[Any]:
        if channel.kind in VIRTUAL:
            return self.first + self.places
        if channel.data_type in BIG_ENDIAN_TYPES:
            words = self._column(">u8", channel.byte_offset).astype(np.uint64)
            bits_above = -(channel.bit_offset + channel.bits) % 8
        else:
            words = self._column("<u8", channel.byte_offset)
            bits_above = 64 - channel.bit_offset - channel.bits
        top = words << np.uint64(bits_above)
        if channel.data_type in SIGNED_TYPES:
            return top.view(np.int64) >> (64 - channel.bits)
        numbers = top >> np.uint64(64 - channel.bits)
        if channel.data_type in FLOAT_TYPES:
            size = channel.bits // 8
            return numbers.astype(f"u{size}").view(f"f{size}").astype(np.float64)
        return numbers.view(np.int64)

    def bytes_of(self, channel: Channel, width: int) -> NDArray[np.uint8]:
        """Return the first `width` bytes of each record's sample. There must be a record."""
        samples = np.ascontiguousarray(self._column(f"V{width}", channel.byte_offset))
        return samples.view(np.uint8).reshape(len(self), width)

    def valid(self, channels: Iterable[Channel]) -> "Records":
        records = self
        for bit in {channel.invalidation_bit for channel in channels}:
            if bit is not None:
                records = records[records._column("u1", bit // 8) & (1 << bit % 8) == 0]
        return records


class DataGroup:
    """Channel groups that share their data blocks.

    Where their records are mixed, they are sorted into files.
    """

    def __init__(self, blocks: Blocks, block: Block, files: contextlib.ExitStack) -> None:
        self.groups = [read_group(blocks, group) for group in blocks.chain(block.links[1])]
        self._blocks = blocks
        self._files = files
        self._data_address = block.links[2]
        (self._id_bytes,) = blocks.fields(block, "<B")
        self._sorted: dict[int, BinaryIO] | None = None  # by the group's address

    def records(self, group: Group) -> Iterator[Records]:
        size = group.record_bytes
        if not size:
            return
        first = 0
        rest = b""
        for chunk in self._chunks(group.address):
            data = b"".join((rest, chunk, bytes(8)))
            count = (len(data) - 8) // size
            rest = data[count * size : -8]
            if not self._blocks.unfinished:
                count = min(count, group.record_count - first)
            if count:
                yield Records(data, size, first, np.arange(count))
            first += count
        self._blocks.damaged |= any(rest) or (
            not self._blocks.unfinished and first < group.record_count
        )

    def samples(self, channel: Channel) -> NDArray[np.uint8]:
        """Return a variable-length channel's samples, length-prefixed and mapped from a file."""
        if any(group.address == channel.data_address for group in self.groups):
            file = self._sorted_files().get(channel.data_address)
        else:
            file = self._new_file()
            file.writelines(self._blocks.data(channel.data_address))
        if file is None or not file.seek(0, 2):
            return np.zeros(0, np.uint8)
        return np.asarray(np.memmap(file, np.uint8, "r"))

    def _new_file(self) -> BinaryIO:
        return self._files.enter_context(tempfile.TemporaryFile())

    def _chunks(self, address: int) -> Iterator[bytes]:
        if not self._id_bytes:
            yield from self._blocks.data(self._data_address)
        elif file := self._sorted_files().get(address):
            file.seek(0)
            yield from iter(partial(file.read, mdf_blocks.CHUNK_BYTES), b"")

    def _sorted_files(self) -> dict[int, BinaryIO]:
        if self._sorted is None:
            self._sorted = {}
            for group, records in self._unmixed():
                if group.address not in self._sorted:
                    self._sorted[group.address] = self._new_file()
                self._sorted[group.address].write(records)
        return self._sorted

    def _unmixed(self) -> Iterator[tuple[Group, bytes]]:
        """Yield each chunk's records of each group, without their IDs."""
        groups = {group.record_id: group for group in self.groups}
        sizes = {group.record_id: group.record_bytes for group in self.groups}
        rest = b""
        for chunk in self._blocks.data(self._data_address):
            data = rest + chunk
            bounds, derailed = _record_bounds(data, self._id_bytes, sizes)
            starts = bounds[:-1] + self._id_bytes
            record_ids = _gather(data, bounds[:-1], self._id_bytes).view(f"<u{self._id_bytes}")
            for record_id in np.unique(record_ids).tolist():
                own = record_ids == record_id
                size = sizes[record_id]
                records = (
                    _gather(data, starts[own], size)
                    if size
                    else _spans(data, starts[own], bounds[1:][own])
                )
                yield groups[record_id], records.tobytes()
            rest = data[bounds[-1] :]
            if derailed:
                break
        self._blocks.damaged |= any(rest) or len(rest) >= BLOCK_ALIGNMENT


def _record_bounds(
    data: bytes, id_bytes: int, sizes: Mapping[int, int | None]
) -> tuple[Ints, bool]:
    """Return the bounds of the whole records, and whether something else follows them."""
    steps = {record_id: 0 if size is None else id_bytes + size for record_id, size in sizes.items()}
    length_at = LENGTH.unpack_from
    prefix_bytes = id_bytes + LENGTH.size
    end = len(data)
    bounds = []
    at = 0
    derailed = False
    try:
        while at <= end:
            bounds.append(at)
            record_id = (
                data[at] if id_bytes == 1 else int.from_bytes(data[at : at + id_bytes], "little")
            )
            at += steps[record_id] or prefix_bytes + length_at(data, at + id_bytes)[0]
    except KeyError:
        derailed = end - at >= BLOCK_ALIGNMENT
    except (IndexError, struct.error):  # the data ends here, or inside this record's length
        pass
    if derailed and len(bounds) > 1:
        # What a power cut left unwritten may have begun inside the last record.
        bounds.pop()
    return np.array(bounds), derailed


def _gather(data: bytes, starts: Ints, size: int) -> NDArray[Any]:
    """Return the `size` bytes at each start, as one element each."""
    everywhere: NDArray[Any] = np.ndarray(
        max(0, len(data) - size + 1), f"V{size}", data, strides=(1,)
    )
    gathered: NDArray[Any] = everywhere[starts]
    return gathered


def _spans(data: bytes, starts: Ints, ends: Ints) -> NDArray[np.uint8]:
    """Return the bytes from each start to its end, joined."""
    edges = np.column_stack((starts, ends)).ravel()
    inside = np.repeat(np.tile([False, True], len(starts)), np.diff(edges, prepend=0))
    joined: NDArray[np.uint8] = np.frombuffer(data, np.uint8, len(inside))[inside]
    return joined
