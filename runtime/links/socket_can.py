"""SocketCAN, read directly: python-can shows neither dropped frames nor a bus-off."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
import time

import numpy as np

from limphome.runtime.blocks import DROPPED_ID, ERROR_FLAG, ID_MASK, Packets
from limphome.runtime.common.types import SECOND
from limphome.runtime.errors import cause_of
from limphome.runtime.links.base import MAX_FRAMES, LinkError, PortInUseError
from limphome.runtime.links.can_controller import check_controller, read_controller
from limphome.runtime.rig.spec import CanLink

# From the kernel's headers, for 64-bit machines.
SO_TIMESTAMPNS = 35
SO_RXQ_OVFL = 40
CAN_RAW_ERR_FILTER = 2
SIOCGIFFLAGS = 0x8913
IFF_UP = 0x1
IFF_RUNNING = 0x40
BUS_OFF = ERROR_FLAG | 0x40
HEAD = struct.Struct("=IB3x")
FRAME = np.dtype([("id", "u4"), ("length", "u1"), ("flags", "V3"), ("data", "u1", 64)])
# The notes that come with a frame: its time, and then the count of dropped frames if there have
# been any.
NOTES = np.dtype(
    [
        ("head", "V16"),
        ("seconds", "i8"),
        ("nanoseconds", "i8"),
        ("next", "V16"),
        ("dropped", "u4", 2),
    ]
)
MMSGHDR = np.dtype(
    [
        (name, "u8")
        for name in ("name", "name_size", "iov", "iovs", "notes", "notes_size", "flags", "n")
    ]
)

BUFFER_BYTES = 4 * 2**20  # asked for; the kernel grants up to net.core.rmem_max
BATCH = 512

# One call takes a batch of frames. It never blocks, so it keeps the interpreter's lock, which a
# busy thread would otherwise be slow to give back.
_recvmmsg = ctypes.PyDLL(None, use_errno=True).recvmmsg
_recvmmsg.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, ctypes.c_int, ctypes.c_void_p)
_PLACES = np.arange(64, dtype=np.uint8)


def open_socket(link: CanLink) -> socket.socket:
    channel = link.channel
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW))
        opened.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, 1)
        opened.setsockopt(socket.SOL_CAN_RAW, CAN_RAW_ERR_FILTER, ID_MASK)
        opened.setsockopt(socket.SOL_SOCKET, SO_RXQ_OVFL, 1)
        opened.bind((channel,))
        (flags,) = struct.unpack_from(
            "16xH", fcntl.ioctl(opened, SIOCGIFFLAGS, channel.encode().ljust(40, b"\0"))
        )
        if not flags & IFF_UP or not flags & IFF_RUNNING:
            raise LinkError(f"{channel} is {'bus-off' if flags & IFF_UP else 'down'}.")
        controller = read_controller(channel)
        if controller:
            check_controller(link, controller)
        stack.pop_all()
    return opened


class SocketCanPort:
    def __init__(self, link: CanLink) -> None:
        self._name = link.channel
        with contextlib.ExitStack() as stack:
            try:
                self._socket = stack.enter_context(open_socket(link))
                if not link.listen_only:
                    # Any number may listen, but two senders of one ID would confuse the bus.
                    stack.enter_context(socket.socket(socket.AF_UNIX)).bind(
                        f"\0limphome-sender-{link.channel}"
                    )
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise PortInUseError(
                        f"{link.channel} is in use by another run that may send on it."
                    ) from error
                cause = (
                    "there is no such interface" if error.errno == errno.ENODEV else cause_of(error)
                )
                raise LinkError(
                    f"cannot open socketcan channel {link.channel}: {cause}."
                ) from error
            self._stack = stack.pop_all()
        self._socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        self._socket.setblocking(False)
        self._dropped = 0
        # Held back until the frames before it have been handed over.
        self._failure: str | None = None
        self._lay_out_buffers()

    def _lay_out_buffers(self) -> None:
        frames, notes, headers = (np.zeros(BATCH, kind) for kind in (FRAME, NOTES, MMSGHDR))
        self._vectors = np.full((BATCH, 2), FRAME.itemsize, np.uint64)
        self._vectors[:, 0] = frames.ctypes.data + FRAME.itemsize * np.arange(BATCH)
        headers["iov"] = self._vectors.ctypes.data + self._vectors.strides[0] * np.arange(BATCH)
        headers["iovs"] = 1
        headers["notes"] = notes.ctypes.data + NOTES.itemsize * np.arange(BATCH)
        self._notes_size = headers["notes_size"]
        self._address = headers.ctypes.data
        self._notes_size[:] = NOTES.itemsize
        self._ids = frames["id"]
        self._lengths = frames["length"]
        self._data = frames["data"]
        self._seconds = notes["seconds"]
        self._nanoseconds = notes["nanoseconds"]
        self._counts = notes["dropped"][:, 0]

    def read(self) -> Packets:
        parts: list[Packets] = []
        count = BATCH
        while count == BATCH and self._failure is None and len(parts) * BATCH < MAX_FRAMES:
            count = _recvmmsg(self._socket.fileno(), self._address, BATCH, 0, None)
            if count > 0:
                parts += self._batch(count)
            elif (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                self._failure = (
                    "is down" if code == errno.ENETDOWN else f"has gone away ({os.strerror(code)})"
                )
        if self._failure and not parts:
            raise LinkError(f"{self._name} {self._failure}.")
        return Packets.join(parts)

    def _batch(self, count: int) -> list[Packets]:
        t_ns = (
            self._seconds[:count] * SECOND
            + self._nanoseconds[:count]
            + (time.monotonic_ns() - time.time_ns())
        )
        ids = self._ids[:count].astype(np.int64)
        lengths = self._lengths[:count]
        data = self._data[:count][lengths[:, None] > _PLACES].tobytes()
        parts = [Packets(t_ns, ids, lengths.astype(np.int64), data)]
        if (
            self._notes_size[count - 1] == NOTES.itemsize
            and (dropped := int(self._counts[count - 1])) != self._dropped
        ):
            newly_dropped = (dropped - self._dropped) % 2**32
            parts.append(Packets.of([(t_ns[-1], DROPPED_ID, newly_dropped.to_bytes(4, "little"))]))
            self._dropped = dropped
        self._notes_size[:count] = NOTES.itemsize
        if (ids & BUS_OFF == BUS_OFF).any():
            self._failure = "is bus-off"
        return parts

    def send(self, frame_id: int, payload: bytes) -> bool:
        try:
            return (
                self._socket.send(HEAD.pack(frame_id, len(payload)) + payload.ljust(8, b"\0")) > 0
            )
        except OSError:  # a full queue or a lost link; reading reports the latter
            return False

    def fileno(self) -> int | None:
        """Its frames carry their own times, so there is no need to wake for each."""
        return None

    def close(self) -> None:
        self._stack.close()
