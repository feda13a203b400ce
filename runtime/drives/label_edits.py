"""The file that `limphome label` adds to.

It is only ever appended to, and a later line goes before an earlier.
"""

import codecs
import logging
import os
from pathlib import Path
from typing import Annotated

import msgspec

from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.versions import Versioned
from limphome.runtime.errors import check_version

log = logging.getLogger(__name__)

EDITS_VERSION = 1
EDITS_FILE = "labels.jsonl"
MAX_EDITS_MB = 1
MOST_LINES_TOLD = 5
CUT_MARK = b" (cut short)"  # ends a line that a crash left unfinished
MAX_TIME_S = 2.3e9  # as far as a drive's clock reaches

Seconds = Annotated[float, msgspec.Meta(ge=-MAX_TIME_S, le=MAX_TIME_S)]


class Edit(Versioned, frozen=True):
    start_s: Seconds
    end_s: Seconds | None  # None for as long as no other label starts
    label: str | None  # None to leave the time unlabelled
    tags: dict[str, str] = msgspec.field(default_factory=dict)


def read_edits(folder: Path) -> list[tuple[int, Edit]]:
    """Return each edit with its line.

    A line that is damaged or cut short is left out, with a warning.
    """
    path = folder / EDITS_FILE
    lines = _lines_of(read_bounded(path, MAX_EDITS_MB) if path.exists() else b"")
    edits = []
    damaged = []
    for number, line in enumerate(lines, 1):
        found, problem = _read_line(line, f"{path}:{number}")
        edits += [(number, edit) for edit in found]
        if problem and not line.rstrip().endswith(CUT_MARK):  # or it was told when that was added
            damaged.append((number, problem))
    for number, problem in damaged[:MOST_LINES_TOLD]:
        if number == len(lines):
            log.warning(
                "%s: its end was cut short, as by a power cut, so it is read up to there.", path
            )
        else:
            log.warning("%s: what is damaged in line %d is left out: %s.", path, number, problem)
    if len(damaged) > MOST_LINES_TOLD:
        log.warning("%s has %d more damaged lines.", path, len(damaged) - MOST_LINES_TOLD)
    return edits


def append_edit(folder: Path, edit: Edit) -> None:
    path = folder / EDITS_FILE
    with path.open("a+b") as file:
        file.seek(0)
        last = _lines_of(file.read())[-1]
        if last:
            _, problem = _read_line(last, str(path))
            file.write(CUT_MARK + b"\n" if problem else b"\n")
        file.write(msgspec.json.encode(edit) + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _lines_of(content: bytes) -> list[bytes]:
    """The last is empty, unless it lacks its end."""
    return content.removeprefix(codecs.BOM_UTF8).split(b"\n")


def _read_line(line: bytes, where: str) -> tuple[list[Edit], str]:
    """Return a line's whole edits, and what is wrong with the rest.

    Zeros may stand where lines ended.
    """
    edits = []
    problem = "it has zeros in place of text" if b"\0" in line else ""
    for text in filter(bytes.strip, line.split(b"\0")):
        try:
            check_version(where, msgspec.json.decode(text, type=Versioned).version, EDITS_VERSION)
            edits.append(msgspec.json.decode(text, type=Edit))
            for key in (
                msgspec.json.decode(text, type=dict[str, msgspec.Raw]).keys()
                - Edit.__struct_fields__
            ):
                problem = f"the key {key!r} is unknown"
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            problem = problem or str(error)
    return edits, problem
