"""Reading within limits, and writing without overwriting."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from limphome.runtime.errors import InputError
from limphome.runtime.units import PathLike


def read_bounded(path: Path, limit_mb: int) -> bytes:
    try:
        with path.open("rb") as file:
            # In pieces, since one read sets aside as much memory as it may return.
            content = b"".join(islice(iter(lambda: file.read(2**20), b""), limit_mb + 1))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(content) > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MB.")
    return content


def require_unused(path: PathLike) -> Path:
    """Return `path` if nothing is there but, at most, an empty folder."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is already in use. Choose another name; nothing was overwritten.")
    return path


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a folder to fill, whose content appears at `path` only if all goes well."""
    path = require_unused(path).resolve()
    # An empty folder that is already there may be a mount point or the working directory, so it stays.
    draft = _draft_of(path / "draft" if path.exists() else path)
    draft.mkdir()
    try:
        yield draft
        if draft.parent == path:
            for entry in draft.iterdir():
                entry.rename(path / entry.name)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. Our reader passes over it."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell
