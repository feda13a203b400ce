"""What every live link does."""

from typing import Protocol

from limphome.runtime.blocks import Packets
from limphome.runtime.errors import InputError

MAX_FRAMES = 20_000  # in one read, so that a flood cannot hold up the tick


class LinkError(InputError):
    """A link cannot be opened or read. It may come back."""


class PortInUseError(LinkError):
    """Another program holds the port."""


class UnfitError(LinkError):
    """The link is there, but cannot be used as the rig says until someone mends it."""


class Port(Protocol):
    """An open link.

    Opening and reading raise LinkError, and send nothing but what the rig asks for.
    """

    def read(self) -> Packets:
        """Return the packets that are waiting, without blocking.

        A time is the monotonic clock's, or 0 if unknown.
        """

    def fileno(self) -> int | None:
        """Return a descriptor to wait on, if waking for each arrival gives better times."""

    def close(self) -> None: ...


class Sender(Protocol):
    def send(self, frame_id: int, payload: bytes) -> bool:
        """Send a CAN frame without blocking, or return False."""
