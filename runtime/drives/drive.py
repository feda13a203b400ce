"""Drives: a folder with a recording or with other people's logs, read through the core."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import OMITTED_FLAG, Block
from limphome.runtime.common.files import printable
from limphome.runtime.common.ticks import ticks_between
from limphome.runtime.common.types import SECOND, Doubles, Ints, PathLike, to_ns
from limphome.runtime.core.faults import Fault
from limphome.runtime.core.pipeline import Core, Step
from limphome.runtime.drives.as_run import lost_ns_of
from limphome.runtime.drives.drive_toml import (
    CONFIG_FILE,
    EPOCH,
    TRUTH_KEY,
    file_named,
    read_config,
)
from limphome.runtime.drives.label_edits import EDITS_FILE
from limphome.runtime.drives.label_times import check_label_times
from limphome.runtime.drives.labels import LABELS_FILE, Labels, read_labels
from limphome.runtime.drives.truth import TruthTable, read_truth, truth_files
from limphome.runtime.errors import InputError
from limphome.runtime.recording.reader import RecordedSpan, Recording
from limphome.runtime.recording.storage import segments_in
from limphome.runtime.rig.spec import PushLink, Rig
from limphome.runtime.rig.targets import ClassTarget, NumberTarget, TensorTarget
from limphome.runtime.subsets import MAX_SENSORS_FOR_ALL_SUBSETS

log = logging.getLogger(__name__)

BLOCK_NS = 120 * SECOND
BLOCK_VALUES = 8_000_000


def block_ns(rig: Rig) -> int:
    """Return how much time to read at once, which for a camera or a large tensor is little."""
    inputs = sum(sensor.width * sensor.rate_hz for sensor in rig.sensors)
    # An audit holds each tensor for many subsets at once.
    subsets = 2 ** min(len(rig.sensors), MAX_SENSORS_FOR_ALL_SUBSETS)
    tensors = sum(target.size for target in rig.targets_of(TensorTarget)) * subsets * rig.tick_hz
    return min(BLOCK_NS, to_ns(BLOCK_VALUES / (inputs + tensors)))


class Drive:
    """A drive as one rig sees it. Nothing large is held between readings."""

    def __init__(self, folder: PathLike, rig: Rig) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            lack = (
                "it is a file, and a drive is a folder"
                if self.folder.exists()
                else "there is no such folder"
            )
            raise InputError(f"{self.folder} is not a drive: {lack}.")
        self.rig = rig
        self.config = read_config(self.folder, rig)
        self.recording = Recording(self.folder) if segments_in(self.folder) else None
        if self.recording and self.config.files.keys() - {TRUTH_KEY}:
            raise InputError(
                f"{self.folder} holds a recording, which cannot be mixed with the [files] of its "
                f"{CONFIG_FILE}. Remove that table, or move those files to a drive of their own."
            )

    def rig_that_ran(self) -> Rig:
        """Return the rig that made this recording if the model fits it, or else the given one.

        Where drive.toml says that the given rig corrects a mistake on the wire, that one's links
        stay.
        """
        recording = self.recording
        if not (recording and recording.header.model) or self.rig.model_difference(recording.rig):
            return self.rig
        if self.config.decode_with != "rig":
            return recording.rig
        links = {name: self.rig.links.get(name, link) for name, link in recording.rig.links.items()}
        for feed in recording.rig.feeds:
            if feed.link not in self.rig.links or not set(feed.signals) <= set(
                links[feed.link].signals
            ):
                return self.rig
        return dataclasses.replace(recording.rig, links=links)

    def decoding_rig(self) -> Rig:
        """Return the rig to decode with.

        If the rig has moved a signal since the recording, only the user knows which layout is
        right, so drive.toml must say.
        """
        if self.recording is None or self.config.decode_with == "rig":
            return self.rig
        links = dict(self.rig.links)
        for name, then in self.recording.rig.links.items():
            used = self.rig.signals_on(name)
            moved = [
                signal
                for signal in used
                if signal in then.signals and then.place_of(signal) != links[name].place_of(signal)
            ]
            if moved and (self.config.decode_with is None or not set(used) <= set(then.signals)):
                raise InputError(
                    f"{self.folder} was recorded with another layout of {moved[0]} on link {name} "
                    "than the rig has. "
                    'In its drive.toml, set decode_with = "rig" if the rig corrects a mistake, '
                    'or "recording" if the wire has changed and the signals have kept their names.'
                )
            if moved:
                links[name] = then
        return dataclasses.replace(self.rig, links=links)

    @property
    def name(self) -> str:
        return printable(self.folder.resolve().name)

    @cached_property
    def labels(self) -> Labels:
        targets = self.rig.targets_of(ClassTarget)
        return read_labels(self.folder, self.config.labels, targets, self.zero)

    @cached_property
    def truth_table(self) -> TruthTable:
        if not self.rig.targets_of(NumberTarget):
            return TruthTable({})
        return read_truth(self.folder, self.config, self.rig, to_ns(self.zero.timestamp()))

    def truth_at(self, ticks_ns: Ints, references: Mapping[str, Doubles]) -> dict[str, Doubles]:
        """Return the truth of each target that can have one, by its name."""
        sources: dict[str, Labels | TruthTable] = {
            ClassTarget.kind: self.labels,
            NumberTarget.kind: self.truth_table,
        }
        return {
            target.name: sources[target.kind].at(target.name, ticks_ns, references.get(target.name))
            for target in self.rig.targets
            if target.has_truth
        }

    @property
    def zero(self) -> datetime:
        """The date of time 0: for a recording, what the device's wall clock showed at its start."""
        return datetime.fromisoformat(self.recording.header.started) if self.recording else EPOCH

    @property
    def named_group(self) -> str | None:
        """The group, unless all that is known is the folder."""
        if self.config.group or not self.recording:
            return self.config.group
        header = self.recording.header
        return header.group or f"{header.device} {header.started[:10]}"

    def files(self) -> list[Path]:
        """Return every file that reading this drive opens."""
        found = [file_named(self.folder, name) for name in (CONFIG_FILE, LABELS_FILE, EDITS_FILE)]
        if self.rig.targets_of(NumberTarget):
            found += [file.path for file in truth_files(self.folder, self.config)]
        if self.recording:
            found += segments_in(self.folder)
        else:
            from limphome.runtime.drives.sources import SourceFinder

            for source in SourceFinder(
                self.folder, self.rig, self.config, all_frames=False
            ).sources():
                for path in source.files:
                    found += path.iterdir() if path.is_dir() else [path]  # a bag may be a folder
        return [path for path in found if path and path.is_file()]

    def read(self, *, all_frames: bool = False) -> tuple[int, Iterator[Block]]:
        """Return the time at which the drive starts, and its blocks."""
        if self.recording:
            return 0, (block for block, _ in self._spans(self.recording, gap_ticks=False))
        from limphome.runtime.drives.logs import Logs

        if self.config.decode_with:
            log.warning("%s holds no recording, so its decode_with does nothing.", self.folder)
        logs = Logs(self.folder, self.rig, self.config, all_frames=all_frames)
        return logs.start_ns, logs.blocks(block_ns(self.rig))

    def read_with_records(self) -> tuple[int, Iterator[tuple[Block, RecordedSpan | None]]]:
        """As `read`, with what a run recorded beside each block.

        A gap keeps the ticks that were recorded in it.
        """
        if self.recording:
            return 0, self._spans(self.recording, gap_ticks=True)
        start_ns, blocks = self.read()
        return start_ns, ((block, None) for block in blocks)

    def _spans(
        self, recording: Recording, *, gap_ticks: bool
    ) -> Iterator[tuple[Block, RecordedSpan]]:
        for sensor in self.rig.sensors:
            if type(recording.rig.links.get(sensor.link)) is not type(self.rig.links[sensor.link]):
                log.warning(
                    "%s has no link %s, so %s is absent throughout.",
                    self.folder,
                    sensor.link,
                    sensor.name,
                )
        whole_links = {
            name for name, link in recording.rig.links.items() if isinstance(link, PushLink)
        }
        for block, span in recording.spans(block_ns(self.rig)):
            for link in whole_links & block.packets.keys():
                if (block.packets[link].ids & OMITTED_FLAG).any():
                    whole_links.remove(link)
                    log.warning(
                        "%s lacks some arrays of link %s. There, its sensor is left out as "
                        "`unrecorded`.",
                        self.folder,
                        link,
                    )
            if gap_ticks or not block.gap:
                block.ticks_ns = self._ticks_in(span, recording.rig.tick_hz)
            yield block, span

    def _ticks_in(self, span: RecordedSpan, recorded_tick_hz: float) -> Ints:
        if self.rig.tick_hz == recorded_tick_hz:
            return np.array([tick.t_ns for tick in span.ticks if tick.tick is not None], np.int64)
        return ticks_between(span.since_ns + lost_ns_of(span), span.until_ns, 0, self.rig.tick_hz)

    def core(self, start_ns: int, faults: Sequence[Fault] = ()) -> Core:
        """Return a core for this drive's blocks."""
        return Core(self.decoding_rig(), start_ns, faults)

    def steps(self, faults: Sequence[Fault] = ()) -> tuple[int, Iterator[Step]]:
        """Return the time at which the drive starts, and what the core makes of each block."""
        start_ns, blocks = self.read()
        return start_ns, map(self.core(start_ns, faults).step, blocks)

    def labelled(
        self, start_ns: int, steps: Iterable[Step]
    ) -> Iterator[tuple[Step, dict[str, Doubles]]]:
        """Yield each of the drive's steps with the truth at its ticks."""
        end_ns = start_ns
        for step in steps:
            end_ns = step.block.until_ns
            yield step, self.truth_at(step.block.ticks_ns, step.references)
        self.check_label_times(start_ns, end_ns)

    def check_label_times(self, start_ns: int, end_ns: int) -> None:
        """Refuse labels or truth on another clock than the drive, which ran over this time."""
        self.truth_table.check_times((start_ns, end_ns))
        if self.labels.listed_ns:
            zero = self.zero if self.recording else None
            check_label_times(self.folder, self.labels.listed_ns, (start_ns, end_ns), zero)


def distinct_folders(folders: Iterable[PathLike]) -> list[Path]:
    """Return each folder once, however often it is listed."""
    listed = [folders] if isinstance(folders, str | Path) else folders
    return list({Path(folder).resolve(): Path(folder) for folder in listed}.values())


def open_drives(folders: Iterable[PathLike], rig: Rig) -> list[Drive]:
    return [Drive(folder, rig) for folder in distinct_folders(folders)]
