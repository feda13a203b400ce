"""Selecting an audit's sums, and scoring them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.calibration.auditing.analyse.bootstrap import (
    MIN_UNITS,
    Estimate,
    estimate,
    paired_gain,
)
from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, Column
from limphome.calibration.auditing.collect.sums import (
    BASIS_KEY,
    BLOCK_KEY,
    DRIVE_KEY,
    INJECTED_KEY,
    PRESENT_KEY,
    REGIME_KEY,
    Ledger,
)
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import ANSWERED, SCORE, TICKS, WINDOWS, Scores
from limphome.runtime.common.types import Bools, Doubles, Floats, Ints
from limphome.runtime.inference.fingerprints import DriveFingerprint


@dataclass(frozen=True)
class BootstrapUnits:
    """What a bootstrap draws: groups if enough have labels, or else blocks of time."""

    owners: Ints  # for each drive, the number of its group or of itself
    block_ns: int | None

    def at(self, drives: Ints, elapsed_ns: Ints) -> Ints:
        named = (
            self.owners[drives]
            if self.block_ns is None
            else self.owners[drives] << 32 | elapsed_ns // self.block_ns
        )
        return np.unique(named, return_inverse=True)[1]


@dataclass(frozen=True)
class SumsQuery:
    """Some cells of one target's ledger."""

    assessor: Assessor
    columns: Mapping[Column, Ints]  # each cell's row in the sums, where the first is all zeros
    _sums: Floats
    _cells: Ints
    _keys: Ints
    _units: Ints

    @property
    def drive(self) -> Ints:
        return self._keys[:, DRIVE_KEY].take(self._cells)

    @property
    def regime(self) -> Ints:
        return self._keys[:, REGIME_KEY].take(self._cells)

    @property
    def present(self) -> Ints:
        return self._keys[:, PRESENT_KEY].take(self._cells)

    @property
    def injected(self) -> Ints:
        return self._keys[:, INJECTED_KEY].take(self._cells)

    @property
    def basis(self) -> Ints:
        return self._keys[:, BASIS_KEY].take(self._cells)

    @property
    def unit_count(self) -> int:
        return len(self._by_unit(PATH))

    def where(self, cells: Bools) -> "SumsQuery":
        return dataclasses.replace(self, _cells=self._cells[cells])

    def _of(self, column: Column) -> Doubles:
        return np.asarray(self._sums[self.columns[column][self._cells]], np.float64)

    def total(self, column: Column = DRIVEN) -> Doubles:
        total: Doubles = self._of(column).sum(axis=0)
        return total

    def count(self, place: int = TICKS) -> int:
        return round(float(self.total()[place]))

    def scores(self, column: Column) -> Scores:
        return self.assessor.scores(self.total(column))

    def mean(self, column: Column, place: int) -> float | None:
        """Return a sum's mean over all answered ticks, with a label or without."""
        total = self.total(column)
        return float(total[place] / total[ANSWERED]) if total[ANSWERED] else None

    def _by_unit(self, column: Column) -> Doubles:
        sums = np.zeros((self._units.max() + 1, self.assessor.width))
        np.add.at(sums, self._units[self._cells], self._of(column))
        scored: Doubles = sums[sums[:, WINDOWS] > 0]
        return scored

    def estimates(self, column: Column, *names: str) -> dict[str, Estimate]:
        """Return these of the target's figures, or else all. With no labels there are none."""
        sums = self._by_unit(column)
        found = {
            name: estimate(
                sums,
                figure.of,
                lowest=figure.lowest,
                highest=figure.highest,
                inflated=figure.inflated,
            )
            for name, figure in self.assessor.figures().items()
            if name in names or not names
        }
        return {name: interval for name, interval in found.items() if interval}

    def score(self, column: Column) -> Estimate | None:
        name = self.assessor.measure.name
        return self.estimates(column, name).get(name)

    def gain(self, column: Column, over: Column) -> Estimate | None:
        """Return how much better the score is, paired, on the ticks that both columns have."""
        ours = self._of(column)
        theirs = self._of(over)
        windows = np.minimum(ours[:, WINDOWS], theirs[:, WINDOWS])
        totals = (side[:, SCORE] * windows / side[:, WINDOWS].clip(1) for side in (ours, theirs))
        return paired_gain(self.assessor.measure, self._units[self._cells], windows, *totals)


def query_of(
    ledger: Ledger, drives: Sequence[DriveFingerprint]
) -> tuple[SumsQuery, BootstrapUnits]:
    """Close the ledger. A copy among the drives has the name and group of its original."""
    columns, sums, keys = ledger.close()
    groups = np.unique([drive.group for drive in drives], return_inverse=True)[1]
    units = BootstrapUnits(groups, None)
    scored = sums[columns[PATH], WINDOWS] > 0
    if len(np.unique(groups[keys[scored, DRIVE_KEY]])) < MIN_UNITS:
        names = [f"{drive.group}/{drive.name}" for drive in drives]
        units = BootstrapUnits(np.unique(names, return_inverse=True)[1], ledger.block_ns)
    numbers = units.at(keys[:, DRIVE_KEY], keys[:, BLOCK_KEY] * ledger.block_ns)
    return SumsQuery(ledger.assessor, columns, sums, np.arange(len(keys)), keys, numbers), units
