"""Where recordings go: taking a folder for one run alone, and numbering drives."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from limphome.runtime.common.files import lock_folder, require_unused
from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError

MIN_FREE_MB = 256
# Unlike a wrong path, these may pass.
DISK_FAULTS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO)

_SEGMENT = re.compile(r"segment-([0-9]+)\.mcap")
# An empty file whose name holds the newest drive's number. It needs no room, and `mv FOLDER/*`
# leaves it behind.
_NUMBER_PREFIX = ".last-drive-"


@dataclass(frozen=True)
class Storage:
    folder: PathLike
    numbered: bool = False  # whether the drive is the next numbered folder in it
    delete_old: bool = False
    min_free_mb: float = MIN_FREE_MB  # left for the rest of the system

    def __post_init__(self) -> None:
        if self.delete_old and not self.numbered:
            raise InputError(
                "Old drives can be deleted only from a folder of numbered drives: use --under."
            )
        if not 0 <= self.min_free_mb < 2**40:
            raise InputError(
                f"The free space to keep must be 0 MB or more, not {self.min_free_mb}."
            )
        if not self.numbered:
            require_unused(self.folder)
        # The program may change its directory.
        object.__setattr__(self, "folder", Path(self.folder).resolve())


def segment_name(number: int) -> str:
    return f"segment-{number:04}.mcap"


def segments_in(folder: Path) -> list[Path]:
    matches = filter(None, (_SEGMENT.fullmatch(path.name) for path in folder.glob("segment-*")))
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def numbered_in(folder: PathLike) -> list[Path]:
    """Drives are numbered and not dated, since a vehicle's clock is often wrong at boot."""
    found = [path for path in Path(folder).glob("[0-9]*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def _number_note_of(drive: Path) -> Path:
    return drive.with_name(_NUMBER_PREFIX + drive.name)


def _number_notes_in(folder: Path) -> dict[int, Path]:
    numbers = {
        path.name.removeprefix(_NUMBER_PREFIX): path for path in folder.glob(f"{_NUMBER_PREFIX}*")
    }
    return {int(number): path for number, path in numbers.items() if number.isdecimal()}


def is_under_way(folder: Path) -> bool:
    descriptor = lock_folder(folder, fcntl.LOCK_SH)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


def sync_folder(folder: Path) -> None:
    """Without this, a power cut may lose the name of a file whose data was synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class FolderLock:
    """A drive's folder, held by this run until it is released."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.folder = Path(storage.folder)
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        if storage.numbered:
            self.folder = self._next_numbered()
            self._made.insert(0, self.folder)
        descriptor = lock_folder(self.folder)
        if descriptor is None:
            raise InputError(f"{self.folder} is in use by another run.")
        self._descriptor = descriptor
        if any(self.folder.iterdir()):
            os.close(descriptor)
            require_unused(self.folder)

    def _next_numbered(self) -> Path:
        """No number is used twice in a folder, even once its drives have been moved away."""
        while True:
            notes = _number_notes_in(self.folder)
            used = [*notes, *(int(path.name) for path in numbered_in(self.folder))]
            path = self.folder / f"{max(used, default=0) + 1:05}"
            with contextlib.suppress(FileExistsError):  # another run was quicker
                path.mkdir()
                break
        with contextlib.suppress(OSError):
            _number_note_of(path).touch()
            sync_folder(self.folder)
            for note in notes.values():
                note.unlink()
        return path

    def sync_names(self) -> None:
        for folder in (self.folder, *(path.parent for path in self._made)):
            sync_folder(folder)

    def free_mb(self) -> float:
        return shutil.disk_usage(self.folder).free / 2**20

    def release(self, *, discard: bool = False) -> None:
        """A folder that this run made and left empty goes again."""
        with contextlib.suppress(OSError):
            for segment in segments_in(self.folder) if discard else ():
                segment.unlink()
            for folder in self._made:
                if folder == self.folder.parent and not numbered_in(folder):
                    _number_note_of(self.folder).unlink(missing_ok=True)
                folder.rmdir()
        os.close(self._descriptor)
