"""How much of a push link's data is recorded. Of the rest, only the time of arrival is."""

from collections import Counter
from collections.abc import Mapping

from limphome.runtime.blocks import OMITTED_FLAG, Packet, Packets
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.rig import PushLink, Rig
from limphome.runtime.units import SECOND

MINUTE_NS = 60 * SECOND


class Budget:
    """Keeps each sensor's arrays from the start of every minute, so that what is kept makes whole windows."""

    def __init__(self, rig: Rig) -> None:
        links = [link for link in rig.links.values() if isinstance(link, PushLink)]
        self._links = {link.name for link in links}
        self._limits = {packet_id(array.sensor): array.bytes_per_minute for link in links for array in link.arrays}
        self._minute, self._spent = 0, Counter[int]()

    def apply(self, packets: Mapping[str, Packets]) -> dict[str, Packets]:
        return {
            link: Packets.of(list(map(self._kept, each.each()))) if link in self._links else each
            for link, each in packets.items()
        }

    def _kept(self, packet: Packet) -> Packet:
        t_ns, number, payload = packet
        if t_ns // MINUTE_NS > self._minute:
            self._minute, self._spent = t_ns // MINUTE_NS, Counter()
        self._spent[number] += len(payload)
        return (t_ns, number | OMITTED_FLAG, b"") if payload and self._spent[number] > self._limits[number] else packet
