"""slcan adapters.

python-can reads these a byte at a time and waits as it sends, which a tick cannot afford.
"""

import contextlib
import os
import re
import termios
import time
from collections.abc import Callable

from limphome.runtime.blocks import (
    ERROR_FLAG,
    EXTENDED_FLAG,
    FRAME_LENGTHS,
    ID_MASK,
    REMOTE_FLAG,
    Packet,
    Packets,
)
from limphome.runtime.links.base import UnfitError
from limphome.runtime.links.serial_port import SerialPort
from limphome.runtime.rig.spec import CanLink

MAX_LINE_BYTES = 160
DEFAULT_BAUD = 115_200
VERSION_S = 0.1  # an adapter that has not answered by then is taken for one that never does
REPLY_S = 0.5  # for one that is known to answer

BITRATE_CODES = {
    10_000: 0,
    20_000: 1,
    50_000: 2,
    100_000: 3,
    125_000: 4,
    250_000: 5,
    500_000: 6,
    750_000: 7,  # on a CANable
    800_000: 7,  # on a Lawicel
    1_000_000: 8,
    83_300: 9,
}
DATA_BITRATE_CODES = {2_000_000: 2, 5_000_000: 5}

OK = b"\r"
REFUSED = b"\a"
INSTEAD_OF_SILENCE = (
    "Set listen_only = false if the adapter may acknowledge frames, "
    'or give it firmware that can listen, such as candleLight with interface = "socketcan".'
)

_LINE = re.compile(rb"[^\r\a]*[\r\a]")
# The stock firmware answers `V` with a commit and its repository. Forks that keep to Lawicel's
# protocol begin with V.
_CANABLE = re.compile(rb"(?!V).*(canable2?|cantact)")
_LINE_END = re.compile(rb"[\r\a]")
_FRAME = re.compile(
    rb"(?:[trdb]([0-7][0-9A-Fa-f]{2})|[TRDBx]([01][0-9A-Fa-f]{7}))([0-9A-Fa-f])([0-9A-Fa-f]*)"
)


def slcan_line(frame_id: int, payload: bytes) -> bytes:
    if frame_id & ERROR_FLAG:
        return b""  # slcan has no way to say it
    code = next(code for code, length in enumerate(FRAME_LENGTHS) if length >= len(payload))
    kind = "r" if frame_id & REMOTE_FLAG else "d" if code > 8 else "t"
    head = (
        f"{kind.upper()}{frame_id & ID_MASK:08X}"
        if frame_id & EXTENDED_FLAG
        else f"{kind}{frame_id & ID_MASK:03X}"
    )
    return f"{head}{code:X}{payload.ljust(FRAME_LENGTHS[code], bytes(1)).hex().upper()}\r".encode()


def _packet(line: bytes) -> Packet:
    """A garbled line becomes an error frame.

    Four more digits after the data are the adapter's own time.
    """
    found = _FRAME.fullmatch(line)
    if found:
        standard, extended, code, digits = found.groups()
        remote = line[0] in b"rR"
        size = 2 * FRAME_LENGTHS[int(code, 16)]
        if remote or len(digits) - size in (0, 4):
            number = int(standard, 16) if standard else int(extended, 16) | EXTENDED_FLAG
            return (
                (0, number | REMOTE_FLAG, b"")
                if remote
                else (0, number, bytes.fromhex(digits[:size].decode()))
            )
    return 0, ERROR_FLAG, b""


def _check_canable(link: CanLink, version: bytes) -> None:
    """The stock firmware answers no setting, and ignores those that it lacks."""
    if link.listen_only:
        # It ignores `L`. It does take `M1` for silent mode, but `O` then sets normal mode again.
        raise UnfitError(
            f"{link.channel} is a CANable whose stock firmware cannot only listen. "
            f"{INSTEAD_OF_SILENCE}"
        )
    second = b"canable2" in version
    if link.data_bitrate and not second:
        raise UnfitError(
            f"{link.channel} is a first-generation CANable, which has no CAN FD for data_bitrate."
        )
    if link.bitrate == 800_000 or (link.bitrate == 83_300 and not second):
        raise UnfitError(f"{link.channel} is a CANable, which has no bit rate of {link.bitrate}.")


def _commands(link: CanLink) -> dict[bytes, str]:
    """Return what sets and opens the channel, and what it means if the adapter refuses each."""
    commands = {}
    if link.bitrate:
        commands[b"S%d\r" % BITRATE_CODES[link.bitrate]] = f"has no bit rate of {link.bitrate}."
    if link.data_bitrate:
        command = b"Y%d\r" % DATA_BITRATE_CODES[link.data_bitrate]
        commands[command] = f"has no CAN FD with a data_bitrate of {link.data_bitrate}."
    advice = "" if link.bitrate else " It may need a bitrate in the rig."
    if link.listen_only:
        commands[b"L\r"] = f"refuses to open listen-only.{advice} {INSTEAD_OF_SILENCE}"
    else:
        commands[b"O\r"] = f"refuses to open.{advice}"
    return commands


def _is_version(line: bytes) -> bool:
    return line.startswith(b"V") or bool(_CANABLE.match(line))


class SlcanPort(SerialPort):
    """A link that only listens is never sent `O`, so no firmware can take it for an active one."""

    def __init__(self, link: CanLink) -> None:
        self._link = link
        self._partial = b""
        self._refused = False
        self._identified = False
        port, _, baud = link.channel.partition("@")
        # An adapter that was left open would keep its mode and its rates.
        super().__init__(port, baud or DEFAULT_BAUD, b"C\rV\r")
        try:
            self._open_channel()
        except BaseException:
            self.close()
            raise

    def _open_channel(self) -> None:
        link = self._link
        replies = self._replies(_is_version, VERSION_S)
        version = next(filter(_is_version, replies), b"")
        self._identified = bool(version)
        acknowledges = OK in replies or REFUSED in replies
        if _CANABLE.match(version):
            _check_canable(link, version)
            acknowledges = False
        elif version and link.bitrate == 750_000:
            raise UnfitError(
                f"{link.channel} has no bit rate of 750000: it takes that code for 800000."
            )
        for command, meaning in _commands(link).items():
            self._port.write(command)
            if acknowledges and REFUSED in self._replies(
                lambda line: line in (OK, REFUSED), REPLY_S
            ):
                raise UnfitError(f"{link.channel} {meaning}")

    def _replies(self, is_last: Callable[[bytes], bool], seconds: float) -> list[bytes]:
        """Wait for a line, and return all that came, but for frames. Those are kept for `read`."""
        give_up_s = time.monotonic() + seconds
        replies: list[bytes] = []
        frames = []
        while not any(map(is_last, replies)) and (left_s := give_up_s - time.monotonic()) > 0:
            self._poll.poll(1000 * left_s)
            text = self._partial + self._waiting()
            whole = max(text.rfind(OK), text.rfind(REFUSED)) + 1
            self._partial = text[whole:]
            for line in _LINE.findall(text, 0, whole):
                if _FRAME.fullmatch(line[:-1]):
                    frames.append(line)
                else:
                    replies.append(line)
        self._partial = b"".join(frames) + self._partial
        return replies

    def read(self) -> Packets:
        text = self._partial + self._waiting()
        *lines, partial = _LINE_END.split(text)
        if len(partial) > MAX_LINE_BYTES:
            lines = [*lines, b"t"]
            partial = b""
        self._partial = partial
        if not self._identified and b"can" in text:  # its version may have come late
            for version in filter(_CANABLE.match, lines):
                _check_canable(self._link, version)
        return Packets.of([_packet(line) for line in lines if line and line[0] in b"trdbTRDBx"])

    def send(self, frame_id: int, payload: bytes) -> bool:
        self._refused = True
        with contextlib.suppress(OSError):
            line = slcan_line(frame_id, payload)
            self._refused = os.write(self._descriptor, line) < len(line)
        return not self._refused

    def close(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._refused:  # or closing would wait for an adapter that takes nothing more
                termios.tcflush(self._descriptor, termios.TCOFLUSH)
            os.write(self._descriptor, b"C\r")
        super().close()
