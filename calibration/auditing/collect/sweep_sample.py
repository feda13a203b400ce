"""An even sample of labelled ticks, for the sweeps to inject faults into.

Each tick has two windows' worth of rows.
"""

from dataclasses import dataclass

import numpy as np

from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.core.pipeline import Step
from limphome.runtime.core.windows import Windows
from limphome.runtime.offline.dataset import evenly
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import TensorTarget
from limphome.runtime.subsets import subsets_of

MAX_VALUES = 8_000_000
# Each further sensor adds sweeps and makes each dearer, so the sample shrinks.
FULL_SAMPLE_SENSORS = 3
MIN_CLIPS = 100


@dataclass(frozen=True)
class Clips:
    rows: list[Floats]  # for each sensor: [clips, signals, 2 * rows]
    facts: Ints  # [clips, 4]: number in the stream, drive, elapsed time, subset present
    truth: Doubles

    def __getitem__(self, which: Ints | Bools) -> "Clips":
        return Clips([rows[which] for rows in self.rows], self.facts[which], self.truth[which])

    @property
    def drives(self) -> Ints:
        return self.facts[:, 1]

    @property
    def elapsed_ns(self) -> Ints:
        return self.facts[:, 2]


@dataclass(frozen=True)
class ClipSample:
    """One drive's: every so many of the ticks that were `seen`."""

    seen: int
    stride: int
    parts: list[Clips]


def _is_whole(windows: Windows) -> Bools:
    """A row is NaN if it was not recorded, or lies before the sensor's first."""
    unknown = np.concatenate(([0], np.isnan(windows.rows[:, 0]).cumsum()))
    whole: Bools = unknown[windows.starts + windows.length] == unknown[windows.starts]
    return whole


class ClipSampler:
    def __init__(self, rig: Rig, wanted: int) -> None:
        self._rig = rig
        values = sum(2 * sensor.width * sensor.window_rows for sensor in rig.sensors)
        values += sum(target.size for target in rig.targets_of(TensorTarget))
        fair = max(MIN_CLIPS, wanted * FULL_SAMPLE_SENSORS // len(rig.sensors))
        self._wanted = min(wanted, fair, max(1, MAX_VALUES // values))
        self._parts: list[Clips] = []
        self._seen = 0
        self._stride = 1
        self._tails = [np.full(sensor.shape[::-1], np.nan, np.float32) for sensor in rig.sensors]

    def add(self, elapsed_ns: Ints, step: Step, truth: Doubles) -> None:
        if step.block.gap:
            self._tails = [np.full_like(tail, np.nan) for tail in self._tails]
        longer = []
        for index, window in enumerate(step.windows):
            longer.append(
                Windows(
                    np.concatenate([self._tails[index], window.rows]),
                    window.starts,
                    2 * window.length,
                )
            )
            self._tails[index] = longer[-1].rows[-2 * window.length : -window.length].copy()
        whole = np.column_stack([_is_whole(windows) for windows in longer])
        present = subsets_of(step.present & whole)
        ticks = np.flatnonzero(~np.isnan(truth) & (present > 0))
        if not (len(ticks) and self._wanted):
            return
        numbers = self._seen + np.arange(len(ticks))
        self._count(len(ticks))
        ticks, numbers = (array[numbers % self._stride == 0] for array in (ticks, numbers))
        facts = np.column_stack(np.broadcast_arrays(numbers, 0, elapsed_ns[ticks], present[ticks]))
        self._parts.append(Clips([windows.take(ticks) for windows in longer], facts, truth[ticks]))

    def _count(self, more: int) -> None:
        self._seen += more
        while self._seen > 2 * self._wanted * self._stride:
            self._stride *= 2
            self._parts = [part[part.facts[:, 0] % self._stride == 0] for part in self._parts]

    def sample(self) -> ClipSample:
        return ClipSample(self._seen, self._stride, self._parts)

    def merge(self, drive: int, sample: ClipSample) -> None:
        """Add one drive's sample.

        Its ticks are numbered on from a multiple of its stride, so each that is due here is one
        that it kept.
        """
        first = -(-self._seen // sample.stride) * sample.stride
        self._count(first - self._seen + sample.seen)
        for part in sample.parts:
            moved = Clips(part.rows, part.facts + np.array([first, drive, 0, 0]), part.truth)
            self._parts.append(moved[moved.facts[:, 0] % self._stride == 0])

    def clips(self, subset: int) -> Clips | None:
        """Return the clips with these sensors, shuffled so that a slow drift meets every class."""
        if not self._parts:
            return None
        rows = [
            np.concatenate(arrays)
            for arrays in zip(*(part.rows for part in self._parts), strict=True)
        ]
        facts = np.concatenate([part.facts for part in self._parts])
        found = Clips(rows, facts, np.concatenate([part.truth for part in self._parts]))
        chosen = evenly(np.flatnonzero(found.facts[:, 3] & subset == subset), self._wanted)
        return found[np.random.default_rng(0).permutation(chosen)] if len(chosen) else None
