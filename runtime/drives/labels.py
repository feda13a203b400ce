"""What was true when: from labels.csv, `limphome label`, and the whole drive's label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from limphome.runtime.common.types import FOREVER, NEVER, SECOND, Ints, to_ns
from limphome.runtime.drives.drive_toml import file_named
from limphome.runtime.drives.label_edits import EDITS_FILE, read_edits
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.rig.spec import UNLABELLED

LABELS_FILE = "labels.csv"
COLUMNS = ("start", "end", "label")
UNSAID = -2  # nothing in the drive's files speaks of this time

Tags = tuple[tuple[str, str], ...]


@dataclass(frozen=True, order=True)
class _Span:
    start_ns: int
    end_ns: int
    label: int
    line: int
    tags: Tags = ()


@dataclass(frozen=True)
class Labels:
    from_ns: Ints
    classes: Ints  # the class that holds from each of those times on
    tags: Sequence[Mapping[str, str]]  # likewise
    otherwise: int  # the label of the whole drive
    listed_ns: tuple[int, int] | None  # from the first start in labels.csv to its last end

    def stretch_at(self, t_ns: Ints) -> Ints:
        return self.from_ns.searchsorted(t_ns, "right") - 1

    def at(self, t_ns: Ints, reference: Ints | None = None) -> Ints:
        """Return each tick's class.

        A label given by a person goes before the `reference` signal, and that before the whole
        drive's label.
        """
        found = self.classes[self.stretch_at(t_ns)]
        unsaid = (
            self.otherwise
            if reference is None
            else np.where(reference == UNLABELLED, self.otherwise, reference)
        )
        return np.where(found == UNSAID, unsaid, found)


def read_labels(folder: Path, otherwise: int, classes: Sequence[str], zero: datetime) -> Labels:
    """A span holds from its start up to, but not at, its end. Dates count from `zero`."""
    path = file_named(folder, LABELS_FILE)
    spans = sorted(_spans(path, classes, zero)) if path else []
    listed_ns = _extent(path, spans) if path and spans else None
    for line, edit in read_edits(folder):
        label = (
            UNLABELLED
            if edit.label is None
            else class_of(edit.label, classes, f"{folder / EDITS_FILE}:{line}")
        )
        start_ns = to_ns(edit.start_s)
        following = (span.start_ns for span in spans if span.start_ns > start_ns)
        end_ns = min(following, default=FOREVER) if edit.end_s is None else to_ns(edit.end_s)
        folded_tags = tuple((key.casefold(), value) for key, value in edit.tags.items())
        spans.append(_Span(start_ns, end_ns, label, line, folded_tags))
    from_ns = np.unique(
        [NEVER, *(span.start_ns for span in spans), *(span.end_ns for span in spans)]
    )
    found = np.full(len(from_ns), UNSAID)
    tags = [dict[str, str]() for _ in from_ns]
    for span in spans:  # a later one changes the label, and of the tags only those that it names
        first, last = from_ns.searchsorted([span.start_ns, span.end_ns])
        found[first:last] = span.label
        for held in tags[first:last] if span.tags else ():
            held.update(span.tags)
    return Labels(from_ns, found, tags, otherwise, listed_ns)


def _extent(path: Path, spans: Sequence[_Span]) -> tuple[int, int]:
    """Return the first start and the last end. Refuse overlapping spans whose labels differ."""
    last = _Span(NEVER, NEVER, UNLABELLED, 0)
    for span in spans:
        if span.start_ns < last.end_ns and span.label != last.label:
            raise InputError(
                f"{path}: lines {last.line} and {span.line} give two labels at "
                f"{span.start_ns / SECOND:g} s."
            )
        last = max(last, span, key=lambda span: span.end_ns)
    return spans[0].start_ns, last.end_ns


def _spans(path: Path, classes: Sequence[str], zero: datetime) -> list[_Span]:
    from limphome.runtime.drives.formats.csv import Sheet

    sheet = Sheet.open(path, COLUMNS)
    start, end, label = columns = [sheet.need(name) for name in COLUMNS]
    others = {
        index: name.strip().casefold()
        for index, name in enumerate(sheet.names)
        if index not in columns and name.strip()
    }
    spans = []
    for cells in sheet.cells([*columns, *others]):
        overflowing = cells.overflowing()
        (starts, has_start) = cells.times(start, zero)
        (ends, has_end) = cells.times(end, zero)
        tags = {name: cells.text(index).to_list() for index, name in others.items()}
        for row, name in enumerate(cells.text(label)):
            if not name or name == sheet.names[label]:
                continue
            if overflowing[row] or not (
                has_start[row] and has_end[row] and starts[row] <= ends[row]
            ):
                cells.fail(row, "expected a start, an end that is not before it, and a label.")
            line = int(cells.lines[row])
            own = tuple((tag, values[row]) for tag, values in tags.items() if values[row])
            if starts[row] < ends[row]:
                found = class_of(name, classes, f"{path}, line {line}")
                spans.append(_Span(int(starts[row]), int(ends[row]), found, line, own))
    return spans


def class_of(name: str, classes: Sequence[str], where: str) -> int:
    folded = [name.casefold() for name in classes]
    if name.strip().casefold() not in folded:
        raise InputError(
            f"{where}: {name!r} is not one of the rig's classes. {suggest(name, classes)}"
        )
    return folded.index(name.strip().casefold())
