"""The command that brings a SocketCAN interface up as the rig wants it."""

import re

from limphome.runtime.errors import InputError
from limphome.runtime.rig.spec import CanLink

RESTART_MS = 100  # after a bus-off


def bring_up(link: CanLink) -> str:
    """Return a shell command for root.

    Without a bit rate in the rig, it has a placeholder for it.
    """
    if not re.fullmatch(r"\w[\w.-]{0,14}", link.channel, re.ASCII):
        raise InputError(
            f"links.{link.name}.channel: {link.channel!r} is not the name of a network interface."
        )
    settings = f"bitrate {link.bitrate or 'BITS_PER_SECOND'}"
    if link.data_bitrate:
        settings += f" dbitrate {link.data_bitrate} fd on"
    settings += f" listen-only {'on' if link.listen_only else 'off'}"
    change = f"ip link set dev {link.channel}"
    # Some USB adapters cannot restart by themselves, and refuse that setting.
    restart = f"{{ {change} type can restart-ms {RESTART_MS} || true; }}"
    return f"{change} down && {change} type can {settings} && {restart} && {change} up"
