"""What is read from a rig's links: its sensors, its regimes, and signals that tell the truth."""

import math
from dataclasses import dataclass, field

import numpy as np

from limphome.runtime.common.types import Doubles, Ints

UNKNOWN_BAND = -1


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

    def bands_of(self, signal: Doubles) -> Ints:
        """Return the band that each value is in. That of NaN is unknown."""
        bands = np.array(self.edges).searchsorted(signal, "right")
        bands[np.isnan(signal)] = UNKNOWN_BAND
        return bands


@dataclass(frozen=True)
class Reference(Regime):
    """A signal that tells a target's truth.

    For a class, each band is named after its class, or empty. A number has no bands.
    """

    @property
    def key(self) -> str:
        return f"references.{self.name}"
