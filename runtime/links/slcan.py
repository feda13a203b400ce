"""slcan adapters. python-can reads these a byte at a time and waits as it sends, which a tick cannot afford."""

import contextlib
import os
import re
import termios

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, FRAME_LENGTHS, ID_MASK, REMOTE_FLAG, Packet, Packets
from limphome.runtime.links.base import LinkError
from limphome.runtime.links.serial_port import SerialPort
from limphome.runtime.rig import CanLink

MAX_LINE_BYTES = 160
DEFAULT_BAUD = 115_200
BITRATES = (10_000, 20_000, 50_000, 100_000, 125_000, 250_000, 500_000, 750_000, 1_000_000, 83_300)  # by their codes

_LINE_END = re.compile(rb"[\r\a]")
_FRAME = re.compile(rb"(?:[trdb]([0-7][0-9A-Fa-f]{2})|[TRDBx]([01][0-9A-Fa-f]{7}))([0-9A-Fa-f])([0-9A-Fa-f]*)")


def slcan_line(frame_id: int, payload: bytes) -> bytes:
    if frame_id & ERROR_FLAG:
        return b""  # slcan has no way to say it
    code = next(code for code, length in enumerate(FRAME_LENGTHS) if length >= len(payload))
    kind = "r" if frame_id & REMOTE_FLAG else "d" if code > 8 else "t"
    head = f"{kind.upper()}{frame_id & ID_MASK:08X}" if frame_id & EXTENDED_FLAG else f"{kind}{frame_id & ID_MASK:03X}"
    return f"{head}{code:X}{payload.ljust(FRAME_LENGTHS[code], bytes(1)).hex().upper()}\r".encode()


def _packet(line: bytes) -> Packet:
    """A garbled line becomes an error frame. Four more digits after the data are the adapter's own time."""
    if found := _FRAME.fullmatch(line):
        standard, extended, code, digits = found.groups()
        remote, size = line[0] in b"rR", 2 * FRAME_LENGTHS[int(code, 16)]
        if remote or len(digits) - size in (0, 4):
            number = int(standard, 16) if standard else int(extended, 16) | EXTENDED_FLAG
            return (0, number | REMOTE_FLAG, b"") if remote else (0, number, bytes.fromhex(digits[:size].decode()))
    return 0, ERROR_FLAG, b""


class SlcanPort(SerialPort):
    def __init__(self, link: CanLink) -> None:
        if link.bitrate and link.bitrate not in BITRATES:
            raise LinkError(f"slcan has no bit rate of {link.bitrate}. It has {', '.join(map(str, sorted(BITRATES)))}.")
        setting = f"C\rS{BITRATES.index(link.bitrate)}\r" if link.bitrate else ""
        port, _, baud = link.channel.partition("@")
        super().__init__(port, baud or DEFAULT_BAUD, f"{setting}{'L' if link.listen_only else 'O'}\r".encode())
        self._partial, self._refused = b"", False

    def read(self) -> Packets:
        *lines, partial = _LINE_END.split(self._partial + self._waiting())
        if len(partial) > MAX_LINE_BYTES:
            lines, partial = [*lines, b"t"], b""
        self._partial = partial
        return Packets.of([_packet(line) for line in lines if line and line[0] in b"trdbTRDBx"])

    def send(self, frame_id: int, payload: bytes) -> bool:
        self._refused = True
        with contextlib.suppress(OSError):
            self._refused = os.write(self._descriptor, line := slcan_line(frame_id, payload)) < len(line)
        return not self._refused

    def close(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._refused:  # or closing would wait for an adapter that takes nothing more
                termios.tcflush(self._descriptor, termios.TCOFLUSH)
            os.write(self._descriptor, b"C\r")
        super().close()
