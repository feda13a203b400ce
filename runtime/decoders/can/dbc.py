"""Where each signal of a DBC lies in its frame."""

import contextlib
import dataclasses
import io
from collections import Counter
from dataclasses import dataclass
from typing import Any

from limphome.runtime.blocks import EXTENDED_FLAG, ID_MASK
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.decoders.can.dbc_cleanup import essentials, j1939_test, lines_of

ALL_BITS = 0xFFFFFFFF
SOURCE_BITS = 0xFF
# PGNs 126976 to 130815. The proprietary ones are J1939's too.
NMEA_2000_GROUPS = range(0x1F000, 0x1FF00)


@dataclass(frozen=True)
class Field:
    """A run of bits. `start` counts from the payload's lowest bit, or its highest if big-endian."""

    start: int
    size: int
    big_endian: bool
    signed: bool = False
    floating: bool = False
    factor: float = 1.0
    offset: float = 0.0
    # Numbers from this one up, before scaling, mean "not available" or an error.
    unavailable_from: int | None = None

    @property
    def bytes_needed(self) -> int:
        return (self.start + self.size + 7) // 8


@dataclass(frozen=True)
class Selector:
    """The raw values that a multiplexer must have, as inclusive ranges."""

    field: Field
    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Message:
    """A CAN ID with its multiplexer values."""

    name: str
    frame_id: int
    length: int
    selectors: tuple[Selector, ...] = ()
    mask: int = ALL_BITS  # the bits of a frame's ID that must agree

    @property
    def j1939(self) -> bool:
        return self.mask != ALL_BITS

    def from_source(self, address: int) -> "Message":
        return dataclasses.replace(
            self, frame_id=self.frame_id & ~SOURCE_BITS | address, mask=self.mask | SOURCE_BITS
        )

    def matches(self, ids: Ints) -> Bools:
        matching: Bools = (
            ids & self.mask == self.frame_id & self.mask if self.j1939 else ids == self.frame_id
        )
        return matching


def group_mask(frame_id: int) -> int:
    """Return the bits of a J1939 ID that name its parameter group.

    Below 240, the format's next byte is an address.
    """
    return ALL_BITS & ~ID_MASK | (0x03FFFF00 if frame_id >> 16 & 0xFF >= 240 else 0x03FF0000)


@dataclass(frozen=True)
class Signal:
    message: Message
    field: Field
    flaw: str | None = None  # why it cannot be decoded for sure


def parse_dbc(content: bytes, j1939: bool | None = None) -> dict[str, Signal]:
    """Return every signal by its name `MESSAGE.SIGNAL`. Lines that cannot be read are passed over.

    `j1939` says whether 29-bit IDs are J1939's, where the DBC is not to be believed on that.
    """
    from canmatrix.formats import dbc

    # Canmatrix prints the lines that it cannot read, and standard output is for results.
    with contextlib.redirect_stdout(io.StringIO()):
        lines = lines_of(content)
        matrix = dbc.load(io.BytesIO(essentials(lines)))
    messages = []
    is_j1939 = j1939_test(lines)
    for frame in matrix.frames:
        frame_id = frame.arbitration_id.id | (EXTENDED_FLAG if frame.arbitration_id.extended else 0)
        by_group = frame.arbitration_id.extended and (
            is_j1939(frame_id) if j1939 is None else j1939
        )
        messages.append(
            Message(
                frame.name,
                frame_id,
                frame.size,
                mask=group_mask(frame_id) if by_group else ALL_BITS,
            )
        )
    listed = Counter(message.frame_id & message.mask for message in messages)
    signals = dict[str, Signal]()
    for frame, message in zip(matrix.frames, messages, strict=True):
        if message.j1939 and listed[message.frame_id & message.mask] > 1:
            # The DBC tells its senders apart.
            message = dataclasses.replace(message, mask=message.mask | 0xFFFF)
        for signal in frame.signals:
            selected = dataclasses.replace(message, selectors=_selectors(frame, signal))
            lost = signal.mux_val is not None and not selected.selectors
            found = Signal(
                selected, _field(signal, message), "it has no multiplexer" if lost else None
            )
            add_signal(signals, f"{frame.name}.{signal.name}", found)
    return signals


def add_signal(signals: dict[str, Signal], name: str, signal: Signal) -> None:
    if signals.setdefault(name, signal) != signal:
        signals[name] = dataclasses.replace(signal, flaw="it is defined in two ways")


def _unavailable_from(signal: Any, message: Message) -> int | None:
    """Return the lowest number that J1939 or NMEA 2000 keeps for codes such as "not available"."""
    size: int = signal.size
    if not message.j1939 or signal.is_float or not 1 < size <= 64:
        return None
    if (message.frame_id >> 8) & 0x3FFFF in NMEA_2000_GROUPS:
        codes = 3 if size >= 8 else 2 if size >= 4 else 1
        magnitude_bits = size - 1 if signal.is_signed else size
        return (1 << magnitude_bits) - codes
    if signal.is_signed:  # J1939 has no signed numbers, so such a field is a maker's own
        return None
    return 0xFB << (size - 8) if size >= 8 else (1 << size) - 2


def _field(signal: Any, message: Message) -> Field:
    return Field(
        signal.start_bit,
        signal.size,
        not signal.is_little_endian,
        signal.is_signed and not signal.is_float,
        signal.is_float,
        float(signal.factor),
        float(signal.offset),
        _unavailable_from(signal, message),
    )


def _selectors(frame: Any, signal: Any) -> tuple[Selector, ...]:
    selectors: list[Selector] = []
    # The bound ends a chain of multiplexers that a faulty DBC has tied in a loop.
    while signal.mux_val is not None and len(selectors) < len(frame.signals):
        ranges = signal.mux_val_grp or [(signal.mux_val, signal.mux_val)]
        signal = frame.signal_by_name(signal.muxer_for_signal) or frame.get_multiplexer
        if signal is None:
            break
        field = Field(signal.start_bit, signal.size, not signal.is_little_endian)
        selectors.append(Selector(field, tuple((int(low), int(high)) for low, high in ranges)))
    return tuple(selectors)
