"""CAN adapters other than SocketCAN and slcan, through python-can."""

import contextlib
import logging
import termios
from typing import Any

import can

from limphome.runtime.blocks import ERROR_FLAG, ID_MASK, Packet, Packets, frame_id_of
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
        try:
            self._bus = can.Bus(link.channel, link.interface, ignore_config=True, **options)
        except Exception as error:  # each of python-can's drivers fails in its own way
            raise open_error(f"{link.interface} channel {link.channel}", error.__cause__ or error) from error
        self._fileno: int | None = None
        with contextlib.suppress(NotImplementedError, can.CanError):
            if self._bus.fileno() >= 0:
                self._fileno = self._bus.fileno()

    def read(self) -> Packets:
        frames: list[Packet] = []
        while len(frames) < MAX_FRAMES:
            try:
                if (message := self._bus.recv(0)) is None:
                    break
                frames.append((0, frame_id_of(message), bytes(message.data)))
            except DRIVER_ERRORS as error:
                if frames:
                    break
                raise LinkError(f"{self._name} has gone away ({error}).") from error
            except (ValueError, IndexError):  # garbage from a serial adapter
                frames.append((0, ERROR_FLAG, b""))
        return Packets.of(frames)

    def send(self, frame_id: int, payload: bytes) -> bool:
        message = can.Message(arbitration_id=frame_id & ID_MASK, is_extended_id=frame_id > ID_MASK, data=payload)
        try:
            self._bus.send(message, SEND_S)
        except DRIVER_ERRORS:  # a full queue or a lost link; reading reports the latter
            return False
        return True

    def fileno(self) -> int | None:
        return self._fileno

    def close(self) -> None:
        with contextlib.suppress(*DRIVER_ERRORS):
            self._bus.shutdown()
