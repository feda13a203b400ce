"""A prediction as CAN frames, and the DBC that describes them.

The first frame has the sensors that are present, and the answer to `[task] classes`. Each other
target has a frame of its own, with the next ID.
"""

import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from limphome.runtime.decoders.checksums import CHECKSUMS
from limphome.runtime.inference.prediction import Answer, ClassAnswer, NumberAnswer, Prediction
from limphome.runtime.live.monitor import RunSummary
from limphome.runtime.live.sinks.base import Sink
from limphome.runtime.rig.spec import NO_CLASS, OUTPUT_MESSAGE, Output, Rig
from limphome.runtime.rig.targets import ClassTarget, NumberTarget, Target
from limphome.runtime.subsets import subset_of

CONFIDENCE_STEP = 0.004
STATUSES = (None, "no_sensors", "below_floor", "non_finite_output")
BODY_BYTES = 6  # before the counter, the status and the checksum

# Half an interval's width is sent as three digits and a power of ten, which suits any unit.
MAX_DIGITS = 999
DIGITS_BITS = 10
EXPONENT_RANGE = (-32, 31)
FLOAT_MAX = 3.4e38


class CanSink(Sink):
    """Sends each prediction at once, or counts it as unsent if the link will not take it all."""

    def __init__(self, rig: Rig, output: Output, send: Callable[[str, int, bytes], bool]) -> None:
        self._rig = rig
        self._output = output
        self._send = send
        self._predictions = 0
        self._unsent = 0

    def put(self, prediction: Prediction) -> None:
        payloads = encode_output(self._rig, prediction, self._predictions)
        self._predictions += 1
        frames = enumerate(payloads, self._output.frame_id)
        sent = [self._send(self._output.link, frame_id, payload) for frame_id, payload in frames]
        self._unsent += not all(sent)

    def problems(self) -> list[str]:
        if not self._unsent:
            return []
        link = self._output.link
        return [f"Link {link} has not taken every prediction: it is down, or its queue is full."]

    def count_losses(self, summary: RunSummary) -> None:
        summary.unsent = self._unsent


def encode_output(rig: Rig, prediction: Prediction, count: int) -> list[bytes]:
    """Return the payload of each frame. Rounding never makes one claim more than the model does."""
    present = struct.pack("<I", subset_of(prediction.present, rig.sensor_names))
    bodies = [(_class_body(rig.classes, prediction.class_answer()) + present, prediction.no_answer)]
    for target in rig.named_targets:
        answer = prediction.targets[target.name]
        bodies.append((_body(target, answer), answer.no_answer))
    payloads = []
    for body, no_answer in bodies:
        sealed = body.ljust(BODY_BYTES, b"\0") + bytes(
            [STATUSES.index(no_answer) << 4 | count % 16]
        )
        payloads.append(sealed + bytes([CHECKSUMS["crc8-j1850"].of(sealed)]))
    return payloads


def _body(target: Target, answer: Answer) -> bytes:
    if isinstance(target, ClassTarget) and isinstance(answer, ClassAnswer):
        return _class_body(target.classes, answer)
    return _number_body(answer) if isinstance(answer, NumberAnswer) else b""


def _class_body(classes: Sequence[str], answer: ClassAnswer) -> bytes:
    label = NO_CLASS if answer.label is None else classes.index(answer.label)
    return bytes([label, int((answer.confidence or 0) / CONFIDENCE_STEP)])


def _number_body(answer: NumberAnswer) -> bytes:
    lowest, highest = EXPONENT_RANGE
    half_width = math.inf if answer.value is None else answer.half_width
    exponent = lowest
    if half_width > 0:
        exponent = math.ceil(max(lowest, min(highest, math.log10(half_width / MAX_DIGITS))))
    digits = math.ceil(min(MAX_DIGITS, half_width / 10.0**exponent))
    value = math.nan if answer.value is None else max(-FLOAT_MAX, min(FLOAT_MAX, answer.value))
    return struct.pack("<fh", value, exponent << DIGITS_BITS | digits)


class _Signal(NamedTuple):
    name: str
    start: int
    bits: int
    highest: float
    lowest: float = 0
    step: float = 1
    unit: str = ""

    def line(self) -> str:
        sign = "-" if self.lowest < 0 else "+"
        return (
            f" SG_ {self.name} : {self.start}|{self.bits}@1{sign} ({self.step},0) "
            f'[{self.lowest}|{self.highest}] "{_plain(self.unit)}" Vector__XXX'
        )


_CLASS_SIGNALS = [
    _Signal("CLASS", 0, 8, NO_CLASS),
    _Signal("CONFIDENCE", 8, 8, 1, step=CONFIDENCE_STEP),
]
_LAST_SIGNALS = [
    _Signal("COUNTER", 48, 4, 15),
    _Signal("STATUS", 52, 4, 15),
    _Signal("CHECKSUM", 56, 8, 255),
]


def _signals_of(target: Target) -> list[_Signal]:
    if isinstance(target, NumberTarget):
        lowest, highest = EXPONENT_RANGE
        return [
            _Signal("VALUE", 0, 32, FLOAT_MAX, -FLOAT_MAX, unit=target.unit),
            _Signal("MARGIN_DIGITS", 32, DIGITS_BITS, MAX_DIGITS),
            _Signal("MARGIN_EXPONENT", 32 + DIGITS_BITS, 16 - DIGITS_BITS, highest, lowest),
        ]
    return _CLASS_SIGNALS if isinstance(target, ClassTarget) else []


def dbc_of(rig: Rig, frame_id: int) -> str:
    present = [
        _Signal(name, 16 + index, 1, 1)
        for index, name in enumerate(_identifiers("PRESENT", rig.sensor_names))
    ]
    short = rig.targets[0] if rig.targets[0].short else None
    names = _identifiers(OUTPUT_MESSAGE, [target.name for target in rig.named_targets])
    messages = [(OUTPUT_MESSAGE, short, [*(_CLASS_SIGNALS if short else ()), *present])]
    for name, target in zip(names, rig.named_targets, strict=True):
        messages.append((name, target, _signals_of(target)))
    lines = ['VERSION ""', "", "NS_ :", "", "BS_:", "", "BU_: RUNTIME", ""]
    # A DBC has all its comments, then all its named values, and then the types of its floats.
    comments = []
    values = []
    floats = []
    statuses = _values([status or "answered" for status in STATUSES])
    for own_id, (name, own, signals) in enumerate(messages, frame_id):
        lines += [
            f"BO_ {own_id} {name}: 8 RUNTIME",
            *map(_Signal.line, signals + _LAST_SIGNALS),
            "",
        ]
        comments.append(f'CM_ SG_ {own_id} CHECKSUM "CRC-8 SAE J1850 of the first seven bytes.";')
        if isinstance(own, ClassTarget):
            values.append(f'VAL_ {own_id} CLASS {_values(own.classes)} {NO_CLASS} "no answer" ;')
        if isinstance(own, NumberTarget):
            comments.append(
                f'CM_ SG_ {own_id} MARGIN_DIGITS "The interval is VALUE, plus or minus '
                'MARGIN_DIGITS times 10 to the power of MARGIN_EXPONENT.";'
            )
            floats.append(f"SIG_VALTYPE_ {own_id} VALUE : 1;")
        values.append(f"VAL_ {own_id} STATUS {statuses} ;")
    return "\n".join([*lines, *comments, *values, *floats]) + "\n"


def _identifiers(prefix: str, names: Sequence[str]) -> list[str]:
    """Return names that a DBC allows, and that still differ."""
    plain = [f"{prefix}_{name.replace('-', '_')}" for name in names]
    return [f"{name}_{at}" if plain.count(name) > 1 else name for at, name in enumerate(plain)]


def _plain(text: str) -> str:
    """DBC readers agree on no way to escape a character, nor on an encoding."""
    return re.sub(r'[^ -~]|["\\;]', "_", text)


def _values(names: Sequence[str]) -> str:
    return " ".join(f'{number} "{_plain(name)}"' for number, name in enumerate(names))
