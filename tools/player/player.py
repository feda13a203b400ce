"""Sending a drive in real time over pseudo-terminals: one for each link, with CAN as slcan."""

import contextlib
import logging
import os
import select
import threading
import time
import tty
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli
import tomli_w

from limphome.runtime.common.files import write_whole
from limphome.runtime.common.types import SECOND, PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import Drive
from limphome.runtime.errors import InputError
from limphome.runtime.links.slcan import DATA_BITRATE_CODES
from limphome.runtime.live.runner import duration_ns
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import RIG_FILE, PushLink, Rig, SerialLink
from limphome.tools.player.wire import Wire

log = logging.getLogger(__name__)

WAIT_S = 0.02
OTHER_LINKS_S = 1.0  # a reader opens all the links that it wants within this time of the first
# A reader flushes a port as it opens it, and distrusts a line that is already under way.
SETTLE_S = 0.15
BENCH_MARK = "# Written by `limphome play`. These ports last only as long as it runs.\n"


class _Terminal:
    def __init__(self) -> None:
        self._master, slave = os.openpty()
        tty.setraw(slave)
        self.port = os.ttyname(slave)
        os.close(slave)  # so that the master shows whether a reader has the port open
        os.set_blocking(self._master, False)
        self._poll = select.poll()
        self._poll.register(self._master, select.POLLHUP)

    def has_reader(self) -> bool:
        return not self._poll.poll(0)

    def send(self, data: bytes) -> None:
        # As on a real wire, what the reader has no room for is lost.
        with contextlib.suppress(BlockingIOError):
            os.write(self._master, data)

    def close(self) -> None:
        os.close(self._master)


class Player:
    """Opens the ports at once. `play` then waits for a reader."""

    def __init__(self, rig: Rig | PathLike, drive: PathLike, *, faults: Iterable[str] = ()) -> None:
        self._rig = rig = as_rig(rig)
        self._faults = list(faults)
        parsed = parse_faults(self._faults, rig)
        self.drive_start_ns, self._blocks = Drive(drive, rig).read(all_frames=True)
        self._wires = {}
        for name, link in rig.links.items():
            if isinstance(link, PushLink):
                log.warning("The push link %s has no wire, so it is not played.", name)
            else:
                self._wires[name] = Wire(rig, link, parsed, self.drive_start_ns)
        if not self._wires:
            raise InputError("The rig has no serial or CAN link to play.")
        self.start_monotonic_ns: int | None = None  # when the drive's start was played
        self._skipped_ns = 0
        self._first = self._next_chunks()
        self._terminals = {name: _Terminal() for name in self._wires}

    @property
    def ports(self) -> dict[str, str]:
        return {name: terminal.port for name, terminal in self._terminals.items()}

    def write_rig(self, path: PathLike) -> None:
        """Write the rig with the player's ports, and its DBCs beside it.

        Only an earlier such file is replaced.
        """
        path = Path(path)
        if path.exists() and not path.read_bytes().startswith(BENCH_MARK.encode()):
            raise InputError(
                f"{path} already exists. Choose another name; nothing was overwritten."
            )
        document = tomli.loads(self._rig.files[RIG_FILE].decode())
        document.pop("output", None)  # no one is there to hear
        if self._faults:
            document["played_faults"] = self._faults
        for name, port in self.ports.items():
            link = document["links"][name]
            for key in ("bitrate", "requests", "startup", "startup_hex"):
                link.pop(key, None)
            if isinstance(self._rig.links[name], SerialLink):
                link["port"] = port
            else:
                stored = link["dbc"] if isinstance(link["dbc"], list) else [link["dbc"]]
                link.update(
                    interface="slcan", channel=port, dbc=[f"{path.name}.{name}" for name in stored]
                )
                if "data_bitrate" in link:
                    # It says that the bus is CAN FD; a pseudo-terminal has no rate.
                    link["data_bitrate"] = min(DATA_BITRATE_CODES)
                for stored_name, copy in zip(stored, link["dbc"], strict=True):
                    write_whole(path.with_name(copy), self._rig.files[stored_name])
        write_whole(path, (BENCH_MARK + tomli_w.dumps(document)).encode())

    def play(
        self, *, duration_s: float | None = None, stop: threading.Event | None = None
    ) -> float:
        """Play until the drive or `duration_s` ends, `stop` is set or the reader leaves.

        Return the seconds played.
        """
        end_ns = duration_ns(duration_s)
        stop = stop or threading.Event()
        while not self._readers() and not stop.wait(WAIT_S):
            pass
        give_up = time.monotonic() + OTHER_LINKS_S
        while (
            self._readers() < len(self._terminals)
            and time.monotonic() < give_up
            and not stop.wait(WAIT_S)
        ):
            pass
        stop.wait(SETTLE_S)
        self.start_monotonic_ns = start_ns = time.monotonic_ns()
        played_ns = 0
        for t_ns, link, data in self._chunks():
            wait_s = (start_ns + min(t_ns, end_ns) - time.monotonic_ns()) / SECOND
            if (
                (wait_s > 0 and (stop.wait(wait_s) or not self._readers()))
                or stop.is_set()
                or t_ns > end_ns
            ):
                break
            self._terminals[link].send(data)
            played_ns = t_ns
        stop.wait(SETTLE_S)  # closing a port discards what has not been read
        return played_ns / SECOND

    def _readers(self) -> int:
        return sum(terminal.has_reader() for terminal in self._terminals.values())

    def _chunks(self) -> Iterator[tuple[int, str, bytes]]:
        """Each block is encoded while the one before it plays."""
        chunks = self._first
        with ThreadPoolExecutor(1) as ahead:
            while chunks is not None:
                following = ahead.submit(self._next_chunks)
                yield from chunks
                chunks = following.result()

    def _next_chunks(self) -> list[tuple[int, str, bytes]] | None:
        while (block := next(self._blocks, None)) and block.gap and self.start_monotonic_ns is None:
            self._skipped_ns = block.until_ns  # as for a later segment by itself
        if block is None:
            return None
        chunks = [
            (t_ns - self._skipped_ns, name, data)
            for name, wire in self._wires.items()
            for t_ns, data in wire.chunks(block)
        ]
        return sorted(chunks, key=lambda chunk: chunk[0])

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *_: object) -> None:
        for terminal in self._terminals.values():
            terminal.close()
