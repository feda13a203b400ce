"""A rig's live links, kept open: one that is lost is reopened as soon as it is back."""

import math
import select
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import numpy as np

from limphome.runtime.blocks import LinkEvent, Packets
from limphome.runtime.common.types import MILLISECOND, SECOND
from limphome.runtime.errors import InputError
from limphome.runtime.links.base import LinkError, Port, PortInUseError, Sender, UnfitError
from limphome.runtime.links.can_settings import check_links
from limphome.runtime.links.push_port import Inlet, PushPort
from limphome.runtime.links.serial_port import SerialPort
from limphome.runtime.links.slcan import SlcanPort
from limphome.runtime.links.socket_can import SocketCanPort
from limphome.runtime.links.source import Source
from limphome.runtime.rig.spec import CanLink, Link, PushLink, Rig, SerialLink

__all__ = ["Links", "check_links"]

RETRY_NS = 250 * MILLISECOND
RETRY_FLOOD_NS = 5 * SECOND
RETRY_UNFIT_NS = 2 * SECOND
MAX_FRAMES_PER_S = 40_000  # twice what a bus at 1 Mbit/s can carry
MAX_BYTES_PER_S = 1_000_000  # or twice the baud rate's worth; USB devices take no notice of that
MIN_LINE_BYTES = 25  # a shorter line costs as much to read
BURST_S = 0.25
BACKLOG_S = 10.0


def open_port(link: Link, inlet: Inlet, source: Source | None) -> Port:
    if isinstance(link, PushLink):
        return PushPort(link, inlet, source)
    if isinstance(link, SerialLink):
        return SerialPort(link.port, link.baud, link.startup)
    if link.interface in ("socketcan", "slcan"):
        return SlcanPort(link) if link.interface == "slcan" else SocketCanPort(link)
    from limphome.runtime.links.python_can import CanPort

    return CanPort(link)


def _sources(rig: Rig, inlet: Inlet) -> dict[str, Source]:
    sources = {}
    for name, link in rig.links.items():
        if isinstance(link, PushLink) and link.source:
            timeout_ns = max(
                (sensor.timeouts_ns[0] for sensor in rig.sensors if sensor.link == name), default=0
            )
            sources[name] = Source(link, timeout_ns / SECOND, inlet.push)
    return sources


class _FloodGuard:
    """Holds a link to a rate that no real one reaches, so that it cannot starve the others."""

    def __init__(self, link: Link) -> None:
        self._counts_bytes = isinstance(link, SerialLink)
        self._limit = MAX_FRAMES_PER_S if isinstance(link, CanLink) else math.inf
        if isinstance(link, SerialLink):
            self._limit = max(MAX_BYTES_PER_S, link.baud // 5)
        self._room = self._limit * BURST_S
        self._at_ns = 0

    def admit(self, packets: Packets, now_ns: int) -> None:
        elapsed_s = max(1, now_ns - self._at_ns) / SECOND
        self._at_ns = now_ns
        self._room = min(
            self._room + self._limit * elapsed_s,
            self._limit * max(BURST_S, min(elapsed_s, BACKLOG_S)),
        )
        lines = max(map(packets.data.count, b"\r\n")) if self._counts_bytes else 0
        self._room -= (
            max(len(packets.data), MIN_LINE_BYTES * lines) if self._counts_bytes else len(packets)
        )
        if self._room < 0:
            unit = (
                f"bytes or {self._limit // MIN_LINE_BYTES:,} lines"
                if self._counts_bytes
                else "frames"
            )
            raise _FloodError(f"it floods, with over {self._limit:,} {unit} a second.")


class _FloodError(LinkError):
    pass


class Links:
    """Collects packets and link events. The caller gives the time to stamp them with.

    A link that is found unfit for the rig at the start raises InputError. If the run is
    `unattended` it is only down, since starting again would mend nothing.
    """

    def __init__(self, rig: Rig, inlet: Inlet, *, unattended: bool) -> None:
        check_links(rig)
        self._links = links = rig.links
        self._inlet = inlet
        self._sources = _sources(rig, inlet)
        self._causes: dict[str, str] = {}  # why each link was last said to be down
        self._any_opened = False
        self._read_ns = 0
        buses = [link for link in links.values() if isinstance(link, CanLink)]
        self._requests_due_ns = {
            (bus.name, request): 0 for bus in buses for request in bus.requests
        }
        self._ports: dict[str, Port] = {}
        self._guards = {name: _FloodGuard(link) for name, link in links.items()}
        self._drained: list[tuple[str, Packets | LinkError]] = []  # as yet with no time
        self._packets: dict[str, list[Packets]] = {}
        self._events: list[LinkEvent] = []
        # Opening and closing can block, so after the start they happen off the tick's thread.
        self._opener = ThreadPoolExecutor(len(links), "limphome-open")
        self._opening: dict[str, Future[Port]] = {}
        self._retry_ns = dict.fromkeys(links, RETRY_NS)
        try:
            self._open_all(unattended)
        except BaseException:
            self.close()
            raise

    def _open(self, name: str) -> Port:
        try:
            return open_port(self._links[name], self._inlet, self._sources.get(name))
        except LinkError:
            raise
        except Exception as error:  # whatever a driver does costs only its link
            raise LinkError(f"cannot be opened: {error!r}.") from error

    def _open_all(self, unattended: bool) -> None:
        for name in self._links:
            try:
                self._note_up(0, name, self._open(name))
            except LinkError as error:
                if isinstance(error, UnfitError) and not unattended:
                    raise InputError(f"Link {name}: {error}") from error
                self._note_down(0, name, error)

    def _note_up(self, t_ns: int, name: str, port: Port) -> None:
        self._ports[name] = port
        self._any_opened = True
        self._events.append(LinkEvent(t_ns, name, up=True))

    def _note_down(self, t_ns: int, name: str, error: LinkError) -> None:
        self._causes[name] = str(error)
        self._events.append(LinkEvent(t_ns, name, up=False, detail=str(error)))

    @property
    def unopened(self) -> str | None:
        """Why no link is open, until one has been."""
        if self._any_opened:
            return None
        return " ".join(f"Link {name}: {cause}" for name, cause in self._causes.items())

    def wait(self, seconds: float) -> None:
        """Sleep until data waits, for this long at most."""
        # Only `select` waits for less than a millisecond. A port whose number it cannot take is
        # read on waking.
        descriptors = [
            fd for port in self._ports.values() if (fd := port.fileno()) is not None and fd < 1024
        ]
        if descriptors:
            select.select(descriptors, [], [], seconds)
        else:
            time.sleep(seconds)

    def drain(self, now_ns: int) -> None:
        """Read all that waits on every open port."""
        for name, port in list(self._ports.items()):
            try:
                packets = port.read()
                if packets:
                    self._guards[name].admit(packets, now_ns)
                    self._drained.append((name, packets))
            except LinkError as error:
                # Closed at once: a USB adapter whose port is held open comes back under another
                # name.
                self._opener.submit(self._ports.pop(name).close)
                self._drained.append((name, error))
                self._retry_ns[name] = now_ns + (
                    RETRY_FLOOD_NS if isinstance(error, _FloodError) else RETRY_NS
                )

    def stamp(self, t_ns: int, zero_ns: int) -> None:
        """Give what was drained this time, and see to links and requests.

        `zero_ns` is the monotonic clock at 0.
        """
        for name, found in self._drained:
            if isinstance(found, LinkError):
                self._note_down(t_ns, name, found)
                continue
            parts = self._packets.setdefault(name, [])
            if found.t_ns[0]:
                # A port's own stamps are kept between the last read and this one, whatever the wall
                # clock has done.
                earliest_ns = max(min(self._read_ns + 1, t_ns), parts[-1].t_ns[-1] if parts else 0)
                np.minimum(found.t_ns - zero_ns, t_ns - 1, out=found.t_ns)
                np.maximum.accumulate(np.maximum(found.t_ns, earliest_ns), out=found.t_ns)
            else:
                found.t_ns.fill(t_ns)
            parts.append(found)
        self._drained = []
        self._read_ns = t_ns
        if len(self._ports) < len(self._links):
            self._reopen(t_ns)
        for (name, request), due_ns in self._requests_due_ns.items():
            if t_ns >= due_ns and name in self._ports:
                self.send(name, request.frame_id, request.data)
                self._requests_due_ns[name, request] = (
                    t_ns + request.period_ns - (t_ns - due_ns) % request.period_ns
                )

    def send(self, name: str, frame_id: int, payload: bytes) -> bool:
        return name in self._ports and cast(Sender, self._ports[name]).send(frame_id, payload)

    def _reopen(self, t_ns: int) -> None:
        for name, attempt in list(self._opening.items()):
            if attempt.done():
                del self._opening[name]
                self._settle(t_ns, name, attempt)
        for name in self._links.keys() - self._ports.keys() - self._opening.keys():
            if t_ns >= self._retry_ns[name]:
                self._retry_ns[name] = t_ns + RETRY_NS
                self._opening[name] = self._opener.submit(self._open, name)

    def _settle(self, t_ns: int, name: str, attempt: Future[Port]) -> None:
        try:
            self._note_up(t_ns, name, attempt.result())
        except LinkError as error:
            # A new cause is said if someone has to act on it.
            if isinstance(error, UnfitError | PortInUseError) and str(error) != self._causes[name]:
                self._note_down(t_ns, name, error)
            if isinstance(error, UnfitError):
                self._retry_ns[name] = t_ns + RETRY_UNFIT_NS

    def take(self) -> tuple[dict[str, Packets], list[LinkEvent]]:
        """Hand over all that has been stamped since the last call."""
        packets = {name: Packets.join(parts) for name, parts in self._packets.items()}
        events = self._events
        self._packets = {}
        self._events = []
        return packets, events

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
        self._opener.shutdown()
        opened = [
            attempt.result() for attempt in self._opening.values() if attempt.exception() is None
        ]
        for port in (*self._ports.values(), *opened):
            port.close()
