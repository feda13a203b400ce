"""Tables: CSV or Parquet files with a time column and a column for each signal."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.common.types import NEVER, NO_TIMES, SECOND, Bools, Ints
from limphome.runtime.drives.drive_toml import LogFile, suffix_of
from limphome.runtime.drives.formats.clocks import PackedTimes
from limphome.runtime.drives.formats.csv import Cells, Sheet
from limphome.runtime.drives.formats.damage import WildTimeFinder, wild_times
from limphome.runtime.drives.formats.parquet import ParquetSheet
from limphome.runtime.drives.formats.reading import MAX_SILENCE_NS, TimeOrder, warn_once
from limphome.runtime.errors import InputError

SUFFIXES = (".csv", ".tsv", ".parquet")
TIME_NAMES = ("time", "timestamp", "time_s")
SHORT_TIME_NAME = re.compile(r"[\s#]*t\s*([(\[].*)?")  # only in lower case: T is a temperature

# Rows this many times further apart than any sensor of the table expects have their times in
# another unit.
WRONG_UNIT_FACTOR = 300
# How far a first or last row must be from a sensor's others to have a garbled time.
MIN_LONE_ROW_NS = 60 * SECOND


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
        sheet = open_sheet(
            file.path, [*time_names, "t", *signals, *short_names, *file.columns.values()]
        )
        time_column = sheet.need(
            *time_names, *filter(SHORT_TIME_NAME.fullmatch, [] if file.time else sheet.names)
        )
        columns: dict[str, int] = {}
        for signal, short in zip(signals, short_names, strict=True):
            mapped = file.column_for(signal)
            column = (
                sheet.need(mapped) if mapped else sheet.find(signal, short, besides=time_column)
            )
            if column is None:
                continue
            for other in (
                other for other, taken in columns.items() if taken == column and not mapped
            ):
                raise InputError(
                    f"{file.path}: column {sheet.names[column]!r} could be {other} or {signal}. "
                    "Name it in full."
                )
            columns[signal] = column
        return cls(file, sheet, time_column, columns)


@dataclass(frozen=True)
class _Piece:
    cells: Cells
    torn: Bools
    t_ns: Ints
    timed: Bools  # which rows have a time that can be used


def read_tables(
    tables: Sequence[Table],
    messages: Sequence[tuple[str, ...]],
    period_ns: int | None,
    *,
    keep_empty: bool = False,
) -> Iterator[list[Samples]]:
    """Yield the samples of tables that continue one another, a piece at a time.

    A row holds a sample of each message of which it has a cell; with all of them empty, it holds
    none, unless `keep_empty`.
    """
    time_order = TimeOrder()
    last_order = NEVER
    for table in tables:
        far_ns = MAX_SILENCE_NS  # a lone row may be all that there is of one message among several
        if period_ns and len(messages) == 1:
            far_ns = max(MIN_LONE_ROW_NS, WRONG_UNIT_FACTOR * period_ns)
        for rows in _unless_packed(_without_wild_times(_pieces(table), far_ns), table):
            cells = rows.cells
            timed = rows.timed
            t_ns = time_order.check(
                rows.t_ns[timed] + table.file.offset_ns, table.sheet.path, cells.lines[timed]
            )
            if last_order == NEVER and period_ns:
                _check_unit(t_ns, period_ns, table)
            # Counts up from the time itself, so that rows of one file and times across files both
            # compare.
            position = np.arange(len(t_ns))
            order = np.maximum.accumulate(np.maximum(t_ns, last_order + 1) - position) + position
            last_order = int(order[-1])
            piece = []
            for signals in messages:
                columns = [table.columns[signal] for signal in signals]
                values = np.stack([cells.numbers(column) for column in columns], axis=1)
                values[rows.torn] = np.nan
                samples = Samples(signals, t_ns, order, values[timed])
                if not keep_empty and np.isnan(samples.values).any():
                    samples = samples[
                        np.any([cells.filled(column) for column in columns], axis=0)[timed]
                    ]
                piece.append(samples)
            yield piece


def _pieces(table: Table) -> Iterator[_Piece]:
    """Yield the pieces of a table that have rows with a time."""
    columns = [table.time_column, *table.columns.values()]
    for cells in table.sheet.cells(columns, forgiving=True):
        torn = cells.torn()
        if table.file.time_unit and cells.has_dates(table.time_column):
            table.file.allow_keys("a table whose times are dates or durations", "time", "columns")
        t_ns, timed = cells.times(table.time_column, unit=table.file.time_unit)
        if not timed.all():
            filled = np.any([cells.filled(column) for column in columns], axis=0)
            _warn_of_rows(cells, filled & ~timed, "no readable time")
        if timed.any():
            yield _Piece(cells, torn, t_ns, timed)


def _without_wild_times(pieces: Iterator[_Piece], far_ns: int) -> Iterator[_Piece]:
    finder = WildTimeFinder(lambda t_ns, rows: wild_times(t_ns, rows, far_ns))
    for piece, following in itertools.pairwise(itertools.chain(pieces, [None])):
        assert piece is not None
        following_ns = following.t_ns[following.timed] if following else NO_TIMES
        rows = int(piece.cells.lines[-1]) - piece.cells.sheet.header_line
        wild = np.zeros_like(piece.timed)
        wild[piece.timed] = finder.find(piece.t_ns[piece.timed], following_ns, rows)
        _warn_of_rows(piece.cells, wild, "a time far from that of their neighbours")
        timed = piece.timed & ~wild
        if timed.any():
            yield replace(piece, timed=timed)


def _unless_packed(pieces: Iterator[_Piece], table: Table) -> Iterator[_Piece]:
    """Pass the pieces on, and refuse times that are packed as HHMMSS.

    A unit that the user has given is believed.
    """
    column = table.time_column
    in_seconds = table.sheet.names[column].strip().casefold().endswith("_s")
    packed = PackedTimes(table.sheet.path)
    for piece in pieces:
        if not (
            in_seconds
            or table.file.time_unit
            or piece.cells.time_unit(column)
            or piece.cells.has_dates(column)
        ):
            packed.add(piece.t_ns[piece.timed])
        yield piece
    packed.finish()


def _warn_of_rows(cells: Cells, rows: Bools, fault: str) -> None:
    if rows.any():
        path = cells.sheet.path
        first = cells.lines[rows.argmax()]
        warn_once(
            path, f"{path}: {rows.sum()} rows with {fault} are left out, the first on line {first}."
        )


def _check_unit(t_ns: Ints, period_ns: int, table: Table) -> None:
    if (
        len(t_ns) > 2
        and (step_ns := float(np.median(np.diff(t_ns)))) > WRONG_UNIT_FACTOR * period_ns
    ):
        raise InputError(
            f"{table.sheet.path}: rows are {step_ns / SECOND:g} s apart, and the rig expects "
            f"{period_ns / SECOND:g} s. If the times are not in seconds, give their unit in the "
            "header, as in 'time (ms)'."
        )
