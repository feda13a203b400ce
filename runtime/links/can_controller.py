"""How the controller behind a SocketCAN interface is set.

Only root can change that, so a run can only check it.
"""

import math
import socket
import struct
from dataclasses import dataclass

from limphome.runtime.links.base import UnfitError
from limphome.runtime.rig.spec import CanLink

# From the kernel's headers: rtnetlink.h, if_link.h and can/netlink.h.
RTM_NEWLINK = 16
RTM_GETLINK = 18
NLM_F_REQUEST = 1
NLA_TYPE_MASK = 0x3FFF
IFLA_LINKINFO = 18
IFLA_INFO_KIND = 1
IFLA_INFO_DATA = 2
IFLA_CAN_BITTIMING = 1
IFLA_CAN_CTRLMODE = 5
IFLA_CAN_DATA_BITTIMING = 9
CAN_CTRLMODE_LISTENONLY = 0x02
CAN_CTRLMODE_FD = 0x20
HEADER = struct.Struct("=IHH8x4xi8x")  # nlmsghdr's length, type and flags, and ifinfomsg's index
ATTRIBUTE = struct.Struct("=HH")

ANSWER_S = 1.0
RATE_TOLERANCE = 0.01  # the kernel gives the rate that the controller's clock really makes


@dataclass(frozen=True)
class Controller:
    listen_only: bool
    bitrate: int  # 0 if the driver does not know it
    data_bitrate: int  # 0 with CAN FD off


def read_controller(channel: str) -> Controller | None:
    """Ask the kernel. Return None for an interface with no controller, such as vcan."""
    request = HEADER.pack(HEADER.size, RTM_GETLINK, NLM_F_REQUEST, socket.if_nametoindex(channel))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(ANSWER_S)
        kernel.send(request)
        answer = kernel.recv(2**16)
    if HEADER.unpack_from(answer)[1] != RTM_NEWLINK:
        raise OSError("the kernel does not say how it is set")
    info = _attributes(_attributes(answer[HEADER.size :]).get(IFLA_LINKINFO, b""))
    if info.get(IFLA_INFO_KIND) != b"can\0":
        return None
    settings = _attributes(info.get(IFLA_INFO_DATA, b""))

    def word(key: int, place: int) -> int:
        return int(struct.unpack_from("=I", settings[key], 4 * place)[0]) if key in settings else 0

    modes = word(IFLA_CAN_CTRLMODE, 1)
    data_bitrate = word(IFLA_CAN_DATA_BITTIMING, 0) if modes & CAN_CTRLMODE_FD else 0
    return Controller(
        bool(modes & CAN_CTRLMODE_LISTENONLY), word(IFLA_CAN_BITTIMING, 0), data_bitrate
    )


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    start = 0
    while start + ATTRIBUTE.size <= len(data):
        length, kind = ATTRIBUTE.unpack_from(data, start)
        found[kind & NLA_TYPE_MASK] = data[start + ATTRIBUTE.size : start + length]
        start += max(ATTRIBUTE.size, (length + 3) // 4 * 4)
    return found


def check_controller(link: CanLink, controller: Controller) -> None:
    """Raise UnfitError, with a command to mend it, unless the controller is as the rig says."""
    problems = []
    settings = []
    if link.bitrate and controller.bitrate and not _same_rate(link.bitrate, controller.bitrate):
        problems.append(f"runs at {controller.bitrate} bit/s")
        settings.append(f"bitrate {link.bitrate}")
    if link.data_bitrate and not _same_rate(link.data_bitrate, controller.data_bitrate):
        problems.append(
            f"has a data rate of {controller.data_bitrate}"
            if controller.data_bitrate
            else "has CAN FD off"
        )
        # The kernel takes a data rate only together with the nominal one.
        settings = [
            f"bitrate {link.bitrate or controller.bitrate} dbitrate {link.data_bitrate} fd on"
        ]
    otherwise = ""
    if link.listen_only != controller.listen_only:
        problems.append(f"has listen-only {'on' if controller.listen_only else 'off'}")
        settings.append(f"listen-only {'on' if link.listen_only else 'off'}")
        otherwise = (
            ", or set listen_only = false if it may acknowledge frames" if link.listen_only else ""
        )
    if problems:
        change = f"sudo ip link set {link.channel}"
        raise UnfitError(
            f"{link.channel} {' and '.join(problems)}, unlike the rig. "
            f"Run `{change} down && {change} up type can {' '.join(settings)}`{otherwise}."
        )


def _same_rate(wanted: int, found: int) -> bool:
    return math.isclose(wanted, found, rel_tol=RATE_TOLERANCE)
