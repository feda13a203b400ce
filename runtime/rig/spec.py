"""A vehicle's links, sensors and regimes, and the task that its model solves."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from limphome.runtime.decoders.array import Array
from limphome.runtime.decoders.can.checks import Checks
from limphome.runtime.decoders.can.dbc import Signal
from limphome.runtime.rig.feeds import Feed, Regime, Sensor
from limphome.runtime.rig.limits import LIMITS_FILE, SensorLimits, encode_limits
from limphome.runtime.rig.targets import ClassTarget, Target

if TYPE_CHECKING:
    from limphome.runtime.decoders.base import SerialProtocol

T = TypeVar("T", bound=Target)

RIG_FILE = "rig.toml"


@dataclass(frozen=True)
class SerialLink:
    name: str
    port: str
    baud: int
    protocol: SerialProtocol = field(compare=False)
    signals: Mapping[str, str] = field(repr=False)  # each with its message
    startup: bytes = b""  # sent whenever the port is opened

    def message_of(self, signal: str) -> Hashable:
        return self.signals[signal]

    def place_of(self, signal: str) -> Hashable:
        """Where a signal lies on the wire."""
        return self.protocol.place_of(signal)


@dataclass(frozen=True)
class Request:
    frame_id: int
    data: bytes
    period_ns: int


@dataclass(frozen=True)
class CanLink:
    name: str
    interface: str
    channel: str
    signals: Mapping[str, Signal] = field(repr=False)
    bitrate: int | None = None
    data_bitrate: int | None = None
    listen_only: bool = True
    log_channel: str | None = None
    checks: Mapping[str, Checks] = field(default_factory=dict)  # by the message's name
    requests: tuple[Request, ...] = ()

    def message_of(self, signal: str) -> Hashable:
        return self.signals[signal].message

    def place_of(self, signal: str) -> Hashable:
        found = self.signals[signal]
        return (
            found.message.frame_id & ~(0xFF * found.message.j1939),
            found.message.selectors,
            found.field,
        )


@dataclass(frozen=True)
class PushLink:
    name: str
    arrays: tuple[Array, ...]
    signals: Mapping[str, str] = field(repr=False)  # each with its sensor
    source: str | None = None  # a plug-in, with its options
    options: Mapping[str, Any] = field(default_factory=dict)
    topic: str | None = None  # where a ROS bag has its data

    def message_of(self, signal: str) -> Hashable:
        return self.signals[signal]

    def place_of(self, signal: str) -> Hashable:
        (array,) = (array for array in self.arrays if signal in array.signals)
        return array.sensor, array.signals.index(signal), array.shape, array.dtype


Link = SerialLink | CanLink | PushLink


@dataclass(frozen=True)
class Output:
    """The CAN messages that carry each prediction."""

    link: str
    frame_id: int  # of the first; each of the rig's `named_targets` has the next


@dataclass(frozen=True)
class Rig:
    targets: tuple[Target, ...]
    tick_hz: float
    links: Mapping[str, Link]
    sensors: tuple[Sensor, ...]
    regimes: tuple[Regime, ...]
    # The rig file, its DBCs and any learned limits, ready to be stored side by side.
    files: Mapping[str, bytes] = field(repr=False)
    played_faults: tuple[str, ...] = ()  # in the rig of a bench test, what the player injects
    output: Output | None = None

    def targets_of(self, kind: type[T]) -> list[T]:
        return [target for target in self.targets if isinstance(target, kind)]

    @property
    def named_targets(self) -> list[Target]:
        """Those under `[targets]`."""
        return [target for target in self.targets if not target.short]

    @property
    def classes(self) -> tuple[str, ...]:
        """Those of the first class target, if there is one."""
        return next((target.classes for target in self.targets_of(ClassTarget)), ())

    @property
    def sensor_names(self) -> tuple[str, ...]:
        return tuple(sensor.name for sensor in self.sensors)

    @property
    def feeds(self) -> tuple[Feed, ...]:
        references = (target.reference for target in self.targets if target.reference)
        return (*self.sensors, *self.regimes, *references)

    def signals_on(self, link: str) -> tuple[str, ...]:
        """Return the signals of a link that a sensor or regime uses."""
        return tuple(
            dict.fromkeys(name for feed in self.feeds if feed.link == link for name in feed.signals)
        )

    def messages(self, link: str, signals: tuple[str, ...]) -> dict[Hashable, tuple[str, ...]]:
        """Group signals of a link by the message that carries them."""
        grouped: dict[Hashable, tuple[str, ...]] = {}
        for signal in signals:
            message = self.links[link].message_of(signal)
            grouped[message] = (*grouped.get(message, ()), signal)
        return grouped

    def with_limits(self, learned: Mapping[str, SensorLimits]) -> Rig:
        """Return the rig with these limits, by sensor, where it has none of its own."""
        sensors = tuple(
            learned.get(sensor.name, SensorLimits()).filled_into(sensor) for sensor in self.sensors
        )
        rig = dataclasses.replace(self, sensors=sensors)
        files = {**self.files, LIMITS_FILE: encode_limits(rig.limits)}
        return dataclasses.replace(rig, files=files)

    @property
    def limits(self) -> dict[str, SensorLimits]:
        return {sensor.name: SensorLimits.of(sensor) for sensor in self.sensors}

    def model_difference(self, other: Rig) -> str | None:
        """Say how `other` departs from what a model made for this rig needs, if it does."""
        ours = self._model_facts()
        theirs = other._model_facts()
        for key, value in ours.items():
            if theirs[key] != value:
                return f"{key} is {theirs[key]}, and the model was made for {value}"
        return None

    def target_facts(self) -> dict[str, object]:
        """Return what two models must share to answer the same question."""
        facts: dict[str, object] = {"task.classes": []}
        facts["targets"] = sorted(target.name for target in self.named_targets)
        for target in self.targets:
            facts["task.classes" if target.short else f"targets.{target.name}"] = target.description
        return facts

    def _model_facts(self) -> dict[str, object]:
        facts: dict[str, object] = {**self.target_facts(), "sensors": list(self.sensor_names)}
        for sensor in self.sensors:
            facts[f"sensors.{sensor.name}.signals"] = list(sensor.signals)
            facts[f"sensors.{sensor.name}.rate_hz"] = sensor.rate_hz
            facts[f"the window of {sensor.name}"] = f"{sensor.window_rows} rows"
            facts[f"sensors.{sensor.name}.shape"] = list(sensor.row_shape)
        return facts


OUTPUT_MESSAGE = "LIMPHOME"
MAX_OUTPUT_CLASSES = NO_CLASS = 255
