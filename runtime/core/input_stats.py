"""What each sensor's windows were like in training. Faults and drift are measured by it."""

import msgspec
import numpy as np

from limphome.runtime.common.types import Doubles, Floats
from limphome.runtime.rig.feeds import Sensor

WILD_SHARE = 0.001  # this share of values, at either end, does not stretch a signal's deviation
QUANTILES = np.array([0.005, *np.linspace(0.05, 0.95, 19), 0.995])


class SensorProfile(msgspec.Struct, frozen=True):
    """Each list has an entry for each signal."""

    mean: list[float]
    deviation: list[float]  # 1 for a signal that never moved
    levels: list[list[float]]  # quantiles of a window's mean
    spreads: list[list[float]]  # quantiles of a window's standard deviation


def by_signal(windows: Floats, sensor: Sensor) -> Floats:
    """Return [windows, signals, values]. All values of an array are of its one signal."""
    return windows.reshape(len(windows), len(sensor.signals), -1)


def levels_and_spreads(windows: Floats) -> tuple[Doubles, Doubles]:
    return windows.mean(axis=2, dtype=np.float64), windows.std(axis=2, dtype=np.float64)


def profile_of(windows: Floats) -> SensorProfile:
    low, high = np.quantile(windows, (WILD_SHARE, 1 - WILD_SHARE), axis=(0, 2))
    tame = windows.clip(low[:, None], high[:, None]).astype(np.float64)
    levels, spreads = (
        np.quantile(values, QUANTILES, axis=0).T.tolist() for values in levels_and_spreads(windows)
    )
    deviation = np.where(high > low, tame.std(axis=(0, 2)), 1)
    return SensorProfile(tame.mean(axis=(0, 2)).tolist(), deviation.tolist(), levels, spreads)
