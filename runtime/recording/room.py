"""Making room for `--delete-old`: the oldest segments go, if that lets recording go on."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from limphome.runtime.common.types import SECOND
from limphome.runtime.recording.storage import FolderLock, is_under_way, numbered_in, segments_in

MB = 2**20
BLOCK_BYTES = 512  # the unit of st_blocks
NOISE_MB = 1 / 16  # by which free space may fall between two looks with no other program writing
LOOKS_AHEAD = 150  # a minute
FIRST_PAUSE_NS = 60 * SECOND


class RoomMaker:
    """Is called before each write to the disk."""

    def __init__(self) -> None:
        self._expected_mb: float | None = None  # to be free at the next look, if no one else writes
        self._pause_ns = FIRST_PAUSE_NS
        self._paused_until_ns = 0

    def make_room(
        self,
        lock: FolderLock,
        goals_mb: Sequence[float],
        writing: Path | None,
        coming_mb: float,
        now_ns: int,
    ) -> list[Path]:
        """Reach the first of these amounts of free space that can be reached.

        Return what was deleted for it.

        `writing` is the segment that is open, and `coming_mb` the most that is about to be written
        to it.
        """
        free_mb = lock.free_mb()
        taken_mb = 0.0 if self._expected_mb is None else max(0.0, self._expected_mb - free_mb)
        self._expected_mb = free_mb - coming_mb - NOISE_MB
        if now_ns < self._paused_until_ns:
            return []
        # While another program fills the disk, room that it would take within a minute is no gain.
        lacks_mb = [goal_mb + coming_mb - free_mb for goal_mb in goals_mb]
        chosen = _choose(_deletable(lock, writing), lacks_mb, LOOKS_AHEAD * taken_mb)
        if not chosen:
            return []
        deleted = _delete(list(chosen), lock.folder)
        gained_mb = lock.free_mb() - free_mb
        self._expected_mb += gained_mb
        if gained_mb < sum(chosen.values()) / 2:
            # A snapshot may hold the blocks, or they may be freed late.
            self._paused_until_ns = now_ns + self._pause_ns
            self._pause_ns *= 2
        else:
            self._pause_ns = FIRST_PAUSE_NS
        return deleted


def _choose(
    segments: Iterator[tuple[Path, float]], lacks_mb: Sequence[float], reserve_mb: float
) -> dict[Path, float]:
    """Return the oldest segments that free enough space.

    They make up the first of these lacks that all the segments together exceed by `reserve_mb`.
    """
    seen: dict[Path, float] = {}
    total_mb = 0.0
    for lack_mb in lacks_mb:
        if lack_mb <= 0:
            break
        while total_mb < lack_mb + reserve_mb and (segment := next(segments, None)):
            path, size_mb = segment
            seen[path] = size_mb
            total_mb += size_mb
        if total_mb >= lack_mb + reserve_mb:
            return _first(seen, lack_mb)
    return {}


def _first(sizes_mb: dict[Path, float], wanted_mb: float) -> dict[Path, float]:
    chosen = {}
    for path, size_mb in sizes_mb.items():
        if wanted_mb > 0:
            chosen[path] = size_mb
            wanted_mb -= size_mb
    return chosen


def _deletable(lock: FolderLock, writing: Path | None) -> Iterator[tuple[Path, float]]:
    """Yield the segments that may go, oldest first, each with the MB that it would free."""
    device = lock.folder.stat().st_dev
    for folder in numbered_in(lock.folder.parent):
        with contextlib.suppress(OSError):
            for segment in _unspared_in(folder, own=folder == lock.folder):
                stat = segment.lstat()
                frees_space = (
                    stat.st_dev == device and stat.st_nlink == 1 and not segment.is_symlink()
                )
                if frees_space and segment != writing:
                    yield segment, stat.st_blocks * BLOCK_BYTES / MB


def _unspared_in(folder: Path, *, own: bool) -> list[Path]:
    """A drive is spared if it has labels or notes, or if another run is recording it."""
    if folder.is_symlink() or not os.access(folder, os.W_OK):
        return []
    segments = segments_in(folder)
    if not segments or set(folder.iterdir()) != set(segments):
        return []
    return segments if own or not is_under_way(folder) else []


def _delete(segments: Sequence[Path], own_folder: Path) -> list[Path]:
    """Return each drive that has gone whole, and each other segment that has gone."""
    deleted = []
    for segment in segments:
        with contextlib.suppress(OSError):
            segment.unlink()
            deleted.append(segment)
            drive = segment.parent
            if drive != own_folder:
                drive.rmdir()  # fails until it is empty
                deleted = [path for path in deleted if path.parent != drive] + [drive]
    return deleted
