"""Serial ports, through pyserial."""

import errno
import os
import termios

import serial

from limphome.runtime.blocks import Packet
from limphome.runtime.links.base import LinkError, PortInUseError
from limphome.runtime.rig import SerialLink

READ_BYTES = 4096
MAX_READS = 256  # in one call, so that a flood cannot hold up the tick
STARTUP_S = 2.0  # to write the start-up string in

ADVICE = {
    errno.ENOENT: "there is no such port. Is the device plugged in?",
    errno.EACCES: "permission denied. Add this user to the `dialout` group.",
}


def open_error(port: str, error: BaseException) -> LinkError:
    code = getattr(error, "errno", None)
    if code in (errno.EAGAIN, errno.EBUSY):
        return PortInUseError(f"{port} is in use by another program.")
    return LinkError(f"cannot open {port}: {ADVICE.get(code or 0) or (os.strerror(code) if code else error)}")


class SerialPort:
    def __init__(self, link: SerialLink) -> None:
        self._name = link.port
        try:
            self._port = serial.Serial(link.port, link.baud, timeout=0, write_timeout=STARTUP_S, exclusive=True)
            if link.startup:
                self._port.write(link.startup)
        except (OSError, ValueError, termios.error) as error:
            raise open_error(link.port, error) from error

    def read(self) -> list[Packet]:
        chunks: list[bytes] = []
        try:
            while len(chunks) < MAX_READS and (chunk := self._port.read(READ_BYTES)):
                chunks.append(chunk)
        except OSError as error:
            if not chunks:  # otherwise the next call meets the same error, and nothing read is lost
                raise LinkError(f"{self._name} has gone away.") from error
        return [(0, 0, b"".join(chunks))] if chunks else []

    def fileno(self) -> int | None:
        return self._port.fileno()

    def close(self) -> None:
        self._port.close()
