"""A rig's live links, kept open: one that is lost is reopened as soon as it is back."""

import select
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from limphome.runtime.blocks import LinkEvent, Packet, Packets
from limphome.runtime.errors import InputError
from limphome.runtime.links.base import LinkError, Port, PortInUseError, Sender
from limphome.runtime.links.push_port import Inlet, PushPort
from limphome.runtime.links.socket_can import SocketCanPort
from limphome.runtime.rig import CanLink, Link, PushLink, SerialLink
from limphome.runtime.units import MILLISECOND

RETRY_NS = 250 * MILLISECOND


def open_port(link: Link, inlet: Inlet) -> Port:
    if isinstance(link, PushLink):
        return PushPort(link, inlet)
    if isinstance(link, SerialLink):
        from limphome.runtime.links.serial_port import SerialPort

        return SerialPort(link)
    if link.interface == "socketcan":
        return SocketCanPort(link)
    from limphome.runtime.links.can_port import CanPort

    return CanPort(link)


class Links:
    """Collects packets and link events. The caller gives the time to stamp them with."""

    def __init__(self, links: Mapping[str, Link], inlet: Inlet) -> None:
        self._links, self._inlet = links, inlet
        self._read_ns = 0
        buses = [link for link in links.values() if isinstance(link, CanLink)]
        self._requests_due_ns = {(bus.name, request): 0 for bus in buses for request in bus.requests}
        self._ports: dict[str, Port] = {}
        self._packets: dict[str, list[Packet]] = {name: [] for name in links}
        self._events: list[LinkEvent] = []
        # Opening can block, so after the start it happens off the tick's thread.
        self._opener = ThreadPoolExecutor(len(links), "limphome-open")
        self._opening: dict[str, Future[Port]] = {}
        self._retry_ns = RETRY_NS
        try:
            self._open_all()
        except BaseException:
            self.close()
            raise

    def _open_all(self) -> None:
        for name, link in self._links.items():
            try:
                self._ports[name] = open_port(link, self._inlet)
                self._events.append(LinkEvent(0, name, up=True))
            except PortInUseError as error:
                raise InputError(f"Link {name}: {error}") from error
            except LinkError as error:
                self._events.append(LinkEvent(0, name, up=False, detail=str(error)))
        if not self._ports:
            raise InputError(" ".join(f"Link {event.link}: {event.detail}" for event in self._events))

    def wait(self, seconds: float) -> None:
        """Sleep until data waits, for this long at most."""
        if descriptors := [fd for port in self._ports.values() if (fd := port.fileno()) is not None]:
            select.select(descriptors, [], [], seconds)
        else:
            time.sleep(seconds)

    def read(self, t_ns: int, zero_ns: int) -> None:
        """Drain every open port, and see to the links that are down. `zero_ns` is the monotonic clock at time 0."""
        for name, port in list(self._ports.items()):
            try:
                # A port's own stamps are kept between the last read and this one, whatever the wall clock has done.
                at_ns = self._read_ns + 1
                for stamp_ns, number, payload in port.read():
                    at_ns = max(at_ns, min(stamp_ns - zero_ns, t_ns - 1)) if stamp_ns else t_ns
                    self._packets[name].append((min(at_ns, t_ns), number, payload))
            except LinkError as error:
                # Closed at once: a USB adapter whose port is held open comes back under another name.
                self._ports.pop(name).close()
                self._events.append(LinkEvent(t_ns, name, up=False, detail=str(error)))
        if len(self._ports) < len(self._links):
            self._reopen(t_ns)
        self._read_ns = t_ns
        for (name, request), due_ns in self._requests_due_ns.items():
            if t_ns >= due_ns and isinstance(sender := self._ports.get(name), Sender):
                sender.send(request.frame_id, request.data)
                self._requests_due_ns[name, request] = t_ns + request.period_ns - (t_ns - due_ns) % request.period_ns

    def _reopen(self, t_ns: int) -> None:
        for name, attempt in list(self._opening.items()):
            if attempt.done():
                del self._opening[name]
                if not isinstance(attempt.exception(), LinkError):
                    self._ports[name] = attempt.result()
                    self._events.append(LinkEvent(t_ns, name, up=True))
        if t_ns >= self._retry_ns:
            self._retry_ns = t_ns + RETRY_NS
            for name in self._links.keys() - self._ports.keys() - self._opening.keys():
                self._opening[name] = self._opener.submit(open_port, self._links[name], self._inlet)

    def take(self) -> tuple[dict[str, Packets], list[LinkEvent]]:
        """Hand over all that has been read since the last call."""
        packets = {name: Packets.of(kept) for name, kept in self._packets.items() if kept}
        events = self._events
        self._packets, self._events = {name: [] for name in self._links}, []
        return packets, events

    def close(self) -> None:
        self._opener.shutdown()
        opened = [attempt.result() for attempt in self._opening.values() if attempt.exception() is None]
        for port in (*self._ports.values(), *opened):
            port.close()
