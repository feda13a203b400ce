"""Passing a rig's `listen_only` and bit rates to python-can's drivers, or refusing them.

A driver takes any keyword and ignores those that it does not know, so nothing is passed on trust.
"""

from collections.abc import Collection
from typing import Any, NoReturn

from limphome.runtime.common import python_can_version
from limphome.runtime.errors import InputError
from limphome.runtime.links import slcan
from limphome.runtime.rig.spec import CanLink, Rig

WINDOWS_ONLY = ("etas", "ixxat", "nican", "nixnet", "systec", "usb2can", "vector")
# These have no controller, so nothing is acknowledged and there is no bit rate.
SIMULATED = ("virtual", "udp_multicast")
NUMBERED = ("cantact", "gs_usb", "iscan", "kvaser", "neousys")  # their channel is a number
SILENT_MODES = ("cantact", "kvaser", "pcan", "seeedstudio")
FD_MODES = ("kvaser", "neovi", "pcan")

FD_CLOCK_HZ = 80_000_000  # of PEAK's and Kvaser's FD controllers
FD_SAMPLE_POINT = 80.0  # in per cent of a bit

USE_SOCKETCAN = 'use interface = "socketcan" with the adapter\'s kernel driver'


def check_links(rig: Rig) -> None:
    """Raise InputError if a CAN link's interface cannot open as the rig says.

    No device is touched.
    """
    for link in rig.links.values():
        if not isinstance(link, CanLink) or link.interface == "socketcan":
            continue
        if link.interface == "slcan":
            _check_rate(link, "bitrate", link.bitrate, slcan.BITRATE_CODES)
            _check_rate(link, "data_bitrate", link.data_bitrate, slcan.DATA_BITRATE_CODES)
        else:
            bus_arguments(link)


def bus_arguments(link: CanLink) -> dict[str, Any]:
    """Return what `can.Bus` needs to open the link as the rig says.

    Raises InputError if nothing would do that.
    """
    if link.interface in WINDOWS_ONLY:
        _refuse(
            link,
            "interface",
            f"python-can has {link.interface} only on Windows. Instead, {USE_SOCKETCAN}.",
        )
    if link.interface == "socketcand":
        _refuse(
            link,
            "interface",
            "socketcand needs a host and a port, which a rig cannot give. Instead, "
            f"{USE_SOCKETCAN}.",
        )
    arguments: dict[str, Any] = {"interface": link.interface, "channel": _channel(link)}
    if link.interface in SIMULATED:
        return arguments
    return arguments | _rate_arguments(link) | _mode_arguments(link)


def _channel(link: CanLink) -> int | str:
    if link.interface not in NUMBERED:
        return link.channel
    if not link.channel.isdecimal():
        _refuse(
            link,
            "channel",
            f"{link.interface} numbers its channels from 0, and has no {link.channel!r}.",
        )
    return int(link.channel)


def _mode_arguments(link: CanLink) -> dict[str, Any]:
    if link.interface in SILENT_MODES:
        return (
            _own_mode_arguments(link)
            if python_can_version.is_before_4_7()
            else {"listen_only": link.listen_only}
        )
    if link.listen_only:
        _refuse(
            link,
            "listen_only",
            f"it is on unless the rig turns it off, and python-can cannot open {link.interface} "
            "that way. Set listen_only = false if the adapter may acknowledge frames, or "
            f"{USE_SOCKETCAN}.",
        )
    return {}


def _own_mode_arguments(link: CanLink) -> dict[str, Any]:
    """Before python-can 4.7, each driver has its own word for listening only."""
    from can import BusState

    silent_modes: dict[str, dict[str, Any]] = {
        "cantact": {"monitor": True},
        # False is DRIVER_MODE_SILENT. With two handles the driver would set it on only one of them.
        "kvaser": {"driver_mode": False, "single_handle": True},
        "pcan": {"state": BusState.PASSIVE},
        "seeedstudio": {"operation_mode": "silent"},
    }
    return silent_modes[link.interface] if link.listen_only else {}


def _rate_arguments(link: CanLink) -> dict[str, Any]:
    if link.data_bitrate:
        return _fd_arguments(link, link.data_bitrate)
    if not link.bitrate:
        if link.interface == "canalystii":
            _refuse(link, "bitrate", "canalystii cannot open without one.")
        return {}
    if link.interface == "serial":
        _refuse(
            link,
            "bitrate",
            "the serial interface cannot set one. Set it on the adapter, and leave this key out.",
        )
    if link.interface == "pcan":  # which takes any other rate for 500,000
        from can.interfaces.pcan.basic import PCAN_BITRATES

        _check_rate(link, "bitrate", link.bitrate, PCAN_BITRATES)
    return {"bitrate": link.bitrate}


def _fd_arguments(link: CanLink, data_bitrate: int) -> dict[str, Any]:
    from can import BitTimingFd

    if link.interface not in FD_MODES:
        _refuse(
            link,
            "data_bitrate",
            f"python-can has no CAN FD on {link.interface}. Leave this key out for a classic bus, "
            f"or {USE_SOCKETCAN}.",
        )
    if not link.bitrate:
        _refuse(link, "bitrate", f"{link.interface} needs it beside data_bitrate.")
    if link.interface == "neovi":
        return {"fd": True, "bitrate": link.bitrate, "data_bitrate": data_bitrate}
    try:
        timing = BitTimingFd.from_sample_point(
            FD_CLOCK_HZ, link.bitrate, FD_SAMPLE_POINT, data_bitrate, FD_SAMPLE_POINT
        )
    except ValueError:
        _refuse(
            link,
            "data_bitrate",
            f"{link.interface} has no bit timing for {link.bitrate} with {data_bitrate}.",
        )
    return {"timing": timing}


def _check_rate(link: CanLink, key: str, rate: int | None, known: Collection[int]) -> None:
    if rate and rate not in known:
        _refuse(
            link,
            key,
            f"{link.interface} has no rate of {rate}. It has {', '.join(map(str, sorted(known)))}.",
        )


def _refuse(link: CanLink, key: str, problem: str) -> NoReturn:
    raise InputError(f"links.{link.name}.{key}: {problem}")
