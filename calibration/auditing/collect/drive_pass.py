"""The audit's pass over one drive, in which every part sees the same ticks and answers.

Its result follows from that drive's content alone, so it can be made anywhere, and kept.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from limphome.calibration.auditing.collect.answers import Inferred, SubsetScorer
from limphome.calibration.auditing.collect.drift import DriftCounts, DriftWatch
from limphome.calibration.auditing.collect.drive_facts import DriveFacts
from limphome.calibration.auditing.collect.outages import DriveOutage, OutageWatch
from limphome.calibration.auditing.collect.parts import Part, parts_of
from limphome.calibration.auditing.collect.regimes import Regimes, regimes_at, tags_of
from limphome.calibration.auditing.collect.seen_drives import SeenCollector, SeenResult
from limphome.calibration.auditing.collect.target_pass import TargetPass, TargetResult, Ticks
from limphome.calibration.auditing.collect.tick_timing import TimingWatch
from limphome.calibration.kinds.tensors import TensorScore
from limphome.runtime.common.types import SECOND, Doubles
from limphome.runtime.core.faults import Fault, parse_faults
from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.as_run import lost_ns_of
from limphome.runtime.drives.drive import Drive
from limphome.runtime.errors import InputError
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.offline.replay import with_recorded_rig
from limphome.runtime.rig.parse import stored_rig
from limphome.runtime.subsets import subsets_of

if TYPE_CHECKING:
    from limphome.calibration.auditing.collect.tick_rows import TickRows


@dataclass(frozen=True)
class DriveResult:
    facts: DriveFacts
    regimes: list[tuple[str, str]]  # by their numbers in the cells
    targets: dict[str, TargetResult]
    drift: DriftCounts
    timing: TimingWatch
    outages: list[DriveOutage]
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
    scores: Mapping[str, TensorScore]

    def __call__(
        self, backends: list[Backend], drive: Path, progress: Callable[[int], object]
    ) -> DriveResult:
        opened, faults = self.read_options.open(backends[0], drive)
        ours = SubsetScorer(backends[0], self.subsets, self.scores, opened.rig)
        theirs = [SubsetScorer(other, self.subsets, self.scores) for other in backends[1:]]
        answerers = [assessor.answerer for assessor in ours.assessors.values()]
        start_ns, parts = parts_of(opened, faults, answerers)
        targets = {
            name: TargetPass(opened, ours, assessor, faults, self.sweep_windows)
            for name, assessor in ours.assessors.items()
        }
        regimes = Regimes()
        timing = TimingWatch()
        outages = OutageWatch(opened, start_ns, faults)
        drift = DriftWatch(opened.rig, ours.bundle.profiles)
        seen_collector = SeenCollector([backend.bundle for backend in backends])
        rows = self._tick_rows(opened)
        tags = tags_of(opened)
        tick_count = 0
        lost_ns = 0
        for part, compared in _with_theirs(parts, ours, theirs, opened, faults):
            replayed = part.replayed
            step = part.as_run
            ticks_ns = step.block.ticks_ns
            if part.span:
                timing.add(part.span)
                lost_ns += lost_ns_of(part.span)
            seen_collector.add(part.faultless)  # a fault would hide the marks
            bands = regimes_at(opened, tags, step)
            ticks = Ticks(
                part,
                ticks_ns - start_ns,
                regimes.numbered(bands, len(ticks_ns)) if len(ticks_ns) else ticks_ns[None],
                outages.add(step, part.faultless),
                ours.of_subsets(replayed.present, replayed.windows),
                compared,
            )
            singles = ours.of_singles(replayed.present, replayed.windows)
            truth = self._truth(opened, step)
            driven = {
                name: own.add(ticks, singles[name], truth[name]) for name, own in targets.items()
            }
            if len(ticks_ns):
                drift.add(replayed)
            if rows and len(ticks_ns):
                columns: dict[str, NDArray[Any]] = {}
                for name, (outcomes, _) in driven.items():
                    columns |= targets[name].row_columns(outcomes, truth[name])
                basis = np.max([basis for _, basis in driven.values()], axis=0)
                rows.add(step, columns, bands, ticks.failures.injected, basis)
            tick_count += len(ticks_ns)
            progress(len(ticks_ns))
        if not tick_count:
            lack = "has no tick that was recorded" if lost_ns else "is too short to hold a tick"
            raise InputError(f"{drive} {lack}.")
        opened.check_label_times(start_ns, outages.end_ns)
        return DriveResult(
            DriveFacts.of(opened, ours.bundle, outages.end_ns - start_ns, lost_ns),
            regimes.names,
            {name: own.result() for name, own in targets.items()},
            drift.counts,
            timing,
            outages.outages(),
            seen_collector.seen(),
        )

    def _truth(self, drive: Drive, step: Step) -> dict[str, Doubles]:
        """A tensor that the user scores has each tick's time for its truth, and any other none."""
        ticks_ns = step.block.ticks_ns
        truth = {target.name: np.full(len(ticks_ns), np.nan) for target in drive.rig.targets}
        truth |= drive.truth_at(ticks_ns, step.references)
        for name in self.scores:
            # Divided as whole numbers, so that each equals its prediction's `t`.
            truth[name] = np.array([t_ns / SECOND for t_ns in ticks_ns.tolist()], np.float64)
        return truth

    def _tick_rows(self, drive: Drive) -> "TickRows | None":
        if self.rows is None:
            return None
        from limphome.calibration.auditing.collect.tick_rows import TickRows

        return TickRows(drive.rig, self.rows, drive.folder)


def _with_theirs(
    parts: Iterator[Part],
    ours: SubsetScorer,
    theirs: Sequence[SubsetScorer],
    drive: Drive,
    faults: Sequence[Fault],
) -> Iterator[tuple[Part, tuple[SubsetScorer, Inferred] | None]]:
    """Yield each part, with the outputs of the bundle to compare with, if there is one.

    That reads the drive for itself only if its windows differ.
    """
    if not theirs:
        yield from zip(parts, itertools.repeat(None))
        return
    (other,) = theirs
    own_parts: Iterator[Part] = iter(())
    if ours.bundle.rig.model_difference(other.bundle.rig):
        _, own_parts = parts_of(Drive(drive.folder, other.bundle.rig), faults)
    for part in parts:
        step = next(own_parts, part).replayed
        if not np.array_equal(step.block.ticks_ns, part.replayed.block.ticks_ns):
            raise InputError(
                f"{other.bundle.folder} cannot be compared: its rig gives other ticks."
            )
        yield part, (other, other.of_subsets(step.present, step.windows))
