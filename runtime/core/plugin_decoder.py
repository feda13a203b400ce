"""Decoding with a plug-in protocol.

It is someone else's code, so what it raises or returns costs only its link.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.common.types import MILLISECOND, NEVER, SECOND, Doubles
from limphome.runtime.decoders.base import Signals, StreamProtocol
from limphome.runtime.rig.spec import SerialLink

log = logging.getLogger(__name__)

RETRY_NS = 250 * MILLISECOND  # after a reader could not be made
FIRST_PAUSE_NS = 10 * SECOND  # between two reports; it doubles with each
MAX_PAUSE_NS = 3600 * SECOND
MAX_READINGS_PER_BYTE = 8  # with SPARE_READINGS, what tells a reader that never ends
SPARE_READINGS = 10_000
MAX_CAUSE_CHARACTERS = 300

Report = Callable[[int, str], object]  # is given a time, and a sentence on what failed then
# Turns one packet's time and bytes into its readings.
_Read = Callable[[int, bytes], Iterable[tuple[Any, Any, Any]]]
# The wanted signals of each message, and where a reading has them.
_Places = list[tuple[Signals, list[int]]]


def warn(t_ns: int, problem: str) -> None:
    """Report a failure where there is no run to record it."""
    log.warning("At %.1f s: %s", t_ns / SECOND, problem)


class PluginDecoder:
    """Gives the plug-in one packet at a time.

    So a failure costs the same data however the blocks are cut.

    An exception rejects the rest of its packet, and a new reader takes the next one. A malformed
    reading costs only itself.
    """

    def __init__(self, link: SerialLink, wanted: Mapping[str, Signals], report: Report) -> None:
        self._link = link
        self._wanted = wanted
        self._report = report
        self._read: _Read | None = None
        self._opened_ns: int | None = None
        self._retry_ns = NEVER
        self._places: dict[Signals, _Places] = {}
        self._failures = 0
        self._report_due_ns = NEVER
        self._pause_ns = FIRST_PAUSE_NS

    def opened(self, t_ns: int) -> None:
        self._read = None
        self._opened_ns = t_ns
        self._retry_ns = NEVER

    def decode(self, packets: Packets) -> list[Samples]:
        found: dict[Signals, list[tuple[int, int, Doubles]]] = {}
        order = 0
        for t_ns, _, data in packets.each():
            for signals, values in self._samples(t_ns, data):
                found.setdefault(signals, []).append((t_ns, order, values))
                order += 1
        return [
            Samples(signals, *map(np.array, zip(*rows, strict=True)))
            for signals, rows in found.items()
        ]

    def _samples(self, t_ns: int, data: bytes) -> Iterator[tuple[Signals, Doubles]]:
        if t_ns >= self._retry_ns:
            try:
                self._read = self._read or self._new_reader()
                most = MAX_READINGS_PER_BYTE * len(data) + SPARE_READINGS
                for count, (_, signals, values) in enumerate(self._read(t_ns, data)):
                    if count == most:
                        raise RuntimeError(f"over {most:,} readings from {len(data)} bytes")
                    yield from self._checked(t_ns, tuple(signals), values)
                return
            except (Exception, SystemExit) as error:
                if self._read is None:
                    self._retry_ns = t_ns + RETRY_NS
                self._fail(
                    t_ns, f"{'reading' if self._read else 'making its reader'} raised {error!r}"
                )
                self._read = None
                self._opened_ns = t_ns
        for signals in self._wanted.values():
            yield _rejected(signals)

    def _new_reader(self) -> _Read:
        protocol = self._link.protocol
        if (
            isinstance(protocol, StreamProtocol)
            and type(protocol).decoder is StreamProtocol.decoder
        ):
            read = protocol.reader(self._wanted)
            return lambda _, data: read(data)
        decoder = protocol.decoder(self._wanted, self._link.baud)
        if self._opened_ns is not None:
            decoder.opened(self._opened_ns)
        return lambda t_ns, data: _readings_of(decoder.decode(Packets.of([(t_ns, 0, data)])))

    def _checked(self, t_ns: int, signals: Signals, values: Any) -> list[tuple[Signals, Doubles]]:
        """Return what is wanted of one reading."""
        places = self._places.get(signals)
        if places is None:
            flaw = self._flaw_of(signals)
            if flaw:
                self._fail(t_ns, flaw)
                return []
            places = self._places[signals] = [
                (wanted, [signals.index(signal) for signal in wanted])
                for wanted in self._wanted.values()
                if wanted[0] in signals
            ]
        try:
            row = np.array(values, np.float64)
        except (TypeError, ValueError, OverflowError):
            row = None
        if row is None or row.shape != (len(signals),):
            self._fail(
                t_ns, f"it should give one number for each of {list(signals)}, and gave {values!r}"
            )
            return [_rejected(wanted) for wanted, _ in places]
        return [(wanted, row if wanted == signals else row[columns]) for wanted, columns in places]

    def _flaw_of(self, signals: Signals) -> str | None:
        unknown = [signal for signal in signals if signal not in self._link.signals]
        if unknown:
            return f"it gave the signals {unknown}, which are not among its messages"
        for wanted in self._wanted.values():
            lacking = [signal for signal in wanted if signal not in signals]
            if 0 < len(lacking) < len(wanted):
                return (
                    f"it gave {list(signals)} without {lacking}, which are wanted of the same "
                    "message"
                )
        return None

    def _fail(self, t_ns: int, cause: str) -> None:
        self._failures += 1
        if t_ns < self._report_due_ns:
            return
        self._report_due_ns = t_ns + self._pause_ns
        self._pause_ns = min(2 * self._pause_ns, MAX_PAUSE_NS)
        times = f" {self._failures:,} times so far" if self._failures > 1 else ""
        self._report(
            t_ns,
            f"The protocol {type(self._link.protocol).__name__} of link {self._link.name} has "
            f"failed{times}: {cause[:MAX_CAUSE_CHARACTERS]}. That data is left out, and the link "
            "is read on.",
        )


def _rejected(signals: Signals) -> tuple[Signals, Doubles]:
    return signals, np.full(len(signals), np.nan)


def _readings_of(messages: list[Samples]) -> list[tuple[int, Signals, Doubles]]:
    readings = [
        (order, samples.signals, values)
        for samples in messages
        for order, values in zip(samples.order.tolist(), samples.values, strict=True)
    ]
    return sorted(readings, key=lambda reading: reading[0])
