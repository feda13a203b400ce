"""The file that `limphome label` adds to. It is only ever appended to, and a later line goes before an earlier."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from limphome.runtime.bundle import Versioned, decode_versioned
from limphome.runtime.files import read_bounded

EDITS_VERSION = 1
EDITS_FILE = "labels.jsonl"
MAX_EDITS_MB = 1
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
    lines = read_bounded(path, MAX_EDITS_MB).splitlines() if path.exists() else []
    return [
        (number, decode_versioned(line, Edit, f"{path}:{number}", EDITS_VERSION))
        for number, line in enumerate(lines, 1)
        if line.strip(b" \0")
    ]


def append_edit(folder: Path, edit: Edit) -> None:
    with (folder / EDITS_FILE).open("ab") as file:
        file.write(msgspec.json.encode(edit) + b"\n")
        file.flush()
        os.fsync(file.fileno())
