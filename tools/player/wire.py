"""A drive's data as the bytes that its links would carry: text lines, and CAN as slcan."""

import logging
import math
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from limphome.runtime.blocks import (
    Block,
    Packet,
    Packets,
    Samples,
)
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.core.decoding import make_decoder
from limphome.runtime.core.faults import SILENCING, Fault, Injector
from limphome.runtime.decoders.can.checks import Checks
from limphome.runtime.decoders.can.dbc import Field, Message
from limphome.runtime.decoders.serial.lines import Lines, LinesDecoder
from limphome.runtime.errors import InputError
from limphome.runtime.links.slcan import slcan_line
from limphome.runtime.rig.spec import CanLink, Rig, SerialLink

log = logging.getLogger(__name__)


def encode_frame(message: Message, fields: Sequence[Field], values: Sequence[float]) -> bytes:
    """Raises OverflowError if a field cannot hold its value."""
    settings = [
        *zip(fields, values, strict=True),
        *((selector.field, selector.ranges[0][0]) for selector in message.selectors),
    ]
    length = max(message.length, *(field.bytes_needed for field, _ in settings))
    payload = 0
    unused = (1 << 8 * length) - 1 if message.j1939 else 0
    for field, value in settings:
        scaled = (value - field.offset) / (field.factor or 1)
        if field.floating:
            raw = int.from_bytes(struct.pack("<f" if field.size == 32 else "<d", scaled), "little")
        else:
            lowest = -(1 << field.size - 1) if field.signed else 0
            if not 0 <= round(scaled) - lowest < 1 << field.size:
                raise OverflowError(value)
            raw = round(scaled) % (1 << field.size)
        if field.big_endian:
            payload |= int.from_bytes(
                (raw << 8 * length - field.start - field.size).to_bytes(length, "big"), "little"
            )
        else:
            payload |= raw << field.start
    for field, _ in settings if message.j1939 else ():  # what J1939 does not have, it sends as ones
        unused &= ~(((1 << field.size) - 1) << field.start) if not field.big_endian else 0
    return (payload | unused).to_bytes(length, "little")


def _among(ids: Ints, wanted: Sequence[tuple[int, int]]) -> Bools:
    among: Bools = np.sum([ids & mask == number & mask for number, mask in wanted], axis=0) > 0
    return among


class Wire:
    """One link.

    Raw data is passed on as logged. Rows of tables, and messages that a fault alters, are encoded.
    """

    def __init__(
        self, rig: Rig, link: SerialLink | CanLink, faults: Sequence[Fault], start_ns: int
    ) -> None:
        self._link = link
        name = link.name
        self._start_ns = start_ns
        self._keys = [feed.key for feed in rig.feeds if feed.link == name]
        self._messages = list(rig.messages(name, rig.signals_on(name)).values())
        self._held = dict.fromkeys(rig.signals_on(name), math.nan)
        self._serial = isinstance(link, SerialLink)
        self._lines = None
        if isinstance(link, SerialLink) and isinstance(link.protocol, Lines):
            self._lines = LinesDecoder(link.protocol, link.baud)
        self._sent: Counter[int] = Counter()  # by ID, for rolling counters
        self._warned = False
        sensors = {sensor.name: sensor for sensor in rig.sensors if sensor.link == name}
        ids = {sensor.name: set(map(self._id_of, sensor.signals)) for sensor in sensors.values()}
        faults = [fault for fault in faults if fault.sensor in sensors]
        self._drops = [(fault, list(ids[fault.sensor])) for fault in faults if fault.kind == "drop"]
        altering = [fault for fault in faults if fault.kind != "drop"]
        self._injectors = [Injector(fault, sensors[fault.sensor], start_ns) for fault in altering]
        self._altered = [frame_id for fault in altering for frame_id in ids[fault.sensor]]
        self._decoder = make_decoder(rig, name) if altering else None
        for dropped in {fault.sensor for fault in faults if fault.kind in SILENCING}:
            for other in (other for other in ids if other != dropped and ids[other] & ids[dropped]):
                log.warning(
                    "%s shares a message with %s, so on the wire it is dropped too.", other, dropped
                )

    def _id_of(self, signal: str) -> tuple[int, int]:
        """Return the ID of the packets that carry a signal, and the bits of it that count."""
        if isinstance(self._link, SerialLink):
            return 0, 0
        return self._link.signals[signal].message.frame_id, self._link.signals[signal].message.mask

    def chunks(self, block: Block) -> list[tuple[int, bytes]]:
        """Return what to send, each with its time from the drive's start."""
        tables = [samples for key in self._keys for samples in block.samples.get(key, ())]
        messages = list(filter(None, (self._rows(signals, tables) for signals in self._messages)))
        logged = block.packets.get(self._link.name) or Packets.of([])
        if self._decoder and logged:
            messages += [
                samples
                for samples in self._decoder.decode(logged)
                if self._id_of(samples.signals[0]) in self._altered
            ]
            logged = Packets.of(list(compress(logged.each(), ~_among(logged.ids, self._altered))))
        elif self._lines and self._drops and logged:  # a drop takes whole lines
            t_ns, lines = self._lines.split(logged)
            logged = Packets.of(
                [(t, 0, line + b"\n") for t, line in zip(t_ns.tolist(), lines, strict=True)]
            )
        for injector in self._injectors:
            messages = injector.apply(messages, block.until_ns)
        packets = Packets.join(
            [
                logged,
                Packets.of([packet for message in messages for packet in self._encode(message)]),
            ]
        )
        kept = np.ones(len(packets), bool)
        for fault, ids in self._drops:
            kept &= ~(fault.covers(packets.t_ns - self._start_ns) & _among(packets.ids, ids))
        return [
            (t_ns - self._start_ns, payload if self._serial else slcan_line(frame_id, payload))
            for (t_ns, frame_id, payload), keep in zip(packets.each(), kept.tolist(), strict=True)
            if keep
        ]

    def _rows(self, signals: tuple[str, ...], tables: Sequence[Samples]) -> Samples | None:
        """A message goes out with each row of its first table.

        Signals from other tables hold their value.
        """
        sources = {
            signal: samples for signal in signals for samples in tables if signal in samples.signals
        }
        if not sources:
            return None
        lead = next(iter(sources.values()))
        columns = []
        for signal in signals:
            values = np.array([self._held[signal]])
            latest = np.zeros(len(lead.t_ns), np.int64)
            source = sources.get(signal)
            if source:
                values = np.append(values, source.values[:, source.signals.index(signal)])
                latest = source.order.searchsorted(lead.order, "right")
            self._held[signal] = values[-1]
            columns.append(values[latest])
        return Samples(signals, lead.t_ns, lead.order, np.stack(columns, axis=1))

    def _encode(self, samples: Samples) -> list[Packet]:
        link = self._link
        packets = []
        for t_ns, row in zip(samples.t_ns.tolist(), samples.values.tolist(), strict=True):
            values = dict(zip(samples.signals, row, strict=True))
            try:
                encoded = (
                    (0, link.protocol.encode(values))
                    if isinstance(link, SerialLink)
                    else self._frame(link, values)
                )
                packets.append((t_ns, *encoded))
            except (OverflowError, ValueError):
                if not self._warned:
                    log.warning(
                        "Rows that link %s cannot carry are not sent, such as %s.", link.name, row
                    )
                self._warned = True
        return packets

    def _frame(self, link: CanLink, values: dict[str, float]) -> tuple[int, bytes]:
        message = link.signals[next(iter(values))].message
        others = [link.signals[message[0]].message for message in self._messages]
        if any(
            other.frame_id == message.frame_id and len(other.selectors) != len(message.selectors)
            for other in others
        ):
            raise InputError(
                f"Frames of {message.name} cannot be rebuilt from a table: it is partly "
                "multiplexed. Play a CAN log."
            )
        checks = link.checks.get(message.name, Checks())
        settings = {field: valid[0] for field, valid in checks.flags}
        settings |= {link.signals[name].field: value for name, value in values.items()}
        if checks.counter:
            self._sent[message.frame_id] += 1
            settings[checks.counter] = self._sent[message.frame_id] % 2**checks.counter.size
        if checks.checksum:
            settings[checks.checksum[1]] = 0
            unsealed = encode_frame(message, list(settings), list(settings.values()))
            settings[checks.checksum[1]] = checks.checksum_of(message.frame_id, unsealed)
        return message.frame_id, encode_frame(message, list(settings), list(settings.values()))
