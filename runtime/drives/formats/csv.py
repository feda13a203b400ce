"""CSV files as people and spreadsheets save them: the header, numbers and times."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import numpy as np
import polars as pl

from limphome.runtime.common.types import MILLISECOND, SECOND, Bools, Doubles, Ints
from limphome.runtime.drives.drive_toml import EPOCH
from limphome.runtime.drives.formats.damage import holes, is_rare, is_whole, stray_quotes
from limphome.runtime.drives.formats.dates import date_seconds
from limphome.runtime.drives.formats.reading import pieces, warn_once
from limphome.runtime.errors import InputError, suggest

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
_CLOCK_OR_DATE = r"^\d+[:/].*\d|\d:\d\d|^\d{4}-\d\d-\d\d"
_ISO_DATE = r"^\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d"


def _plain(name: str) -> str:
    return re.sub(r"[\s_#'\"]", "", name[:200].casefold())


def _spellings(column: str) -> set[str]:
    """Return a column's possible names: case, spacing and quotes vary, and a unit may follow."""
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
        best = cls(path, ",", [], 0)
        matches = 0
        for number, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
            for separator in filter(line.__contains__, SEPARATORS):
                names = next(csv.reader([line[:100_000].replace("\0", "?")], delimiter=separator))
                found = len(keys & set().union(*map(_spellings, names)))
                if found > matches or (not matches and len(names) > len(best.names)):
                    best = cls(path, separator, names, number)
                    matches = found
        if matches:
            return best
        if "\0" in text:
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
        first = next(iter(wanted))
        hint = (
            suggest(first, best.names)
            if best.names
            else "Separate columns by commas, semicolons or tabs."
        )
        raise InputError(f"{path} has no header with a column {first!r}. {hint}")

    def find(self, *names: str, besides: int | None = None) -> int | None:
        """Return the column with the first of these names that the sheet has."""
        for name in names:
            columns = [
                index for index, column in enumerate(self.names) if column.strip() == name
            ] or [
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
        column = self.find(*names)
        if column is None:
            raise self.lacks(names[0])
        return column

    def unit_of(self, column: int) -> str:
        """Return the unit that a column's name ends with, if any."""
        found = _UNIT.search(self.names[column].strip()[-200:])
        return found[1].strip() if found else ""

    def widened(self, width: int) -> Sheet:
        """For a format whose rows may have more cells than its header has names."""
        return Sheet(
            self.path,
            self.separator,
            self.names + [""] * (width - len(self.names)),
            self.header_line,
        )

    def lacks(self, name: str) -> InputError:
        return InputError(f"{self.path} has no column {name!r}. {suggest(name, self.names)}")

    def cells(self, columns: Collection[int], *, forgiving: bool = False) -> Iterator[Cells]:
        """Yield these columns of the rows below the header.

        If `forgiving`, a line that is garbled, or that may have been cut, costs only itself, with a
        warning.
        """
        previous = None
        for line, text in pieces(self.path):
            if line == 1:
                line = self.header_line + 1
                text = "".join(text.split("\n", self.header_line)[self.header_line :])
            if not forgiving:
                cells = self._parse(text, line, columns)
            else:
                cells, text = self._parse_around_damage(text, line, columns)
                if len(cells.lines) and not text.endswith("\n"):
                    cells = self._without_cut_row(
                        cells, previous, columns, quoted=text.endswith('"')
                    )
            if len(cells.lines):
                yield replace(cells, forgiving=forgiving)
            previous = cells

    def _parse(self, text: str, first_line: int, columns: Collection[int]) -> Cells:
        overflow = len(self.names)
        # A header of our own makes every row as wide as the sheet's, with one more cell for what
        # overflows.
        header = self.separator.join(map(str, range(overflow + 1))) + "\n"
        try:
            frame = pl.read_csv(
                (header + text).encode(),
                separator=self.separator,
                columns=sorted({*columns, overflow}),
                infer_schema=False,
                truncate_ragged_lines=True,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self.path} cannot be read as CSV. Does it have a stray quote?"
            ) from error
        if not text:
            return Cells(self, frame, np.arange(0), np.arange(0))
        return Cells(self, frame, *self._measure(text, first_line, len(frame)))

    def _parse_around_damage(
        self, text: str, first_line: int, columns: Collection[int]
    ) -> tuple[Cells, str]:
        """Return the cells and the text that they came from, with damaged lines left empty."""
        if "\0" in text:
            lines = text.split("\n")
            damaged = holes(lines, self.separator)
            if damaged:
                text = self._without_lines(
                    lines, damaged, first_line, "zero bytes, as a power cut leaves them,"
                )
        try:
            return self._parse(text, first_line, columns), text
        except InputError as error:
            lines = text.split("\n")
            damaged = stray_quotes(lines, self.separator, len(self.names))
            if not damaged:
                raise
            if len(damaged) > 1 and not is_rare(len(damaged), first_line + len(lines)):
                where = f"{self.path}, line {first_line + damaged[0]}"
                raise InputError(f"{where}: a stray quote runs rows together.") from error
        text = self._without_lines(
            lines, damaged, first_line, "a stray quote, or cut inside quotes"
        )
        return self._parse(text, first_line, columns), text

    def _without_lines(
        self, lines: list[str], damaged: list[int], first_line: int, cause: str
    ) -> str:
        first = first_line + damaged[0]
        warn_once(
            self.path,
            f"{self.path}: {len(damaged)} lines with {cause} are left out, the first on line "
            f"{first}.",
        )
        for place in damaged:
            lines[place] = ""
        return "\n".join(lines)

    def _without_cut_row(
        self, cells: Cells, previous: Cells | None, columns: Collection[int], *, quoted: bool
    ) -> Cells:
        """Leave out a last row with no line break, unless these columns are known to be whole."""
        last = int(cells.widths[-1]) - 1
        if last > max(columns):  # it is not torn for lacking cells that are not used
            return replace(
                cells, widths=np.append(cells.widths[:-1], max(last + 1, len(self.names)))
            )
        if not any(cells.filled(column)[-1] for column in columns):
            return cells
        if last == max(columns):
            column = pl.concat([piece.text(last) for piece in (previous, cells) if piece])
            if quoted or is_whole(column[-1], column[:-1]):
                return cells
        warn_once(
            self.path,
            f"{self.path}, line {cells.lines[-1]} is left out: it ends the file with no line "
            "break, so it may have been cut short. If it is whole, add one.",
        )
        return Cells(self, cells.frame[:-1], cells.lines[:-1], cells.widths[:-1])

    def _measure(self, text: str, first_line: int, rows: int) -> tuple[Ints, Ints]:
        """Return each row's line and its number of cells.

        Rows are walked only if the totals are off.
        """
        width = len(self.names)
        lines = text.count("\n") + (not text.endswith("\n"))
        if lines == rows and text.count(self.separator) == rows * (width - 1):
            return np.arange(first_line, first_line + rows), np.full(rows, width)
        reader = csv.reader(io.StringIO(text.replace("\0", "?")), delimiter=self.separator)
        found = []
        line = first_line
        with contextlib.suppress(csv.Error):
            for cells in reader:
                # A note may span lines. One with whole rows inside has swallowed them.
                if any(
                    part.count(self.separator) >= width - 1
                    for cell in cells
                    for part in cell.split("\n")[1:]
                ):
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
    # Whether a fault that is rare makes a cell unreadable, rather than the file.
    forgiving: bool = False

    def fail(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self.sheet.path}, line {self.lines[row]}: {problem}")

    def _are_accidents(self, faults: int) -> bool:
        return self.forgiving and is_rare(faults, int(self.lines[-1]) - self.sheet.header_line)

    def text(self, column: int) -> pl.Series:
        """Return the cells without padding, and empty where there is none."""
        return self.frame[str(column)].str.strip_chars().fill_null("")

    def filled(self, column: int) -> Bools:
        return (self.text(column) != "").to_numpy()

    def overflowing(self) -> Bools:
        """Tell which rows have more cells than the header, so that none of them can be placed."""
        overflowing = self.filled(len(self.sheet.names))
        if overflowing.mean() > 0.5 and not self._are_accidents(int(overflowing.sum())):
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
                # Among decimal commas, a point is garbled or parts thousands.
                cells = cells.str.replace_many([",", "."], [".", "?"])
            numbers = cells.cast(pl.Float64, strict=False)
            self._refuse_other_notations(column, cells, numbers.is_null() & (cells != ""))
        return numbers.fill_null(np.nan).to_numpy()

    def _refuse_other_notations(self, column: int, cells: pl.Series, unread: pl.Series) -> None:
        suspect = (
            unread if unread.all() else unread & cells.str.contains(f"{_DRESSED}|{_CLOCK_OR_DATE}")
        )
        if not suspect.any():
            return
        row = suspect.arg_true()[0]
        problem = (
            f"{self.text(column)[row]!r} in column {self.sheet.names[column]!r} is not a plain "
            "number"
        )
        if not self._are_accidents(int(suspect.sum())):
            self.fail(row, f"{problem}. Write it like 1234.5, with no unit or thousands separator.")
        warn_once(
            self.sheet.path,
            f"{self.sheet.path}, line {self.lines[row]}: {problem}, and is not used.",
        )

    def _has_decimal_commas(self) -> bool:
        """Tell whether commas are decimal marks.

        They are if one of them can be nothing else, and no number has a point but by accident.
        """
        cells = pl.concat([column.str.strip_chars() for column in self.frame]).drop_nulls()
        commas = int((cells.str.contains(_DECIMAL_COMMA) & ~cells.str.contains(_THOUSANDS)).sum())
        points = int(cells.str.contains(r"^[+-]?\d*\.\d").sum())
        return commas > points and (not points or self._are_accidents(points))

    def has_dates(self, column: int) -> bool:
        cells = self.frame[str(column)].drop_nulls().head(MAX_TITLE_LINES).str.strip_chars()
        return cells.str.contains(_ISO_DATE).sum() > cells.str.contains(r"^[+-]?[\d.,]+$").sum()

    def time_unit(self, column: int) -> str | None:
        """Return the unit that a column's name gives in brackets."""
        return self.sheet.unit_of(column).casefold() or None

    def times(
        self, column: int, zero: datetime = EPOCH, unit: str | None = None
    ) -> tuple[Ints, Bools]:
        """Return times to the microsecond, from numbers or dates, and which cells held one.

        Dates count from `zero`, and are in its zone unless they give their own.
        """
        seconds = (
            date_seconds(self.text(column), zero)
            if self.has_dates(column)
            else self._seconds(column, unit)
        )
        beyond = (seconds < TIME_RANGE_S[0]) | (seconds > TIME_RANGE_S[1])
        if beyond.any() and not self._are_accidents(int(beyond.sum())):
            row = int(beyond.argmax())
            cell = self.text(column)[row]
            self.fail(
                row,
                f"{cell} is no time in seconds. Give the unit in the header, as in 'time (ms)'.",
            )
        readable = ~np.isnan(seconds) & ~beyond
        fraction, whole = np.modf(np.where(readable, seconds, 0))
        return whole.astype(np.int64) * SECOND + np.rint(fraction * 1e6).astype(
            np.int64
        ) * 1000, readable

    def _seconds(self, column: int, unit: str | None) -> Doubles:
        cells = self.frame[str(column)].head(MAX_TITLE_LINES).str.strip_chars()
        spelt = cells.str.contains(_CLOCK_OR_DATE).arg_true()
        if len(spelt) > 1 or (len(spelt) and not self._are_accidents(1)):
            self.fail(
                spelt[0],
                f"write the time {cells[spelt[0]]!r} in seconds, or like 2026-03-14 09:30:00.25.",
            )
        unit = unit or self.time_unit(column) or "s"
        if unit not in TIME_UNITS_NS:
            raise InputError(
                f"{self.sheet.path}: column {self.sheet.names[column]!r} must be in s, ms, us or "
                "ns."
            )
        return self.numbers(column) / (SECOND / TIME_UNITS_NS[unit])
