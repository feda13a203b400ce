"""CAN adapters other than SocketCAN, through python-can."""

import contextlib
import fcntl
import logging
import os
import select
import termios
from typing import Any

import can

from limphome.runtime.blocks import ERROR_FLAG, ID_MASK, Packet, frame_id_of
from limphome.runtime.links.base import MAX_FRAMES, LinkError
from limphome.runtime.links.serial_port import open_error
from limphome.runtime.rig import CanLink

SEND_S = 0.001
DRIVER_ERRORS = (can.CanError, OSError, termios.error)

# python-can warns of every bus that failed to open, when that bus is collected. We report the failure itself.
logging.getLogger("can.bus").setLevel(logging.ERROR)


class CanPort:
    def __init__(self, link: CanLink) -> None:
        self._name = link.channel
        options: dict[str, Any] = {"bitrate": link.bitrate} if link.bitrate else {}
        with contextlib.ExitStack() as stack:
            try:
                if link.interface == "slcan":
                    options.update(listen_only=link.listen_only, timeout=0, sleep_after_open=0)
                    # Locked before python-can opens it, which would close the channel of whoever has it.
                    lock = os.open(link.channel.partition("@")[0], os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
                    stack.callback(os.close, lock)
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._bus = can.Bus(link.channel, link.interface, ignore_config=True, **options)
            except Exception as error:  # each of python-can's drivers fails in its own way
                raise open_error(f"{link.interface} channel {link.channel}", error.__cause__ or error) from error
            self._stack = stack.pop_all()
        self._fileno: int | None = None
        with contextlib.suppress(NotImplementedError, can.CanError):
            if self._bus.fileno() >= 0:
                self._fileno = self._bus.fileno()

    def read(self) -> list[Packet]:
        frames: list[Packet] = []
        for _ in range(MAX_FRAMES):
            try:
                message = self._bus.recv(0)
            except DRIVER_ERRORS as error:
                if frames:
                    break
                raise LinkError(f"{self._name} has gone away ({error}).") from error
            except (ValueError, IndexError):  # a garbled line from an slcan adapter
                frames.append((0, ERROR_FLAG, b""))
                continue
            if message is not None:
                frames.append((0, frame_id_of(message), bytes(message.data)))
            # slcan also gives None for an adapter's acknowledgement, with frames waiting behind it.
            elif self._fileno is None or not select.select([self._fileno], [], [], 0)[0]:
                break
        return frames

    def send(self, frame_id: int, payload: bytes) -> None:
        message = can.Message(arbitration_id=frame_id & ID_MASK, is_extended_id=frame_id > ID_MASK, data=payload)
        with contextlib.suppress(*DRIVER_ERRORS):  # a full queue or a lost link; reading reports the latter
            self._bus.send(message, SEND_S)

    def fileno(self) -> int | None:
        return self._fileno

    def close(self) -> None:
        with self._stack, contextlib.suppress(*DRIVER_ERRORS):
            self._bus.shutdown()
