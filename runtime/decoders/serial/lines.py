"""The `lines` protocol: one sample a line, as numbers between separators."""

import re
from collections.abc import Hashable, Mapping

import numpy as np

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.common.types import MILLISECOND, NEVER, SECOND, Doubles, Ints
from limphome.runtime.decoders.base import Decoder, SerialProtocol, Signals

MAX_LINE_BYTES = 4096
BITS_PER_BYTE = 10

# Lines have no checksum, and the tail of a line can pass for a whole one. So a line is not trusted
# if it was under way when the port opened, or if it paused for so long that its halves may be of
# two lines.
TORN_AFTER_OPEN_NS = 50 * MILLISECOND
MAX_PAUSE_NS = 500 * MILLISECOND

NEWLINE = ord("\n")
_LABEL_END = re.compile(rb"[:=][ \t]*")
NORMALISE = bytes.maketrans(b"\r", b"\n")
# The first that a line has is its separator; with none, that is any blank.
SEPARATORS = (b";", b",", b"|")


class Lines(SerialProtocol):
    KEYS = ("fields", "separator", "prefix")

    def __init__(self, section: TomlTable) -> None:
        super().__init__(section)
        self.fields = section.numbered_names("fields")
        self.separator, self.prefix = (
            section.get(key, str, "").encode() for key in ("separator", "prefix")
        )
        self.messages = {"line": self.fields}

    def decoder(self, wanted: Mapping[str, Signals], baud: int) -> Decoder:
        return LinesDecoder(self, baud)

    def place_of(self, signal: str) -> Hashable:
        return "lines", self.fields.index(signal)

    def encode(self, values: Mapping[str, float]) -> bytes:
        return (
            self.prefix
            + (self.separator or b",").join(b"%r" % values.get(n, 0) for n in self.fields)
            + b"\n"
        )


class LinesDecoder:
    def __init__(self, protocol: Lines, baud: int) -> None:
        self._signals = protocol.fields
        self._separator = protocol.separator
        whole = rb"(?![A-Za-z0-9_])" * protocol.prefix[-1:].isalnum()  # so that IMU2 is no IMU
        self._prefix = (
            re.compile(re.escape(protocol.prefix) + whole + rb"[ \t,;:=]*")
            if protocol.prefix
            else None
        )
        self._labels = [name.encode().lower() for name in protocol.fields]
        self._byte_ns = BITS_PER_BYTE * SECOND // baud
        self._partial = b""
        self._partial_ns = NEVER  # when its first byte arrived
        self._torn_until_ns = NEVER

    def opened(self, t_ns: int) -> None:
        self._partial = b""
        self._torn_until_ns = t_ns + TORN_AFTER_OPEN_NS

    def decode(self, packets: Packets) -> list[Samples]:
        t_ns, lines = self.split(packets)
        if self._prefix:  # other lines are someone else's
            own = {
                at: line[found.end() :]
                for at, line in enumerate(lines)
                if (found := self._prefix.match(line))
            }
            t_ns = t_ns[list(own)]
            lines = list(own.values())
        return (
            [Samples(self._signals, t_ns, np.arange(len(lines)), self._parse(lines))]
            if lines
            else []
        )

    def split(self, packets: Packets) -> tuple[Ints, list[bytes]]:
        """Return the lines that these packets complete, with the time of each.

        A broken one is empty.
        """
        text = self._partial + packets.data.translate(NORMALISE)
        if (
            len(packets) == 1
            and not self._partial
            and self._torn_until_ns == NEVER
            and len(text) <= MAX_LINE_BYTES
        ):
            # All of one time, as in most live ticks, so none is broken.
            *lines, self._partial = text.split(b"\n")
            self._partial_ns = packets.t_ns.item(0)
            lines = list(filter(None, lines))
            return packets.t_ns.repeat(len(lines)), lines
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == NEWLINE)
        starts = np.concatenate(([0], ends + 1))
        # The partial line counts as one more packet, at the front.
        packet_starts = np.concatenate(([0, len(self._partial)], packets.lengths)).cumsum()[:-1]
        packet_ns = np.concatenate(([self._partial_ns], packets.t_ns))
        began_ns = packet_ns[packet_starts.searchsorted(starts, "right") - 1]
        ended_ns = packet_ns[packet_starts.searchsorted(ends, "right") - 1]
        *lines, partial = text.split(b"\n")
        self._partial = partial[: MAX_LINE_BYTES + 1]
        self._partial_ns = int(began_ns[-1])
        if not lines:
            return ended_ns, lines
        sizes = ends - starts[:-1]
        broken = (sizes > MAX_LINE_BYTES) | (
            ended_ns - began_ns[:-1] > MAX_PAUSE_NS + sizes * self._byte_ns
        )
        for index in np.flatnonzero(broken):
            lines[index] = b""
        keep = sizes > 0
        keep[0] &= began_ns[0] > self._torn_until_ns
        self._torn_until_ns = NEVER
        return ended_ns[keep], [
            line for line, kept in zip(lines, keep.tolist(), strict=True) if kept
        ]

    def _parse(self, lines: list[bytes]) -> Doubles:
        width = len(self._signals)
        separator = self._separator or b","
        values: list[float] = []
        for line in lines:
            fields = line.split(separator)
            try:  # float() would read "1_0" as ten
                values += (
                    list(map(float, fields))
                    if len(fields) == width and b"_" not in line
                    else self._dressed(line)
                )
            except ValueError:
                values += self._dressed(line)
        return np.array(values).reshape(-1, width)

    def _dressed(self, line: bytes) -> list[float]:
        """Read a line with another separator, a trailing one, or a name before each number."""
        separator = self._separator.strip() or next(
            (separator for separator in SEPARATORS if separator in line), None
        )
        fields = _LABEL_END.sub(b":", line).strip().removesuffix(separator or b"").split(separator)
        try:
            pairs = zip(fields, self._labels, strict=True)
            return [
                float(field.strip().lower().removeprefix(label + b":").replace(b"_", b"?"))
                for field, label in pairs
            ]
        except ValueError:
            return [np.nan] * len(self._labels)
