"""Telling systemd that ticks are being completed."""

import contextlib
import os
import socket
import time

EVERY_S = 1.0


class Watchdog:
    """Does nothing outside a service. Call `feed` after each tick, and from nowhere else."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._next_s = 0.0

    def feed(self) -> None:
        if self._address and time.monotonic() >= self._next_s:
            self._next_s = time.monotonic() + EVERY_S
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify,
                contextlib.suppress(OSError),
            ):
                notify.sendto(b"READY=1\nWATCHDOG=1", socket.MSG_DONTWAIT, self._address)
