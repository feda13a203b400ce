"""CAN adapters other than SocketCAN and slcan, through python-can."""

import contextlib
import logging
import threading
import time
from collections import deque
from typing import Any

import can

from limphome.runtime.blocks import ERROR_FLAG, ID_MASK, Packet, Packets, frame_id_of
from limphome.runtime.links.base import MAX_FRAMES, LinkError, UnfitError
from limphome.runtime.links.can_settings import bus_arguments
from limphome.runtime.links.serial_port import open_error
from limphome.runtime.rig.spec import CanLink

SEND_S = 0.001
RECEIVE_S = 0.05
REST_S = 0.001  # some drivers return at once when nothing waits
CLOSE_S = 1.0

# python-can warns of every bus that failed to open, when that bus is collected. We report the
# failure itself.
logging.getLogger("can.bus").setLevel(logging.ERROR)


class CanPort:
    """Receives on its own thread, since several drivers block even when told not to."""

    def __init__(self, link: CanLink) -> None:
        self._name = link.channel
        arguments = bus_arguments(link)
        try:
            self._bus = can.Bus(ignore_config=True, **arguments)
        except Exception as error:  # each of python-can's drivers fails in its own way
            raise open_error(
                f"{link.interface} channel {link.channel}", error.__cause__ or error
            ) from error
        if link.interface == "pcan" and link.listen_only and not _pcan_is_silent(self._bus):
            self._bus.shutdown()
            raise UnfitError(
                f"{link.channel} has no listen-only mode. Set listen_only = false to use it."
            )
        self._frames: deque[Packet] = deque()
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._receive, name=f"limphome-{link.name}", daemon=True
        )
        self._thread.start()

    def _receive(self) -> None:
        while not self._closing.is_set():
            try:
                message = self._bus.recv(RECEIVE_S) if len(self._frames) < MAX_FRAMES else None
            except (ValueError, IndexError, TypeError):  # garbage from a serial adapter
                self._frames.append((time.monotonic_ns(), ERROR_FLAG, b""))
                continue
            except Exception as error:
                self._failure = error
                return
            if message is None:
                self._closing.wait(REST_S)
            elif message.is_rx:  # and not the echo of one that we sent
                self._frames.append(
                    (time.monotonic_ns(), frame_id_of(message), bytes(message.data))
                )

    def read(self) -> Packets:
        failure = self._failure
        frames = [self._frames.popleft() for _ in range(len(self._frames))]
        if failure and not frames:
            raise LinkError(f"{self._name} has gone away ({failure}).")
        return Packets.of(frames)

    def send(self, frame_id: int, payload: bytes) -> bool:
        message = can.Message(
            arbitration_id=frame_id & ID_MASK, is_extended_id=frame_id > ID_MASK, data=payload
        )
        try:
            self._bus.send(message, SEND_S)
        except Exception:  # a full queue or a lost link; reading reports the latter
            return False
        return True

    def fileno(self) -> int | None:
        """Its frames carry their own times, so there is no need to wake for each."""
        return None

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_S)
        with contextlib.suppress(Exception):
            self._bus.shutdown()


def _pcan_is_silent(bus: Any) -> bool:
    """python-can 4.6 asks for the mode, and does not look at the answer."""
    from can.interfaces.pcan.basic import PCAN_ERROR_OK, PCAN_LISTEN_ONLY, PCAN_PARAMETER_ON

    status, mode = bus.m_objPCANBasic.GetValue(bus.m_PcanHandle, PCAN_LISTEN_ONLY)
    return bool(status == PCAN_ERROR_OK and mode == PCAN_PARAMETER_ON)
