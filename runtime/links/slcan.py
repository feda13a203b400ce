"""slcan adapters. python-can sets them up; it reads a byte at a time and waits as it sends, so those are ours."""

import contextlib
import fcntl
import os
import re
import termios

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, FRAME_LENGTHS, ID_MASK, REMOTE_FLAG, Packet, Packets
from limphome.runtime.links.can_port import CanPort
from limphome.runtime.links.serial_port import open_error, read_waiting
from limphome.runtime.rig import CanLink

MAX_LINE_BYTES = 160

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


class SlcanPort(CanPort):
    def __init__(self, link: CanLink) -> None:
        with contextlib.ExitStack() as stack:
            try:
                # Locked before python-can opens it, which would close the channel of whoever has it.
                lock = os.open(link.channel.partition("@")[0], os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                raise open_error(f"slcan channel {link.channel}", error) from error
            super().__init__(link, listen_only=link.listen_only, timeout=0, sleep_after_open=0)
            self._lock = stack.pop_all()
        self._descriptor, self._partial, self._refused = self._bus.fileno(), b"", False

    def read(self) -> Packets:
        *lines, partial = _LINE_END.split(self._partial + read_waiting(self._descriptor, self._name))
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
        with self._lock:
            if self._refused:  # or closing would wait for an adapter that takes nothing more
                with contextlib.suppress(termios.error):
                    termios.tcflush(self._descriptor, termios.TCOFLUSH)
            super().close()
