"""The sums behind every figure of an audit.

Their size depends on the variety in the drives, not on their length.

A cell holds the ticks of one drive, block of time and regime at which the same sensors were
present, and the same ones were recorded. So within a cell, each column has an answer for all the
ticks or for none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, Column
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import LABELLED, NEARNESS, TICKS, Outcomes, summed
from limphome.runtime.common.types import SECOND, Bools, Floats, Ints, to_ns
from limphome.runtime.rig.spec import Rig

MIN_BLOCK_NS = 10 * SECOND
BLOCK_WINDOWS = 5  # so that few windows reach from one block into the next
MAX_BLOCKS = 64  # beyond this, blocks are doubled in length

OVERALL = 0  # the regime that holds every tick
DRIVE_KEY, BLOCK_KEY, REGIME_KEY, PRESENT_KEY, INJECTED_KEY, BASIS_KEY, REPLAYABLE_KEY = range(7)


@dataclass(frozen=True)
class DriveSums:
    """One drive's."""

    block_ns: int
    columns: list[Column]
    cells: list[tuple[tuple[int, ...], Ints, Floats]]


@dataclass(frozen=True)
class Conditions:
    """What decides the cell of each of some ticks."""

    elapsed_ns: Ints
    regimes: Ints  # [ways, ticks]: each tick counts once in each way of dividing the drive
    present: Ints  # as a subset
    injected: Bools
    basis: Ints
    replayable: Ints  # the present sensors whose data was recorded


class Ledger:
    """The sums of one target. TICKS and LABELLED are kept for the column DRIVEN only."""

    def __init__(self, rig: Rig, assessor: Assessor) -> None:
        self.assessor = assessor
        window_s = max(sensor.window_rows / sensor.rate_hz for sensor in rig.sensors)
        self.block_ns = max(MIN_BLOCK_NS, to_ns(BLOCK_WINDOWS * window_s))
        # Only the columns with an answer, and their sums.
        self._cells: dict[tuple[int, ...], tuple[Ints, Floats]] = {}
        self._columns: list[Column] = []
        self._later_blocks: set[tuple[int, ...]] = set()  # than each drive's first

    def add(self, ticks: Conditions, answers: Mapping[Column, Outcomes], labelled: Bools) -> None:
        blocks = ticks.elapsed_ns // self.block_ns
        parts = (
            0,
            blocks,
            ticks.regimes,
            ticks.present,
            ticks.injected,
            ticks.basis,
            ticks.replayable,
        )
        keys = np.stack(np.broadcast_arrays(*parts), axis=2)
        # Ticks come in long runs, which is quicker to sort.
        changes = np.diff(keys, axis=1, prepend=-1).any(axis=2)
        distinct, of_run = np.unique(keys[changes], axis=0, return_inverse=True)
        cells = of_run.ravel()[changes.cumsum() - 1].reshape(changes.shape)
        count = len(distinct)
        self._columns = list(answers)
        sums = np.zeros((count, len(answers), self.assessor.width), np.float32)
        for index, column in enumerate(answers.values()):
            sums[:, index] = self.assessor.sums(column, cells, count)
            nearness = self.assessor.nearness(column, answers[PATH])
            sums[:, index, NEARNESS] = summed(cells, count, nearness)
        driven = self._columns.index(DRIVEN)
        sums[:, driven, TICKS] = summed(cells, count, 1)
        sums[:, driven, LABELLED] = summed(cells, count, labelled)
        for key, cell in zip(distinct.tolist(), sums, strict=True):
            kept = np.flatnonzero(cell.any(axis=1))
            self._put(tuple(key), kept, cell[kept])
        self._bound()

    def cells(self) -> DriveSums:
        return DriveSums(
            self.block_ns, self._columns, [(key, *cell) for key, cell in self._cells.items()]
        )

    def merge(self, drive: int, found: DriveSums, regimes: Sequence[int]) -> None:
        """Add a drive's cells. `regimes` has the number here of each of its own."""
        self._columns = found.columns
        while self.block_ns < found.block_ns:
            self._coarsen()
        for (_, block, regime, *rest), columns, sums in found.cells:
            own_block = block * found.block_ns // self.block_ns
            self._put((drive, own_block, regimes[regime], *rest), columns, sums)
        self._bound()

    def _bound(self) -> None:
        while len(self._later_blocks) > MAX_BLOCKS:
            self._coarsen()

    def _coarsen(self) -> None:
        finer = self._cells
        self._cells = {}
        self._later_blocks = set()
        self.block_ns = 2 * self.block_ns
        for owner, block, *rest in list(finer):
            self._put((owner, block // 2, *rest), *finer.pop((owner, block, *rest)))

    def _put(self, key: tuple[int, ...], columns: Ints, sums: Floats) -> None:
        if key[BLOCK_KEY]:
            self._later_blocks.add(key[:REGIME_KEY])
        if key in self._cells:
            whole = np.zeros((len(self._columns), self.assessor.width), np.float32)
            for at, values in (self._cells[key], (columns, sums)):
                whole[at] += values
            columns = np.flatnonzero(whole.any(axis=1))
            sums = whole[columns]
        self._cells[key] = columns, sums

    def close(self) -> tuple[dict[Column, Ints], Floats, Ints]:
        """Hand over each column's rows in the sums, the sums, and each cell's key."""
        keys = np.array(list(self._cells))
        cells = list(self._cells.values())
        self._cells.clear()
        rows = np.zeros((len(self._columns), len(keys)), np.int64)
        sums = np.zeros((1 + sum(len(at) for at, _ in cells), self.assessor.width), np.float32)
        done = 1
        while cells:
            at, values = cells.pop()
            rows[at, len(cells)] = np.arange(done, done + len(at))
            sums[done : done + len(at)] = values
            done += len(at)
        return dict(zip(self._columns, rows, strict=True)), sums, keys
