"""Push links: arrays from the user's program, or from a source plug-in that the rig names."""

import threading
import time
from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from limphome.runtime import plugins
from limphome.runtime.blocks import UNRECORDED, Packet
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.links.base import LinkError
from limphome.runtime.rig import PushLink, Rig

MAX_WAITING_BYTES = 32 * 2**20  # of one link, between two reads; older arrays give way
MAX_WAITING_ARRAYS = 20_000


class Inlet:
    """Takes a program's arrays for the rig's push links. Give it to `run` or `record`, and push from any thread."""

    def __init__(self, rig: Rig) -> None:
        links = [link for link in rig.links.values() if isinstance(link, PushLink)]
        self.arrays = {array.sensor: array for link in links for array in link.arrays}
        self._waiting: dict[str, deque[Packet]] = {}
        for link in links:
            size = max((each.size * np.dtype(each.dtype).itemsize for each in link.arrays), default=1)
            queue: deque[Packet] = deque(maxlen=min(MAX_WAITING_ARRAYS, MAX_WAITING_BYTES // size))
            self._waiting |= dict.fromkeys((array.sensor for array in link.arrays), queue)

    def push(self, sensor: str, values: ArrayLike) -> None:
        """Copy one row of a sensor, stamped now. One with NaN in it counts as rejected."""
        if sensor not in self.arrays:
            raise InputError(f"No push link has a sensor {sensor!r}. {suggest(sensor, self.arrays)}")
        array, given = self.arrays[sensor], np.asarray(values)
        fits = np.can_cast(given.dtype, array.dtype, "same_kind" if np.dtype(array.dtype).kind == "f" else "safe")
        if given.shape != array.shape or not fits:
            raise InputError(
                f"{sensor} takes {array.dtype} {list(array.shape)}, not {given.dtype} {list(given.shape)}."
            )
        with np.errstate(over="ignore"):
            given = given.astype(array.dtype, copy=False)
            valid = given.dtype.kind != "f" or bool((np.abs(given) < np.float32(-UNRECORDED)).all())
        self._waiting[sensor].append((time.monotonic_ns(), packet_id(sensor), given.tobytes() if valid else b""))

    def take(self, link: PushLink) -> list[Packet]:
        queue = self._waiting[link.arrays[0].sensor] if link.arrays else deque()
        return [queue.popleft() for _ in range(len(queue))]


class PushPort:
    def __init__(self, link: PushLink, inlet: Inlet) -> None:
        self._link, self._inlet = link, inlet
        self._closing = threading.Event()
        self._failure: str | None = None
        inlet.take(link)  # what was pushed before now is stale
        if link.source:
            source = plugins.load_plugin(plugins.SOURCES, link.source)
            threading.Thread(target=self._work, args=(source,), name=f"limphome-{link.name}", daemon=True).start()

    def _work(self, source: plugins.Source) -> None:
        try:
            for sensor, values in source(**self._link.options):
                if self._closing.is_set():
                    return
                self._inlet.push(sensor, values)
            self._failure = "has ended"
        except Exception as error:  # it is someone else's code, and the run has to hear of it
            self._failure = f"has failed: {error!r}"

    def read(self) -> list[Packet]:
        failure, packets = self._failure, self._inlet.take(self._link)
        if failure and not packets:
            raise LinkError(f"the source {self._link.source} {failure}.")
        return packets

    def fileno(self) -> int | None:
        return None

    def close(self) -> None:
        self._closing.set()
