"""The `binary` protocol: frames of fixed length, as the rig or a preset declares them."""

import math
import struct
from collections.abc import Hashable, Mapping
from importlib.resources import files

from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.decoders.base import Reader, Signals, StreamProtocol
from limphome.runtime.decoders.checksums import CHECKSUMS
from limphome.runtime.decoders.serial.framing import ByteOrder, FrameReader, Framing, Kind, Word

MAX_FRAME_BYTES = 8192
TYPES = dict(
    zip(
        ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64"],
        "BbHhIiQqfd",
        strict=True,
    )
)
ORDERS = ("little", "big")


class Binary(StreamProtocol):
    KEYS = ("preset", "frames")

    def __init__(self, section: TomlTable) -> None:
        super().__init__(section)
        declared = section.sections("frames")
        if "preset" in section:
            presets = TomlTable.parse(
                "presets", files(__package__).joinpath("presets.toml").read_bytes()
            )
            declared = presets.sections(section.choice("preset", presets.values)) | declared
        if not declared:
            section.fail(
                "frames", "a binary link needs a preset, or a table for each kind of frame."
            )
        self._frames = {name: _frame(name, table) for name, table in declared.items()}
        self.messages = {name: tuple(words) for name, (_, words) in self._frames.items()}

    def _frame_of(self, signal: str) -> tuple[Framing, dict[str, Word]]:
        return next(frame for frame in self._frames.values() if signal in frame[1])

    def place_of(self, signal: str) -> Hashable:
        framing, words = self._frame_of(signal)
        return (
            framing.sync,
            words[signal].at,
            words[signal].form,
            words[signal].scale,
            words[signal].offset,
        )

    def reader(self, wanted: Mapping[str, Signals]) -> Reader:
        # Frames that are not wanted are found too, so that none is sought inside them.
        kinds = [
            Kind.of_words(framing, {signal: words[signal] for signal in wanted.get(name, ())})
            for name, (framing, words) in self._frames.items()
        ]
        return FrameReader(kinds)

    def encode(self, values: Mapping[str, float]) -> bytes:
        framing, words = self._frame_of(next(iter(values)))
        body = bytearray(framing.sync.ljust(framing.longest - framing.checksum.size, b"\0"))
        for signal, value in values.items():
            words[signal].write(body, value)
        return framing.seal(bytes(body))


def _order(section: TomlTable, key: str, default: str) -> ByteOrder:
    return "big" if section.choice(key, ORDERS, default) == "big" else "little"


def _frame(name: str, section: TomlTable) -> tuple[Framing, dict[str, Word]]:
    section.allow(
        "sync", "length", "byte_order", "checksum", "checksum_from", "checksum_order", "fields"
    )
    sync = section.hexadecimal("sync")
    checksum = CHECKSUMS[section.choice("checksum", CHECKSUMS)]
    length = section.whole("length", len(sync) + checksum.size, MAX_FRAME_BYTES)
    order = _order(section, "byte_order", "little")
    start = section.whole("checksum_from", 0, length - checksum.size - 1, 0)
    if not checksum.size:
        section.ignore("checksum_from", "the frame has no checksum.")
    if checksum.size < 2:
        section.ignore("checksum_order", "only a checksum of several bytes has an order.")
    words = {}
    for field, field_table in section.sections("fields").items():
        field_table.allow("at", "type", "scale", "offset", "range")
        form = {"little": "<", "big": ">"}[order] + TYPES[field_table.choice("type", TYPES)]
        at = field_table.whole("at", 0, length - checksum.size - struct.calcsize(form))
        scale = field_table.number("scale", -1e30, 1e30, 1)
        offset = field_table.number("offset", -1e30, 1e30, 0)
        valid = field_table.span("range") if "range" in field_table else (-math.inf, math.inf)
        words[f"{name}.{field}"] = Word(
            at, form, scale or field_table.fail("scale", "it cannot be 0."), offset, valid
        )
    return Framing(sync, length, checksum, start, _order(section, "checksum_order", order)), words
