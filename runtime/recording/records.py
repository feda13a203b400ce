"""The records of a recording."""

from collections.abc import Iterable

import msgspec
import numpy as np

from limphome.runtime.blocks import Packets
from limphome.runtime.common.types import Floats
from limphome.runtime.common.versions import Versioned
from limphome.runtime.core.pipeline import Step
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import TensorTarget

RECORDING_VERSION = 3
HEADER_NAME = "limphome.json"
ATTACHMENT_TYPE = "application/octet-stream"

RAW_PREFIX = "/raw/"
RAW_ENCODING = "limphome-packets"
TENSOR_PREFIX = "/tensors/"
TENSOR_ENCODING = "limphome-tensor"
TICKS_TOPIC = "/ticks"
EVENTS_TOPIC = "/events"
PREDICTIONS_TOPIC = "/predictions"
HEALTH_TOPIC = "/health"
HOST_TOPIC = "/host"
TICKS_CHANNEL = 1

_TIME_BYTES = 8
_PACKET = np.dtype([("t_ns", "<i8"), ("id", "<u4"), ("length", "<u4")])


def topics_of(rig: Rig) -> list[str]:
    """Return the topics in the order of their channels.

    That is fixed, so losing their records loses nothing else.
    """
    raw = (RAW_PREFIX + link for link in rig.links)
    tensors = (TENSOR_PREFIX + target.name for target in rig.targets_of(TensorTarget))
    return [TICKS_TOPIC, EVENTS_TOPIC, PREDICTIONS_TOPIC, HEALTH_TOPIC, HOST_TOPIC, *raw, *tensors]


def encoding_of(topic: str) -> str:
    if topic.startswith(RAW_PREFIX):
        return RAW_ENCODING
    return TENSOR_ENCODING if topic.startswith(TENSOR_PREFIX) else "json"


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


class TickRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """Closes a block: the records before it count only once this is in the file."""

    # The header's start_monotonic_ns. After a power cut, a file may end in a deleted run's blocks.
    run: int
    since_ns: int  # when the block before it ended
    t_ns: int
    consumed: dict[str, int]  # each link's packets in this block
    tick: int | None = None
    skipped: int = 0
    down: list[str] = []  # the links that were down when it began
    gap: str = ""  # why its raw data, or the blocks before it, were left out
    last: bool = False


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    t_ns: int
    kind: str  # link_up, link_down, sensor, stall, dropped, backend, disk, deleted or problem
    name: str = ""
    detail: str = ""
    until_ns: int = 0


class SensorHealth(msgspec.Struct, frozen=True, omit_defaults=True):
    present: bool
    state: str
    rate_hz: float
    age_s: float | None = None  # of its newest row


class HostState(msgspec.Struct, frozen=True, omit_defaults=True):
    temperature_c: float | None = None  # of the hottest zone
    zone: str | None = None
    throttled: bool | None = None
    throttled_by: list[str] = []
    power_mode: str | None = None


class _WithoutNulls(Prediction, omit_defaults=True):
    """Foxglove's schemas have no way to say that a field may be null."""


def encode_prediction(prediction: Prediction) -> bytes:
    fields = msgspec.structs.asdict(prediction)
    fields["targets"] = {
        name: {
            key: value for key, value in msgspec.to_builtins(answer).items() if value is not None
        }
        for name, answer in prediction.targets.items()
    }
    return msgspec.json.encode(_WithoutNulls(**fields))


def encode_tensor(t_ns: int, value: Floats) -> bytes:
    return t_ns.to_bytes(_TIME_BYTES, "little", signed=True) + value.astype("<f4").tobytes()


def decode_tensor(message: bytes, shape: tuple[int, ...]) -> tuple[int, Floats]:
    """Return its tick's time and its value. Raises ValueError if it has another size."""
    t_ns = int.from_bytes(message[:_TIME_BYTES], "little", signed=True)
    return t_ns, np.frombuffer(message, "<f4", offset=_TIME_BYTES).reshape(shape)


def events_of(step: Step, buses: Iterable[str]) -> list[Event]:
    block = step.block
    dropped = {bus: block.packets[bus].dropped() for bus in buses if bus in block.packets}
    return [
        *(
            Event(block.until_ns, "dropped", bus, str(count))
            for bus, count in dropped.items()
            if count
        ),
        *(
            Event(event.t_ns, "link_up" if event.up else "link_down", event.link, event.detail)
            for event in block.link_events
        ),
        *(Event(start, "stall", until_ns=end) for start, end in block.stalls_ns),
        *(
            Event(change.t_ns, "sensor", change.sensor, change.state.word)
            for change in step.changes
        ),
    ]


def encoded_size(packets: Packets) -> int:
    return len(packets) * _PACKET.itemsize + len(packets.data)


def encode_packets(packets: Packets) -> bytes:
    table = np.empty(len(packets), _PACKET)
    table["t_ns"] = packets.t_ns
    table["id"] = packets.ids
    table["length"] = packets.lengths
    return len(packets).to_bytes(4, "little") + table.tobytes() + packets.data


def count_packets(message: bytes) -> int:
    return int.from_bytes(message[:4], "little")


def decode_packets(messages: list[bytes]) -> Packets:
    """Join the packets of consecutive messages. Raises ValueError if they are not well formed."""
    ends = [4 + count_packets(message) * _PACKET.itemsize for message in messages]
    table = np.frombuffer(
        b"".join(message[4:end] for message, end in zip(messages, ends, strict=True)), _PACKET
    )
    data = b"".join(message[end:] for message, end in zip(messages, ends, strict=True))
    t_ns, ids, lengths = (table[name].astype(np.int64) for name in ("t_ns", "id", "length"))
    if lengths.sum() != len(data):
        raise ValueError("packet lengths do not add up")
    return Packets(t_ns, ids, lengths, data)
