"""Frozen sensors: learning from drives how long a sensor may repeat itself, and judging rows by that."""

import numpy as np

from limphome.runtime.blocks import UNRECORDED
from limphome.runtime.profile import SensorProfile
from limphome.runtime.rig import Sensor, Stillness
from limphome.runtime.units import Bools, Doubles, Ints

MIN_ROWS_TO_LEARN = 200
MAX_REPEATED_SHARE = 0.1  # a sensor that repeats itself more often may well stand still for good reason
MAX_LIVELY_RUN = 8  # rows
MARGIN = 4
MIN_FROZEN_ROWS = 10
MIN_FROZEN_S = 0.1
STEADY_LEVEL = 0.7  # the lowest level of a signal such as gravity, as a share of its highest


class Repeats:
    """Counts, for each row, how many rows in a row have had its values."""

    def __init__(self, *, at_zero: bool) -> None:
        self._at_zero = at_zero
        self._last: Doubles | None = None
        self._run = 1

    def of(self, rows: Doubles) -> Ints | None:
        """Return None if no row repeats the one before it."""
        if not len(rows):
            return None
        same: Bools = np.empty(len(rows), bool)
        same[0] = self._last is not None and bool((rows[0] == self._last).all())
        same[1:] = (rows[1:] == rows[:-1]).all(axis=1)
        self._last, before, self._run = rows[-1].copy(), self._run, 1
        if not same.any():
            return None
        same &= (rows[:, -1] != UNRECORDED) & (self._at_zero | rows.any(axis=1))
        places = np.arange(len(rows))
        runs: Ints = places + 1 - np.maximum.accumulate(np.where(same, -before, places))
        self._run = int(runs[-1])
        return runs


class StillnessLearner:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._repeats = Repeats(at_zero=False)
        self._rows = self._repeated = self._longest = self._zeros = 0

    def add(self, rows: Doubles) -> None:
        self._rows += len(rows)
        self._zeros += len(rows) - int(rows.any(axis=1).sum())
        if (runs := self._repeats.of(rows)) is not None:
            self._repeated += int((runs > 1).sum())
            self._longest = max(self._longest, int(runs.max()))

    def stillness(self, profile: SensorProfile) -> Stillness | None:
        """Return a limit for a sensor that never stood still, other than at zero."""
        moving = self._rows - self._zeros
        if moving < MIN_ROWS_TO_LEARN or self._repeated > MAX_REPEATED_SHARE * moving or self._longest > MAX_LIVELY_RUN:
            return None
        rate_hz = self._sensor.rate_hz
        seconds = max(MIN_FROZEN_S, max(MIN_FROZEN_ROWS, MARGIN * self._longest) / rate_hz)
        return Stillness(seconds, at_zero=not self._zeros and _feels_gravity(profile))


def _feels_gravity(profile: SensorProfile) -> bool:
    """Wheels read zero at rest. An IMU cannot: one of its signals keeps its level while others swing about zero."""
    levels = np.array(profile.levels)
    sizes = np.abs(levels)
    steady = (levels[:, 0] * levels[:, -1] > 0) & (sizes.min(axis=1) > STEADY_LEVEL * sizes.max(axis=1))
    return bool(steady.any() and (np.abs(profile.mean) < np.array(profile.deviation)).sum() >= 2)
