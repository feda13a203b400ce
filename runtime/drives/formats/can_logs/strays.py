"""Garbled lines that still read as frames, and are given away by their time or bus."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from limphome.runtime.common.types import NO_TIMES, Bools, Ints
from limphome.runtime.drives.formats.can_logs.frames import Frames
from limphome.runtime.drives.formats.damage import MIN_SOUND_ROWS, WildTimeFinder, wild_times
from limphome.runtime.drives.formats.reading import MAX_SILENCE_NS, MAX_STEP_BACK_NS, warn_once


def without_stray_times(path: Path, pieces: Iterable[Frames]) -> Iterator[Frames]:
    """Leave out the rare frame whose time is far from those on both sides of it.

    No piece may be empty.
    """
    finder = WildTimeFinder(_stray_times)
    count = 0
    for frames, following in itertools.pairwise(itertools.chain(pieces, [None])):
        assert frames is not None
        count += len(frames)
        stray = finder.find(frames.t_ns, following.t_ns if following else NO_TIMES, count)
        if stray.any():
            frames = _without(
                path, frames, stray, "whose time is far from that of their neighbours"
            )
        if len(frames):
            yield frames


def _stray_times(t_ns: Ints, count: int) -> Bools:
    """A frame that is only a little out of order is kept, since adapters stamp some so."""
    steps = np.diff(t_ns, prepend=t_ns[0], append=t_ns[-1])
    jumps = (steps < -MAX_STEP_BACK_NS) | (steps > MAX_SILENCE_NS)
    beside_a_jump: Bools = jumps[:-1] | jumps[1:]
    return beside_a_jump & wild_times(t_ns, count, MAX_SILENCE_NS) if jumps.any() else beside_a_jump


def without_stray_buses(path: Path, frames: Frames, relevant: Bools) -> Frames:
    """Leave out a frame whose bus name was garbled.

    That is a `relevant` frame that is alone on its bus, while its ID comes often on another.
    """
    stray = np.zeros(len(frames), bool)
    for channel in np.flatnonzero(np.bincount(frames.channels[relevant]) == 1):
        at = (relevant & (frames.channels == channel)).argmax()
        stray[at] = np.count_nonzero(frames.ids == frames.ids[at]) >= MIN_SOUND_ROWS
    return _without(path, frames, stray, "that are alone on their bus") if stray.any() else frames


def _without(path: Path, frames: Frames, stray: Bools, cause: str) -> Frames:
    lines = frames.lines[stray]
    warn_once(
        path, f"{path}: {len(lines)} frames {cause} are left out, the first on line {lines[0]}."
    )
    return frames[np.flatnonzero(~stray)]
