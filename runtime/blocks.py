"""What goes into the core: timestamped data in columns, and the times at which to decide.

What is made anew at every tick is not frozen, since that takes four times as long.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.common.types import NO_TIMES, Bools, Ints

# A CAN packet's ID carries SocketCAN's flags.
EXTENDED_FLAG = 0x80000000
REMOTE_FLAG = 0x40000000
ERROR_FLAG = 0x20000000
ID_MASK = 0x1FFFFFFF
# No frame, but a count of those that the kernel had no room for.
DROPPED_ID = ERROR_FLAG | 0x10000000
FRAME_LENGTHS = (*range(9), 12, 16, 20, 24, 32, 48, 64)  # by length code

# A pushed array that was left out of the recording has this flag in its ID.
OMITTED_FLAG = 0x80000000

Packet = tuple[int, int, bytes]  # arrival time, ID, payload
# Signals are float64. An array keeps its own type, which may be as narrow as uint8 or float16.
Values: TypeAlias = NDArray[Any]


def as_floats(values: Values) -> Values:
    """Return the values as float32 or wider, in which arithmetic does not wrap around."""
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def frame_id_of(message: Any) -> int:
    """Return the ID of one of python-can's messages, with its flags."""
    flags = EXTENDED_FLAG * message.is_extended_id | REMOTE_FLAG * message.is_remote_frame
    return int(message.arbitration_id & ID_MASK | flags | ERROR_FLAG * message.is_error_frame)


@dataclass(slots=True)
class Packets:
    """Raw data from one link, in arrival order.

    A packet is a CAN frame, a pushed array, or a serial read with an ID of 0.
    """

    t_ns: Ints
    ids: Ints
    lengths: Ints
    data: bytes  # the payloads, end to end

    @classmethod
    def of(cls, packets: Sequence[Packet]) -> Packets:
        if not packets:
            return _NO_PACKETS
        times, ids, payloads = zip(*packets, strict=True)
        columns = np.array([times, ids, tuple(map(len, payloads))], np.int64)
        return cls(columns[0], columns[1], columns[2], b"".join(payloads))

    @classmethod
    def join(cls, parts: Sequence[Packets]) -> Packets:
        if len(parts) < 2:
            return parts[0] if parts else _NO_PACKETS
        return cls(
            np.concatenate([part.t_ns for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            b"".join(part.data for part in parts),
        )

    def __len__(self) -> int:
        return len(self.t_ns)

    def split(self, count: int) -> tuple[Packets, Packets]:
        size = int(self.lengths[:count].sum())
        return (
            Packets(self.t_ns[:count], self.ids[:count], self.lengths[:count], self.data[:size]),
            Packets(self.t_ns[count:], self.ids[count:], self.lengths[count:], self.data[size:]),
        )

    def dropped(self) -> int:
        """Return how many frames of a CAN link the kernel says that it dropped."""
        counts = self.ids == DROPPED_ID
        ends = self.lengths.cumsum()[counts].tolist() if np.count_nonzero(counts) else []
        return sum(int.from_bytes(self.data[end - 4 : end], "little") for end in ends)

    def each(self) -> list[Packet]:
        lengths = self.lengths.tolist()
        payloads = [
            self.data[end - size : end]
            for end, size in zip(accumulate(lengths), lengths, strict=True)
        ]
        return list(zip(self.t_ns.tolist(), self.ids.tolist(), payloads, strict=True))


_NO_PACKETS = Packets(NO_TIMES, NO_TIMES, NO_TIMES, b"")


@dataclass(slots=True)
class Samples:
    """The decoded arrivals of one message. A single value that could not be read is NaN.

    The flags are for whole samples, and may be None if no sample has them. The values of a flagged
    sample mean nothing.
    """

    signals: tuple[str, ...]
    t_ns: Ints
    order: Ints  # which came first, among samples of one link with the same time
    values: Values  # [samples, signals]
    rejected: Bools | None = None
    unrecorded: Bools | None = None  # only its time was recorded

    @classmethod
    def by_message(cls, parts: Sequence[Samples]) -> list[Samples]:
        """Join consecutive parts into one for each message."""
        grouped: dict[tuple[str, ...], list[Samples]] = {}
        for part in parts:
            grouped.setdefault(part.signals, []).append(part)
        return [
            cls(
                signals,
                np.concatenate([part.t_ns for part in group]),
                np.concatenate([part.order for part in group]),
                np.concatenate([part.values for part in group]),
                _join_flags([part.rejected for part in group], group),
                _join_flags([part.unrecorded for part in group], group),
            )
            for signals, group in grouped.items()
        ]

    def __getitem__(self, which: slice | Bools | Ints) -> Samples:
        return Samples(
            self.signals,
            self.t_ns[which],
            self.order[which],
            self.values[which],
            None if self.rejected is None else self.rejected[which],
            None if self.unrecorded is None else self.unrecorded[which],
        )


def _join_flags(flags: Sequence[Bools | None], parts: Sequence[Samples]) -> Bools | None:
    if all(flagged is None for flagged in flags):
        return None
    return np.concatenate(
        [
            np.zeros(len(part.t_ns), bool) if flagged is None else flagged
            for flagged, part in zip(flags, parts, strict=True)
        ]
    )


@dataclass(frozen=True)
class LinkEvent:
    t_ns: int
    link: str
    up: bool
    detail: str = ""


@dataclass(slots=True)
class Block:
    """All that happened after the previous block, up to and including `until_ns`."""

    until_ns: int
    ticks_ns: Ints = field(default_factory=lambda: NO_TIMES)
    packets: Mapping[str, Packets] = field(default_factory=dict)  # by link
    # The samples of tables, by `Feed.key`.
    samples: Mapping[str, Sequence[Samples]] = field(default_factory=dict)
    link_events: Sequence[LinkEvent] = ()
    stalls_ns: Sequence[tuple[int, int]] = ()  # spans in which the host did not read its links
    gap: bool = False  # nothing is known of this time, but which links were down at its end
