"""Lines that were garbled and still read as frames, but with a time or a bus that gives them away."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from limphome.runtime.drives.can_logs.frames import Frames
from limphome.runtime.drives.text import MAX_SILENCE_NS, MAX_STEP_BACK_NS, warn_once
from limphome.runtime.units import Bools, Ints

MIN_FRAMES_PER_STRAY = 10  # where there are more strays than that, they are the log's habit


def without_stray_times(path: Path, pieces: Iterable[Frames]) -> Iterator[Frames]:
    """Leave out each frame whose time is far from those on both sides of it. No piece may be empty."""
    before_ns = None
    frame_count = 0
    stray_count = 0
    for frames, following in itertools.pairwise(itertools.chain(pieces, [None])):
        assert frames is not None
        stray = _stray_times(frames.t_ns, before_ns, int(following.t_ns[0]) if following else None)
        frame_count += len(frames)
        stray_count += int(np.count_nonzero(stray))
        if stray.any() and stray_count * MIN_FRAMES_PER_STRAY <= frame_count:
            frames = _without(path, frames, stray, "whose time is far from that of their neighbours")
        if len(frames):
            before_ns = int(frames.t_ns[-1])
            yield frames


def _stray_times(t_ns: Ints, before_ns: int | None, after_ns: int | None) -> Bools:
    """`before_ns` and `after_ns` are the times on either side of these, or None at an end of the log."""
    before = t_ns[0] if before_ns is None else before_ns
    after = t_ns[-1] if after_ns is None else after_ns
    times = np.concatenate(([before], t_ns, [after]))
    ends = [1] * (before_ns is None) + [len(t_ns)] * (after_ns is None)  # the places in `times` with one neighbour
    stray = np.zeros(len(times), bool)
    for jump in np.flatnonzero(_is_jump(np.diff(times))).tolist():
        sides = [at for at in (jump, jump + 1) if 1 <= at <= len(t_ns)]
        suspects = [at for at in sides if _stands_apart(times[at - 1 : at + 2])] or [at for at in sides if at in ends]
        if not stray[jump]:  # else that frame explains this jump too
            stray[suspects[:1]] = True
    return stray[1:-1]


def _stands_apart(around_ns: Ints) -> bool:
    """Tell whether the second of three times is far from the others, which could follow one another."""
    steps_ns = np.diff(around_ns)
    return bool(np.abs(steps_ns).min() > MAX_STEP_BACK_NS and not _is_jump(steps_ns.sum()))


def _is_jump(steps_ns: Ints) -> Bools:
    return (steps_ns < -MAX_STEP_BACK_NS) | (steps_ns > MAX_SILENCE_NS)


def without_stray_buses(path: Path, frames: Frames, relevant: Bools) -> Frames:
    """Leave out a `relevant` frame that is the only one on its bus, while its ID comes often on another."""
    stray = np.zeros(len(frames), bool)
    for channel in np.flatnonzero(np.bincount(frames.channels[relevant]) == 1):
        at = (relevant & (frames.channels == channel)).argmax()
        stray[at] = np.count_nonzero(frames.ids == frames.ids[at]) >= MIN_FRAMES_PER_STRAY
    return _without(path, frames, stray, "that are alone on their bus") if stray.any() else frames


def _without(path: Path, frames: Frames, stray: Bools, cause: str) -> Frames:
    lines = frames.lines[stray]
    warn_once(path, f"{path}: {len(lines)} frames {cause} are left out, the first on line {lines[0]}.")
    return frames[np.flatnonzero(~stray)]
