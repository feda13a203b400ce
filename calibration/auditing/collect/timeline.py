"""One drive's path, confidence and accuracy over time, in few enough steps to draw."""

from dataclasses import dataclass

import numpy as np

from limphome.calibration.metrics import Answers, summed
from limphome.runtime.common.types import SECOND, Bools, Doubles, Ints, to_ns
from limphome.runtime.rig.spec import UNLABELLED, Rig

MAX_STEPS = 400
# The rows of the sums. The last is followed by one for each further sensor.
TICKS, KNOWN, ANSWERED, CONFIDENCE, SCORED, RIGHT, ABSENT = range(7)


@dataclass(frozen=True)
class Timeline:
    """Each list has an entry for each step of time, which is None where nothing is known."""

    step_s: float
    absent: dict[str, list[float | None]]  # the share of ticks
    answered: list[float | None]
    confidence: list[float | None]
    accuracy: list[float | None]


class TimelineWatch:
    def __init__(self, rig: Rig) -> None:
        self._sensors = rig.sensor_names
        self._step_ns = to_ns(max(0.25, 2 / rig.tick_hz))
        self._sums = np.zeros((ABSENT + len(self._sensors), MAX_STEPS))

    def add(
        self, elapsed_ns: Ints, present: Bools, known: Bools, driven: Answers, truth: Ints
    ) -> None:
        """`known` marks the ticks of which the audit knows what was answered."""
        while elapsed_ns[-1] >= MAX_STEPS * self._step_ns:
            self._sums = np.hstack(
                [self._sums[:, ::2] + self._sums[:, 1::2], np.zeros_like(self._sums[:, ::2])]
            )
            self._step_ns *= 2
        scored = driven.answered & (truth != UNLABELLED)
        parts = (
            np.ones(len(truth)),
            known,
            driven.answered,
            driven.confidence,
            scored,
            driven.right(truth),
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
            _shares(sums[CONFIDENCE], sums[ANSWERED]),
            _shares(sums[RIGHT], sums[SCORED]),
        )


def _shares(parts: Doubles, wholes: Doubles) -> list[float | None]:
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [round(part / whole, 4) if whole else None for part, whole in pairs]
