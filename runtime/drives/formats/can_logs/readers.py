"""CAN logs of any format, as one link's packets."""

import dataclasses
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import ERROR_FLAG, Packets
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.drive_toml import LogFile, suffix_of
from limphome.runtime.drives.formats.can_logs.asc import read_asc
from limphome.runtime.drives.formats.can_logs.blf_trc import read_blf, read_trc
from limphome.runtime.drives.formats.can_logs.candump import read_candump
from limphome.runtime.drives.formats.can_logs.csv import open_frames, read_sheet
from limphome.runtime.drives.formats.can_logs.frames import Frames, Reader, among
from limphome.runtime.drives.formats.can_logs.mf4 import read_mf4
from limphome.runtime.drives.formats.can_logs.strays import without_stray_buses, without_stray_times
from limphome.runtime.drives.formats.reading import TimeOrder
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.rig.spec import CanLink

log = logging.getLogger(__name__)

READERS: dict[str, Reader] = {
    ".log": read_candump,
    ".txt": read_candump,
    ".asc": read_asc,
    ".blf": read_blf,
    ".trc": read_trc,
    ".mf4": read_mf4,
}


def reader_for(path: Path) -> Reader | None:
    """Return None for a file that holds no raw frames."""
    return (
        read_sheet
        if suffix_of(path) in (".csv", ".tsv") and open_frames(path)
        else READERS.get(suffix_of(path))
    )


def _reader_with_keys(file: LogFile) -> Reader:
    """Return the file's reader, set up by its keys in drive.toml.

    A key that would have no effect is refused.
    """
    reader = reader_for(file.path) or read_candump
    if reader is read_sheet:
        file.allow_keys("a table of CAN frames", "time", "time_unit")
        return partial(read_sheet, time=file.time, time_unit=file.time_unit)
    file.allow_keys("a CAN log")
    return reader


def read_can_logs(
    files: Sequence[LogFile], link: CanLink, messages: Collection[Message], all_frames: bool
) -> Iterator[Packets]:
    """Yield the frames of logs that continue one another, a piece at a time.

    Unless `all_frames`, those of other messages may be left out.
    """
    readers = [_reader_with_keys(file) for file in files]
    time_order = TimeOrder()
    for file, reader in zip(files, readers, strict=True):
        channels = _Channels(file.path, link, messages)
        selected = map(channels.select, reader(file.path, None if all_frames else messages))
        for frames in without_stray_times(file.path, filter(len, selected)):
            t_ns = time_order.check(frames.t_ns + file.offset_ns, file.path, frames.lines)
            yield dataclasses.replace(frames, t_ns=t_ns).packets()
        channels.finish()


class _Channels:
    """Picks one bus from a log.

    The same ID may mean something else on another, so none is guessed.
    """

    def __init__(self, path: Path, link: CanLink, messages: Collection[Message]) -> None:
        self._path = path
        self._link = link
        self._messages = messages
        self._seen: set[str] = set()

    def _is_chosen(self, channel: str) -> bool:
        return self._link.log_channel in (None, channel, re.sub(r"^\D*", "", channel))

    def select(self, frames: Frames) -> Frames:
        if not self._seen.issuperset(frames.names):
            if self._link.log_channel is None and len(self._seen.union(frames.names)) > 1:
                frames = without_stray_buses(self._path, frames, among(frames.ids, self._messages))
            counts = np.bincount(frames.channels[among(frames.ids, self._messages)])
            self._seen.update(frames.names[at] for at in np.flatnonzero(counts).tolist())
        chosen = sorted(filter(self._is_chosen, self._seen))
        if len(chosen) > 1:
            raise InputError(
                f"{self._path} holds frames from several buses ({', '.join(chosen)}). "
                f"Name one with links.{self._link.name}.log_channel in the rig."
            )
        if chosen or self._link.log_channel:
            kept = np.array([name in chosen for name in frames.names], bool)
            return frames if kept.all() else frames[np.flatnonzero(kept[frames.channels])]
        # Drop the error frames, since the link's bus is not known yet.
        return frames[np.flatnonzero(frames.ids & ERROR_FLAG == 0)]

    def finish(self) -> None:
        if self._messages and not self._seen:
            log.warning(
                "%s has none of the frames of link %s. `limphome inspect` on it lists its own.",
                self._path,
                self._link.name,
            )
        if self._link.log_channel and self._seen and not any(map(self._is_chosen, self._seen)):
            hint = suggest(self._link.log_channel, sorted(self._seen))
            raise InputError(
                f"{self._path} has none of the rig's frames on bus {self._link.log_channel!r}. "
                f"{hint}"
            )
