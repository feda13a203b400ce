"""How much is recorded of the arrays that are pushed, and of the tensors that a model gives.

Of a pushed array that is left out, the time of arrival still is.
"""

from collections import Counter
from collections.abc import Hashable, Mapping

from limphome.runtime.blocks import OMITTED_FLAG, Packet, Packets
from limphome.runtime.common.types import FOREVER, SECOND
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.inference.prediction import Prediction, TensorAnswer
from limphome.runtime.recording.records import encode_tensor
from limphome.runtime.rig.spec import PushLink, Rig
from limphome.runtime.rig.targets import TensorTarget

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
        self._tensors = rig.targets_of(TensorTarget)
        self._spent = Counter[Hashable]()
        self._left_out_until_ns: dict[str, int] = {}  # by sensor or target
        self._untold: set[str] = set()

    def apply(self, packets: Mapping[str, Packets]) -> dict[str, Packets]:
        return {
            link: Packets.of(list(map(self._kept, arrived.each())))
            if link in self._links
            else arrived
            for link, arrived in packets.items()
        }

    def take_left_out(self, t_ns: int) -> tuple[str, ...]:
        """Return whose arrays are being left out, or began to be since the last call.

        `t_ns` is the time up to which packets have been applied.
        """
        self._left_out_until_ns = {
            sensor: until_ns
            for sensor, until_ns in self._left_out_until_ns.items()
            if t_ns < until_ns or sensor in self._untold
        }
        self._untold.clear()
        return tuple(sorted(self._left_out_until_ns))

    def tensors_of(self, t_ns: int, prediction: Prediction) -> dict[str, bytes]:
        """Return the prediction's tensors that fit their budgets, encoded, by target."""
        kept = {}
        for target in self._tensors:
            answer = prediction.targets[target.name]
            value = answer.value if isinstance(answer, TensorAnswer) else None
            if value is not None and self._fits(
                target.output, target.name, t_ns, value.nbytes, target.bytes_per_minute
            ):
                kept[target.name] = encode_tensor(t_ns, value)
        return kept

    def _kept(self, packet: Packet) -> Packet:
        t_ns, number, payload = packet
        array = self._arrays[number]
        if self._fits(number, array.sensor, t_ns, len(payload), array.bytes_per_minute):
            return packet
        return t_ns, number | OMITTED_FLAG, b""

    def _fits(self, account: Hashable, name: str, t_ns: int, size: int, budget: float) -> bool:
        """Charge an array to an account. A sensor and a target may have the same `name`."""
        if t_ns // MINUTE_NS > self._minute:
            self._minute = t_ns // MINUTE_NS
            self._spent.clear()
        self._spent[account] += size
        if not size or self._spent[account] <= budget:
            return True
        if name not in self._left_out_until_ns:
            self._untold.add(name)
        self._left_out_until_ns[name] = FOREVER if size > budget else (self._minute + 1) * MINUTE_NS
        return False
