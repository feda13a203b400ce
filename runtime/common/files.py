"""Reading within limits, and writing without overwriting."""

import contextlib
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError, cause_of

INNER_DRAFT = "draft"  # of a folder that is already there
DRAFT_DIGITS = 8
MAX_OUTPUT_MB = 1024


def read_bounded(path: Path, limit_mb: int) -> bytes:
    try:
        with path.open("rb") as file:
            # In pieces, since one read sets aside as much memory as it may return.
            content = b"".join(islice(iter(lambda: file.read(2**20), b""), limit_mb + 1))
    except OSError as error:
        raise InputError(f"{path}: {cause_of(error)}.") from error
    if len(content) > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MB.")
    return content


def require_unused(path: PathLike) -> Path:
    """Return `path` if nothing is there but, at most, an empty folder.

    What a killed command left is cleared away.
    """
    path = Path(path)
    if path.is_dir():
        _remove_abandoned_drafts(path / INNER_DRAFT)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is already in use. Choose another name; nothing was overwritten.")
    return path


def require_replaceable(path: PathLike, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to replace anything but an output of this kind, an empty file or a device."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file; nothing was overwritten.")
    if path.is_file() and path.stat().st_size and not is_of_kind(path):
        raise InputError(
            f"{path} exists, and is not {kind}. Choose another name; nothing was overwritten."
        )


def is_json_with(keys: Collection[str], path: Path) -> bool:
    """Tell whether a file holds a JSON object with all of these keys."""
    try:
        found = msgspec.json.decode(read_bounded(path, MAX_OUTPUT_MB), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return False
    return found.keys() >= set(keys)


def lock_folder(folder: Path, kind: int = fcntl.LOCK_EX) -> int | None:
    """Return a descriptor that holds the lock until closed, or None if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:  # not every file system has locks
        pass
    return descriptor


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:DRAFT_DIGITS]}")


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts that can be locked: a command that lives holds its draft's lock."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * DRAFT_DIGITS}"):
        with contextlib.suppress(OSError):
            descriptor = lock_folder(draft)
            if descriptor is not None:
                shutil.rmtree(draft, ignore_errors=True)
                os.close(descriptor)


@contextlib.contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `path`.

    It is removed afterwards or, if this process is killed, by the next.
    """
    _remove_abandoned_drafts(path)
    draft = _draft_of(path)
    draft.mkdir()
    descriptor = lock_folder(draft)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a folder to fill, whose content appears at `path` only if all goes well."""
    path = require_unused(path).resolve()
    # An empty folder that is already there may be a mount point or the working directory, so it
    # stays.
    with draft_folder(path / INNER_DRAFT if path.exists() else path) as draft:
        yield draft
        if draft.parent == path:
            for entry in draft.iterdir():
                entry.rename(path / entry.name)
        else:
            draft.rename(path)


@contextlib.contextmanager
def drafted(path: PathLike) -> Iterator[Path]:
    """Yield a file to write, so that a crash leaves the old content at `path` or the new."""
    path = Path(path)
    if path.exists() and not path.is_file():  # such as /dev/stdout
        yield path
        return
    draft = _draft_of(path.resolve())
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: PathLike, content: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content)


def json_file(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


@contextlib.contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """Yield another name for a file or folder, for a library that takes only UTF-8 names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def printable(name: PathLike) -> str:
    """Return a name as text for JSON, a page or a table.

    A file's name may hold bytes that are not UTF-8.
    """
    return os.fspath(name).encode(errors="replace").decode()


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula.

    Our reader passes over it.
    """
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell
