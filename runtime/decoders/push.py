"""Arrays that a program has pushed. Each is one packet, whose ID tells its sensor."""

import zlib
from collections.abc import Sequence

import numpy as np

from limphome.runtime.blocks import OMITTED_FLAG, UNRECORDED, Packets, Samples
from limphome.runtime.decoders.array import Array


def packet_id(sensor: str) -> int:
    return zlib.crc32(sensor.encode()) & ~OMITTED_FLAG


class PushDecoder:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays

    def opened(self, t_ns: int) -> None:
        """Arrays arrive whole, so there is nothing to forget."""

    def decode(self, packets: Packets) -> list[Samples]:
        starts = packets.lengths.cumsum() - packets.lengths
        decoded = []
        for array in self._arrays:
            found = np.flatnonzero(packets.ids & ~OMITTED_FLAG == packet_id(array.sensor))
            if len(found):
                values = np.empty(
                    (len(found), array.size), np.promote_types(array.dtype, np.float32)
                )
                for row, place in zip(values, found.tolist(), strict=True):
                    if packets.lengths[place] == array.size * np.dtype(array.dtype).itemsize:
                        row[:] = np.frombuffer(packets.data, array.dtype, array.size, starts[place])
                    else:
                        row[:] = UNRECORDED if packets.ids[place] & OMITTED_FLAG else np.nan
                decoded.append(Samples(array.signals, packets.t_ns[found], found, values))
        return decoded
