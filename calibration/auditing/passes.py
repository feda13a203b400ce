"""The audit's pass over one drive, in which every part sees the same ticks and answers.

Its result follows from that drive's content alone, so it can be made anywhere, and kept.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.calibration.auditing.answering import DRIVEN, Answerer, Column
from limphome.calibration.auditing.clips import ClipSample, ClipSampler
from limphome.calibration.auditing.drift import DriftCounts, DriftWatch
from limphome.calibration.auditing.kinship import Kin, Kinship
from limphome.calibration.auditing.ledger import Cells, Ledger
from limphome.calibration.auditing.outages import DriveOutage, OutageWatch, Unnoticed
from limphome.calibration.auditing.regimes import Regimes, regimes_at, tags_of
from limphome.calibration.auditing.timeline import Timeline, TimelineWatch
from limphome.calibration.auditing.timing import TimingWatch
from limphome.calibration.metrics import Answers
from limphome.runtime.backends.base import Backend
from limphome.runtime.core import Step
from limphome.runtime.drives import Drive
from limphome.runtime.errors import InputError
from limphome.runtime.faults import Fault, parse_faults
from limphome.runtime.replaying import as_driven
from limphome.runtime.rig_file import stored_rig
from limphome.runtime.subsets import subsets_of


@dataclass(frozen=True)
class Pass:
    length_ns: int
    gaps_s: float
    accuracy_floor: float
    cells: Cells
    regimes: list[tuple[str, str]]  # by their numbers in the cells
    clips: ClipSample
    drift: DriftCounts
    timing: TimingWatch
    outages: list[DriveOutage]
    unnoticed: list[Unnoticed]
    timeline: Timeline
    kin: Kin


@dataclass(frozen=True)
class Reading:
    """How drives are read: with a rig that the user gave, or else the bundle's or the one that ran."""

    rig_files: Mapping[str, bytes] | None
    faults: list[str]

    def open(self, backend: Backend, folder: Path) -> tuple[Drive, list[Fault]]:
        bundle = backend.bundle
        rig = stored_rig(self.rig_files, "the rig") if self.rig_files else bundle.rig
        drive = Drive(folder, rig) if self.rig_files else as_driven(Drive(folder, rig))
        return drive, list(parse_faults(self.faults, rig, bundle.profiles))


@dataclass(frozen=True)
class CountSubsets:
    reading: Reading

    def __call__(self, backends: list[Backend], drive: Path, progress: Callable[[int], object]) -> dict[int, int]:
        opened, faults = self.reading.open(backends[0], drive)
        return dict(Counter(each for step in opened.steps(faults)[1] for each in subsets_of(step.present).tolist()))


@dataclass(frozen=True)
class MakePass:
    reading: Reading
    subsets: list[int]
    sweep_windows: int
    rows: Path | None  # a folder for the rows of each tick

    def __call__(self, backends: list[Backend], drive: Path, progress: Callable[[int], object]) -> Pass:
        opened, faults = self.reading.open(backends[0], drive)
        ours, *theirs = (Answerer(backend, self.subsets) for backend in backends)
        rig, timing, regimes = opened.rig, TimingWatch(), Regimes()
        start_ns, steps = opened.steps(faults, timing.add)
        ledger, clips, timeline = Ledger(rig), ClipSampler(rig, self.sweep_windows), TimelineWatch(rig)
        outages, drift = OutageWatch(opened, start_ns, faults), DriftWatch(rig, ours.bundle.profiles)
        kinship, ticks, rows = Kinship([backend.bundle for backend in backends]), 0, None
        if self.rows:
            from limphome.calibration.auditing.tick_rows import TickRows

            rows = TickRows(rig, self.rows, drive)
        others, tags = _their_steps(ours, theirs, opened, faults), tags_of(opened)
        for (step, truth), other in zip(opened.labelled(start_ns, steps), others, strict=False):
            answers = ours.columns(step.present, step.windows, truth, rig.accuracy_floor)
            answers |= _compared(theirs[0], answers, step, other or step) if theirs else {}
            injected, elapsed_ns = outages.add(step, answers, truth), step.block.ticks_ns - start_ns
            clips.add(elapsed_ns, step, truth)
            kinship.add(step)
            if len(truth):
                found = regimes_at(opened, tags, step)
                ledger.add(
                    elapsed_ns, regimes.numbered(found, len(truth)), subsets_of(step.present), injected, answers, truth
                )
                timeline.add(elapsed_ns, step.present, answers[DRIVEN], truth)
                drift.add(step)
                if rows:
                    rows.add(step, answers[DRIVEN], truth, found, injected)
            ticks += len(truth)
            progress(len(truth))
        if not ticks:
            lack = "has no tick whose raw data was recorded" if opened.recording and opened.recording.gaps else ""
            raise InputError(f"{drive} {lack or 'is too short to hold a tick'}.")
        for step in opened.steps()[1] if faults else ():  # they may have hidden the marks
            kinship.add(step)
        return Pass(
            outages.end_ns - start_ns,
            sum(gap.end_s - gap.start_s for gap in opened.recording.gaps) if opened.recording else 0,
            rig.accuracy_floor,
            ledger.cells(),
            regimes.names,
            clips.sample(),
            drift.counts,
            timing,
            outages.outages(),
            list(outages.costs.values()),
            timeline.timeline(),
            kinship.kin(),
        )


def _their_steps(ours: Answerer, theirs: list[Answerer], drive: Drive, faults: list[Fault]) -> Iterator[Step | None]:
    """The other bundle reads the drive for itself only if its windows differ."""
    if theirs and ours.bundle.rig.model_difference(rig := theirs[0].bundle.rig):
        return itertools.chain(Drive(drive.folder, rig).steps(faults)[1], itertools.repeat(None))
    return itertools.repeat(None)


def _compared(theirs: Answerer, answers: dict[Column, Answers], step: Step, other: Step) -> dict[Column, Answers]:
    if not np.array_equal(step.block.ticks_ns, other.block.ticks_ns):
        raise InputError(f"{theirs.bundle.folder} cannot be compared: its rig gives other ticks.")
    found: dict[Column, Answers] = {}
    for subset, their in theirs.of_subsets(other.present, other.windows)[1].items():
        our = answers["subset", subset]
        found["ours", subset], found["theirs", subset] = our.only(their.answered), their.only(our.answered)
    return found
