"""CAN frames to signals, a whole column of frames and all of a message's signals at a time."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.common.types import NEVER, SECOND, Bools, Doubles, Ints
from limphome.runtime.decoders.can.checks import Checks
from limphome.runtime.decoders.can.dbc import SOURCE_BITS, Field, Message, Signal

Words = NDArray[np.uint64]

# Lets a word be read at any place in the last frame, however short that frame is.
PADDING = bytes(64 + 16)
SENDER_HOLD_NS = 3 * SECOND  # three periods of the common slow J1939 groups


class _Fields:
    """Cuts some fields out of many frames. Each is read as the 64-bit word at its first byte."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._first_byte = np.array([field.start // 8 for field in fields])
        self._big = [index for index, field in enumerate(fields) if field.big_endian]
        self._floating = [index for index, field in enumerate(fields) if field.floating]
        self._nine_bytes = [
            index for index, field in enumerate(fields) if field.start % 8 + field.size > 64
        ]
        # A field is moved to the top of its word, so that one shift down both masks it and extends
        # its sign.
        skipped = [
            field.start % 8 if field.big_endian else 64 - field.size - field.start % 8
            for field in fields
        ]
        self._up = np.array(skipped).clip(0).astype(np.uint64)
        self._down = np.array([64 - field.size for field in fields], np.uint64)
        self._signed = np.array([field.signed for field in fields])
        self._factor = np.array([field.factor for field in fields])
        self._offset = np.array([field.offset for field in fields])
        self._bytes_needed = np.array([field.bytes_needed for field in fields])
        self._longest = max(field.bytes_needed for field in fields)
        self._highest = None
        if any(field.unavailable_from for field in fields):
            self._highest = np.array(
                [(field.unavailable_from or 2**64) - 1 for field in fields], np.uint64
            )

    def read(self, words: Words, starts: Ints, lengths: Ints) -> Doubles:
        """Return [frames, fields], with NaN where a frame ends before a field does."""
        at = starts[:, None] + self._first_byte
        top = words[at]
        if len(self._big) == len(self._fields):
            top.byteswap(inplace=True)
        elif self._big:
            top[:, self._big] = top[:, self._big].byteswap()
        top <<= self._up
        for index in self._nine_bytes:
            top[:, index] = self._with_ninth_byte(
                self._fields[index], top[:, index], words[at[:, index] + 8]
            )
        raw = top >> self._down
        values: Doubles = np.where(
            self._signed, top.view(np.int64) >> self._down.view(np.int64), raw
        )
        # Any bits may arrive in a float.
        with (
            np.errstate(invalid="ignore", over="ignore")
            if self._floating
            else contextlib.nullcontext()
        ):
            for index in self._floating:
                size = self._fields[index].size // 8
                values[:, index] = raw[:, index].astype(f"u{size}").view(f"f{size}")
            values *= self._factor
            values += self._offset
        if np.count_nonzero(lengths < self._longest):
            values[lengths[:, None] < self._bytes_needed] = np.nan
        if self._highest is not None:
            negative = self._signed & (top.view(np.int64) < 0)
            values[(raw > self._highest) & ~negative] = np.nan
        return values

    @staticmethod
    def _with_ninth_byte(field: Field, top: Words, following: Words) -> Words:
        ninth: Words = following & np.uint64(0xFF)
        if field.big_endian:
            return top | ninth >> np.uint64(8 - field.start % 8)
        spill = field.start % 8 + field.size - 64
        return top >> np.uint64(spill) | ninth << np.uint64(64 - spill)


class _Checker:
    """Applies the rig's checks to the frames of one ID."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        own = [checks.counter, checks.checksum[1] if checks.checksum else None]
        self._fields = _Fields(
            [*(field or Field(0, 1, False) for field in own), *(flag for flag, _ in checks.flags)]
        )
        # The latest count by ID, since each J1939 sender has a counter of its own.
        self._counts: dict[int, float] = {}

    def sound(self, packets: Packets, frames: Ints, words: Words, starts: Ints) -> Bools:
        checks = self._checks
        ids = packets.ids[frames]
        lengths = packets.lengths[frames]
        counts, sums, *flags = self._fields.read(words, starts[frames], lengths).T
        sound = np.ones(len(frames), bool)
        if checks.checksum:
            places = zip(ids.tolist(), starts[frames].tolist(), lengths.tolist(), strict=True)
            sound &= sums == [
                checks.checksum_of(number, packets.data[at : at + size])
                for number, at, size in places
            ]
        for number in set(ids.tolist()) if checks.counter else ():
            # One that skips has only lost frames on the way.
            own = np.flatnonzero(sound & (ids == number))
            if len(own):
                sound[own] = ~np.isnan(counts[own]) & (
                    np.diff(counts[own], prepend=self._counts.get(number, -1)) != 0
                )
                self._counts[number] = counts[own[-1]]
        for values, (_, valid) in zip(flags, checks.flags, strict=True):
            sound &= np.isin(values, valid)
        return sound


class _Senders:
    """Several units may send one J1939 group.

    They are not mixed: the lowest address that has values is heard.
    """

    def __init__(self) -> None:
        self._address = 0
        self._heard_ns = NEVER

    def heard(self, t_ns: Ints, addresses: Ints, values: Doubles) -> Bools:
        useful = np.isfinite(values).sum(axis=1) > 0
        heard = np.ones(len(t_ns), bool)
        if (addresses == self._address).all():
            self._heard_ns = int(t_ns[useful].max(initial=self._heard_ns))
            return heard
        for index, (t, address) in enumerate(zip(t_ns.tolist(), addresses.tolist(), strict=True)):
            vacant = t - self._heard_ns > SENDER_HOLD_NS
            if useful[index] and (vacant or address <= self._address):
                self._address = address
                self._heard_ns = t
            heard[index] = vacant or address == self._address
        return heard


class CanDecoder:
    def __init__(
        self, signals: Mapping[str, Signal], checks: Mapping[str, Checks] | None = None
    ) -> None:
        # Each signal of a J1939 group may come from another sender, so they are decoded one by one.
        names: dict[tuple[Message, str], list[str]] = {}
        for name, signal in signals.items():
            names.setdefault(
                (signal.message, "" if signal.message.mask & SOURCE_BITS else name), []
            ).append(name)
        self.groups = list(map(tuple, names.values()))
        self._messages = [
            (
                message,
                [(_Fields([selector.field]), selector.ranges) for selector in message.selectors],
                tuple(group),
                _Fields([signals[name].field for name in group]),
                _Checker(checks[message.name]) if checks and message.name in checks else None,
                None if message.mask & SOURCE_BITS else _Senders(),
            )
            for (message, _), group in names.items()
        ]

    def opened(self, t_ns: int) -> None:
        """Frames arrive whole, so there is nothing to forget."""

    def decode(self, packets: Packets) -> list[Samples]:
        padded = packets.data + PADDING
        words: Words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        starts = packets.lengths.cumsum() - packets.lengths
        decoded = []
        for message, selectors, names, fields, checker, senders in self._messages:
            (frames,) = message.matches(packets.ids).nonzero()
            unsound = (
                frames[~checker.sound(packets, frames, words, starts)]
                if checker and len(frames)
                else None
            )
            for multiplexer, ranges in selectors:
                value = multiplexer.read(words, starts[frames], packets.lengths[frames])[:, 0]
                frames = frames[
                    np.any([(low <= value) & (value <= high) for low, high in ranges], axis=0)
                ]
            if len(frames):
                values = fields.read(words, starts[frames], packets.lengths[frames])
                if unsound is not None and len(unsound):
                    values[np.isin(frames, unsound)] = np.nan
                samples = Samples(names, packets.t_ns[frames], frames, values)
                if senders:
                    samples = samples[
                        senders.heard(samples.t_ns, packets.ids[frames] & SOURCE_BITS, values)
                    ]
                decoded += [samples] if len(samples.t_ns) else []
        return decoded
