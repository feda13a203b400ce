"""Serial ports, through pyserial."""

import errno
import os
import select
import termios

import serial

from limphome.runtime.blocks import Packets
from limphome.runtime.links.base import LinkError, PortInUseError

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
    return LinkError(
        f"cannot open {port}: {ADVICE.get(code or 0) or (os.strerror(code) if code else error)}"
    )


class SerialPort:
    def __init__(self, port: str, baud: int | str, startup: bytes) -> None:
        self._name = port
        try:
            self._port = serial.Serial(
                port, int(baud), timeout=0, write_timeout=STARTUP_S, exclusive=True
            )
            if startup:
                self._port.write(startup)
        except (OSError, ValueError, termios.error) as error:
            raise open_error(port, error) from error
        self._descriptor = self._port.fileno()
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def read(self) -> Packets:
        data = self._waiting()
        return Packets.of([(0, 0, data)] if data else [])

    def _waiting(self) -> bytes:
        chunks: list[bytes] = []
        try:
            while len(chunks) < MAX_READS and self._poll.poll(0):
                chunk = os.read(self._descriptor, READ_BYTES)
                if not chunk:  # which is how an unplugged adapter reads
                    raise OSError
                chunks.append(chunk)
        except BlockingIOError:
            pass
        except OSError as error:
            if not chunks:  # otherwise the next call meets the same error, and nothing read is lost
                raise LinkError(f"{self._name} has gone away.") from error
        return b"".join(chunks)

    def fileno(self) -> int | None:
        return self._descriptor

    def close(self) -> None:
        self._port.close()
