"""A vehicle's links, sensors and regimes, and the task that its model solves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tomli
import tomli_w

from limphome.runtime.decoders.array import Array
from limphome.runtime.decoders.can.checks import Checks
from limphome.runtime.decoders.can.dbc import Signal

if TYPE_CHECKING:
    from limphome.runtime.decoders.base import SerialProtocol

RIG_FILE = "rig.toml"
UNLABELLED = -1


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
class Feed:
    """Some signals of one link, and how long each stays valid."""

    name: str
    link: str
    signals: tuple[str, ...]
    timeouts_ns: tuple[int, ...]
    # A range for each signal, or nothing if no signal has one.
    ranges: tuple[tuple[float, float], ...] = field(default=(), kw_only=True)

    @property
    def width(self) -> int:
        """How many values a row has."""
        return len(self.signals)

    @property
    def key(self) -> str:
        """A name that is unique among sensors and regimes together."""
        return self.name


@dataclass(frozen=True)
class FrozenLimit:
    """How long a sensor may repeat one row before it counts as frozen."""

    seconds: float
    at_zero: bool = True  # whether a row of zeros can be frozen too


@dataclass(frozen=True)
class Sensor(Feed):
    rate_hz: float
    window_rows: int
    # How the signals of a row are laid out, for a camera and the like.
    row_shape: tuple[int, ...] = ()
    frozen_limit: FrozenLimit | None = None  # None until the rig sets it, or it is learned

    @property
    def width(self) -> int:
        return math.prod(self.row_shape) if self.row_shape else len(self.signals)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one window: signals by rows, oldest row first."""
        return self.width, self.window_rows

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape in which a model is given one window."""
        if not self.row_shape:
            return self.shape
        return self.row_shape if self.window_rows == 1 else (*self.row_shape, self.window_rows)


@dataclass(frozen=True)
class Regime(Feed):
    edges: tuple[float, ...]
    bands: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"regimes.{self.name}"


@dataclass(frozen=True)
class Reference(Regime):
    """A signal that tells the true class. Each band is named after its class, or empty."""

    @property
    def key(self) -> str:
        return "reference.signal"


@dataclass(frozen=True)
class Output:
    """The CAN message that carries each prediction."""

    link: str
    frame_id: int


@dataclass(frozen=True)
class Rig:
    classes: tuple[str, ...]
    tick_hz: float
    links: Mapping[str, Link]
    sensors: tuple[Sensor, ...]
    regimes: tuple[Regime, ...]
    # The rig file and its DBCs, ready to be stored side by side.
    files: Mapping[str, bytes] = field(repr=False)
    accuracy_floor: float = 0.0  # a subset that is expected below it gives no answer
    reference: Reference | None = None
    played_faults: tuple[str, ...] = ()  # in the rig of a bench test, what the player injects
    output: Output | None = None

    @property
    def sensor_names(self) -> tuple[str, ...]:
        return tuple(sensor.name for sensor in self.sensors)

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return (*self.sensors, *self.regimes, *filter(None, [self.reference]))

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

    def with_frozen_limits(self, limits: Iterable[FrozenLimit | None]) -> Rig:
        """Return the rig with these limits for the sensors that have none, in its file too."""
        document = tomli.loads(self.files[RIG_FILE].decode())
        sensors = []
        for sensor, limit in zip(self.sensors, limits, strict=True):
            if limit and not sensor.frozen_limit:
                document["sensors"][sensor.name] |= {
                    "frozen_s": limit.seconds,
                    "frozen_at_zero": limit.at_zero,
                }
            sensors.append(dataclasses.replace(sensor, frozen_limit=sensor.frozen_limit or limit))
        files = {**self.files, RIG_FILE: tomli_w.dumps(document).encode()}
        return dataclasses.replace(self, sensors=tuple(sensors), files=files)

    def model_difference(self, other: Rig) -> str | None:
        """Say how `other` departs from what a model made for this rig needs, if it does."""
        ours = self._model_facts()
        theirs = other._model_facts()
        for key, value in ours.items():
            if theirs[key] != value:
                return f"{key} is {theirs[key]}, and the model was made for {value}"
        return None

    def _model_facts(self) -> dict[str, object]:
        facts: dict[str, object] = {
            "task.classes": list(self.classes),
            "sensors": list(self.sensor_names),
        }
        for sensor in self.sensors:
            facts[f"sensors.{sensor.name}.signals"] = list(sensor.signals)
            facts[f"sensors.{sensor.name}.rate_hz"] = sensor.rate_hz
            facts[f"the window of {sensor.name}"] = f"{sensor.window_rows} rows"
            facts[f"sensors.{sensor.name}.shape"] = list(sensor.row_shape)
        return facts


OUTPUT_MESSAGE = "LIMPHOME"
MAX_OUTPUT_CLASSES = NO_CLASS = 255
