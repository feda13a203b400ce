"""Telling a table's few damaged rows from its sound ones.

A fault that many rows share is no damage, and is refused.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from limphome.runtime.common.types import NO_TIMES, Bools, Ints
from limphome.runtime.drives.formats.reading import MAX_STEP_BACK_NS

MIN_SOUND_ROWS = 10  # fewer do not show what is usual in a table
ROWS_PER_ACCIDENT = 500
MAX_NOTE_LINES = 100
MAX_PADDING = 255  # zero bytes after a text. A disk loses more at a time.
NEIGHBOURS = 5  # rows on each side, by which a row's time is judged


def is_rare(faults: int, rows: int) -> bool:
    """Tell whether so many faults of one kind, in so many rows, are accidents."""
    return rows >= MIN_SOUND_ROWS and faults <= 1 + rows // ROWS_PER_ACCIDENT


def holes(lines: Sequence[str], separator: str) -> list[int]:
    """Return the lines in which zeros stand for lost bytes. Each may join two different rows.

    Zeros that pad a cell, as in a fixed-width export, are no hole. The last of the lines has no
    line break.
    """
    hole = re.compile(rf'\x00(?:[^\x00"{re.escape(separator)}]|\x00{{{MAX_PADDING}}})')
    found = [place for place, line in enumerate(lines[:-1]) if hole.search(line)]
    return [*found, len(lines) - 1] if hole.search(lines[-1] + "\n") else found


def stray_quotes(lines: Sequence[str], separator: str, width: int) -> list[int]:
    """Return the places of the lines whose quotes do not enclose whole cells.

    The table has `width` columns.
    """
    mark = re.escape(separator)
    cell = rf'(?:"(?:[^"]|"")*"|[^"\n{mark}]*)'
    row = re.compile(rf"{cell}(?:{mark}{cell})*")
    stray = []
    checked = -1
    for first, line in enumerate(lines):
        if first <= checked or '"' not in line or row.fullmatch(line):
            continue
        last = _end_of_note(lines, first, separator, width)
        if row.fullmatch("\n".join(lines[first : last + 1])):
            checked = last
        else:
            stray.append(first)
    return stray


def _end_of_note(lines: Sequence[str], first: int, separator: str, width: int) -> int:
    """Return the line that closes a quote.

    A note may span lines, but one that holds whole rows has swallowed them.
    """
    quotes = lines[first].count('"')
    for last in range(first + 1, min(first + MAX_NOTE_LINES, len(lines))):
        if lines[last].partition('"')[0].count(separator) >= width - 1:
            break
        quotes += lines[last].count('"')
        if quotes % 2 == 0:
            return last
    return first


def is_whole(cell: str, above: pl.Series) -> bool:
    """Tell whether the cells above it show that the last cell of a file has lost no digits."""
    if not cell:
        return bool((above == "").any())
    numbers = above.filter(above.str.contains(r"\d"))
    if len(numbers) < MIN_SOUND_ROWS and not numbers.str.contains(r"[.,]\d+0$").any():
        # A few numbers show a fixed format only if one has a trailing zero.
        return False
    cells = pl.concat([numbers, pl.Series([cell])]).str.strip_chars_start("+-")
    forms = cells.str.replace_all(r"\d", "0").str.replace_all("+", "-", literal=True)
    if (forms.str.strip_chars_start("0") == "").all():
        # Whole numbers gain a digit as they grow: 98, 99, 10 may have been 100.
        return forms.n_unique() == 1 and cell in numbers.tail(NEIGHBOURS).to_list()
    return forms.str.strip_chars_start("0").n_unique() == 1


class WildTimeFinder:
    """Judges a file's times a piece at a time, among their neighbours in the pieces around."""

    def __init__(self, rule: Callable[[Ints, int], Bools]) -> None:
        """`rule` is given consecutive times, and how many rows the file has had so far."""
        self._rule = rule
        self._before_ns = NO_TIMES

    def find(self, t_ns: Ints, following_ns: Ints, rows: int) -> Bools:
        """Tell which of a piece's times are wild. Those are no neighbours to the next piece."""
        first = len(self._before_ns)
        joined_ns = np.concatenate((self._before_ns, t_ns, following_ns[:NEIGHBOURS]))
        wild = self._rule(joined_ns, rows)[first : first + len(t_ns)]
        self._before_ns = np.concatenate((self._before_ns, t_ns[~wild]))[-NEIGHBOURS:]
        return wild


def wild_times(t_ns: Ints, rows: int, far_ns: int) -> Bools:
    """Tell which times are out of line with neighbours that agree.

    The table has had `rows` rows so far.

    A first or last time has neighbours on one side only, and is also wild if it is over `far_ns`
    from them.
    """
    wild = np.zeros(len(t_ns), bool)
    steps = np.diff(t_ns)
    if len(t_ns) < 3 or (steps.min() >= 0 and max(steps[0], steps[-1]) <= far_ns):
        return wild
    back = steps < -MAX_STEP_BACK_NS
    bridged = t_ns[2:] - t_ns[:-2] >= -MAX_STEP_BACK_NS
    wild[1:-1] = bridged & (back[:-1] | back[1:])
    wild[0] = (back[0] and not bridged[0]) or steps[0] > far_ns >= abs(steps[1])
    wild[-1] = (back[-1] and not bridged[-1]) or steps[-1] > far_ns >= abs(steps[-2])
    if not is_rare(int(wild.sum()), rows):
        return np.zeros_like(wild)
    # A time that is only a little ahead would still hold up the rows that follow it.
    ahead = np.flatnonzero(steps[: 1 - NEIGHBOURS] < 0)
    ahead = ahead[
        (t_ns[ahead] > t_ns[ahead + NEIGHBOURS])
        & (t_ns[np.maximum(ahead - 1, 0)] <= t_ns[ahead + 1])
    ]
    if is_rare(len(ahead), rows):
        wild[ahead] = True
    return wild
