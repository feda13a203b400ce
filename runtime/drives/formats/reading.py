"""Log files as text: in pieces of whole lines, so that memory does not grow with the file."""

import contextlib
import functools
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from limphome.runtime.common.types import SECOND, Ints
from limphome.runtime.drives.formats.gzipped import Gzipped
from limphome.runtime.errors import InputError, cause_of

log = logging.getLogger(__name__)

PIECE_CHARS = 4 * 2**20
MAX_LINE_CHARS = 2**20

# A logger may stamp two samples out of order. A longer step back, or a longer silence, is another
# clock.
MAX_STEP_BACK_NS = SECOND // 2
MAX_SILENCE_NS = 24 * 3600 * SECOND


def pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number of each piece's first line, and the piece.

    A gzipped file that is cut or damaged ends with its last whole line, and a warning.
    """
    line = 1
    try:
        with path.open("rb") as file:
            gzipped = Gzipped(file) if path.suffix.lower() == ".gz" else None
            data = io.BufferedReader(gzipped) if gzipped else file
            with io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace") as reader:
                while text := reader.read(PIECE_CHARS):
                    text += _rest_of_line(reader, path)
                    if gzipped and gzipped.damage:
                        text = text[: text.rfind("\n") + 1]
                    if text:
                        yield line, text
                    line += text.count("\n")
    except (OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {cause_of(error)}.") from error
    if gzipped and gzipped.damage:
        if line == 1:
            raise InputError(f"{path} {gzipped.damage} before the end of its first line.")
        warn_once(path, f"{path} {gzipped.damage}, so it is read only up to line {line - 1}.")


def _rest_of_line(reader: TextIO, path: Path) -> str:
    rest = reader.readline(MAX_LINE_CHARS)
    while len(rest) >= MAX_LINE_CHARS:
        # What a power cut kept from being written may read as any number of zeros.
        rest = re.sub("\0+", "\0", rest)
        if len(rest) > MAX_LINE_CHARS // 2:
            raise InputError(
                f"{path} has a line longer than the limit of {MAX_LINE_CHARS:,} characters."
            )
        if not rest.endswith("\n"):
            rest += reader.readline(MAX_LINE_CHARS - len(rest))
    return rest


def warn_once(path: Path, message: str) -> None:
    """Warn of a fault in a file once in each reading of its drive, which opens it many times."""
    status = path.stat()
    _warn(message, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _warn(message: str, *file_version: int) -> None:
    log.warning("%s", message)


def forget_warnings() -> None:
    """Call this when a reading begins, so that every report on a damaged file says so."""
    _warn.cache_clear()


def refuse_unfinished(path: Path, magic: bytes, *, finished: bool) -> None:
    """For a format that starts with `magic`, and cannot be read without the index at its end."""
    with path.open("rb") as file:
        if not finished and magic.startswith(file.read(len(magic))):
            raise InputError(
                f"{path} has been cut short, and cannot be read without the index that was at its "
                "end."
            )


@contextlib.contextmanager
def failing_as(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library makes of a damaged file into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {kind}: {str(error)[:200] or type(error).__name__}."
        ) from error


class TimeOrder:
    """Keeps the times of one log, which may span files, from going backwards."""

    def __init__(self) -> None:
        self._latest_ns: int | None = None

    def check(self, t_ns: Ints, path: Path, lines: Ints) -> Ints:
        """Return the times with each small step back flattened, so that the file's order stands."""
        before = t_ns[0] if self._latest_ns is None else self._latest_ns
        rising: Ints = np.maximum.accumulate(np.concatenate(([before], t_ns)))
        steps = t_ns - rising[:-1]
        for at in np.flatnonzero((steps < -MAX_STEP_BACK_NS) | (steps > MAX_SILENCE_NS))[:1]:
            raise InputError(
                f"{path}, line {lines[at]}: time jumps by {steps[at] / SECOND:+g} s. "
                "Sort the file by time or, if the clock was reset, split it into two drives."
            )
        self._latest_ns = int(rising[-1])
        return rising[1:]
