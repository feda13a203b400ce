"""Telling a link that talks nonsense, as at a wrong baud or bit rate, from one that is silent."""

import re
from collections.abc import Iterable

import numpy as np

from limphome.runtime.blocks import ERROR_FLAG, Packets, Samples
from limphome.runtime.common.types import NO_TIMES, Ints
from limphome.runtime.decoders.base import Decoder, Signals

# Signs of traffic that makes sense to someone else: a line of text, or the start of a UBX or RTCM
# frame.
SENSE = re.compile(
    rb"[ -~]{12}[\r\n]|\xb5\x62[\x01-\x29]..[\x00-\x07]|\xd3[\x00-\x03].[\x3e\x3f\x43-\x46]",
    re.DOTALL,
)
MIN_BYTES = 32
MAX_BYTES = 1100  # a little more than the longest RTCM frame


class GarbageWatch:
    """Notices a link that carries only nonsense.

    When nonsense arrives and no message has come for a while, it adds a rejected sample of every
    message.
    """

    def __init__(
        self, decoder: Decoder, messages: Iterable[Signals], quiet_ns: int, *, can: bool
    ) -> None:
        self._decoder = decoder
        self._messages = list(messages)
        self._quiet_ns = quiet_ns
        self._can = can
        self._last_message_ns: int | None = None
        self._suspect = b""
        self._suspect_since_ns = 0

    def opened(self, t_ns: int) -> None:
        self._decoder.opened(t_ns)

    def decode(self, packets: Packets) -> list[Samples]:
        """Return the decoder's samples, and a NaN sample of every message at each garbled time."""
        found = self._decoder.decode(packets)
        if not packets.t_ns.size:
            return found
        previous_ns = message_ns = (
            packets.t_ns.item(0) if self._last_message_ns is None else self._last_message_ns
        )
        for samples in found:
            message_ns = max(message_ns, samples.t_ns.item(-1))
        self._last_message_ns = message_ns
        if packets.t_ns.item(-1) - previous_ns <= self._quiet_ns:
            return found
        if self._can:
            errors = np.flatnonzero(packets.ids & ERROR_FLAG)
            garbled_ns = packets.t_ns[errors][
                self._in_silence(packets.t_ns[errors], previous_ns, found)[0]
            ]
        else:
            garbled_ns = self._garbled(packets, *self._in_silence(packets.t_ns, previous_ns, found))
        garbled_ns = np.unique(garbled_ns)
        if not len(garbled_ns):
            return found
        for signals in [
            samples.signals for samples in found if samples.signals not in self._messages
        ] + self._messages:
            values = np.full((len(garbled_ns), len(signals)), np.nan)
            found.append(Samples(signals, garbled_ns, np.zeros_like(garbled_ns), values))
        return [
            samples[samples.t_ns.argsort(kind="stable")] for samples in Samples.by_message(found)
        ]

    def _in_silence(self, t_ns: Ints, previous_ns: int, found: list[Samples]) -> tuple[Ints, Ints]:
        """Return which times lie long after the latest message, and when that message came."""
        if not len(t_ns):
            return NO_TIMES, NO_TIMES
        message_ns = np.sort(np.concatenate([[previous_ns], *(samples.t_ns for samples in found)]))
        latest_ns = message_ns[message_ns.searchsorted(t_ns, "right") - 1]
        places = np.flatnonzero(t_ns - latest_ns > self._quiet_ns)
        return places, latest_ns[places]

    def _garbled(self, packets: Packets, places: Ints, since_ns: Ints) -> Ints:
        ends = packets.lengths.cumsum()
        verdicts = {}
        for place, since in zip(places.tolist(), since_ns.tolist(), strict=True):
            data = packets.data[ends[place] - packets.lengths[place] : ends[place]]
            self._suspect = ((self._suspect if since == self._suspect_since_ns else b"") + data)[
                -MAX_BYTES:
            ]
            self._suspect_since_ns = since
            verdicts[packets.t_ns[place]] = len(self._suspect) >= MIN_BYTES and not SENSE.search(
                self._suspect
            )
        return np.array([t_ns for t_ns, garbled in verdicts.items() if garbled], np.int64)
