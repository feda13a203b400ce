"""The audit's pass over one drive, in which every part sees the same ticks and answers.

Its result follows from that drive's content alone, so it can be made anywhere, and kept.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from limphome.calibration.auditing.collect.answers import DRIVEN, Column, SubsetScorer
from limphome.calibration.auditing.collect.drift import DriftCounts, DriftWatch
from limphome.calibration.auditing.collect.outages import DriveOutage, OutageWatch, Unnoticed
from limphome.calibration.auditing.collect.recorded_answers import (
    Basis,
    RecordedAnswers,
    with_recorded_regimes,
)
from limphome.calibration.auditing.collect.regimes import Regimes, regimes_at, tags_of
from limphome.calibration.auditing.collect.seen_drives import SeenCollector, SeenResult
from limphome.calibration.auditing.collect.sums import Conditions, DriveSums, Ledger
from limphome.calibration.auditing.collect.sweep_sample import ClipSample, ClipSampler
from limphome.calibration.auditing.collect.tick_timing import TimingWatch
from limphome.calibration.auditing.collect.timeline import Timeline, TimelineWatch
from limphome.calibration.metrics import Answers
from limphome.runtime.blocks import Block
from limphome.runtime.common.types import SECOND
from limphome.runtime.core.faults import Fault, parse_faults
from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.as_run import RunReplay, lost_ns_of
from limphome.runtime.drives.drive import Drive
from limphome.runtime.errors import InputError
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.offline.replay import with_recorded_rig
from limphome.runtime.recording.reader import RecordedSpan
from limphome.runtime.rig.parse import stored_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import subsets_of

if TYPE_CHECKING:
    from limphome.calibration.auditing.collect.tick_rows import TickRows


@dataclass(frozen=True)
class DriveResult:
    length_ns: int
    lost_s: float  # of which the recording has nothing at all
    accuracy_floor: float
    cells: DriveSums
    regimes: list[tuple[str, str]]  # by their numbers in the cells
    clips: ClipSample
    drift: DriftCounts
    timing: TimingWatch
    outages: list[DriveOutage]
    unnoticed: list[Unnoticed]
    timeline: Timeline
    seen: SeenResult


@dataclass(frozen=True)
class ReadOptions:
    """How drives are read: with the user's rig, or else with the bundle's or the one that ran."""

    rig_files: Mapping[str, bytes] | None
    faults: list[str]

    def open(self, backend: Backend, folder: Path) -> tuple[Drive, list[Fault]]:
        bundle = backend.bundle
        rig = stored_rig(self.rig_files, "the rig") if self.rig_files else bundle.rig
        drive = Drive(folder, rig) if self.rig_files else with_recorded_rig(Drive(folder, rig))
        return drive, list(parse_faults(self.faults, rig, bundle.profiles))


@dataclass(frozen=True)
class CountSubsets:
    read_options: ReadOptions

    def __call__(
        self, backends: list[Backend], drive: Path, progress: Callable[[int], object]
    ) -> dict[int, int]:
        opened, faults = self.read_options.open(backends[0], drive)
        ticks = Counter[int]()
        _, steps = opened.steps(faults)
        for step in steps:
            ticks.update(subsets_of(step.present).tolist())
        return dict(ticks)


@dataclass(frozen=True)
class AuditDrive:
    read_options: ReadOptions
    subsets: list[int]
    sweep_windows: int
    rows: Path | None  # a folder for the rows of each tick

    def __call__(
        self, backends: list[Backend], drive: Path, progress: Callable[[int], object]
    ) -> DriveResult:
        opened, faults = self.read_options.open(backends[0], drive)
        ours, *theirs = (SubsetScorer(backend, self.subsets) for backend in backends)
        rig = opened.rig
        start_ns, parts = _parts_of(opened, faults)
        ledger = Ledger(rig)
        regimes = Regimes()
        clips = ClipSampler(rig, self.sweep_windows)
        timeline = TimelineWatch(rig)
        timing = TimingWatch()
        outages = OutageWatch(opened, start_ns, faults)
        drift = DriftWatch(rig, ours.bundle.profiles)
        seen_collector = SeenCollector([backend.bundle for backend in backends])
        recorded = RecordedAnswers(opened, ours, faults) if opened.recording else None
        rows = self._tick_rows(rig, drive)
        tags = tags_of(opened)
        tick_count = 0
        lost_ns = 0
        for part, other in zip(parts, _their_steps(ours, theirs, opened, faults), strict=False):
            replayed = part.replayed
            step = part.as_run
            elapsed_ns = step.block.ticks_ns - start_ns
            truth = opened.labels.at(step.block.ticks_ns, step.reference)
            answers = ours.columns(replayed.present, replayed.windows, truth, rig.accuracy_floor)
            basis = np.full(len(truth), Basis.REDONE)
            if recorded and part.span:
                answers, basis = recorded.fill_in(answers, replayed, step, part.span)
                timing.add(part.span)
                lost_ns += lost_ns_of(part.span)
            if theirs:
                answers |= _compared(theirs[0], answers, replayed, other or replayed)
            injected = outages.add(step, part.faultless, answers, truth)
            clips.add(elapsed_ns, replayed, truth)
            seen_collector.add(part.faultless)  # a fault would hide the marks
            if len(truth):
                found = regimes_at(opened, tags, step)
                numbers = regimes.numbered(found, len(truth))
                present = subsets_of(step.present)
                ticks = Conditions(
                    elapsed_ns, numbers, present, injected, basis, subsets_of(replayed.present)
                )
                ledger.add(ticks, answers, truth)
                timeline.add(
                    elapsed_ns, step.present, basis != Basis.UNSCORED, answers[DRIVEN], truth
                )
                drift.add(replayed)
                if rows:
                    rows.add(step, answers[DRIVEN], truth, found, ticks)
            tick_count += len(truth)
            progress(len(truth))
        if not tick_count:
            lack = "has no tick that was recorded" if lost_ns else "is too short to hold a tick"
            raise InputError(f"{drive} {lack}.")
        opened.check_label_times(start_ns, outages.end_ns)
        return DriveResult(
            outages.end_ns - start_ns,
            lost_ns / SECOND,
            rig.accuracy_floor,
            ledger.cells(),
            regimes.names,
            clips.sample(),
            drift.counts,
            timing,
            outages.outages(),
            list(outages.costs.values()),
            timeline.timeline(),
            seen_collector.seen(),
        )

    def _tick_rows(self, rig: Rig, drive: Path) -> "TickRows | None":
        if self.rows is None:
            return None
        from limphome.calibration.auditing.collect.tick_rows import TickRows

        return TickRows(rig, self.rows, drive)


@dataclass(frozen=True)
class _Part:
    """One block of a drive, in the three ways that the audit looks at it."""

    replayed: Step  # with the audit's faults
    as_run: Step  # the same, with the run's own states where the recording lacks a sensor's data
    faultless: Step  # as run, and without the audit's faults
    span: RecordedSpan | None  # of a recording


def _parts_of(drive: Drive, faults: Sequence[Fault]) -> tuple[int, Iterator[_Part]]:
    """Return the time at which the drive starts, and its parts."""
    start_ns, blocks = drive.read_with_records()
    faulty_run = RunReplay(drive.core(start_ns, faults), drive.rig, drive.recording)
    faultless_run = RunReplay(drive.core(start_ns), drive.rig, drive.recording)

    def part_of(block: Block, span: RecordedSpan | None) -> _Part:
        replayed, as_run = faulty_run.step(block, span)
        if block.gap and span and drive.recording:
            as_run = with_recorded_regimes(as_run, span, drive.rig, drive.recording.rig)
        faultless = faultless_run.step(block, span)[1] if faults else as_run
        return _Part(replayed, as_run, faultless, span)

    return start_ns, itertools.starmap(part_of, blocks)


def _their_steps(
    ours: SubsetScorer, theirs: list[SubsetScorer], drive: Drive, faults: list[Fault]
) -> Iterator[Step | None]:
    """The other bundle reads the drive for itself only if its windows differ."""
    if theirs and ours.bundle.rig.model_difference(rig := theirs[0].bundle.rig):
        parts = _parts_of(Drive(drive.folder, rig), faults)[1]
        return itertools.chain((part.replayed for part in parts), itertools.repeat(None))
    return itertools.repeat(None)


def _compared(
    theirs: SubsetScorer, answers: dict[Column, Answers], step: Step, other: Step
) -> dict[Column, Answers]:
    if not np.array_equal(step.block.ticks_ns, other.block.ticks_ns):
        raise InputError(f"{theirs.bundle.folder} cannot be compared: its rig gives other ticks.")
    found: dict[Column, Answers] = {}
    for subset, their in theirs.of_subsets(other.present, other.windows)[1].items():
        our = answers["subset", subset]
        found["ours", subset] = our.only(their.answered)
        found["theirs", subset] = their.only(our.answered)
    return found
