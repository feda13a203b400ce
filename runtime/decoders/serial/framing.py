"""Finding binary frames in a stream, by their first bytes and their checksum."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from limphome.runtime.decoders.base import Reading, Signals
from limphome.runtime.decoders.checksums import Checksum

ByteOrder = Literal["little", "big"]
Rows = Sequence[tuple[Signals, Sequence[float]]]


@dataclass(frozen=True)
class Word:
    at: int  # from the frame's first byte
    form: str  # for struct
    scale: float = 1.0
    offset: float = 0.0
    valid: tuple[float, float] = (-math.inf, math.inf)
    # A byte, and the bits of it that must be set for the value to count.
    flag: tuple[int, int] | None = None

    def read(self, frame: bytes) -> float:
        value: float = struct.unpack_from(self.form, frame, self.at)[0] * self.scale + self.offset
        flagged = self.flag is None or frame[self.flag[0]] & self.flag[1] == self.flag[1]
        return value if flagged and self.valid[0] <= value <= self.valid[1] else math.nan

    def write(self, frame: bytearray, value: float) -> None:
        raw = (value - self.offset) / self.scale
        try:
            struct.pack_into(
                self.form, frame, self.at, raw if self.form[-1] in "efd" else round(raw)
            )
        except struct.error as error:
            raise OverflowError(value) from error
        if self.flag:
            frame[self.flag[0]] |= self.flag[1]


@dataclass(frozen=True)
class Framing:
    sync: bytes
    longest: int
    checksum: Checksum
    checksum_from: int = 0
    checksum_order: ByteOrder = "little"
    # Given the frame's first bytes, for one whose length varies. None says that it is no such
    # frame.
    length_of: Callable[[bytes], int | None] | None = field(default=None, compare=False)

    def seal(self, body: bytes) -> bytes:
        return body + self.checksum.of(body[self.checksum_from :]).to_bytes(
            self.checksum.size, self.checksum_order
        )

    def is_sound(self, frame: bytes) -> bool:
        return self.seal(frame[: len(frame) - self.checksum.size]) == frame


@dataclass(frozen=True)
class Kind:
    framing: Framing
    messages: Sequence[Signals]  # that are wanted of it, and that a damaged frame spoils
    rows_of: Callable[[bytes], Rows]

    @classmethod
    def of_words(
        cls, framing: Framing, words: Mapping[str, Word], holds: Callable[[bytes], bool] = bool
    ) -> "Kind":
        signals = tuple(words)

        def rows_of(frame: bytes) -> Rows:
            values = (
                [word.read(frame) for word in words.values()]
                if holds(frame)
                else [math.nan] * len(words)
            )
            return [(signals, values)] if signals else []

        return cls(framing, [signals] if signals else [], rows_of)


class FrameReader:
    """Frames are judged in the order in which they end.

    So a damaged length holds up none that follow it.
    """

    HEADER_BYTES = 8  # enough to tell a length from

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._kinds = kinds
        self._longest = max(kind.framing.longest for kind in kinds)
        self._tail = b""

    def __call__(self, data: bytes) -> Iterator[Reading]:
        text = self._tail + data
        held = len(self._tail)
        taken = 0
        for end, start, index in sorted(self._candidates(text, held)):
            if start >= taken:
                kind = self._kinds[index]
                frame = text[start:end]
                if kind.framing.is_sound(frame):
                    rows = kind.rows_of(frame)
                    taken = end
                else:
                    rows = [(signals, [math.nan] * len(signals)) for signals in kind.messages]
                yield from ((end - held, signals, values) for signals, values in rows)
        self._tail = text[max(taken, len(text) - self._longest) :]

    def _candidates(self, text: bytes, held: int) -> Iterator[tuple[int, int, int]]:
        for index, kind in enumerate(self._kinds):
            framing = kind.framing
            start = -1
            while (start := text.find(framing.sync, start + 1)) >= 0:
                header = text[start : start + self.HEADER_BYTES]
                length = framing.length_of(header) if framing.length_of else framing.longest
                if length and held < start + length <= len(text):
                    yield start + length, start, index
