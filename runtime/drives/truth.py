"""The truth of numbers: a drive's table named `truth`, with a column for each."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.common.types import SECOND, Doubles, Ints
from limphome.runtime.drives.drive_toml import TRUTH_KEY, DriveConfig, LogFile, files_named
from limphome.runtime.drives.label_times import smaller_unit, span_text
from limphome.runtime.errors import InputError
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import NumberTarget

log = logging.getLogger(__name__)

GAP_PERIODS = 3  # rows that are further apart have no truth between them
PERIOD_QUANTILE = 0.9  # of the steps between rows, since some loggers write them in bursts
SLOWER_SHARE = 0.9  # a column is slower than its table if an empty cell follows this many values
DATED_NS = 10**9 * SECOND  # a time from here on is a date, and not on a recording's own clock


@dataclass(frozen=True)
class _Column:
    path: Path
    t_ns: Ints
    values: Doubles  # NaN for an empty cell
    gap_ns: float

    @classmethod
    def of(cls, path: Path, t_ns: Ints, values: Doubles) -> "_Column":
        """A column that is slower than its table has only its own rows, and so no empty cells."""
        filled = np.flatnonzero(np.isfinite(values))
        if len(filled) > 1 and np.mean(np.diff(filled) > 1) >= SLOWER_SHARE:
            t_ns = t_ns[filled]
            values = values[filled]
        steps_ns = np.diff(np.unique(t_ns))
        period_ns = np.quantile(steps_ns, PERIOD_QUANTILE, method="lower") if len(steps_ns) else 0
        finite = np.where(np.isfinite(values), values, np.nan)
        return cls(path, t_ns, finite, GAP_PERIODS * float(period_ns))

    def at(self, ticks_ns: Ints) -> Doubles:
        after = self.t_ns.searchsorted(ticks_ns, "right")
        earlier = (after - 1).clip(0)
        later = after.clip(max=len(self.t_ns) - 1)
        since_ns = ticks_ns - self.t_ns[earlier]
        apart_ns = self.t_ns[later] - self.t_ns[earlier]
        rise = self.values[later] - self.values[earlier]
        between = self.values[earlier] + rise * since_ns / apart_ns.clip(1)
        bridged = (apart_ns > 0) & (apart_ns <= self.gap_ns)
        return np.select([since_ns == 0, bridged], [self.values[earlier], between], np.nan)


@dataclass(frozen=True)
class TruthTable:
    columns: Mapping[str, _Column]  # by target, for those that the drive has the truth of

    def at(self, target: str, ticks_ns: Ints, reference: Doubles | None = None) -> Doubles:
        """Return the target's truth at each tick. The table goes before the `reference` signal."""
        column = self.columns.get(target)
        truth = column.at(ticks_ns) if column else np.full(len(ticks_ns), np.nan)
        return truth if reference is None else np.where(np.isnan(truth), reference, truth)

    def check_times(self, driven_ns: tuple[int, int]) -> None:
        """Refuse a table that is not on the clock of the drive, which ran over this time."""
        for column in self.columns.values():
            listed_ns = int(column.t_ns[0]), int(column.t_ns[-1])
            both = (
                f"{column.path} runs from {span_text(listed_ns)}, and the drive from "
                f"{span_text(driven_ns)}."
            )
            # A long table may serve many short drives, so its rows must be far apart too.
            unit = smaller_unit(listed_ns, driven_ns) if column.gap_ns > SECOND else None
            if unit:
                raise InputError(
                    f"{both} It would fit as {unit}. If that is its unit, name the column "
                    f"'time ({unit})'."
                )
            if listed_ns[0] > driven_ns[1] or listed_ns[1] < driven_ns[0]:
                raise InputError(
                    f"{both} The truth must be on the drive's own clock; offset_s under "
                    "[files] in drive.toml shifts it."
                )


def truth_files(folder: Path, config: DriveConfig) -> list[LogFile]:
    from limphome.runtime.drives.formats import table

    return files_named(folder, config, TRUTH_KEY, (*table.SUFFIXES, ".txt"))


def read_truth(folder: Path, config: DriveConfig, rig: Rig, zero_ns: int) -> TruthTable:
    """Tables with the same columns continue one another. Dates count from `zero_ns`."""
    from limphome.runtime.drives.formats.table import Table, read_tables

    targets = {target.name: target for target in rig.targets_of(NumberTarget)}
    # A link or a sensor may be named like the table, which is then that one's log too.
    shared = TRUTH_KEY in map(str.casefold, (*rig.links, *rig.sensor_names))
    chains: dict[tuple[str, ...], list[Table]] = {}
    for file in truth_files(folder, config):
        file.allow_keys("a table", "time", "time_unit", "columns")
        if not shared:
            file.allow_columns(targets)
        table = Table.open(file, list(targets))
        if not (table.columns or shared):
            raise table.sheet.lacks(next(iter(targets)))
        for name, column in table.columns.items():
            _require_unit(file.path, table.sheet.unit_of(column), targets[name])
        if table.columns:
            chains.setdefault(tuple(table.columns), []).append(table)
    columns: dict[str, _Column] = {}
    for names, tables in chains.items():
        path = tables[0].file.path
        pieces = read_tables(tables, [names], None, keep_empty=True)
        for rows in Samples.by_message([samples for piece in pieces for samples in piece]):
            t_ns = rows.t_ns - zero_ns if rows.t_ns[0] >= DATED_NS else rows.t_ns
            for name, values in zip(names, rows.values.T, strict=True):
                if name in columns:
                    raise InputError(f"Both {columns[name].path} and {path} have {name}.")
                if not np.isfinite(values).any():
                    log.warning("%s has no number in its column for %s.", path, name)
                columns[name] = _Column.of(path, t_ns, values)
    return TruthTable(columns)


def _require_unit(path: Path, unit: str, target: NumberTarget) -> None:
    if not (unit and target.unit):
        return
    theirs, ours = ("".join(text.casefold().split()) for text in (unit, target.unit))
    if theirs != ours:
        raise InputError(
            f"{path} has {target.name} in {unit}, and the rig has it in {target.unit}. "
            "Nothing is converted: convert the values if they differ, and give the column the "
            "rig's unit."
        )
