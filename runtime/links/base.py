"""What every live link does."""

from typing import Protocol, runtime_checkable

from limphome.runtime.blocks import Packet
from limphome.runtime.errors import InputError

MAX_FRAMES = 20_000  # in one read, so that a flood cannot hold up the tick


class LinkError(InputError):
    """A link cannot be opened or read. It may come back."""


class PortInUseError(LinkError):
    """Another program holds the port."""


class Port(Protocol):
    """An open link. Opening and reading raise LinkError, and send nothing but what the rig asks for."""

    def read(self) -> list[Packet]:
        """Return the packets that are waiting, without blocking. A time is the monotonic clock's, or 0 if unknown."""

    def fileno(self) -> int | None:
        """Return a descriptor that is readable when data waits, if the driver has one."""

    def close(self) -> None: ...


@runtime_checkable
class Sender(Protocol):
    def send(self, frame_id: int, payload: bytes) -> None:
        """Send a CAN frame without blocking, or not at all."""
