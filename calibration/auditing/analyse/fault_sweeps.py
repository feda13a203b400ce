"""Degradation curves: accuracy and ECE as a fault grows, and as whole sensors drop out."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from limphome.calibration.auditing.analyse.bootstrap import Estimate, mean_by_unit
from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.calibration.auditing.collect.sweep_sample import Clips
from limphome.calibration.metrics import Answers, scores_of, summed, sums_of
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
BRITTLE_MARGIN = 0.05

Verdict = Literal["graceful", "brittle", "unclear", "too little data"]


@dataclass(frozen=True)
class Point:
    level: float
    accuracy: float  # no answer counts as wrong
    ece: float | None
    singles: dict[str, float]  # the accuracy of a sensor alone, under the same fault
    taken_out: float = 0.0  # the share of windows in which the health rules left the sensor out


@dataclass(frozen=True)
class Curve:
    sensor: str | None  # None for whole sensors dropping out
    kind: str
    unit: str
    points: list[Point]
    without: float | None  # the accuracy with the sensor unplugged
    verdict: Verdict

    def alone(self, sensor: str) -> list[float]:
        return [point.singles[sensor] for point in self.points]


@dataclass(frozen=True)
class Sweeps:
    windows: int
    curves: list[Curve]
    # What fusing a window that is one timeout old gains over leaving the sensor out.
    stale_gain: dict[str, Estimate]


class _Sweeper:
    def __init__(self, scorer: SubsetScorer, clips: Clips, units: Ints, fullest: int) -> None:
        self._scorer = scorer
        self._truth = clips.truth
        self._units = units
        self._fullest = fullest
        self._rig = scorer.bundle.rig
        self._count = len(units)
        self._streams = list(map(Windows.of, clips.rows))
        self._clean = [
            Windows(stream.rows, stream.starts + stream.length // 2, stream.length // 2)
            for stream in self._streams
        ]
        # The accuracy of always naming the commonest class.
        self._chance = np.bincount(self._truth).max() / self._count

    def _answers(self, windows: Sequence[Windows], *choices: Ints | int) -> list[Answers]:
        return self._scorer.of_choices(
            np.stack([np.broadcast_to(choice, self._count) for choice in choices]), windows
        )

    def _mean(self, values: Doubles) -> Estimate:
        count = int(self._units.max()) + 1
        found = mean_by_unit(
            summed(self._units, count, values), summed(self._units, count, np.ones(self._count))
        )
        assert found is not None
        return found

    def _right(self, answers: Answers) -> Doubles:
        return answers.right(self._truth).astype(np.float64)

    def _point(
        self, level: float, fused: Answers, singles: dict[str, Doubles], taken_out: float = 0.0
    ) -> Point:
        ece = scores_of(sums_of(fused, self._truth)[0]).ece
        means = {name: float(single.mean()) for name, single in singles.items()}
        return Point(level, float(self._right(fused).mean()), ece, means, taken_out)

    def _verdict(self, losses: Sequence[Doubles]) -> Verdict:
        found = list(map(self._mean, losses))
        if any(drop.clearly_above(BRITTLE_MARGIN) for drop in found):
            return "brittle"
        if any(drop.low is None for drop in found):
            return "too little data"
        return "unclear" if any(drop.value > BRITTLE_MARGIN for drop in found) else "graceful"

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
        alone = dataclasses.replace(self._rig, sensors=(sensor,), regimes=(), reference=None)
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
        bars = [(self._right(clean) + self._chance) / 2, self._right(without)]
        curves = []
        for kind, (unit, levels) in LEVELS.items():
            points = [self._point(0, clean, {sensor.name: self._right(alone)})]
            losses = []
            for level in levels:
                windows, present = self._spoilt(index, kind, level)
                fused, single = self._answers(windows, others | own * present, own * present)
                points.append(
                    self._point(
                        level, fused, {sensor.name: self._right(single)}, 1 - float(present.mean())
                    )
                )
                if (
                    level in levels[:MILD_LEVELS]
                ):  # where the health rules took the sensor out, the model is not at fault
                    losses += [(bar - self._right(fused)) * present for bar in bars]
                progress()
            unplugged = float(bars[1].mean()) if others else None
            curves.append(Curve(sensor.name, kind, unit, points, unplugged, self._verdict(losses)))
        stale = min(1, sensor.timeouts_ns[0] / SECOND * sensor.rate_hz / sensor.window_rows)
        windows, present = self._spoilt(index, "delay", stale)
        (fused,) = self._answers(windows, others | own * present)
        return curves, self._mean(self._right(fused) - bars[1])

    def of_dropout(self) -> Curve:
        present = np.tile(mask_of(self._fullest, len(self._clean)), (self._count, 1))
        right = self._scorer.of_singles(present, self._clean).argmax(axis=2) == self._truth
        luck = np.random.default_rng(0).random(present.shape)
        points = []
        losses = []
        for chance in DROP_CHANCES:
            kept = present & (luck >= chance)
            (fused,) = self._answers(self._clean, subsets_of(kept))
            every = dict(zip(self._rig.sensor_names, 1.0 * (right & kept.T), strict=True))
            singles = {
                name: every[name] for name in names_of(self._fullest, self._rig.sensor_names)
            }
            points.append(self._point(chance, fused, singles))
            losses.append(max(singles.values(), key=np.sum) - self._right(fused))
        return Curve(
            None, "dropout", "chance for each sensor", points, None, self._verdict(losses[1:])
        )


def sweep(scorer: SubsetScorer, clips: Clips, units: Ints, fullest: int) -> Sweeps:
    sweeper = _Sweeper(scorer, clips, units, fullest)
    sensors = scorer.bundle.rig.sensor_names
    curves = [sweeper.of_dropout()]
    stale_gain = {}
    total = fullest.bit_count() * sum(len(levels) for _, levels in LEVELS.values())
    with progress_bar("Sweeping", "fault", total=total) as progress:
        for name in names_of(fullest, sensors):
            own, stale_gain[name] = sweeper.of_sensor(sensors.index(name), progress.update)
            curves += own
    return Sweeps(len(units), curves, stale_gain)
