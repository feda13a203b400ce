"""Arrays that a program has pushed. Each is one packet, whose ID tells its sensor."""

import zlib
from collections.abc import Sequence

import numpy as np

from limphome.runtime.blocks import OMITTED_FLAG, Packets, Samples
from limphome.runtime.common.types import Ints
from limphome.runtime.decoders.array import Array


def packet_id(sensor: str) -> int:
    return zlib.crc32(sensor.encode()) & ~OMITTED_FLAG


class PushDecoder:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays

    def opened(self, t_ns: int) -> None:
        """Arrays arrive whole, so there is nothing to forget."""

    def decode(self, packets: Packets) -> list[Samples]:
        decoded = []
        for array in self._arrays:
            found = np.flatnonzero(packets.ids & ~OMITTED_FLAG == packet_id(array.sensor))
            if len(found):
                decoded.append(_samples_of(array, packets, found))
        return decoded


def _samples_of(array: Array, packets: Packets, found: Ints) -> Samples:
    """A packet that is not of the array's size was either left out or rejected."""
    starts = packets.lengths.cumsum() - packets.lengths
    values = np.zeros((len(found), array.size), array.dtype)
    whole = packets.lengths[found] == array.size * values.itemsize
    for row, place in enumerate(found.tolist()):
        if whole[row]:
            values[row] = np.frombuffer(packets.data, array.dtype, array.size, starts[place])
    samples = Samples(array.signals, packets.t_ns[found], found, values)
    if np.count_nonzero(whole) < len(whole):
        omitted = packets.ids[found] & OMITTED_FLAG != 0
        samples.rejected = ~whole & ~omitted
        samples.unrecorded = ~whole & omitted
    return samples
