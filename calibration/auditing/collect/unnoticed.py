"""What was answered between a sensor's failure and its detection."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, Column
from limphome.calibration.auditing.collect.outages import Failures
from limphome.calibration.metrics import Measure, Outcomes
from limphome.runtime.common.types import NO_TIMES, SECOND, Doubles
from limphome.runtime.core.pipeline import Step
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import subsets_of


@dataclass(frozen=True)
class Unnoticed:
    """The ticks at which a failed sensor's stale window was still fused, before it timed out."""

    sensor: str
    injected: bool
    outages: int
    seconds: float
    ticks: int
    labelled_ticks: int
    score: float | None
    score_without: float | None  # had it been left out at once
    right: int | None  # the same two for a class, as counts
    right_without: int | None


# A sensor, whether it was injected, and the sums of its outages, seconds, ticks, labelled ticks,
# scores, and scores without the sensor.
UnnoticedSums = list[tuple[str, bool, list[float]]]


class UnnoticedWatch:
    """Follows one target."""

    def __init__(self, rig: Rig, measure: Measure) -> None:
        self._sensors = rig.sensor_names
        self._measure = measure
        self._sums: dict[tuple[str, bool], Doubles] = {}
        # For each sensor, the ticks that a later outage may yet be blamed on, and their `_scores`.
        self._recent = [(NO_TIMES, np.empty((3, 0))) for _ in self._sensors]

    def add(self, step: Step, failures: Failures, answers: Mapping[Column, Outcomes]) -> None:
        for index, (ticks_ns, scores) in enumerate(self._recent):
            here = step.present[:, index]
            ticks_ns = np.concatenate([ticks_ns, step.block.ticks_ns[here]])
            scores = np.hstack([scores, self._scores(index, step, answers)[:, here]])
            for delay in (delay for delay in failures.delays if delay.sensor == index):
                first, last = ticks_ns.searchsorted([delay.from_ns, delay.to_ns])
                seconds = (delay.to_ns - delay.from_ns) / SECOND
                sums = [1, seconds, int(last - first), *scores[:, first:last].sum(axis=1).tolist()]
                self.merge([(self._sensors[index], delay.injected, sums)])
            unsettled = ticks_ns > failures.settled_ns[index]
            self._recent[index] = ticks_ns[unsettled], scores[:, unsettled]

    def _scores(self, index: int, step: Step, answers: Mapping[Column, Outcomes]) -> Doubles:
        """Return whether each tick counts, its score, and its score without this sensor."""
        others = subsets_of(step.present) & ~(1 << index)
        known = others == 0
        without = np.full(len(others), np.nan)
        for subset in np.unique(others).tolist():
            outcomes = answers.get(("subset", subset))
            if outcomes:
                known |= (others == subset) & outcomes.answered
                without = np.where(others == subset, outcomes.score, without)
        scores = np.stack([answers[DRIVEN].score, without])
        counts = known & answers[PATH].scored
        if self._measure.is_error:  # no answer has no error, where for the others it scores 0
            counts &= ~np.isnan(scores).any(axis=0)
        return np.vstack([counts, counts * np.nan_to_num(scores)])

    def sums(self) -> UnnoticedSums:
        return [(*key, sums.tolist()) for key, sums in self._sums.items()]

    def merge(self, found: UnnoticedSums) -> None:
        for sensor, injected, sums in found:
            self._sums[sensor, injected] = self._sums.get((sensor, injected), 0) + np.array(sums)

    def unnoticed(self) -> list[Unnoticed]:
        found = []
        for sensor, injected, (outages, seconds, ticks, labelled, *totals) in self.sums():
            score, without = (
                float(self._measure.of_total(total, labelled)) if labelled else None
                for total in totals
            )
            right, right_without = (self._measure.as_accuracy(round(total)) for total in totals)
            counts = round(outages), seconds, round(ticks), round(labelled)
            found.append(Unnoticed(sensor, injected, *counts, score, without, right, right_without))
        return found
