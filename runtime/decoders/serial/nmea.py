"""The `nmea` protocol: sentences from any talker, with a checksum, amid any other traffic."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.decoders.base import Reader, Reading, Signals, StreamProtocol
from limphome.runtime.decoders.checksums import xor8

MAX_BODY_BYTES = 400  # the standard allows 82, and makers take more
KNOT = 1852 / 3600
ANY_TALKER = "[A-OQ-Z][A-Z0-9]"  # with a P, a sentence is a maker's own: $PGRMC is no RMC

Cells = list[bytes]


@dataclass(frozen=True)
class _Number:
    at: int  # among the cells after the sentence's name
    scale: float = 1.0

    def read(self, cells: Cells) -> float:
        return float(cells[self.at]) * self.scale

    def write(self, value: float) -> dict[int, str]:
        return {self.at: f"{value / self.scale:.9g}"}


@dataclass(frozen=True)
class _Angle:
    """Degrees and minutes, followed by the hemisphere."""

    at: int
    signs: Mapping[bytes, int]
    most: float

    def read(self, cells: Cells) -> float:
        whole, minutes = divmod(float(cells[self.at]), 100.0)
        degrees = whole + minutes / 60.0
        return (
            self.signs[cells[self.at + 1]] * degrees
            if minutes < 60.0 and 0.0 <= degrees <= self.most
            else math.nan
        )

    def write(self, value: float) -> dict[int, str]:
        whole, minutes = divmod(round(abs(value) * 60, 8), 60)
        return {
            self.at: f"{whole:02.0f}{minutes:011.8f}",
            self.at + 1: list(self.signs)[value < 0].decode(),
        }


def _position(at: int) -> dict[str, _Number | _Angle]:
    return {
        "lat": _Angle(at, {b"N": 1, b"S": -1}, 90.0),
        "lon": _Angle(at + 2, {b"E": 1, b"W": -1}, 180.0),
    }


@dataclass(frozen=True)
class _Sentence:
    fields: Mapping[str, _Number | _Angle]
    has_fix: Callable[[Cells], bool] = bool
    # The cells that say so, for the player.
    with_fix: Mapping[int, str] = field(default_factory=dict)


def _numbers(**places: int) -> dict[str, _Number | _Angle]:
    return {name: _Number(at) for name, at in places.items()}


SENTENCES = {
    "RMC": _Sentence(
        {**_position(2), "speed": _Number(6, KNOT), **_numbers(speed_knots=6, course=7)},
        lambda cells: cells[1] == b"A" and cells[11:12] != [b"N"],
        {1: "A", 11: "A"},
    ),
    "GGA": _Sentence(
        {**_position(1), **_numbers(quality=5, satellites=6, hdop=7, altitude=8)},
        lambda cells: int(cells[5]) > 0,
        {5: "1", 9: "M", 13: ""},
    ),
    "GNS": _Sentence(
        {**_position(1), **_numbers(satellites=6, hdop=7, altitude=8)},
        lambda cells: bool(cells[5].strip(b"N")),
        {5: "A", 11: ""},
    ),
    "GLL": _Sentence(
        _position(0), lambda cells: cells[5:6] != [b"V"] and cells[6:7] != [b"N"], {5: "A"}
    ),
    "VTG": _Sentence(
        {"speed": _Number(4, KNOT), **_numbers(speed_knots=4, course=0)},
        lambda cells: cells[8:9] != [b"N"] and cells[1] in (b"T", b""),
        {1: "T", 5: "N", 8: "A"},
    ),
    "GSA": _Sentence(
        _numbers(pdop=14, hdop=15, vdop=16),
        lambda cells: int(cells[1]) > 1 and len(cells) <= 18,
        {1: "3", 16: ""},
    ),
    "GST": _Sentence(_numbers(lat_error=5, lon_error=6, altitude_error=7)),
    "HDT": _Sentence(_numbers(heading=0), with_fix={1: "T"}),
    "ROT": _Sentence({"rate": _Number(0, 1 / 60)}, lambda cells: cells[1] == b"A", {1: "A"}),
}


class Nmea(StreamProtocol):
    KEYS = ("talker", "sentences")

    def __init__(self, section: TomlTable) -> None:
        super().__init__(section)
        self._talker = section.get("talker", str, "").upper()
        declared = section.section("sentences")
        if not re.fullmatch(f"({ANY_TALKER})?", self._talker):
            section.fail("talker", f"expected two letters, such as GN, found {self._talker!r}.")
        own = {}
        for name in declared.values:
            names = declared.get(name, list)
            if not re.fullmatch(r"[A-Z0-9]{3,12}(,[A-Z0-9]+)?", name) or not all(
                isinstance(name, str) for name in names
            ):
                declared.fail(
                    name,
                    'expected a name as it stands after the $, and its cells\' names, or "" to '
                    "skip.",
                )
            own[name] = _Sentence({cell: _Number(at) for at, cell in enumerate(names) if cell})
        self._sentences = SENTENCES | own
        self.messages = {
            name: tuple(f"{name}.{cell}" for cell in s.fields)
            for name, s in self._sentences.items()
        }

    def _field(self, signal: str) -> _Number | _Angle:
        name, _, cell = signal.partition(".")
        return self._sentences[name].fields[cell]

    def place_of(self, signal: str) -> Hashable:
        return "nmea", self._field(signal).at

    def reader(self, wanted: Mapping[str, Signals]) -> Reader:
        talker = self._talker or ANY_TALKER
        tail = b""
        heads = "|".join(talker + name if len(name) == 3 else name for name in wanted)
        pattern = re.compile(
            rf"\$(({heads}),([ -#%-)+-~]{{0,{MAX_BODY_BYTES}}}))"
            r"(?:\*([0-9A-Fa-f]{2})|[\r\n])".encode()
        )
        kinds = {
            name.encode(): (
                signals,
                self._sentences[name].has_fix,
                [self._field(signal).read for signal in signals],
            )
            for name, signals in wanted.items()
        }

        def read(data: bytes) -> Iterator[Reading]:
            nonlocal tail
            text = tail + data
            held = len(tail)
            end = 0
            for match in pattern.finditer(text):
                whole, head, body, checksum = match.groups()
                signals, has_fix, fields = kinds.get(head) or kinds[head[2:]]
                cells = body.split(b",")
                end = match.end()
                try:
                    sound = checksum and xor8(whole) == int(checksum, 16) and has_fix(cells)
                    values = (
                        [read_field(cells) for read_field in fields]
                        if sound
                        else [math.nan] * len(fields)
                    )
                except (ValueError, LookupError):
                    values = [
                        _or_nan(read_field, cells) if _or_nan(has_fix, cells) is True else math.nan
                        for read_field in fields
                    ]
                yield end - held, signals, values
            start = text.rfind(b"$", max(end, len(text) - 2 * MAX_BODY_BYTES))
            tail = text[start:] if start >= 0 else b""

        return read

    def encode(self, values: Mapping[str, float]) -> bytes:
        name = next(iter(values)).partition(".")[0]
        cells = dict(self._sentences[name].with_fix)
        for signal, value in values.items():
            cells |= self._field(signal).write(value)
        head = (self._talker or "GP") + name if len(name) == 3 else name
        text = ",".join([head, *(cells.get(at, "") for at in range(max(cells) + 1))]).encode()
        return b"$%s*%02X\r\n" % (text, xor8(text))


def _or_nan(read: Callable[[Cells], float], cells: Cells) -> float:
    try:
        return read(cells)
    except (ValueError, LookupError):
        return math.nan
