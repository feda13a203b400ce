"""The sums behind every figure of an audit. Their size depends on the variety in the drives, not on their length.

A cell holds the ticks of one drive, block of time and regime at which the same sensors were present.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.calibration.auditing.answering import DRIVEN, Column
from limphome.calibration.auditing.intervals import MIN_UNITS, Estimate, estimate, mean_by_unit
from limphome.calibration.metrics import RIGHT, SUMS, WINDOWS, Answers, Scores, scores_of, summed, sums_of
from limphome.runtime.rig import UNLABELLED, Rig
from limphome.runtime.units import FOREVER, SECOND, Bools, Doubles, Floats, Ints, to_ns

MIN_BLOCK_NS = 10 * SECOND
BLOCK_WINDOWS = 5  # so that few windows reach from one block into the next
MAX_BLOCKS = 64  # beyond this, blocks are doubled in length

# Further sums, over labelled and unlabelled ticks alike.
TICKS, LABELLED, ANSWERED, ALL_CONFIDENCE, AGREED, WIDTH = range(SUMS, SUMS + 6)
OVERALL = 0  # the regime that holds every tick
_DRIVE, _BLOCK, _REGIME, _PRESENT, _INJECTED = range(5)


class Ledger:
    def __init__(self, rig: Rig, groups: Sequence[str]) -> None:
        self._groups = np.unique(groups, return_inverse=True)[1]
        window_s = max(sensor.window_rows / sensor.rate_hz for sensor in rig.sensors)
        by_group = len(set(groups)) >= MIN_UNITS
        self.block_ns = FOREVER if by_group else max(MIN_BLOCK_NS, to_ns(BLOCK_WINDOWS * window_s))
        self._cells: dict[tuple[int, ...], Floats] = {}
        self._columns: list[Column] = []

    def add(
        self,
        drive: int,
        elapsed_ns: Ints,
        regimes: Ints,
        present: Ints,
        injected: Bools,
        answers: Mapping[Column, Answers],
        truth: Ints,
    ) -> None:
        """`regimes` is [ways, ticks]: each tick counts once in each way of dividing the drive."""
        keys = np.stack(np.broadcast_arrays(drive, elapsed_ns // self.block_ns, regimes, present, injected), axis=2)
        changes = np.diff(keys, axis=1, prepend=-1).any(axis=2)  # ticks come in long runs, which is quicker to sort
        distinct, of_run = np.unique(keys[changes], axis=0, return_inverse=True)
        cells, count = of_run.ravel()[changes.cumsum() - 1].reshape(changes.shape), len(distinct)
        self._columns = list(answers)
        sums = np.empty((count, len(answers), WIDTH), np.float32)
        sums[:, :, TICKS] = summed(cells, count, np.ones(len(truth)))[:, None]
        sums[:, :, LABELLED] = summed(cells, count, truth != UNLABELLED)[:, None]
        for index, each in enumerate(answers.values()):
            sums[:, index, :SUMS] = sums_of(each, truth, cells, count)
            for place, values in enumerate((each.answered, each.confidence, each.right(answers[DRIVEN].labels))):
                sums[:, index, ANSWERED + place] = summed(cells, count, values)
        for key, cell in zip(distinct.tolist(), sums, strict=True):
            self._put(tuple(key), cell)
        while len({key[:_REGIME] for key in self._cells if key[_BLOCK]}) > MAX_BLOCKS:
            finer, self._cells, self.block_ns = self._cells, {}, 2 * self.block_ns
            for (owner, block, *rest), cell in finer.items():
                self._put((owner, block // 2, *rest), cell)

    def _put(self, key: tuple[int, ...], cell: Floats) -> None:
        self._cells[key] = cell + self._cells.get(key, np.float32(0))

    def units(self, drives: Ints, blocks: Ints) -> Ints:
        """Number the units that a bootstrap draws: the groups, or else each drive's blocks."""
        named = self._groups[drives] if self.block_ns == FOREVER else drives << 32 | blocks
        return np.unique(named, return_inverse=True)[1]

    def table(self) -> "Table":
        keys = np.array(list(self._cells))
        columns = {column: index for index, column in enumerate(self._columns)}
        units = self.units(keys[:, _DRIVE], keys[:, _BLOCK])
        return Table(columns, np.stack(list(self._cells.values())), np.arange(len(keys)), keys, units)


@dataclass(frozen=True)
class Table:
    """Some cells of a ledger."""

    columns: Mapping[Column, int]
    _sums: Floats  # [all cells, columns, WIDTH]
    _cells: Ints
    _keys: Ints
    _units: Ints

    @property
    def drive(self) -> Ints:
        return self._keys[:, _DRIVE].take(self._cells)

    @property
    def regime(self) -> Ints:
        return self._keys[:, _REGIME].take(self._cells)

    @property
    def present(self) -> Ints:
        return self._keys[:, _PRESENT].take(self._cells)

    @property
    def injected(self) -> Ints:
        return self._keys[:, _INJECTED].take(self._cells)

    @property
    def unit_count(self) -> int:
        return len(self._by_unit(DRIVEN))

    def where(self, cells: Bools) -> "Table":
        return dataclasses.replace(self, _cells=self._cells[cells])

    def _of(self, column: Column) -> Doubles:
        return np.asarray(self._sums[self._cells, self.columns[column]], np.float64)

    def total(self, column: Column = DRIVEN) -> Doubles:
        total: Doubles = self._of(column).sum(axis=0)
        return total

    def count(self, place: int = TICKS) -> int:
        return round(float(self.total()[place]))

    def scores(self, column: Column) -> Scores:
        return scores_of(self.total(column))

    def mean(self, column: Column, place: int) -> float | None:
        """Return a sum's mean over all answered ticks, with a label or without."""
        total = self.total(column)
        return float(total[place] / total[ANSWERED]) if total[ANSWERED] else None

    def _by_unit(self, column: Column) -> Doubles:
        sums = np.zeros((self._units.max() + 1, WIDTH))
        np.add.at(sums, self._units[self._cells], self._of(column))
        scored: Doubles = sums[sums[:, WINDOWS].any(axis=1)]
        return scored

    def estimate(
        self, column: Column, figure: Callable[[Doubles], Doubles], *, lowest: float = 0, inflated: bool = False
    ) -> Estimate | None:
        return estimate(self._by_unit(column), figure, lowest=lowest, inflated=inflated)

    def gain(self, column: Column, over: Column) -> Estimate | None:
        """Return the difference in accuracy, paired, on the ticks that both columns have."""
        ours, theirs = self._of(column), self._of(over)
        windows = np.minimum(ours[:, WINDOWS].sum(axis=1), theirs[:, WINDOWS].sum(axis=1))
        more_right = (ours - theirs)[:, RIGHT].sum(axis=1) * (windows > 0)
        units, count = self._units[self._cells], int(self._units.max()) + 1
        return mean_by_unit(summed(units, count, more_right), summed(units, count, windows))
