"""Frozen sensors: learning how long a sensor may repeat a row, and counting its repeats."""

import re

import numpy as np

from limphome.runtime.blocks import Values, as_floats
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.rig.feeds import FrozenLimit, Sensor

MIN_ROWS_TO_LEARN = 200
# A sensor that has repeated itself for longer than both of these may well stand still for good
# reason.
MAX_LIVELY_RUN = 8
MAX_LIVELY_S = 0.25
MARGIN = 4
FEW_ROWS = 16  # as in a live tick, where one signal that keeps changing settles it sooner
MIN_FROZEN_ROWS = 10
MIN_FROZEN_S = 0.1
ZERO = 1e-9  # scaling can leave a raw zero a little off
GRAVITY = (9.81, 1000.0, 1.0)  # in m/s², mg and g
# Receivers hold these at rest.
POSITION = re.compile(r"(?i)NAV-|(.*[._])?(lat|lon|latitude|longitude|altitude)$")
STEADY_LEVEL = 0.7  # the lowest level of a signal such as gravity, as a share of its highest


def _at_rest(rows: Values) -> Bools:
    """A speed of zero is enough, whatever a heading beside it holds."""
    resting: Bools = np.abs(as_floats(rows)).min(axis=1) < ZERO
    return resting


class Repeats:
    """Counts, for each row, how many rows in a row have had its values."""

    def __init__(self, *, at_zero: bool) -> None:
        self._at_zero = at_zero
        self._last: Values | None = None
        self._run = 1

    def of(self, rows: Values, unrecorded: Bools | None = None) -> Ints | None:
        """Return None if no row repeats the one before it. An unrecorded row equals no other."""
        if not len(rows):
            return None
        last = self._last
        self._last = None if unrecorded is not None and unrecorded[-1] else rows[-1].copy()
        before = self._run
        self._run = 1
        if len(rows) <= FEW_ROWS and len(
            {last.item(0) if last is not None else None, *rows[:, 0].tolist()}
        ) > len(rows):
            return None
        same: Bools = np.empty(len(rows), bool)
        same[0] = last is not None and bool((rows[0] == last).all())
        same[1:] = (rows[1:] == rows[:-1]).all(axis=1)
        if unrecorded is not None:
            same &= ~unrecorded
            same[1:] &= ~unrecorded[:-1]
        if not same.any():
            return None
        if not self._at_zero:
            same &= ~_at_rest(rows)
        places = np.arange(len(rows))
        runs: Ints = places + 1 - np.maximum.accumulate(np.where(same, -before, places))
        self._run = int(runs[-1])
        return runs


class FrozenLimitLearner:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._repeats = {at_zero: Repeats(at_zero=at_zero) for at_zero in (True, False)}
        self._longest = dict.fromkeys(self._repeats, 1)
        self._rows = 0

    def add(self, rows: Values, unrecorded: Bools | None = None) -> None:
        self._rows += len(rows)
        for at_zero, repeats in self._repeats.items():
            runs = repeats.of(rows, unrecorded)
            if runs is not None:
                self._longest[at_zero] = max(self._longest[at_zero], int(runs.max()))

    def frozen_limit(self, profile: SensorProfile) -> FrozenLimit | None:
        """Return a limit for a sensor that never stood still, other than at zero."""
        sensor = self._sensor
        at_zero = _feels_gravity(profile) or self._sensor.width > len(self._sensor.signals)
        longest = self._longest[at_zero]
        lively = longest <= max(MAX_LIVELY_RUN, MAX_LIVELY_S * sensor.rate_hz)
        if self._rows < MIN_ROWS_TO_LEARN or not lively or all(map(POSITION.match, sensor.signals)):
            return None
        return FrozenLimit(
            max(MIN_FROZEN_S, max(MIN_FROZEN_ROWS, MARGIN * longest) / sensor.rate_hz), at_zero
        )


def _feels_gravity(profile: SensorProfile) -> bool:
    """Wheels read zero at rest.

    An IMU cannot: some of its signals keep a level that adds up to gravity.
    """
    levels = np.array(profile.levels)
    mean = np.array(profile.mean)
    sizes = np.abs(levels)
    steady = (levels[:, 0] * levels[:, -1] > 0) & (
        sizes.min(axis=1) > STEADY_LEVEL * sizes.max(axis=1)
    )
    units = GRAVITY if len(mean) >= 6 else GRAVITY[:2]  # a robot's odometry may well keep to 1 m/s
    swinging = (np.abs(mean) < np.array(profile.deviation)).sum()
    return bool(swinging >= 2 and np.isclose(np.linalg.norm(mean[steady]), units, rtol=0.1).any())
