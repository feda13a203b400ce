"""Which class was true when: from labels.csv, `limphome label`, and the whole drive's label."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from limphome.runtime.common.types import FOREVER, NEVER, SECOND, Doubles, Ints, to_ns
from limphome.runtime.drives.drive_toml import CONFIG_FILE, file_named
from limphome.runtime.drives.label_edits import EDITS_FILE, read_edits
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.rig.targets import UNLABELLED, ClassTarget

LABELS_FILE = "labels.csv"
LABEL_COLUMN = "label"
UNSAID = -2  # nothing in the drive's files speaks of this time

Tags = tuple[tuple[str, str], ...]


@dataclass(frozen=True, order=True)
class _Span:
    start_ns: int
    end_ns: int
    label: int
    line: int
    target: str  # empty for a span that has only tags
    tags: Tags = ()


@dataclass(frozen=True)
class Labels:
    from_ns: Ints
    classes: Mapping[str, Ints]  # by target: the class that holds from each of those times on
    tags: Sequence[Mapping[str, str]]  # likewise
    otherwise: Mapping[str, int]  # by target: the label of the whole drive
    listed_ns: tuple[int, int] | None  # from the first start in labels.csv to its last end

    def stretch_at(self, t_ns: Ints) -> Ints:
        return self.from_ns.searchsorted(t_ns, "right") - 1

    def at(self, target: str, t_ns: Ints, reference: Doubles | None = None) -> Doubles:
        """Return the target's truth at each tick.

        A label given by a person goes before the `reference` signal, and that before the whole
        drive's label.
        """
        said = self.classes[target][self.stretch_at(t_ns)]
        unsaid: Doubles | float = self.otherwise.get(target, np.nan)
        if reference is not None:
            unsaid = np.where(np.isnan(reference), unsaid, reference)
        return np.select([said == UNSAID, said == UNLABELLED], [unsaid, np.nan], said.astype(float))


def read_labels(
    folder: Path, whole_drive: Iterable[str], targets: Sequence[ClassTarget], zero: datetime
) -> Labels:
    """A span holds from its start up to, but not at, its end. Dates count from `zero`."""
    where = f"{folder / CONFIG_FILE}: label"
    otherwise: dict[str, int] = {}
    for name in whole_drive if targets else ():
        target, label = class_of(name, targets, where)
        if otherwise.setdefault(target.name, label) != label:
            raise InputError(f"{where}: it gives {target.name} two classes.")
    path = file_named(folder, LABELS_FILE)
    spans = sorted(_spans(path, targets, zero)) if path else []
    listed_ns = _extent(path, spans) if path and spans else None
    _add_edits(spans, folder, targets)
    from_ns = np.unique(
        [NEVER, *(span.start_ns for span in spans), *(span.end_ns for span in spans)]
    )
    classes = {target.name: np.full(len(from_ns), UNSAID) for target in targets}
    tags = [dict[str, str]() for _ in from_ns]
    for span in spans:  # a later one changes the label, and of the tags only those that it names
        first, last = from_ns.searchsorted([span.start_ns, span.end_ns])
        if span.target:
            classes[span.target][first:last] = span.label
        for held in tags[first:last] if span.tags else ():
            held.update(span.tags)
    return Labels(from_ns, classes, tags, otherwise, listed_ns)


def _add_edits(spans: list[_Span], folder: Path, targets: Sequence[ClassTarget]) -> None:
    """An edit with no label clears every target. One with no end lasts until the next label."""
    for line, edit in read_edits(folder):
        labels = {target.name: UNLABELLED for target in targets} or {"": UNLABELLED}
        if edit.label is not None and targets:
            target, label = class_of(edit.label, targets, f"{folder / EDITS_FILE}:{line}")
            labels = {target.name: label}
        start_ns = to_ns(edit.start_s)
        tags = tuple((key.casefold(), value) for key, value in edit.tags.items())
        for name, label in labels.items():
            starts_ns = (span.start_ns for span in spans if span.target == name)
            next_ns = min((t_ns for t_ns in starts_ns if t_ns > start_ns), default=FOREVER)
            end_ns = next_ns if edit.end_s is None else to_ns(edit.end_s)
            spans.append(_Span(start_ns, end_ns, label, line, name, tags))


def _extent(path: Path, spans: Sequence[_Span]) -> tuple[int, int]:
    """Return the first start and the last end. Refuse overlapping spans whose labels differ."""
    latest: dict[str, _Span] = {}  # by target, the span that ends last
    for span in spans:
        last = latest.get(span.target, span)
        if span.start_ns < last.end_ns and span.label != last.label:
            raise InputError(
                f"{path}: lines {last.line} and {span.line} give two labels at "
                f"{span.start_ns / SECOND:g} s."
            )
        latest[span.target] = max(last, span, key=lambda span: span.end_ns)
    return spans[0].start_ns, max(span.end_ns for span in latest.values())


def _spans(path: Path, targets: Sequence[ClassTarget], zero: datetime) -> list[_Span]:
    """A column that is named after a target holds its classes, and `label` those of any."""
    from limphome.runtime.drives.formats.csv import Sheet

    named = [target for target in targets if not target.short]
    sheet = Sheet.open(path, ["start", "end", LABEL_COLUMN, *(target.name for target in named)])
    start = sheet.need("start")
    end = sheet.need("end")
    found = {sheet.find(target.name): [target] for target in named}
    if targets:
        own_columns = found.keys() - {None}
        wanted = LABEL_COLUMN if targets[0].short else targets[0].name
        column = sheet.find(LABEL_COLUMN) if own_columns else sheet.need(wanted, LABEL_COLUMN)
        found[column] = list(targets)
    label_columns = {column: among for column, among in found.items() if column is not None}
    others = {
        index: name.strip().casefold()
        for index, name in enumerate(sheet.names)
        if index not in (start, end, *label_columns) and name.strip()
    }
    spans = []
    for cells in sheet.cells([start, end, *label_columns, *others]):
        overflowing = cells.overflowing()
        (starts, has_start) = cells.times(start, zero)
        (ends, has_end) = cells.times(end, zero)
        texts = {column: cells.text(column).to_list() for column in (*label_columns, *others)}
        for row, line in enumerate(cells.lines.tolist()):
            # A cell that repeats its column's name is part of a second header.
            filled = {
                column: values[row]
                for column, values in texts.items()
                if values[row] and values[row] != sheet.names[column]
            }
            if not filled.keys() & (label_columns or others):
                continue
            if overflowing[row] or not (
                has_start[row] and has_end[row] and starts[row] <= ends[row]
            ):
                cells.fail(row, "expected a start, an end that is not before it, and a label.")
            if starts[row] == ends[row]:
                continue
            tags = tuple((tag, texts[at][row]) for at, tag in others.items() if texts[at][row])
            times_ns = int(starts[row]), int(ends[row])
            if not label_columns:
                spans.append(_Span(*times_ns, UNLABELLED, line, "", tags))
            for column in filled.keys() & label_columns:
                where = f"{path}, line {line}"
                target, label = class_of(filled[column], label_columns[column], where)
                spans.append(_Span(*times_ns, label, line, target.name, tags))
    return spans


def class_of(name: str, targets: Sequence[ClassTarget], where: str) -> tuple[ClassTarget, int]:
    """Return the target that has this class, and its position there.

    A class of several targets is written as TARGET=CLASS.
    """
    wanted = name.strip().casefold()
    owner, _, own_name = (part.strip() for part in wanted.partition("="))
    found = [
        (target, index)
        for target in targets
        for index, known in enumerate(map(str.casefold, target.classes))
        if known == wanted or (target.name.casefold(), known) == (owner, own_name)
    ]
    if len(found) > 1:
        spellings = " or ".join(f"{target.name}={name.strip()}" for target, _ in found)
        raise InputError(f"{where}: several targets have the class {name!r}. Write {spellings}.")
    if not found:
        classes = [known for target in targets for known in target.classes]
        raise InputError(
            f"{where}: {name!r} is not one of the rig's classes. {suggest(name, classes)}"
        )
    return found[0]


def spelling_of(target: ClassTarget, label: int, targets: Sequence[ClassTarget]) -> str:
    """The inverse of `class_of`."""
    name = target.classes[label]
    owners = sum(name.casefold() in map(str.casefold, other.classes) for other in targets)
    return name if owners == 1 else f"{target.name}={name}"
