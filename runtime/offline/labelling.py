"""Saying what was true, during a drive or days later. The drive's data is never touched."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from limphome.runtime.common.files import printable
from limphome.runtime.common.types import FOREVER, SECOND, PathLike
from limphome.runtime.drives.drive import Drive
from limphome.runtime.drives.label_edits import EDITS_VERSION, MAX_TIME_S, Edit, append_edit
from limphome.runtime.drives.label_times import smaller_unit
from limphome.runtime.drives.labels import UNSAID, class_of, spelling_of
from limphome.runtime.errors import InputError
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.storage import numbered_in, segments_in
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import UNLABELLED, ClassTarget

Time = float | str | None  # seconds on the drive's clock, or a date


@dataclass(frozen=True)
class LabelledSpan:
    start_s: float
    end_s: float | None  # None for the rest of the drive
    label: str | None
    tags: dict[str, str]


def label(
    drive: PathLike,
    name: str | None,
    *,
    start: Time = None,
    end: Time = None,
    tags: Mapping[str, str] | None = None,
    rig: Rig | PathLike | None = None,
) -> list[LabelledSpan]:
    """Give a stretch of a drive the class `name`, or no label.

    Return the drive's labels as they now stand.

    With no `start`, that is now in a drive that is being recorded. With no `end`, it holds until
    the next label.
    """
    opened = _open(drive, rig)
    if name is not None:
        targets = opened.rig.targets_of(ClassTarget)
        name = spelling_of(*class_of(name, targets, "The label"), targets)
    recording = opened.recording
    if start is not None:
        start_s = _seconds(start, opened)
    elif recording and recording.is_under_way():
        start_s = round((time.monotonic_ns() - recording.header.start_monotonic_ns) / SECOND, 3)
    else:
        raise InputError(
            f"{opened.folder} is not being recorded, so say from when the label holds, with --from."
        )
    end_s = None if end is None else _seconds(end, opened)
    if end_s is not None and end_s <= start_s:
        raise InputError(
            f"A label must end after it starts, and this one runs from {start_s:g} to {end_s:g} s."
        )
    if not (recording and recording.is_under_way()):
        first_ns, blocks = opened.read()
        _check_span(
            start_s, end_s, (first_ns, max((block.until_ns for block in blocks), default=first_ns))
        )
    _spans(opened)  # nothing is added to labels that cannot be read
    tags = {printable(tag): printable(value) for tag, value in (tags or {}).items()}
    append_edit(opened.folder, Edit(EDITS_VERSION, start_s, end_s, name, tags))
    return list_labels(opened.folder, rig=opened.rig)


def _check_span(start_s: float, end_s: float | None, driven_ns: tuple[int, int]) -> None:
    """Refuse a label that is in another unit than seconds, or misses the drive."""
    first_s = driven_ns[0] / SECOND
    last_s = driven_ns[1] / SECOND
    extent = f"The drive runs from {first_s:.1f} to {last_s:.1f} s"
    if end_s is not None and (unit := smaller_unit((start_s * SECOND, end_s * SECOND), driven_ns)):
        raise InputError(
            f"{extent}, so {start_s:g} to {end_s:g} looks like {unit}. Give times in seconds."
        )
    if start_s > last_s or (end_s is not None and end_s <= first_s):
        raise InputError(f"{extent}, and a label from {start_s:.1f} s misses it.")


def list_labels(drive: PathLike, *, rig: Rig | PathLike | None = None) -> list[LabelledSpan]:
    return _spans(_open(drive, rig))


def _open(drive: PathLike, rig: Rig | PathLike | None) -> Drive:
    folder = Path(drive)
    if not segments_in(folder) and (numbered := numbered_in(folder)) and segments_in(numbered[-1]):
        folder = numbered[-1]  # of `run --under`
    if rig is None and not segments_in(folder):
        lack = (
            "holds no recording, so name its classes with --rig"
            if folder.is_dir()
            else "is not a folder"
        )
        raise InputError(f"{folder} {lack}.")
    return Drive(folder, Recording(folder).rig if rig is None else as_rig(rig))


def _seconds_at(date: str, drive: Drive) -> float:
    import polars as pl

    from limphome.runtime.drives.formats.dates import date_seconds

    with_seconds = re.sub(r"([ T]\d+:\d+)(?![\d:])", r"\1:00", date.strip(), count=1)
    seconds = float(date_seconds(pl.Series([with_seconds]), drive.zero)[0])
    if math.isnan(seconds):
        raise InputError(f"Write the time {date!r} in seconds, or like '2026-03-14 09:30:00'.")
    return seconds


def _seconds(when: float | str, drive: Drive) -> float:
    try:
        seconds = float(when)
    except ValueError:
        seconds = _seconds_at(str(when), drive)
    if not (math.isfinite(seconds) and abs(seconds) <= MAX_TIME_S):
        raise InputError(f"{when} is no time on a drive's clock.")
    return seconds


def _spans(drive: Drive) -> list[LabelledSpan]:
    labels = drive.labels
    targets = drive.rig.targets_of(ClassTarget)
    edges_ns = [*labels.from_ns.tolist(), FOREVER]

    def content(stretch: int) -> tuple[list[int], Mapping[str, str]]:
        classes = [labels.classes[target.name].item(stretch) for target in targets]
        return classes, labels.tags[stretch]

    spans = []
    for (classes, tags), alike in groupby(range(len(labels.from_ns)), content):
        stretches = list(alike)
        start_ns = edges_ns[stretches[0]]
        end_ns = edges_ns[stretches[-1] + 1]
        if (tags or any(label != UNSAID for label in classes)) and start_ns < FOREVER:
            names = [
                spelling_of(target, label, targets)
                for target, label in zip(targets, classes, strict=True)
                if label not in (UNSAID, UNLABELLED)
            ]
            end_s = end_ns / SECOND if end_ns < FOREVER else None
            spans.append(
                LabelledSpan(start_ns / SECOND, end_s, ", ".join(names) or None, dict(tags))
            )
    return spans
