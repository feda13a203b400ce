"""Push links: arrays from the user's program, or from a source plug-in that the rig names."""

import logging
import time
from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from limphome.runtime.blocks import Packet, Packets
from limphome.runtime.core.rows import LARGEST_VALUE
from limphome.runtime.decoders.array import Array
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.links.base import LinkError
from limphome.runtime.links.source import Source
from limphome.runtime.rig.spec import PushLink, Rig

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 16 * 2**20  # of one sensor, between two reads; older arrays give way
MAX_WAITING_ARRAYS = 20_000


def _room_for(array: Array) -> int:
    return min(
        MAX_WAITING_ARRAYS, MAX_WAITING_BYTES // (array.size * np.dtype(array.dtype).itemsize)
    )


class Inlet:
    """Takes a program's arrays for the rig's push links.

    Give it to `run` or `record`, and push from any thread.
    """

    def __init__(self, rig: Rig) -> None:
        links = [link for link in rig.links.values() if isinstance(link, PushLink)]
        self.arrays = {array.sensor: array for link in links for array in link.arrays}
        self._waiting = {
            name: deque[Packet](maxlen=_room_for(array)) for name, array in self.arrays.items()
        }
        # The sensors that a run is reading, until it has been told of a loss.
        self._open: set[str] = set()

    def push(self, sensor: str, values: ArrayLike) -> None:
        """Copy one row of a sensor, stamped now. One with NaN in it counts as rejected."""
        if sensor not in self.arrays:
            raise InputError(
                f"No push link has a sensor {sensor!r}. {suggest(sensor, self.arrays)}"
            )
        array = self.arrays[sensor]
        given = np.asarray(values)
        fits = np.can_cast(
            given.dtype, array.dtype, "same_kind" if np.dtype(array.dtype).kind == "f" else "safe"
        )
        if given.shape != array.shape or not fits:
            raise InputError(
                f"{sensor} takes {array.dtype} {list(array.shape)}, not {given.dtype} "
                f"{list(given.shape)}."
            )
        with np.errstate(over="ignore"):
            given = array.filled(given.astype(array.dtype, copy=False))
            valid = given.dtype.kind != "f" or bool((np.abs(given) <= LARGEST_VALUE).all())
        waiting = self._waiting[sensor]
        if len(waiting) == waiting.maxlen and sensor in self._open:
            self._open.discard(sensor)
            log.warning(
                "%s is pushed faster than the run reads it, so its oldest arrays are lost.", sensor
            )
        waiting.append((time.monotonic_ns(), packet_id(sensor), given.tobytes() if valid else b""))

    def open(self, link: PushLink) -> None:
        self.take(link)  # what was pushed before now is stale
        self._open.update(array.sensor for array in link.arrays)

    def take(self, link: PushLink) -> list[Packet]:
        queues = [self._waiting[array.sensor] for array in link.arrays]
        return sorted(queue.popleft() for queue in queues for _ in range(len(queue)))


class PushPort:
    def __init__(self, link: PushLink, inlet: Inlet, source: Source | None) -> None:
        self._link = link
        self._inlet = inlet
        self._source = source
        inlet.open(link)
        if source:
            source.start()

    def read(self) -> Packets:
        failure = self._source.failure() if self._source else None
        packets = self._inlet.take(self._link)
        if failure and not packets:
            raise LinkError(failure)
        return Packets.of(packets)

    def fileno(self) -> int | None:
        return None

    def close(self) -> None:
        """The source outlives the port, since a call that is still starting may feed the next."""
