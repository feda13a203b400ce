"""What a decoder does, and what a serial protocol must provide."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import ClassVar, Protocol

import numpy as np

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.errors import InputError

Signals = tuple[str, ...]
# How many of the new bytes had come when it was whole; names; values.
Reading = tuple[int, Signals, Sequence[float]]
Reader = Callable[[bytes], Iterable[Reading]]

_INTS = np.dtype(np.int64)
_DOUBLES = np.dtype(np.float64)
_PLACES = [np.array([place]) for place in range(8)]


class Decoder(Protocol):
    def decode(self, packets: Packets) -> list[Samples]:
        """Return the samples that these packets complete, one entry for each message."""

    def opened(self, t_ns: int) -> None:
        """Note that the link was opened at this time, with nothing known of what came before."""


class SerialProtocol(ABC):
    """A protocol as one link of a rig has set it up."""

    KEYS: ClassVar[Signals] = ()  # that it takes from the link's table
    messages: Mapping[str, Signals]  # the signals of each

    def __init__(self, section: TomlTable) -> None:
        self.section = section

    @abstractmethod
    def decoder(self, wanted: Mapping[str, Signals], baud: int) -> Decoder:
        """Return a decoder for these signals of these messages."""

    def place_of(self, signal: str) -> Hashable:
        """Return something that changes if the signal moves on the wire."""
        return signal

    def encode(self, values: Mapping[str, float]) -> bytes:
        """Return one message with these values, for the player.

        Raises OverflowError or ValueError if none can be.
        """
        raise InputError(
            f"The protocol of {self.section.prefix[:-1]} cannot encode, so only raw data can be "
            "played."
        )


class StreamProtocol(SerialProtocol):
    """A protocol whose messages can be told from the bytes alone."""

    @abstractmethod
    def reader(self, wanted: Mapping[str, Signals]) -> Reader:
        """Return a function that finds these signals in the link's bytes, given in order."""

    def decoder(self, wanted: Mapping[str, Signals], baud: int) -> Decoder:
        return _StreamDecoder(lambda: self.reader(wanted))


class _StreamDecoder:
    def __init__(self, make_reader: Callable[[], Reader]) -> None:
        self._make_reader = make_reader
        self._read = make_reader()

    def opened(self, t_ns: int) -> None:
        self._read = self._make_reader()

    def decode(self, packets: Packets) -> list[Samples]:
        readings = list(self._read(packets.data))
        # As in most live ticks, where making arrays would take longer than the reading did.
        if len(packets.t_ns) == 1 and len({reading[1] for reading in readings}) == len(
            readings
        ) <= len(_PLACES):
            return [
                Samples(signals, packets.t_ns, place, np.array([values], _DOUBLES))
                for place, (_, signals, values) in zip(_PLACES, readings, strict=False)
            ]
        found: dict[Signals, tuple[list[int], list[int], list[Sequence[float]]]] = {}
        times_ns = packets.t_ns.tolist()
        ends = list(accumulate(packets.lengths.tolist()))
        for number, (end, signals, values) in enumerate(readings):
            lists = found.get(signals)
            if lists is None:
                found[signals] = [times_ns[bisect_left(ends, end)]], [number], [values]
            else:
                lists[0].append(times_ns[bisect_left(ends, end)])
                lists[1].append(number)
                lists[2].append(values)
        return [
            Samples(
                signals, np.array(t_ns, _INTS), np.array(order, _INTS), np.array(rows, _DOUBLES)
            )
            for signals, (t_ns, order, rows) in found.items()
        ]
