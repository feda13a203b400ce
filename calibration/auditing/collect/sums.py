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
from limphome.calibration.metrics import SUMS, Answers, summed, sums_of
from limphome.runtime.common.types import SECOND, Bools, Floats, Ints, to_ns
from limphome.runtime.rig.spec import UNLABELLED, Rig

MIN_BLOCK_NS = 10 * SECOND
BLOCK_WINDOWS = 5  # so that few windows reach from one block into the next
MAX_BLOCKS = 64  # beyond this, blocks are doubled in length

# Further sums, over labelled and unlabelled ticks alike. The first two are kept for DRIVEN only.
TICKS, LABELLED, ANSWERED, ALL_CONFIDENCE, AGREED, WIDTH = range(SUMS, SUMS + 6)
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
    def __init__(self, rig: Rig) -> None:
        window_s = max(sensor.window_rows / sensor.rate_hz for sensor in rig.sensors)
        self.block_ns = max(MIN_BLOCK_NS, to_ns(BLOCK_WINDOWS * window_s))
        # Only the columns with an answer, and their sums.
        self._cells: dict[tuple[int, ...], tuple[Ints, Floats]] = {}
        self._columns: list[Column] = []
        self._later_blocks: set[tuple[int, ...]] = set()  # than each drive's first

    def add(self, ticks: Conditions, answers: Mapping[Column, Answers], truth: Ints) -> None:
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
        sums = np.zeros((count, len(answers), WIDTH), np.float32)
        driven = self._columns.index(DRIVEN)
        sums[:, driven, TICKS] = summed(cells, count, np.ones(len(truth)))
        sums[:, driven, LABELLED] = summed(cells, count, truth != UNLABELLED)
        for index, column in enumerate(answers.values()):
            sums[:, index, :SUMS] = sums_of(column, truth, cells, count)
            for place, values in enumerate(
                (column.answered, column.confidence, column.right(answers[PATH].labels))
            ):
                sums[:, index, ANSWERED + place] = summed(cells, count, values)
        for key, cell in zip(distinct.tolist(), sums, strict=True):
            kept = np.flatnonzero(cell.any(axis=1))
            self._put(tuple(key), kept, cell[kept])
        self._bound()

    def cells(self) -> DriveSums:
        return DriveSums(
            self.block_ns, self._columns, [(key, *cell) for key, cell in self._cells.items()]
        )

    def merge(self, drive: int, found: DriveSums, regimes: Sequence[Sequence[int]]) -> None:
        """Add a drive's cells.

        Each of its own regimes counts as the ones that are listed for it.
        """
        self._columns = found.columns
        while self.block_ns < found.block_ns:
            self._coarsen()
        for (_, block, regime, *rest), columns, sums in found.cells:
            for number in regimes[regime]:
                self._put(
                    (drive, block * found.block_ns // self.block_ns, number, *rest), columns, sums
                )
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
            whole = np.zeros((len(self._columns), WIDTH), np.float32)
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
        sums = np.zeros((1 + sum(len(at) for at, _ in cells), WIDTH), np.float32)
        done = 1
        while cells:
            at, values = cells.pop()
            rows[at, len(cells)] = np.arange(done, done + len(at))
            sums[done : done + len(at)] = values
            done += len(at)
        return dict(zip(self._columns, rows, strict=True)), sums, keys
