"""The file that `limphome label` adds to. It is only ever appended to, and a later line goes before an earlier."""

import logging
import os
from pathlib import Path
from typing import Annotated

import msgspec

from limphome.runtime.bundle import Versioned, decode_versioned
from limphome.runtime.files import read_bounded

log = logging.getLogger(__name__)

EDITS_VERSION = 1
EDITS_FILE = "labels.jsonl"
MAX_EDITS_MB = 1
CUT_MARK = b" (cut short)"  # ends a line that a crash left unfinished
MAX_TIME_S = 2.3e9  # as far as a drive's clock reaches

Seconds = Annotated[float, msgspec.Meta(ge=-MAX_TIME_S, le=MAX_TIME_S)]


class Edit(Versioned, frozen=True):
    start_s: Seconds
    end_s: Seconds | None  # None for as long as no other label starts
    label: str | None  # None to leave the time unlabelled
    tags: dict[str, str] = msgspec.field(default_factory=dict)


def read_edits(folder: Path) -> list[tuple[int, Edit]]:
    """Return each edit with its line."""
    path = folder / EDITS_FILE
    *lines, last = (read_bounded(path, MAX_EDITS_MB) if path.exists() else b"").split(b"\n")
    if last.rstrip().endswith(b"}"):
        lines.append(last)
    elif last:
        log.warning("%s: the last line was cut short, as by a power cut, and is left out.", path)
    return [
        (number, decode_versioned(line, Edit, f"{path}:{number}", EDITS_VERSION))
        for number, line in enumerate(lines, 1)
        if line.strip(b" \r\0") and not line.endswith(CUT_MARK)
    ]


def append_edit(folder: Path, edit: Edit) -> None:
    with (folder / EDITS_FILE).open("a+b") as file:
        file.seek(0)
        if last := file.read().rpartition(b"\n")[2]:
            file.write(b"\n" if last.rstrip().endswith(b"}") else CUT_MARK + b"\n")
        file.write(msgspec.json.encode(edit) + b"\n")
        file.flush()
        os.fsync(file.fileno())
