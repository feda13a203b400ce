"""How much of a push link's data is recorded. Of the rest, only the time of arrival is."""

from collections import Counter
from collections.abc import Mapping

from limphome.runtime.blocks import OMITTED_FLAG, Packet, Packets
from limphome.runtime.common.types import FOREVER, SECOND
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.rig.spec import PushLink, Rig

MINUTE_NS = 60 * SECOND
BUDGET_KEY = "record_mb_per_minute"
SOME_ARRAYS = "all but some arrays"  # what is recorded while a budget is spent


class Budget:
    """Keeps each sensor's arrays from the start of every minute, so they make whole windows."""

    def __init__(self, rig: Rig) -> None:
        links = [link for link in rig.links.values() if isinstance(link, PushLink)]
        self._links = {link.name for link in links}
        self._arrays = {packet_id(array.sensor): array for link in links for array in link.arrays}
        self._minute = 0
        self._spent = Counter[int]()
        self._left_out_until_ns: dict[str, int] = {}  # by sensor
        self._untold: set[str] = set()

    def apply(self, packets: Mapping[str, Packets]) -> dict[str, Packets]:
        return {
            link: Packets.of(list(map(self._kept, arrived.each())))
            if link in self._links
            else arrived
            for link, arrived in packets.items()
        }

    def take_left_out(self, t_ns: int) -> tuple[str, ...]:
        """Return the sensors whose arrays are being left out, or began to be since the last call.

        `t_ns` is the time up to which packets have been applied.
        """
        self._left_out_until_ns = {
            sensor: until_ns
            for sensor, until_ns in self._left_out_until_ns.items()
            if t_ns < until_ns or sensor in self._untold
        }
        self._untold.clear()
        return tuple(sorted(self._left_out_until_ns))

    def _kept(self, packet: Packet) -> Packet:
        t_ns, number, payload = packet
        if t_ns // MINUTE_NS > self._minute:
            self._minute = t_ns // MINUTE_NS
            self._spent.clear()
        self._spent[number] += len(payload)
        array = self._arrays[number]
        if not payload or self._spent[number] <= array.bytes_per_minute:
            return packet
        if array.sensor not in self._left_out_until_ns:
            self._untold.add(array.sensor)
        never_fits = len(payload) > array.bytes_per_minute
        self._left_out_until_ns[array.sensor] = (
            FOREVER if never_fits else (self._minute + 1) * MINUTE_NS
        )
        return t_ns, number | OMITTED_FLAG, b""
