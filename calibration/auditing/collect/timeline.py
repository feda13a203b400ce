"""One drive's path, confidence or width, and score over time, in few enough steps to draw."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import truediv
from typing import SupportsFloat

import numpy as np

from limphome.calibration.metrics import Measure, Outcomes, summed
from limphome.runtime.common.types import SECOND, Bools, Doubles, Ints, to_ns
from limphome.runtime.rig.spec import Rig

MAX_STEPS = 400
# The rows of the sums. The last is followed by one for each further sensor.
TICKS, KNOWN, ANSWERED, STATED, SCORED, SCORE, ABSENT = range(7)


@dataclass(frozen=True)
class Timeline:
    """Each list has an entry for each step of time, which is None where nothing is known."""

    step_s: float
    absent: dict[str, list[float | None]]  # the share of ticks
    answered: list[float | None]
    stated: list[float | None]  # the mean confidence, or width of intervals
    score: list[float | None]


class TimelineWatch:
    def __init__(self, rig: Rig, measure: Measure) -> None:
        self._measure = measure
        self._sensors = rig.sensor_names
        self._step_ns = to_ns(max(0.25, 2 / rig.tick_hz))
        self._sums = np.zeros((ABSENT + len(self._sensors), MAX_STEPS))

    def add(self, elapsed_ns: Ints, present: Bools, known: Bools, driven: Outcomes) -> None:
        """`known` marks the ticks of which the audit knows what was answered."""
        while elapsed_ns[-1] >= MAX_STEPS * self._step_ns:
            self._sums = np.hstack(
                [self._sums[:, ::2] + self._sums[:, 1::2], np.zeros_like(self._sums[:, ::2])]
            )
            self._step_ns *= 2
        parts = (
            np.ones(len(known)),
            known,
            driven.answered,
            driven.stated,
            driven.scored,
            np.nan_to_num(driven.score),
            *~present.T,
        )
        self._sums += [summed(elapsed_ns // self._step_ns, MAX_STEPS, values) for values in parts]

    def timeline(self) -> Timeline:
        sums = self._sums[:, : np.flatnonzero(self._sums[TICKS]).max(initial=-1) + 1]
        return Timeline(
            self._step_ns / SECOND,
            {
                name: _shares(absent, sums[TICKS])
                for name, absent in zip(self._sensors, sums[ABSENT:], strict=True)
            },
            _shares(sums[ANSWERED], sums[KNOWN]),
            _shares(sums[STATED], sums[ANSWERED]),
            _shares(sums[SCORE], sums[SCORED], self._measure.of_total),
        )


def _shares(
    parts: Doubles, wholes: Doubles, figure: Callable[[float, float], SupportsFloat] = truediv
) -> list[float | None]:
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [float(f"{float(figure(part, whole)):.4g}") if whole else None for part, whole in pairs]
