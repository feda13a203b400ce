"""Faults to inject, written `SENSOR:KIND[=AMOUNT][@FROM-TO]` in seconds from the drive's start."""

import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from limphome.runtime.blocks import Samples, as_floats
from limphome.runtime.common.types import FOREVER, SECOND, Bools, Doubles, Ints, to_ns
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.spec import Rig

# Each kind's largest amount, or None if it takes none.
KINDS = {
    "drop": None,
    "freeze": None,
    "noise": math.inf,
    "bias": math.inf,
    "drift": math.inf,
    "lose": 1.0,
    "delay": 3600.0,
    "occlude": 1.0,
}
ADDED = ("noise", "bias", "drift")
SIGNED = ("bias", "drift")
GOLDEN_STEP = (5**0.5 - 1) / 2
SILENCING = ("drop", "lose", "delay")

_SECONDS = r"\d{1,9}(?:\.\d*)?|\.\d+"
_AMOUNT = rf"[+-]?(?:{_SECONDS})(?:e[+-]?\d)?"
_FORM = re.compile(rf"([^:]+):([^=@]+)(?:=({_AMOUNT})(sd)?)?(?:@({_SECONDS})-({_SECONDS})?)?")


@dataclass(frozen=True)
class Fault:
    sensor: str
    kind: str
    from_ns: int = 0
    to_ns: int = FOREVER
    amount: float = 0.0
    units: Sequence[float] = ()  # of the amount, for each signal; empty for the signals' own

    def covers(self, elapsed_ns: Ints) -> Bools:
        return (elapsed_ns >= self.from_ns) & (elapsed_ns < self.to_ns)


def parse_faults(
    texts: Iterable[str], rig: Rig, profiles: Sequence[SensorProfile] = ()
) -> tuple[Fault, ...]:
    """`profiles` give the meaning of an amount in `sd`."""
    return tuple(
        _parse(text, rig, profiles) for text in ([texts] if isinstance(texts, str) else texts)
    )


def _parse(text: str, rig: Rig, profiles: Sequence[SensorProfile]) -> Fault:
    match = _FORM.fullmatch(text.replace(" ", ""))
    if not match:
        raise InputError(
            f"Fault {text!r} is not of the form SENSOR:KIND[=AMOUNT][@FROM-TO], "
            "such as imu:drop@10-15 or imu:noise=0.5."
        )
    sensor, kind, amount, relative, start, end = match.groups()
    if sensor not in rig.sensor_names:
        raise InputError(
            f"Fault {text!r}: there is no sensor {sensor!r}. {suggest(sensor, rig.sensor_names)}"
        )
    if kind not in KINDS:
        raise InputError(f"Fault {text!r}: there is no kind {kind!r}. {suggest(kind, KINDS)}")
    most = KINDS[kind]
    if (most is None) != (amount is None):
        raise InputError(
            f"Fault {text!r}: {kind} "
            + ("takes no amount." if amount else f"needs one: {kind}=0.5.")
        )
    if most and kind not in SIGNED and not 0 <= float(amount) <= most:
        raise InputError(
            f"Fault {text!r}: the amount must be from 0 "
            f"{f'to {most:g}' if most < math.inf else 'up'}."
        )
    if relative and not (kind in ADDED and profiles):
        raise InputError(
            f"Fault {text!r}: sd is for noise, bias and drift, in a command that is given a bundle."
        )
    units = profiles[rig.sensor_names.index(sensor)].deviation if relative else ()
    span_ns = to_ns(float(start or 0)), to_ns(float(end)) if end else FOREVER
    if span_ns[0] >= span_ns[1]:
        raise InputError(f"Fault {text!r} does not end after it starts.")
    return Fault(sensor, kind, *span_ns, float(amount or 0), units)


@dataclass
class _Message:
    """What a fault remembers of one message from block to block."""

    columns: Ints  # of the sensor's signals in the message
    signals: Ints  # and their places in the sensor
    rng: np.random.Generator
    last: Samples | None = None  # the one sample on which it freezes
    delayed: list[Samples] = field(default_factory=list)


class Injector:
    """Applies one fault to a sensor's samples, block by block."""

    def __init__(self, fault: Fault, sensor: Sensor, start_ns: int) -> None:
        self._fault = fault
        self._sensor = sensor
        self._start_ns = start_ns
        self._messages: dict[tuple[str, ...], _Message] = {}

    def apply(self, messages: Sequence[Samples], until_ns: int) -> list[Samples]:
        found = []
        for samples in messages:
            message = self._message(samples.signals)
            found.append(self._spoil(samples, message) if len(message.columns) else samples)
        for message in self._messages.values():
            for waiting in Samples.by_message(message.delayed):
                found.append(waiting[waiting.t_ns <= until_ns])
                message.delayed = [waiting[waiting.t_ns > until_ns]]
        if self._fault.kind != "delay":
            return found
        return [
            samples[samples.t_ns.argsort(kind="stable")] for samples in Samples.by_message(found)
        ]

    def _message(self, names: tuple[str, ...]) -> _Message:
        if names not in self._messages:
            places = {name: place for place, name in enumerate(self._sensor.signals)}
            own = np.array(
                [(at, places[name]) for at, name in enumerate(names) if name in places]
            ).reshape(-1, 2)
            if len(own) and self._sensor.width > len(places):  # an array
                own = np.arange(self._sensor.width).repeat(2).reshape(-1, 2)
            signals = sorted(set(names) & set(places))
            seed = zlib.crc32(f"{self._fault.sensor} {self._fault.kind} {signals}".encode())
            self._messages[names] = _Message(
                own[:, 0], own[:, 1], np.random.default_rng([seed, self._fault.from_ns])
            )
        return self._messages[names]

    def _spoil(self, samples: Samples, message: _Message) -> Samples:
        fault = self._fault
        elapsed_ns = samples.t_ns - self._start_ns
        hit = fault.covers(elapsed_ns)
        if fault.kind == "lose":
            hit[hit] = message.rng.random(hit.sum()) < fault.amount
        elif fault.kind == "delay":  # what is still on its way when the delay ends is lost
            late = samples[hit & (elapsed_ns + to_ns(fault.amount) < fault.to_ns)]
            message.delayed.append(replace(late, t_ns=late.t_ns + to_ns(fault.amount)))
        if fault.kind in SILENCING:
            return samples[~hit]
        if fault.kind == "freeze":
            self._remember(samples, elapsed_ns, message)
            return _frozen(samples, hit, message)
        age_ns = elapsed_ns[hit] - fault.from_ns
        if fault.kind == "occlude":
            return _occluded(samples, hit, self._hidden(age_ns, message), message)
        values = as_floats(samples.values).copy()
        values[_cells(hit, message)] += self._offsets(age_ns, message)
        return replace(samples, values=values)

    def _remember(self, samples: Samples, elapsed_ns: Ints, message: _Message) -> None:
        """A sensor freezes on its last good sample or, if it has had none, on its first."""
        valid = np.isfinite(samples.values[:, message.columns]).all(axis=1)
        if samples.rejected is not None:
            valid &= ~samples.rejected
        earlier = np.flatnonzero(valid & (elapsed_ns < self._fault.from_ns))
        if len(earlier):
            message.last = samples[earlier[-1:]]
        elif message.last is None and valid.any():
            message.last = samples[np.flatnonzero(valid)[:1]]

    def _hidden(self, age_ns: Ints, message: _Message) -> Bools:
        """Return which of the sensor's values an occlusion hides, in samples of these ages."""
        sensor = self._sensor
        # The hidden span moves on from one window to the next, so the share holds however few rows
        # there are.
        periods = age_ns[:, None] / to_ns(sensor.window_rows / sensor.rate_hz) + 1e-6
        place = (
            message.signals / sensor.width
            if sensor.row_shape
            else (periods + periods // 1 * GOLDEN_STEP) % 1
        )
        return np.broadcast_to(place < self._fault.amount, (len(age_ns), len(message.columns)))

    def _offsets(self, age_ns: Ints, message: _Message) -> Doubles:
        """Return what noise, bias or drift adds to samples of these ages."""
        fault = self._fault
        units = np.broadcast_to(fault.units or 1, self._sensor.width)
        size: Doubles = fault.amount * units[message.signals]
        if fault.kind == "noise":
            return size * message.rng.standard_normal((len(age_ns), len(size)))
        return size * (age_ns[:, None] / SECOND if fault.kind == "drift" else 1)


def _cells(hit: Bools, message: _Message) -> tuple[Ints, Ints]:
    return np.flatnonzero(hit)[:, None], message.columns


def _frozen(samples: Samples, hit: Bools, message: _Message) -> Samples:
    """What could not be read stays so. The rest is as well known as the sample that it repeats."""
    last = message.last
    if last is None:
        return samples
    values = samples.values.astype(np.result_type(samples.values, last.values))
    cells = _cells(hit, message)
    unread = np.isnan(values[cells])
    values[cells] = np.where(unread, values[cells], last.values[:, message.columns])
    unrecorded = _cleared(samples.unrecorded, hit)
    if last.unrecorded is not None and last.unrecorded[0]:
        unrecorded = hit if unrecorded is None else unrecorded | hit
    return replace(samples, values=values, unrecorded=unrecorded)


def _occluded(samples: Samples, hit: Bools, hidden: Bools, message: _Message) -> Samples:
    """A sample that is wholly hidden is known to be zeros, whatever it was."""
    values = samples.values.copy()
    cells = _cells(hit, message)
    values[cells] = np.where(hidden, 0, values[cells])
    blank = hit.copy()
    blank[hit] = hidden.all(axis=1)
    return replace(
        samples,
        values=values,
        rejected=_cleared(samples.rejected, blank),
        unrecorded=_cleared(samples.unrecorded, blank),
    )


def _cleared(flags: Bools | None, where: Bools) -> Bools | None:
    return None if flags is None else flags & ~where
