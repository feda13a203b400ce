"""How far the inputs have moved from those of training. This needs no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.common.types import Doubles
from limphome.runtime.core.input_stats import (
    QUANTILES,
    SensorProfile,
    by_signal,
    levels_and_spreads,
)
from limphome.runtime.core.pipeline import Step
from limphome.runtime.rig.spec import Rig

BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Drift:
    """Of whichever signal of a sensor has moved most."""

    sensor: str
    signal: str
    of: str  # "level" or "spread" of its windows
    outside: float  # the share of windows beyond the middle 99% of training's
    distance: float  # the largest gap between the two distributions, from 0 to 1


@dataclass(frozen=True)
class DriftCounts:
    """For each sensor."""

    windows: Doubles
    by_quantile: list[Doubles]  # those below it, and those not above


class DriftWatch:
    def __init__(self, rig: Rig, profiles: Sequence[SensorProfile]) -> None:
        self._rig = rig
        self._quantiles = [
            np.array([profile.levels, profile.spreads]) for profile in profiles
        ]  # [2, signals, quantiles]
        self.counts = DriftCounts(
            np.zeros(len(profiles)),
            [np.zeros((2, *quantile.shape)) for quantile in self._quantiles],
        )
        self._windows = self.counts.windows
        self._counts = self.counts.by_quantile

    def merge(self, counts: DriftCounts) -> None:
        for ours, theirs in zip(
            [self._windows, *self._counts], [counts.windows, *counts.by_quantile], strict=True
        ):
            ours += theirs

    def add(self, step: Step) -> None:
        for index, (sensor, quantiles) in enumerate(
            zip(self._rig.sensors, self._quantiles, strict=True)
        ):
            # Half a window.
            every = max(1, int(sensor.window_rows / sensor.rate_hz * self._rig.tick_hz / 2))
            ticks = np.flatnonzero(step.present[:, index])[::every]
            size = max(
                1, BATCH_VALUES // (sensor.width * max(sensor.window_rows, 2 * len(QUANTILES)))
            )
            for start in range(0, len(ticks), size):
                found = np.stack(
                    levels_and_spreads(
                        by_signal(step.windows[index].take(ticks[start : start + size]), sensor)
                    ),
                    axis=1,
                )
                self._counts[index] += [
                    test(found[..., None], quantiles).sum(axis=0)
                    for test in (np.less, np.less_equal)
                ]
            self._windows[index] += len(ticks)

    def drifts(self) -> list[Drift]:
        found = []
        for sensor, counts, windows in zip(
            self._rig.sensors, self._counts, self._windows, strict=True
        ):
            if windows:
                below, not_above = counts / windows
                outside = below[..., 0] + 1 - not_above[..., -1]
                distance = np.maximum(below - QUANTILES, QUANTILES - not_above).max(axis=2).clip(0)
                kind, signal = worst = np.unravel_index(
                    (outside + distance).argmax(), outside.shape
                )
                names = sensor.name, sensor.signals[signal], ("level", "spread")[kind]
                found.append(Drift(*names, float(outside[worst]), float(distance[worst])))
        return found
