"""A prediction as one CAN frame, and the DBC that describes it."""

import re
import struct
from collections.abc import Callable, Sequence

from limphome.runtime.decoders.checksums import CHECKSUMS
from limphome.runtime.inference.predictor import Prediction
from limphome.runtime.live.monitor import RunSummary
from limphome.runtime.live.sinks.base import Sink
from limphome.runtime.rig.spec import NO_CLASS, OUTPUT_MESSAGE, Output, Rig
from limphome.runtime.subsets import subset_of

CONFIDENCE_STEP = 0.004
STATUSES = (None, "no_sensors", "below_floor", "non_finite_output")

_BODY = struct.Struct("<BBIB")


class CanSink(Sink):
    """Sends each prediction at once, or counts it as unsent if the link will not take it."""

    def __init__(self, rig: Rig, output: Output, send: Callable[[str, int, bytes], bool]) -> None:
        self._rig = rig
        self._output = output
        self._send = send
        self._frames = 0
        self._unsent = 0

    def put(self, prediction: Prediction) -> None:
        payload = encode_output(self._rig, prediction, self._frames)
        self._frames += 1
        if not self._send(self._output.link, self._output.frame_id, payload):
            self._unsent += 1

    def problems(self) -> list[str]:
        if not self._unsent:
            return []
        link = self._output.link
        return [f"Link {link} has not taken every prediction: it is down, or its queue is full."]

    def count_losses(self, summary: RunSummary) -> None:
        summary.unsent = self._unsent


def encode_output(rig: Rig, prediction: Prediction, count: int) -> bytes:
    """Confidence is rounded down, so the frame never claims more than the model does."""
    body = _BODY.pack(
        NO_CLASS if prediction.label is None else rig.classes.index(prediction.label),
        int((prediction.confidence or 0) / CONFIDENCE_STEP),
        subset_of(prediction.present, rig.sensor_names),
        STATUSES.index(prediction.no_answer) << 4 | count % 16,
    )
    return body + bytes([CHECKSUMS["crc8-j1850"].of(body)])


def dbc_of(rig: Rig, frame_id: int) -> str:
    present = [f"PRESENT_{name.replace('-', '_')}" for name in rig.sensor_names]
    present = [
        f"{name}_{at}" if present.count(name) > 1 else name for at, name in enumerate(present)
    ]
    signals = [
        ("CLASS", 0, 8, 1, NO_CLASS),
        ("CONFIDENCE", 8, 8, CONFIDENCE_STEP, 1),
        *((name, 16 + at, 1, 1, 1) for at, name in enumerate(present)),
        ("COUNTER", 48, 4, 1, 15),
        ("STATUS", 52, 4, 1, 15),
        ("CHECKSUM", 56, 8, 1, 255),
    ]
    lines = [
        *('VERSION ""', "", "NS_ :", "", "BS_:", "", "BU_: RUNTIME", ""),
        f"BO_ {frame_id} {OUTPUT_MESSAGE}: 8 RUNTIME",
        *(
            f' SG_ {name} : {at}|{bits}@1+ ({step},0) [0|{top}] "" Vector__XXX'
            for name, at, bits, step, top in signals
        ),
        "",
        f'CM_ SG_ {frame_id} CHECKSUM "CRC-8 SAE J1850 of the first seven bytes.";',
        f'VAL_ {frame_id} CLASS {_values(rig.classes)} {NO_CLASS} "no answer" ;',
        f"VAL_ {frame_id} STATUS {_values([status or 'answered' for status in STATUSES])} ;",
    ]
    return "\n".join(lines) + "\n"


def _values(names: Sequence[str]) -> str:
    """DBC readers agree on no way to escape a character, nor on an encoding."""
    plain = (re.sub(r'[^ -~]|["\\;]', "_", name) for name in names)
    return " ".join(f'{number} "{name}"' for number, name in enumerate(plain))
