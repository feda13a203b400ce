"""SocketCAN, read directly: python-can shows neither the kernel's count of dropped frames nor a bus-off."""

import contextlib
import errno
import fcntl
import socket
import struct
import time

from limphome.runtime.blocks import DROPPED_ID, ERROR_FLAG, ID_MASK, Packet
from limphome.runtime.links.base import MAX_FRAMES, LinkError
from limphome.runtime.rig import CanLink
from limphome.runtime.units import SECOND

# From the kernel's headers.
SO_TIMESTAMPNS, SO_RXQ_OVFL, CAN_RAW_ERR_FILTER = 35, 40, 2
SIOCGIFFLAGS, IFF_UP, IFF_RUNNING = 0x8913, 0x1, 0x40
BUS_OFF = ERROR_FLAG | 0x40
HEAD = struct.Struct("=IB3x")
STAMP, COUNT = struct.Struct("@ll"), struct.Struct("=I")
FD_FRAME_BYTES = 72

BUFFER_BYTES = 4 * 2**20  # asked for; the kernel grants up to net.core.rmem_max
NOTES_BYTES = socket.CMSG_SPACE(STAMP.size) + socket.CMSG_SPACE(COUNT.size)


def open_socket(channel: str) -> socket.socket:
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW))
        opened.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, 1)
        opened.setsockopt(socket.SOL_CAN_RAW, CAN_RAW_ERR_FILTER, ID_MASK)
        opened.setsockopt(socket.SOL_SOCKET, SO_RXQ_OVFL, 1)
        opened.bind((channel,))
        (flags,) = struct.unpack_from("16xH", fcntl.ioctl(opened, SIOCGIFFLAGS, channel.encode().ljust(40, b"\0")))
        if not flags & IFF_UP or not flags & IFF_RUNNING:
            raise LinkError(f"{channel} is {'bus-off' if flags & IFF_UP else 'down'}.")
        stack.pop_all()
    return opened


class SocketCanPort:
    def __init__(self, link: CanLink) -> None:
        self._name = link.channel
        try:
            self._socket = open_socket(link.channel)
        except OSError as error:
            cause = "there is no such interface" if error.errno == errno.ENODEV else error.strerror or error
            raise LinkError(f"cannot open socketcan channel {link.channel}: {cause}.") from error
        self._socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        self._socket.setblocking(False)
        self._dropped = 0
        self._failure: str | None = None  # held back until the frames before it have been handed over

    def read(self) -> list[Packet]:
        frames: list[Packet] = []
        to_monotonic_ns = time.monotonic_ns() - time.time_ns()
        while self._failure is None and len(frames) < MAX_FRAMES:
            try:
                frame, notes, _, _ = self._socket.recvmsg(FD_FRAME_BYTES, NOTES_BYTES)
            except BlockingIOError:
                break
            except OSError as error:
                self._failure = "is down" if error.errno == errno.ENETDOWN else f"has gone away ({error.strerror})"
                break
            t_ns = 0
            for _, kind, note in notes:
                if kind == SO_TIMESTAMPNS:
                    seconds, nanoseconds = STAMP.unpack(note)
                    t_ns = seconds * SECOND + nanoseconds + to_monotonic_ns
                elif kind == SO_RXQ_OVFL and (more := (COUNT.unpack(note)[0] - self._dropped) % 2**32):
                    self._dropped += more
                    frames.append((t_ns, DROPPED_ID, more.to_bytes(4, "little")))
            frame_id, length = HEAD.unpack_from(frame)
            frames.append((t_ns, frame_id, frame[HEAD.size : HEAD.size + length]))
            if frame_id & BUS_OFF == BUS_OFF:
                self._failure = "is bus-off"
        if self._failure and not frames:
            raise LinkError(f"{self._name} {self._failure}.")
        return frames

    def send(self, frame_id: int, payload: bytes) -> None:
        with contextlib.suppress(OSError):  # a full queue or a lost link; reading reports the latter
            self._socket.send(HEAD.pack(frame_id, len(payload)) + payload.ljust(8, b"\0"))

    def fileno(self) -> int | None:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
