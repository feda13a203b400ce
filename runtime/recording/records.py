"""The records of a recording."""

from collections.abc import Iterable

import msgspec
import numpy as np

from limphome.runtime.blocks import Packets
from limphome.runtime.bundle import Versioned
from limphome.runtime.confidence import Calibration
from limphome.runtime.core import Step

RECORDING_VERSION = 1
SEGMENT_PATTERN = "segment-*.mcap"
FIRST_SEGMENT = "segment-0000.mcap"
HEADER_NAME = "limphome.json"

RAW_PREFIX = "/raw/"
RAW_ENCODING = "limphome-packets"
TICKS_TOPIC = "/ticks"
EVENTS_TOPIC = "/events"
PREDICTIONS_TOPIC = "/predictions"

_PACKET = np.dtype([("t_ns", "<i8"), ("id", "<u4"), ("length", "<u4")])


class ModelFacts(msgspec.Struct, frozen=True):
    graphs_hash: str
    backend: str
    backend_description: str
    calibration: Calibration


class Header(Versioned, frozen=True):
    device: str
    started: str  # the wall clock, in ISO 8601; only noted
    start_monotonic_ns: int
    group: str | None
    model: ModelFacts | None  # None when made by `record`


class TickRecord(msgspec.Struct, frozen=True):
    """Closes a block: the records before it count only once this is in the file."""

    t_ns: int
    tick: int | None
    skipped: int
    consumed: dict[str, int]  # each link's packets since the start


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    t_ns: int
    kind: str  # link_up, link_down, sensor, stall, dropped or backend
    name: str = ""
    detail: str = ""
    until_ns: int = 0


def events_of(step: Step, buses: Iterable[str]) -> list[Event]:
    block = step.block
    dropped = {bus: block.packets[bus].dropped() for bus in buses if bus in block.packets}
    return [
        *(Event(block.until_ns, "dropped", bus, str(count)) for bus, count in dropped.items() if count),
        *(
            Event(each.t_ns, "link_up" if each.up else "link_down", each.link, each.detail)
            for each in block.link_events
        ),
        *(Event(start, "stall", until_ns=end) for start, end in block.stalls_ns),
        *(Event(change.t_ns, "sensor", change.sensor, change.state.word) for change in step.changes),
    ]


def encode_packets(packets: Packets) -> bytes:
    table = np.empty(len(packets), _PACKET)
    table["t_ns"], table["id"], table["length"] = packets.t_ns, packets.ids, packets.lengths
    return len(packets).to_bytes(4, "little") + table.tobytes() + packets.data


def decode_packets(messages: list[bytes]) -> Packets:
    """Join the packets of consecutive messages. Raises ValueError if they are not well formed."""
    ends = [4 + int.from_bytes(message[:4], "little") * _PACKET.itemsize for message in messages]
    table = np.frombuffer(b"".join(each[4:end] for each, end in zip(messages, ends, strict=True)), _PACKET)
    data = b"".join(each[end:] for each, end in zip(messages, ends, strict=True))
    t_ns, ids, lengths = (table[name].astype(np.int64) for name in ("t_ns", "id", "length"))
    if lengths.sum() != len(data):
        raise ValueError("packet lengths do not add up")
    return Packets(t_ns, ids, lengths, data)
