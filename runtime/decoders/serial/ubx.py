"""The `ubx` protocol of u-blox receivers: position, attitude and IMU messages."""

import math
import struct
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.decoders.base import Reader, Signals, StreamProtocol
from limphome.runtime.decoders.checksums import CHECKSUMS
from limphome.runtime.decoders.serial.framing import FrameReader, Framing, Kind, Rows, Word

HEADER = 6
TRAILER = 2


def _framing(number: int, lengths: Collection[int]) -> Framing:
    def length_of(header: bytes) -> int | None:
        length = int.from_bytes(header[4:HEADER], "little")
        return HEADER + length + TRAILER if len(header) >= HEADER and length in lengths else None

    sync = b"\xb5\x62" + number.to_bytes(2, "big")
    longest = HEADER + max(lengths) + TRAILER
    return Framing(sync, longest, CHECKSUMS["fletcher16"], 2, length_of=length_of)


def _run(names: str, at: int, form: str, scale: float = 1) -> dict[str, Word]:
    """Words that follow one another, from a place in the payload."""
    size = struct.calcsize(form)
    return {
        name: Word(HEADER + at + size * n, f"<{form}", scale)
        for n, name in enumerate(names.split())
    }


@dataclass(frozen=True)
class _Fixed:
    framing: Framing
    words: Mapping[str, Word]
    holds: Callable[[bytes], bool] = bool
    # Bytes of the payload that make it hold, for the player.
    holding: tuple[tuple[int, int], ...] = ()


def _has_fix(frame: bytes) -> bool:
    return (
        1 <= frame[HEADER + 20] <= 4 and bool(frame[HEADER + 21] & 1) and not frame[HEADER + 78] & 1
    )


_POSITION = {
    **_run("fixType", 20, "B"),
    **_run("numSV", 23, "B"),
    **_run("lon lat", 24, "i", 1e-7),
    **_run("height hMSL", 32, "i", 1e-3),
    **_run("hAcc vAcc", 40, "I", 1e-3),
    **_run("velN velE velD gSpeed", 48, "i", 1e-3),
    **_run("headMot", 64, "i", 1e-5),
    **_run("sAcc", 68, "I", 1e-3),
    **_run("pDOP", 76, "H", 0.01),
}
_ATTITUDE = _run("roll pitch heading", 8, "i", 1e-5)
_DYNAMICS = {
    name: Word(HEADER + 12 + 4 * n, "<i", 1e-3 if n < 3 else 1e-2, flag=(HEADER + 1, 1 << n))
    for n, name in enumerate(["xAngRate", "yAngRate", "zAngRate", "xAccel", "yAccel", "zAccel"])
}
FIXED = {
    "NAV-PVT": _Fixed(_framing(0x0107, (84, 92)), _POSITION, _has_fix, ((20, 3), (21, 1))),
    "NAV-ATT": _Fixed(_framing(0x0105, (32,)), _ATTITUDE),
    "HNR-ATT": _Fixed(_framing(0x2801, (32,)), _ATTITUDE),
    "ESF-INS": _Fixed(_framing(0x1015, (36,)), _DYNAMICS),
    "HNR-INS": _Fixed(_framing(0x2802, (36,)), _DYNAMICS),
}

# ESF-RAW and ESF-MEAS hold lists of 24-bit values, each with its type. These are the types and
# their scales.
ACCELERATIONS = {"xAccel": (16, 2**-10), "yAccel": (17, 2**-10), "zAccel": (18, 2**-10)}
TURNS = {
    "xAngRate": (14, 2**-12),
    "yAngRate": (13, 2**-12),
    "zAngRate": (5, 2**-12),
    "temperature": (12, 0.01),
}
TYPES = ACCELERATIONS | TURNS
RAW = _framing(0x1003, range(12, 2053, 8))
MEASURED = _framing(0x1002, range(12, 137, 4))
# A receiver sends accelerations and turns in separate ESF-MEAS frames, so they are two messages.
LISTED = {"ESF-RAW": TYPES, "ESF-MEAS.accelerations": ACCELERATIONS, "ESF-MEAS.turns": TURNS}


def _type_of(signal: str) -> tuple[int, float]:
    return TYPES[signal.partition(".")[2]]


def _rows_in(words: Collection[int], messages: Collection[Signals]) -> Rows:
    values = {word >> 24 & 0x3F: (word & 0xFFFFFF ^ 0x800000) - 0x800000 for word in words}
    types = {signals: list(map(_type_of, signals)) for signals in messages}
    return [
        (signals, [values.get(number, math.nan) * scale for number, scale in parts])
        for signals, parts in types.items()
        if any(number in values for number, _ in parts)
    ]


def _raw_rows(messages: Collection[Signals], frame: bytes) -> Rows:
    """A frame holds several samples, each with its own time tag."""
    samples = groupby(struct.iter_unpack("<II", frame[HEADER + 4 : -TRAILER]), lambda pair: pair[1])
    return [row for _, pairs in samples for row in _rows_in([word for word, _ in pairs], messages)]


def _measured_rows(messages: Collection[Signals], frame: bytes) -> Rows:
    words = [word for (word,) in struct.iter_unpack("<I", frame[HEADER + 8 : -TRAILER])]
    # With the flag 8, the last word is a time.
    return _rows_in(words[:-1] if frame[HEADER + 4] & 8 else words, messages)


class Ubx(StreamProtocol):
    def __init__(self, section: TomlTable) -> None:
        super().__init__(section)
        named = {name: fixed.words for name, fixed in FIXED.items()} | LISTED
        self.messages = {
            key: tuple(f"{key.partition('.')[0]}.{name}" for name in names)
            for key, names in named.items()
        }

    def reader(self, wanted: Mapping[str, Signals]) -> Reader:
        kinds = [
            Kind.of_words(
                fixed.framing,
                {signal: fixed.words[signal.partition(".")[2]] for signal in signals},
                fixed.holds,
            )
            for name, signals in wanted.items()
            if (fixed := FIXED.get(name))
        ]
        for name, framing, rows_of in (
            ("ESF-RAW", RAW, _raw_rows),
            ("ESF-MEAS", MEASURED, _measured_rows),
        ):
            messages = [signals for key, signals in wanted.items() if key.startswith(name)]
            if messages:
                kinds.append(Kind(framing, messages, partial(rows_of, messages)))
        return FrameReader(kinds)

    def encode(self, values: Mapping[str, float]) -> bytes:
        name = next(iter(values)).partition(".")[0]
        fixed = FIXED.get(name)
        if fixed:
            framing = fixed.framing
            body = bytearray(fixed.framing.longest - TRAILER)
            for at, byte in fixed.holding:
                body[HEADER + at] = byte
            for signal, value in values.items():
                fixed.words[signal.partition(".")[2]].write(body, value)
        else:
            framing, padding = (RAW, bytes(4)) if name == "ESF-RAW" else (MEASURED, b"")
            body = bytearray(HEADER + 8 - len(padding))
            for signal, value in values.items():
                number, scale = _type_of(signal)
                body += (
                    round(value / scale).to_bytes(3, "little", signed=True)
                    + bytes([number])
                    + padding
                )
        return framing.seal(
            framing.sync + (len(body) - HEADER).to_bytes(2, "little") + body[HEADER:]
        )
