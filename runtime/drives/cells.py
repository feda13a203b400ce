"""CSV files as people and spreadsheets save them: finding the header, and reading numbers and times."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import NoReturn

import numpy as np
import polars as pl

from limphome.runtime.drives.notes import EPOCH
from limphome.runtime.drives.text import pieces
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.units import MILLISECOND, SECOND, Bools, Doubles, Ints

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
TIME_UNITS_NS = {
    "s": SECOND,
    "sec": SECOND,
    "seconds": SECOND,
    "ms": MILLISECOND,
    "us": 1000,
    "μs": 1000,
    "ns": 1,
}
TIME_RANGE_S = (-1e9, 4e9)

_UNIT = re.compile(r"\s*[(\[](?!\s*\d+\s*[)\]])([^()\[\]]*)[)\]]$")  # a bare number is an index
_DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"
# A number dressed for a reader: 1,234.5 or 1 234 or 12% or (3.5) or 9.8 A.
_DRESSED = r"^[(\p{Sc}'\x{2212}+-]*\d+([.,'\x{2019}\s]\d+)*-?\s*[%)\p{Sc}]?(\s[\p{L}/°²^\d]+)?$"
_ISO_DATE = r"^\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d"


def _plain(name: str) -> str:
    return re.sub(r"[\s_#'\"]", "", name[:200].casefold())


def _spellings(column: str) -> set[str]:
    """Return what a column may be called: people vary letter case, spacing and quotes, and add a unit."""
    return {_plain(column), _plain(_UNIT.sub("", column.strip()[:200]))}


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    names: list[str]
    header_line: int

    @classmethod
    def open(cls, path: Path, wanted: Collection[str]) -> Sheet:
        """Find the header: the first line with the most of the `wanted` columns."""
        _, text = next(pieces(path), (1, ""))
        keys = set(map(_plain, wanted))
        best, matches = cls(path, ",", [], 0), 0
        for number, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
            for separator in filter(line.__contains__, SEPARATORS):
                names = next(csv.reader([line[:100_000].replace("\0", "?")], delimiter=separator))
                found = len(keys & set().union(*map(_spellings, names)))
                if found > matches or (not matches and len(names) > len(best.names)):
                    best, matches = cls(path, separator, names, number), found
        if matches:
            return best
        if "\0" in text:
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
        first = next(iter(wanted))
        hint = suggest(first, best.names) if best.names else "Separate columns by commas, semicolons or tabs."
        raise InputError(f"{path} has no header with a column {first!r}. {hint}")

    def find(self, *names: str, besides: int | None = None) -> int | None:
        """Return the column with the first of these names that the sheet has."""
        for name in names:
            columns = [index for index, column in enumerate(self.names) if column.strip() == name] or [
                index
                for index, column in enumerate(self.names)
                if _plain(name) in _spellings(column) and index != besides
            ]
            if len(columns) > 1:
                raise InputError(f"{self.path} has more than one column {name!r}.")
            if columns:
                return columns[0]
        return None

    def need(self, *names: str) -> int:
        if (column := self.find(*names)) is None:
            raise self.lacks(names[0])
        return column

    def widened(self, width: int) -> Sheet:
        """For a format whose rows may have more cells than its header has names."""
        return Sheet(self.path, self.separator, self.names + [""] * (width - len(self.names)), self.header_line)

    def lacks(self, name: str) -> InputError:
        return InputError(f"{self.path} has no column {name!r}. {suggest(name, self.names)}")

    def cells(self, columns: Collection[int]) -> Iterator[Cells]:
        """Yield these columns of the rows below the header."""
        overflow = len(self.names)
        wanted = sorted({*columns, overflow})
        # A header of our own makes every row as wide as the sheet's, with one more cell for what overflows.
        header = self.separator.join(map(str, range(overflow + 1))) + "\n"
        for line, text in pieces(self.path):
            if line == 1:
                line, text = (
                    self.header_line + 1,
                    "".join(text.split("\n", self.header_line)[self.header_line :]),
                )
            try:
                frame = pl.read_csv(
                    (header + text).encode(),
                    separator=self.separator,
                    columns=wanted,
                    infer_schema=False,
                    truncate_ragged_lines=True,
                )
            except pl.exceptions.PolarsError as error:
                raise InputError(f"{self.path} cannot be read as CSV. Does it have a stray quote?") from error
            if len(frame):
                yield Cells(self, frame, *self._measure(text, line, len(frame)))

    def _measure(self, text: str, first_line: int, rows: int) -> tuple[Ints, Ints]:
        """Return each row's line and its number of cells. Rows are walked only if the totals are off."""
        width, lines = len(self.names), text.count("\n") + (not text.endswith("\n"))
        if lines == rows and text.count(self.separator) == rows * (width - 1):
            return np.arange(first_line, first_line + rows), np.full(rows, width)
        reader = csv.reader(io.StringIO(text.replace("\0", "?")), delimiter=self.separator)
        found, line = [], first_line
        with contextlib.suppress(csv.Error):
            for cells in reader:
                # A note may span lines. One with whole rows inside has swallowed them.
                if any(part.count(self.separator) >= width - 1 for cell in cells for part in cell.split("\n")[1:]):
                    break
                found.append((line, len(cells)))
                line = first_line + reader.line_num
        if len(found) != rows or line != first_line + lines:
            where = f"line {line}" if line < first_line + lines else f"after line {first_line}"
            raise InputError(f"{self.path}, {where}: a stray quote runs rows together.")
        starts, widths = np.array(found).T
        return starts, widths


@dataclass(frozen=True)
class Cells:
    sheet: Sheet
    frame: pl.DataFrame
    lines: Ints
    widths: Ints

    def fail(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self.sheet.path}, line {self.lines[row]}: {problem}")

    def text(self, column: int) -> pl.Series:
        """Return the cells without padding, and empty where there is none."""
        return self.frame[str(column)].str.strip_chars().fill_null("")

    def filled(self, column: int) -> Bools:
        return (self.text(column) != "").to_numpy()

    def overflowing(self) -> Bools:
        """Tell which rows have more cells than the header, so that none of them can be placed."""
        overflowing = self.filled(len(self.sheet.names))
        if overflowing.mean() > 0.5:
            self.fail(int(overflowing.argmax()), "rows have more cells than the header has names.")
        return overflowing

    def torn(self) -> Bools:
        """Tell which rows are too long or too short, unless short rows are this file's habit."""
        short = (self.widths > 0) & (self.widths < len(self.sheet.names))
        return self.overflowing() | (short & bool(short.mean() < 0.5))

    def numbers(self, column: int) -> Doubles:
        """Return the column, with NaN for a cell that is empty or garbled."""
        cells = self.frame[str(column)]
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() > cells.null_count():
            cells = self.text(column).str.normalize("NFKC").str.replace("\u2212", "-", literal=True)
            if self._has_decimal_commas():
                cells = cells.str.replace(",", ".", literal=True)
            numbers = cells.cast(pl.Float64, strict=False)
            unread = numbers.is_null() & (cells != "")
            suspect = unread if unread.sum() == len(cells) else unread & cells.str.contains(_DRESSED)
            for row in suspect.arg_true()[:1]:
                self.fail(
                    row,
                    f"{self.text(column)[row]!r} in column {self.sheet.names[column]!r} is not a plain number. "
                    "Write it like 1234.5, with no unit or thousands separator.",
                )
        return numbers.fill_null(np.nan).to_numpy()

    def _has_decimal_commas(self) -> bool:
        """A comma is a decimal mark if one of them can be nothing else, and no number has a point."""
        cells = pl.concat([column.str.strip_chars() for column in self.frame]).drop_nulls()
        certain = cells.str.contains(_DECIMAL_COMMA) & ~cells.str.contains(_THOUSANDS)
        return bool(certain.any()) and not cells.str.contains(r"^[+-]?\d*\.\d").any()

    def times(self, column: int, zero: datetime = EPOCH, unit: str | None = None) -> tuple[Ints, Bools]:
        """Return times to the microsecond, from numbers or ISO 8601 dates, and which cells held one.

        Dates count from `zero`, and are in its zone unless they give their own.
        """
        cells, name = self.text(column), self.sheet.names[column]
        if cells.head(MAX_TITLE_LINES).str.contains(_ISO_DATE).any():
            seconds = _date_seconds(cells, zero)
        else:
            for row in cells.head(MAX_TITLE_LINES).str.contains(r"^\d+[:/].*\d|\d:\d\d").arg_true()[:1]:
                self.fail(row, f"write the time {cells[row]!r} in seconds, or like 2026-03-14 09:30:00.25.")
            match = _UNIT.search(name.strip()[-200:])
            unit = unit or (match[1].strip().casefold() if match else "s")
            if unit not in TIME_UNITS_NS:
                raise InputError(f"{self.sheet.path}: column {name!r} must be in s, ms, us or ns.")
            seconds = self.numbers(column) / (SECOND / TIME_UNITS_NS[unit])
        readable = ~np.isnan(seconds)
        for row in np.flatnonzero((seconds < TIME_RANGE_S[0]) | (seconds > TIME_RANGE_S[1]))[:1].tolist():
            self.fail(row, f"{cells[row]} is no time in seconds. Give the unit in the header, as in 'time (ms)'.")
        fraction, whole = np.modf(np.where(readable, seconds, 0))
        return whole.astype(np.int64) * SECOND + np.rint(fraction * 1e6).astype(np.int64) * 1000, readable


def _date_seconds(cells: pl.Series, zero: datetime) -> Doubles:
    text = cells.str.replace(r"\s*(Z|UTC)$", "+00:00").str.replace_many(["/", "T", ","], ["-", " ", "."])
    zoned = text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f%#z", strict=False, time_unit="us").dt.epoch("us")
    plain = text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False, time_unit="us").dt.epoch("us")
    offset_us = (zero.utcoffset() or timedelta()) // timedelta(microseconds=1)
    return ((zoned.fill_null(plain - offset_us) - round(zero.timestamp() * 1e6)) / 1e6).fill_null(np.nan).to_numpy()
