"""Tables: CSV or Parquet files with a time column and a column for each signal."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.drives.cells import Cells, Sheet
from limphome.runtime.drives.notes import LogFile, suffix_of
from limphome.runtime.drives.parquet import ParquetSheet
from limphome.runtime.drives.text import TimeOrder
from limphome.runtime.errors import InputError
from limphome.runtime.units import NEVER, SECOND, Ints

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".parquet")
TIME_NAMES = ("time", "timestamp", "time_s")
SHORT_TIME_NAME = re.compile(r"[\s#]*t\s*([(\[].*)?")  # only in lower case: T is a temperature

# Rows this many times further apart than any sensor of the table expects have their times in another unit.
WRONG_UNIT_FACTOR = 300


def open_sheet(path: Path, wanted: Collection[str]) -> Sheet:
    return (ParquetSheet if suffix_of(path) == ".parquet" else Sheet).open(path, wanted)


@dataclass(frozen=True)
class Table:
    file: LogFile
    sheet: Sheet
    time_column: int
    columns: Mapping[str, int]  # by signal, for the signals that it has

    @classmethod
    def open(cls, file: LogFile, signals: Sequence[str]) -> "Table":
        time_names = [file.time] if file.time else TIME_NAMES
        short_names = [signal.rpartition(".")[2] for signal in signals]
        sheet = open_sheet(file.path, [*time_names, "t", *signals, *short_names, *file.columns.values()])
        time_column = sheet.need(*time_names, *filter(SHORT_TIME_NAME.fullmatch, [] if file.time else sheet.names))
        columns: dict[str, int] = {}
        for signal, short in zip(signals, short_names, strict=True):
            mapped = file.columns.get(signal) or file.columns.get(short)
            if (column := sheet.need(mapped) if mapped else sheet.find(signal, short, besides=time_column)) is None:
                continue
            for other in (other for other, taken in columns.items() if taken == column and not mapped):
                raise InputError(
                    f"{file.path}: column {sheet.names[column]!r} could be {other} or {signal}. Name it in full."
                )
            columns[signal] = column
        return cls(file, sheet, time_column, columns)


def read_tables(
    tables: Sequence[Table], messages: Sequence[tuple[str, ...]], period_ns: int | None
) -> Iterator[list[Samples]]:
    """Yield the samples of tables that continue one another, a piece at a time.

    A row holds a sample of each message of which it has a cell; with all of them empty, it holds none.
    """
    time_order, last_order = TimeOrder(), NEVER
    for table in tables:
        for cells in table.sheet.cells([table.time_column, *table.columns.values()]):
            torn = cells.torn()
            t_ns, timed = cells.times(table.time_column, unit=table.file.time_unit)
            _warn_of_untimed(cells, np.flatnonzero(~timed), table)
            if not timed.any():
                continue
            t_ns = time_order.check(t_ns[timed] + table.file.offset_ns, table.sheet.path, cells.lines[timed])
            if last_order == NEVER and period_ns:
                _check_unit(t_ns, period_ns, table)
            # Counts up from the time itself, so that rows of one file and times across files both compare.
            position = np.arange(len(t_ns))
            order = np.maximum.accumulate(np.maximum(t_ns, last_order + 1) - position) + position
            last_order = int(order[-1])
            piece = []
            for signals in messages:
                columns = [table.columns[signal] for signal in signals]
                values = np.stack([cells.numbers(column) for column in columns], axis=1)
                values[torn] = np.nan
                samples = Samples(signals, t_ns, order, values[timed])
                if np.isnan(samples.values).any():
                    samples = samples[np.any([cells.filled(column) for column in columns], axis=0)[timed]]
                piece.append(samples)
            yield piece


def _warn_of_untimed(cells: Cells, rows: Ints, table: Table) -> None:
    if len(rows):
        rows = rows[np.any([cells.filled(column)[rows] for column in table.columns.values()], axis=0)]
    if len(rows):
        log.warning(
            "%s: %d rows with no readable time are left out, the first on line %d.",
            table.sheet.path,
            len(rows),
            cells.lines[rows[0]],
        )


def _check_unit(t_ns: Ints, period_ns: int, table: Table) -> None:
    if len(t_ns) > 2 and (step_ns := float(np.median(np.diff(t_ns)))) > WRONG_UNIT_FACTOR * period_ns:
        raise InputError(
            f"{table.sheet.path}: rows are {step_ns / SECOND:g} s apart, and the rig expects {period_ns / SECOND:g} s. "
            "If the times are not in seconds, give their unit in the header, as in 'time (ms)'."
        )
