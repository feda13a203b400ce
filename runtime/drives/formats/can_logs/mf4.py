"""The CAN data frames of an MDF 4 file."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.blocks import EXTENDED_FLAG, FRAME_LENGTHS, ID_MASK
from limphome.runtime.common.extras import needing_extra
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.formats.can_logs.frames import (
    MAX_STANDARD_ID,
    Frames,
    needed,
    open_binary,
)
from limphome.runtime.drives.formats.can_logs.mdf_blocks import UNFINISHED_OFFSETS, Blocks
from limphome.runtime.drives.formats.can_logs.mdf_records import (
    LENGTH,
    MASTERS,
    VARIABLE_LENGTH,
    VIRTUAL,
    Channel,
    DataGroup,
    Group,
    Records,
)
from limphome.runtime.drives.formats.reading import failing_as, warn_once
from limphome.runtime.errors import InputError

LOCAL_TIME = 0x01  # the header's flag for a start with no zone


def read_mf4(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    with needing_extra(f"Reading {path}", "mf4"):
        import asammdf  # noqa: F401

    logging.getLogger("asammdf").setLevel(logging.CRITICAL)
    with failing_as(path, "MF4"), open_binary(path) as file, contextlib.ExitStack() as files:
        blocks = Blocks(file)
        data_groups = [
            DataGroup(blocks, block, files) for block in blocks.chain(blocks.header.links[0])
        ]
        streams = [
            _FrameGroup(blocks, data_group, group).frames(wanted)
            for data_group in data_groups
            for group in data_group.groups
            if any(channel.name.partition(".")[0] == "CAN_DataFrame" for channel in group.channels)
        ]
        found = False
        for frames in _merged(streams):
            found = True
            yield frames
    if blocks.damaged and not found:
        raise InputError(
            f"{path} has been cut short or damaged, and no CAN frame is left whole. "
            "The blocks that describe the frames, or that hold their bytes, may have been at its "
            "end."
        )
    if not found:
        raise InputError(f"{path} holds no CAN frames. Export its decoded signals as a table.")
    if blocks.damaged:
        warn_once(path, f"{path} has been cut short or damaged, so some of its frames are missing.")


def _start_us(blocks: Blocks) -> int:
    start_ns, flags = blocks.fields(blocks.header, "<Q4xB")
    start_us: int = (start_ns + 500) // 1000
    if flags & LOCAL_TIME:  # in this machine's zone, as asammdf and python-can take it
        return round((datetime(1970, 1, 1) + timedelta(microseconds=start_us)).timestamp() * 1e6)
    return start_us


class _FrameGroup:
    """A channel group whose records are frames.

    A logger may have one for each bus, direction and kind of ID.
    """

    def __init__(self, blocks: Blocks, data_group: DataGroup, group: Group) -> None:
        self._blocks = blocks
        self._data_group = data_group
        self._group = group
        self._channels = {
            "time" if channel.kind in MASTERS else channel.name.rpartition(".")[2]: channel
            for channel in group.channels
        }
        self._conversions: dict[str, Any] = {}
        self._samples: NDArray[np.uint8] | None = None
        # The samples' offsets, for when the records' own cannot be believed.
        self._offsets: Ints | None = None

    def frames(self, wanted: Collection[Message] | None) -> Iterator[Frames]:
        essential = [
            self._channels[name] for name in ("CAN_DataFrame", "ID") if name in self._channels
        ]
        for chunk in self._data_group.records(self._group):
            records = chunk.valid(essential)
            numbers = self._integers(records, "ID")
            extended = (numbers > MAX_STANDARD_ID) | (self._integers(records, "IDE", default=0) > 0)
            ids = (numbers & ID_MASK) | extended * EXTENDED_FLAG
            whole = self._whole(records)
            if not whole.all():
                self._blocks.damaged = True
                records = records[whole]
                ids = ids[whole]
            kept = needed(ids, wanted)
            if len(kept):
                yield self._frames(records[kept], ids[kept])

    def _frames(self, records: Records, ids: Ints) -> Frames:
        t_us = _start_us(self._blocks) + np.rint(self._values(records, "time") * 1e6).astype(
            np.int64
        )
        buses = self._integers(records, "BusChannel", default=1)
        names = np.unique(buses[np.flatnonzero(np.diff(buses, prepend=-1))])
        lengths = self._lengths(records)
        return Frames(
            lines=records.first + records.places + 1,
            t_ns=t_us * 1000,
            channels=names.searchsorted(buses),
            ids=ids,
            lengths=lengths,
            payloads=self._payloads(records, lengths),
            names=list(map(str, names.tolist())),
        )

    def _channel(self, name: str) -> Channel:
        if name not in self._channels:
            raise ValueError(f"its frames have no channel {name}")
        return self._channels[name]

    def _values(self, records: Records, name: str) -> NDArray[Any]:
        """Return a channel's numbers after their conversion.

        One that only gives them names is passed over.
        """
        channel = self._channel(name)
        raw = records.raw(channel)
        if not channel.conversion_address or not len(raw):
            return raw
        if name not in self._conversions:
            self._conversions[name] = self._blocks.conversion(channel.conversion_address)
        values: NDArray[Any] = self._conversions[name].convert(raw)
        if values.dtype.kind in "iuf":
            return values
        if channel.kind in VIRTUAL:
            raise ValueError(f"its channel {name} holds no numbers")
        return raw

    def _integers(self, records: Records, name: str, default: int | None = None) -> Ints:
        if default is not None and name not in self._channels:
            return np.full(len(records), default)
        values = self._values(records, name)
        return (np.rint(values) if values.dtype.kind == "f" else values).astype(
            np.int64, copy=False
        )

    def _lengths(self, records: Records) -> Ints:
        if "DataLength" in self._channels:
            return self._integers(records, "DataLength")
        codes = self._integers(records, "DLC")
        is_fd = self._integers(records, "EDL", default=0) > 0
        return np.where(is_fd, np.take(FRAME_LENGTHS, codes), np.minimum(codes, 8))

    def _whole(self, records: Records) -> Bools:
        """Tell of which frames the file holds as many bytes as their length says."""
        channel = self._channel("DataBytes")
        stored = np.full(len(records), channel.bits // 8)
        if channel.kind == VARIABLE_LENGTH:
            samples, offsets = self._samples_of(records)
            stored = np.where(offsets < 0, -1, len(samples) - LENGTH.size - offsets)
            if len(samples) >= LENGTH.size:
                prefixes = np.ndarray(len(samples) - LENGTH.size + 1, "<u4", samples, strides=(1,))
                stored = np.minimum(stored, prefixes[offsets.clip(0, len(prefixes) - 1)])
        lengths = self._lengths(records)
        whole: Bools = (lengths >= 0) & (lengths <= np.minimum(stored, FRAME_LENGTHS[-1]))
        return whole

    def _samples_of(self, records: Records) -> tuple[NDArray[np.uint8], Ints]:
        """Return the group's length-prefixed payloads, and where these records' payloads lie."""
        channel = self._channels["DataBytes"]
        if self._samples is None:
            self._samples = self._data_group.samples(channel)
            holder = self._blocks.at(channel.data_address)
            if self._blocks.unfinished & UNFINISHED_OFFSETS and holder and holder.kind == b"CG":
                self._offsets = np.fromiter(_offsets_in(self._samples), np.int64)
        if self._offsets is None:
            return self._samples, records.raw(channel)
        return self._samples, self._offsets.take(records.first + records.places, mode="clip")

    def _payloads(self, records: Records, lengths: Ints) -> NDArray[np.uint8]:
        channel = self._channels["DataBytes"]
        width = max(1, int(lengths.max()))
        if channel.kind != VARIABLE_LENGTH:
            return records.bytes_of(channel, width)
        samples, offsets = self._samples_of(records)
        return samples.take(offsets[:, None] + LENGTH.size + np.arange(width), mode="clip")


def _offsets_in(samples: NDArray[np.uint8]) -> Iterator[int]:
    """Yield where each sample starts, and then where the last one ends."""
    offset = 0
    while offset + LENGTH.size <= len(samples):
        yield offset
        offset += LENGTH.size + LENGTH.unpack_from(samples.data, offset)[0]
    yield offset


def _merged(streams: list[Iterator[Frames]]) -> Iterator[Frames]:
    """Join groups, such as one for each bus, by time."""
    waiting = {stream: frames for stream in streams for frames in itertools.islice(stream, 1)}
    while len(waiting) > 1:
        first = min(waiting, key=lambda stream: waiting[stream].t_ns[-1])
        parts = [waiting.pop(first)]
        for stream, frames in list(waiting.items()):
            early = frames.t_ns <= parts[0].t_ns[-1]
            parts.append(frames[np.flatnonzero(early)])
            waiting[stream] = frames[np.flatnonzero(~early)]
        joined = Frames.join(parts)
        yield joined[joined.t_ns.argsort(kind="stable")]
        topped = {stream: waiting.get(stream) or next(stream, None) for stream in (*waiting, first)}
        waiting = {stream: frames for stream, frames in topped.items() if frames}
    for stream, frames in waiting.items():
        yield frames
        yield from stream
