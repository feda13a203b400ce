"""Degradation curves: a target's score as a fault grows, and as whole sensors drop out."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from limphome.calibration.auditing.analyse.bootstrap import Estimate, paired_gain
from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.calibration.auditing.collect.sweep_sample import Clips
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import Outcomes, Truth
from limphome.runtime.blocks import Block, Samples
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.types import SECOND, Bools, Doubles, Ints
from limphome.runtime.core.faults import ADDED, Fault
from limphome.runtime.core.pipeline import Core
from limphome.runtime.core.windows import Windows
from limphome.runtime.subsets import mask_of, names_of, subsets_of

DEVIATIONS = (0.1, 0.25, 0.5, 1.0, 2.0)
LEVELS = {
    "noise": ("sd", DEVIATIONS),
    "bias": ("sd", DEVIATIONS),
    "drift": ("sd by the end", DEVIATIONS),
    "lose": ("share of samples", (0.05, 0.1, 0.2, 0.35, 0.5)),
    "delay": ("windows", (0.05, 0.1, 0.25, 0.5, 1.0)),
    "occlude": ("share hidden", (0.05, 0.1, 0.25, 0.5, 0.75)),
}
MILD_LEVELS = 2
DROP_CHANCES = (0.0, 0.1, 0.25, 0.5, 0.75)
BRITTLE_MARGIN = 0.05  # as a share of the measure's scale

Verdict = Literal["graceful", "brittle", "unclear", "too little data"]


@dataclass(frozen=True)
class Point:
    level: float
    score: float  # no answer counts as wrong or, for a number, as the truth's mean
    accuracy: float | None  # the same, for a class
    ece: float | None
    coverage: float | None
    width: float | None
    singles: dict[str, float]  # the score of a sensor alone, under the same fault
    taken_out: float = 0.0  # the share of windows in which the health rules left the sensor out


@dataclass(frozen=True)
class Curve:
    sensor: str | None  # None for whole sensors dropping out
    kind: str
    unit: str
    points: list[Point]
    without: float | None  # the score with the sensor unplugged
    verdict: Verdict

    @property
    def highest(self) -> float:
        """The highest score on any of its lines."""
        scores = (
            score for point in self.points for score in (point.score, *point.singles.values())
        )
        return max(self.without or 0, *scores)

    def alone(self, sensor: str) -> list[float]:
        return [point.singles[sensor] for point in self.points]


@dataclass(frozen=True)
class Sweeps:
    windows: int
    curves: list[Curve]
    # What fusing a window that is one timeout old gains over leaving the sensor out.
    stale_gain: dict[str, Estimate]


class Sample(NamedTuple):
    clips: Clips
    drives: Sequence[Path]  # that each clip is of
    units: Ints  # of the bootstrap


class _Sweeper:
    def __init__(
        self, scorer: SubsetScorer, assessor: Assessor, sample: Sample, fullest: int
    ) -> None:
        clips, drives, units = sample
        self._scorer = scorer
        self._assessor = assessor
        self._truth = Truth(clips.truth, drives)
        self._units = units
        self._fullest = fullest
        self._rig = scorer.bundle.rig
        self._count = len(units)
        self._streams = list(map(Windows.of, clips.rows))
        self._clean = [
            Windows(stream.rows, stream.starts + stream.length // 2, stream.length // 2)
            for stream in self._streams
        ]
        self._unanswered = assessor.unanswered_scores(clips.truth)

    def _answers(self, windows: Sequence[Windows], *choices: Ints | int) -> list[Outcomes]:
        stacked = np.stack([np.broadcast_to(choice, self._count) for choice in choices])
        return self._scorer.infer(stacked, windows).outcomes(self._assessor, self._truth)

    def _scores(self, outcomes: Outcomes) -> Doubles:
        return np.where(outcomes.scored, outcomes.score, self._unanswered)

    def _overall(self, scores: Doubles) -> float:
        return float(self._assessor.measure.of_total(scores.sum(), self._count))

    def _gain(self, ours: Doubles, theirs: Doubles) -> Estimate:
        measure = self._assessor.measure
        gain = paired_gain(measure, self._units, np.ones(self._count), ours, theirs)
        assert gain is not None
        return gain

    def _point(
        self, level: float, fused: Outcomes, singles: dict[str, Doubles], taken_out: float = 0.0
    ) -> Point:
        answered = self._assessor.scores(self._assessor.sums(fused)[0])
        score = self._overall(self._scores(fused))
        return Point(
            level,
            score,
            self._assessor.measure.as_accuracy(score),
            answered.ece,
            answered.coverage,
            answered.width,
            {name: self._overall(scores) for name, scores in singles.items()},
            taken_out,
        )

    def _verdict(self, losses: Sequence[Estimate]) -> Verdict:
        margin = BRITTLE_MARGIN * self._assessor.measure.scale
        if any(loss.clearly_above(margin) for loss in losses):
            return "brittle"
        if any(loss.low is None for loss in losses):
            return "too little data"
        return "unclear" if any(loss.value > margin for loss in losses) else "graceful"

    def _spoilt(self, index: int, kind: str, level: float) -> tuple[list[Windows], Bools]:
        """Send the clips, end to end, through the core with this fault.

        Return the windows and the health.
        """
        sensor = self._rig.sensors[index]
        stream = self._streams[index]
        order = np.arange(len(stream.rows))
        t_ns = np.rint((order + 1) * SECOND / sensor.rate_hz).astype(np.int64)
        ticks_ns = t_ns[stream.starts + stream.length - 1] + t_ns[0] // 2
        scale = {"drift": SECOND / t_ns[-1], "delay": sensor.window_rows / sensor.rate_hz}.get(
            kind, 1
        )
        units = self._scorer.bundle.profiles[index].deviation if kind in ADDED else ()
        alone = dataclasses.replace(self._rig, sensors=(sensor,), regimes=(), targets=())
        samples = Samples(sensor.signals, t_ns, order, stream.rows.astype(np.float64))
        step = Core(alone, 0, [Fault(sensor.name, kind, amount=level * scale, units=units)]).step(
            Block(int(ticks_ns[-1]), ticks_ns, samples={sensor.key: [samples]})
        )
        return [*self._clean[:index], *step.windows, *self._clean[index + 1 :]], step.present[:, 0]

    def of_sensor(self, index: int, progress: Callable[[], object]) -> tuple[list[Curve], Estimate]:
        sensor = self._rig.sensors[index]
        own = 1 << index
        others = self._fullest & ~own
        clean, alone, without = self._answers(self._clean, self._fullest, own, others)
        # What a mild fault must not fall below: doing without the sensor, and half of the lead over
        # guessing.
        blind = self._assessor.blind_scores(self._truth.values)
        unplugged = self._scores(without)
        bars = [(self._scores(clean) + blind) / 2, unplugged]
        curves = []
        for kind, (unit, levels) in LEVELS.items():
            points = [self._point(0, clean, {sensor.name: self._scores(alone)})]
            losses = []
            for level in levels:
                windows, present = self._spoilt(index, kind, level)
                fused, single = self._answers(windows, others | own * present, own * present)
                singles = {sensor.name: self._scores(single)}
                points.append(self._point(level, fused, singles, 1 - float(present.mean())))
                if level in levels[:MILD_LEVELS]:
                    # Where the health rules took the sensor out, the model is not at fault.
                    scores = self._scores(fused)
                    losses += [self._gain(bar, np.where(present, scores, bar)) for bar in bars]
                progress()
            without_it = self._overall(unplugged) if others else None
            curves.append(Curve(sensor.name, kind, unit, points, without_it, self._verdict(losses)))
        stale = min(1, sensor.timeouts_ns[0] / SECOND * sensor.rate_hz / sensor.window_rows)
        windows, present = self._spoilt(index, "delay", stale)
        (fused,) = self._answers(windows, others | own * present)
        return curves, self._gain(self._scores(fused), unplugged)

    def of_dropout(self) -> Curve:
        assessor = self._assessor
        sensors = self._rig.sensor_names
        present = np.tile(mask_of(self._fullest, len(sensors)), (self._count, 1))
        estimates = self._scorer.of_singles(present, self._clean)[assessor.target.name]
        alone = [assessor.outcomes(single, self._truth) for single in estimates]
        luck = np.random.default_rng(0).random(present.shape)
        points = []
        losses = []
        for chance in DROP_CHANCES:
            kept = present & (luck >= chance)
            (fused,) = self._answers(self._clean, subsets_of(kept))
            singles = {
                name: self._scores(alone[index].only(kept[:, index]))
                for index, name in enumerate(sensors)
                if self._fullest >> index & 1
            }
            points.append(self._point(chance, fused, singles))
            best = max(singles.values(), key=lambda scores: assessor.measure.sign * scores.sum())
            losses.append(self._gain(best, self._scores(fused)))
        verdict = self._verdict(losses[1:])
        return Curve(None, "dropout", "chance for each sensor", points, None, verdict)


def sweep(scorer: SubsetScorer, assessor: Assessor, sample: Sample, fullest: int) -> Sweeps:
    sweeper = _Sweeper(scorer, assessor, sample, fullest)
    sensors = scorer.bundle.rig.sensor_names
    curves = [sweeper.of_dropout()]
    stale_gain = {}
    total = fullest.bit_count() * sum(len(levels) for _, levels in LEVELS.values())
    with progress_bar("Sweeping", "fault", total=total) as progress:
        for name in names_of(fullest, sensors):
            own, stale_gain[name] = sweeper.of_sensor(sensors.index(name), progress.update)
            curves += own
    return Sweeps(len(sample.units), curves, stale_gain)
