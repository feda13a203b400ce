"""Drives: a folder with a recording or with other people's logs, read through the core."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

from limphome.runtime.blocks import OMITTED_FLAG, Block
from limphome.runtime.core import Core, Step
from limphome.runtime.drives.labels import Labels, class_of, read_labels
from limphome.runtime.drives.notes import EPOCH, NOTES_FILE, read_notes
from limphome.runtime.errors import InputError
from limphome.runtime.faults import Fault
from limphome.runtime.recording.reader import Recording, Stretch
from limphome.runtime.recording.storage import segments_in
from limphome.runtime.rig import UNLABELLED, PushLink, Rig
from limphome.runtime.ticks import ticks_between
from limphome.runtime.units import SECOND, Ints, PathLike, to_ns

log = logging.getLogger(__name__)

BLOCK_NS = 120 * SECOND
BLOCK_VALUES = 8_000_000

Watch = Callable[[Stretch], None]  # is shown each part of a recording as it is read


def block_ns(rig: Rig) -> int:
    """Return how much time to read at once, which for a camera is little."""
    return min(BLOCK_NS, to_ns(BLOCK_VALUES / sum(sensor.width * sensor.rate_hz for sensor in rig.sensors)))


class _Data(Protocol):
    start_ns: int

    def blocks(self, span_ns: int) -> Iterator[Block]: ...


class _Recorded:
    start_ns = 0

    def __init__(self, folder: Path, recording: Recording, rig: Rig, watch: Watch | None) -> None:
        self._recording = recording
        self._rig = rig
        self._folder, self._watch = folder, watch
        for sensor in rig.sensors:
            if type(recording.rig.links.get(sensor.link)) is not type(rig.links[sensor.link]):
                log.warning("%s has no link %s, so %s is absent throughout.", folder, sensor.link, sensor.name)

    def blocks(self, span_ns: int) -> Iterator[Block]:
        after_ns, tick_hz = 0, self._rig.tick_hz
        pushed = {name for name, link in self._recording.rig.links.items() if isinstance(link, PushLink)}
        for block, stretch in self._recording.stretches(span_ns):
            if self._watch:
                self._watch(stretch)
            for link in [
                name for name in pushed & set(block.packets) if (block.packets[name].ids & OMITTED_FLAG).any()
            ]:
                log.warning(
                    "%s lacks some arrays of link %s. There, its sensor is left out as `unrecorded`.",
                    self._folder,
                    link,
                )
                pushed.remove(link)
            if tick_hz != self._recording.rig.tick_hz and not block.gap:
                block = dataclasses.replace(block, ticks_ns=ticks_between(after_ns, block.until_ns, 0, tick_hz))
            after_ns = block.until_ns
            yield block


class Drive:
    """A drive as one rig sees it. Nothing large is held between readings."""

    def __init__(self, folder: PathLike, rig: Rig) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            lack = "it is a file, and a drive is a folder" if self.folder.exists() else "there is no such folder"
            raise InputError(f"{self.folder} is not a drive: {lack}.")
        self.rig = rig
        self.notes = read_notes(self.folder, rig)
        self.recording = Recording(self.folder) if segments_in(self.folder) else None

    def _decoding_rig(self) -> Rig:
        """If the rig has moved a signal since the recording, only the user knows which layout is right."""
        if self.recording is None or self.notes.decode_with == "rig":
            return self.rig
        links = dict(self.rig.links)
        for name, then in self.recording.rig.links.items():
            used = self.rig.signals_on(name)
            moved = [
                each for each in used if each in then.signals and then.place_of(each) != links[name].place_of(each)
            ]
            if moved and (self.notes.decode_with is None or not set(used) <= set(then.signals)):
                raise InputError(
                    f"{self.folder} was recorded with another layout of {moved[0]} on link {name} than the rig has. "
                    'In its drive.toml, set decode_with = "rig" if the rig corrects a mistake, '
                    'or "recording" if the wire has changed and the signals have kept their names.'
                )
            if moved:
                links[name] = then
        return dataclasses.replace(self.rig, links=links)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def labels(self) -> Labels:
        name, classes = self.notes.label, self.rig.classes
        otherwise = UNLABELLED if name is None else class_of(name, classes, f"{self.folder / NOTES_FILE}: label")
        return read_labels(self.folder, otherwise, classes, self.zero)

    @property
    def zero(self) -> datetime:
        """The date of time 0: for a recording, what the device's wall clock showed at its start."""
        return datetime.fromisoformat(self.recording.header.started) if self.recording else EPOCH

    @property
    def named_group(self) -> str | None:
        """The group, unless all that is known is the folder."""
        if self.notes.group or not self.recording:
            return self.notes.group
        header = self.recording.header
        return header.group or f"{header.device} {header.started[:10]}"

    def read(self, *, all_frames: bool = False, watch: Watch | None = None) -> tuple[int, Iterator[Block]]:
        """Return the time at which the drive starts, and its blocks."""
        data: _Data
        if self.recording:
            data = _Recorded(self.folder, self.recording, self.rig, watch)
        else:
            from limphome.runtime.drives.logs import Logs

            data = Logs(self.folder, self.rig, self.notes, all_frames=all_frames)
        return data.start_ns, data.blocks(block_ns(self.rig))

    def steps(self, faults: Sequence[Fault] = (), watch: Watch | None = None) -> tuple[int, Iterator[Step]]:
        """Return the time at which the drive starts, and what the core makes of each block."""
        start_ns, blocks = self.read(watch=watch)
        return start_ns, map(Core(self._decoding_rig(), start_ns, faults).step, blocks)

    def labelled(self, start_ns: int, steps: Iterable[Step]) -> Iterator[tuple[Step, Ints]]:
        """Yield each of the drive's steps with the labels of its ticks."""
        labels, end_ns = self.labels, start_ns
        for step in steps:
            end_ns = step.block.until_ns
            yield step, labels.at(step.block.ticks_ns, step.reference)
        if labels.listed_ns and (labels.listed_ns[0] > end_ns or labels.listed_ns[1] <= start_ns):
            listed, driven = (
                f"{a / SECOND:.1f} to {b / SECOND:.1f} s" for a, b in (labels.listed_ns, (start_ns, end_ns))
            )
            raise InputError(
                f"{self.folder}: the labels run from {listed}, and the drive from {driven}. "
                "Labels must be on the drive's own clock"
                + (f", which was 0 at {self.zero:%Y-%m-%d %H:%M:%S%z}." if self.recording else ".")
            )


def distinct_folders(folders: Iterable[PathLike]) -> list[Path]:
    """Return each folder once, however often it is listed."""
    listed = [folders] if isinstance(folders, str | Path) else folders
    return list({Path(each).resolve(): Path(each) for each in listed}.values())


def open_drives(folders: Iterable[PathLike], rig: Rig) -> list[Drive]:
    return [Drive(folder, rig) for folder in distinct_folders(folders)]


def groups_of(drives: Sequence[Drive]) -> list[str]:
    """Return each drive's group. Folders of the same name are told apart by their parents."""
    folders = [drive.folder.resolve() for drive in drives]
    namesakes = Counter(_group_key(folder.name) for folder in folders)
    spellings: dict[str, str] = {}
    groups = []
    for drive, folder in zip(drives, folders, strict=True):
        unique = namesakes[_group_key(folder.name)] == 1
        group = drive.named_group or (folder.name if unique else f"{folder.parent.name}/{folder.name}")
        groups.append(spellings.setdefault(_group_key(group), group))
    return groups


def shares_group(group: str, known: Iterable[str]) -> bool:
    """Tell whether a group is among some that were named at another time, perhaps with a parent."""
    key = _group_key(group)
    return any(key.endswith(other) or other.endswith(key) for other in map(_group_key, known))


def _group_key(group: str) -> str:
    """Two spellings of one group must not land on both sides of a split."""
    return "/" + " ".join(group.casefold().split())
