"""The audit's pass over the drives, in which every part sees the same ticks and answers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from limphome.calibration import metrics
from limphome.calibration.auditing.answering import DRIVEN, PATH, Answerer, Column
from limphome.calibration.auditing.clips import ClipSampler
from limphome.calibration.auditing.degradation import comparisons, degradation, fullest_subset, uses
from limphome.calibration.auditing.drift import DriftWatch
from limphome.calibration.auditing.kinship import Kinship
from limphome.calibration.auditing.ledger import ALL_CONFIDENCE, ANSWERED, LABELLED, OVERALL, Ledger, Table, Units
from limphome.calibration.auditing.outages import OutageWatch, Unnoticed
from limphome.calibration.auditing.regimes import Regimes
from limphome.calibration.auditing.results import Against, Audit, DriveAudit, RegimeAudit
from limphome.calibration.auditing.sweeps import Sweeps, sweep
from limphome.calibration.auditing.timeline import TimelineWatch
from limphome.calibration.auditing.timing import TimingWatch
from limphome.calibration.metrics import Answers
from limphome.runtime.core import Step
from limphome.runtime.drives import Drive, groups_of
from limphome.runtime.errors import InputError
from limphome.runtime.faults import Fault
from limphome.runtime.marks import MarkedDrive
from limphome.runtime.subsets import names_of, subsets_of
from limphome.runtime.units import SECOND

if TYPE_CHECKING:
    from limphome.calibration.auditing.tick_rows import TickRows


@dataclass(frozen=True)
class _Pass:
    drive: Drive
    start_ns: int
    outages: OutageWatch
    timeline: TimelineWatch
    kinship: Kinship


class Survey:
    def __init__(
        self,
        ours: Answerer,
        theirs: Answerer | None,
        drives: Sequence[Drive],
        faults: Sequence[Fault],
        sweep_windows: int,
        rows: "TickRows | None",
    ) -> None:
        self._ours, self._theirs, self._faults, self._rows = ours, theirs, faults, rows
        self._rig = rig = ours.bundle.rig
        self._groups = groups_of(drives)
        self._marked: list[MarkedDrive] = []
        self._ledger, self._regimes, self._clips = Ledger(rig), Regimes(drives), ClipSampler(rig, sweep_windows)
        self._timing, self._drift = TimingWatch(), DriftWatch(rig, ours.bundle.profiles)
        self._unnoticed: dict[tuple[str, bool], Unnoticed] = {}
        self._ticks = 0
        self.passes: list[_Pass] = []

    def add(self, drive: Drive, progress: Callable[[int], object]) -> None:
        index, (start_ns, steps) = len(self.passes), drive.steps(self._faults, self._timing.add)
        outages = OutageWatch(drive, start_ns, self._faults, self._unnoticed)
        bundles = [each.bundle for each in (self._ours, self._theirs) if each]
        kinship = Kinship(bundles, self._marked, drive.name, self._groups[index])
        self.passes.append(own := _Pass(drive, start_ns, outages, TimelineWatch(drive.rig), kinship))
        for (step, truth), other in zip(drive.labelled(start_ns, steps), self._their_steps(drive), strict=False):
            answers = self._ours.columns(step.present, step.windows, truth, drive.rig.accuracy_floor)
            answers |= self._compared(answers, step, other or step)
            injected, elapsed_ns = outages.add(step, answers, truth), step.block.ticks_ns - start_ns
            self._clips.add(index, elapsed_ns, step, truth)
            own.kinship.add(step)
            if len(truth):
                regimes = self._regimes.of(drive, step)
                numbers = self._regimes.numbered(regimes, len(truth))
                self._ledger.add(index, elapsed_ns, numbers, subsets_of(step.present), injected, answers, truth)
                own.timeline.add(elapsed_ns, step.present, answers[DRIVEN], truth)
                self._drift.add(step)
                if self._rows:
                    self._rows.add((drive.name, self._groups[index]), step, answers[DRIVEN], truth, regimes, injected)
            self._ticks += len(truth)
            progress(len(truth))
        if self._faults:  # they may have hidden the marks
            for step in drive.steps()[1]:
                own.kinship.add(step)
        self._marked.append(kinship.marked())

    def _their_steps(self, drive: Drive) -> Iterator[Step | None]:
        """The other bundle reads the drive for itself only if its windows differ."""
        if self._theirs and self._rig.model_difference(rig := self._theirs.bundle.rig):
            return itertools.chain(Drive(drive.folder, rig).steps(self._faults)[1], itertools.repeat(None))
        return itertools.repeat(None)

    def _compared(self, answers: dict[Column, Answers], step: Step, other: Step) -> dict[Column, Answers]:
        found: dict[Column, Answers] = {}
        if self._theirs:
            if not np.array_equal(step.block.ticks_ns, other.block.ticks_ns):
                raise InputError(f"{self._theirs.bundle.folder} cannot be compared: its rig gives other ticks.")
            for subset, theirs in self._theirs.of_subsets(other.present, other.windows)[1].items():
                ours = answers["subset", subset]
                found["ours", subset], found["theirs", subset] = ours.only(theirs.answered), theirs.only(ours.answered)
        return found

    def figures(self, faults: list[str], accuracy_floor: float) -> Audit:
        """Return the audit, as yet without verdicts."""
        if not self._ticks:
            raise InputError("These drives are too short to hold a tick.")
        bundle, ours = self._ours.bundle, self._ours
        all_cells, units = self._ledger.close(self._marked)
        table = all_cells.where(all_cells.regime == OVERALL)
        fullest = fullest_subset(table)
        drives = [self._drive(index, table.where(table.drive == index)) for index in range(len(self.passes))]
        return Audit(
            **vars(degradation(table, ours, fullest)),
            bundle=bundle.name,
            backend=ours.backend.description,
            cautions=self._cautions(),
            sensors=list(self._rig.sensor_names),
            fullest=names_of(fullest, self._rig.sensor_names),
            has_baselines=ours.baselines is not None,
            seen_groups=sorted({drive.group for drive in drives if drive.seen_as}),
            faults=faults,
            target_coverage=bundle.calibration.coverage,
            accuracy_floor=max(accuracy_floor, *(each.drive.rig.accuracy_floor for each in self.passes)),
            bootstrap_units=table.unit_count,
            bootstrap_block_s=units.block_ns and units.block_ns / SECOND,
            seconds=sum(drive.seconds for drive in drives),
            ticks=self._ticks,
            labelled_ticks=table.count(LABELLED),
            ticks_without_answer=self._ticks - table.count(ANSWERED),
            ticks_below_floor=round(table.total(PATH)[ANSWERED]) - table.count(ANSWERED),
            ticks_without_sensors=table.where(table.present == 0).count(),
            driven=table.scores(DRIVEN),
            driven_accuracy=table.estimate(DRIVEN, metrics.accuracy_of),
            estimated_accuracy=table.mean(DRIVEN, ALL_CONFIDENCE),
            uses=uses(table, ours),
            outages=[outage for each in self.passes for outage in each.outages.outages(each.drive.name)],
            unnoticed=list(self._unnoticed.values()),
            timing=self._timing.timing([stall for each in self.passes for stall in each.outages.stalls_ns]),
            regimes=self._by_regime(all_cells, fullest),
            sweeps=self._sweeps(fullest, units),
            drift=self._drift.drifts(),
            against=Against(self._theirs.bundle.name, comparisons(table, ours)) if self._theirs else None,
            drives=drives,
        )

    def _cautions(self) -> list[str]:
        found, recordings = [], [each.drive.recording for each in self.passes if each.drive.recording]
        if self._theirs and (count := sum(each.kinship.seen_as(1) is not None for each in self.passes)):
            found.append(
                f"The other model, {self._theirs.bundle.name}, has seen {count} of these drives, which flatters it."
            )
        ours = self._ours.bundle.graphs_hash, self._ours.bundle.calibration
        ran = [each.header.model for each in recordings]
        if count := sum((facts.graphs_hash, facts.calibration) != ours for facts in ran if facts):
            found.append(
                f"Another model or calibration ran on {count} of these drives. The answers here are this bundle's."
            )
        if gaps := [gap.end_s - gap.start_s for each in recordings for gap in each.gaps]:
            found.append(f"The recordings lack {sum(gaps):.1f} s in gaps. What happened then is not known.")
        if played := dict.fromkeys(fault for each in recordings for fault in each.rig.played_faults):
            found.append(f"Some recordings are of a bench test, with these faults injected: {', '.join(played)}.")
        if count := sum(drive.group != group for drive, group in zip(self._marked, self._groups, strict=True)):
            found.append(f"{count} of these drives hold the data of another, so they do not narrow the intervals.")
        longest_ns = max(each.outages.end_ns - each.start_ns for each in self.passes)
        if any(fault.from_ns > longest_ns for fault in self._faults):
            found.append("A fault begins after every drive has ended, so it does nothing.")
        return found

    def _drive(self, index: int, table: Table) -> DriveAudit:
        own, group, sensors = self.passes[index], self._groups[index], self._rig.sensor_names
        gaps = own.drive.recording.gaps if own.drive.recording else []
        return DriveAudit(
            own.drive.name,
            group,
            own.kinship.seen_as(0),
            dict(own.drive.notes.tags),
            (own.outages.end_ns - own.start_ns) / SECOND - sum(gap.end_s - gap.start_s for gap in gaps),
            table.count(),
            table.count(LABELLED),
            table.scores(DRIVEN),
            {"+".join(names_of(subset, sensors)): table.scores(("subset", subset)) for subset in self._ours.subsets},
            {name: table.scores(("single", at)) for at, name in enumerate(sensors)},
            own.timeline.timeline(),
        )

    def _by_regime(self, table: Table, fullest: int) -> list[RegimeAudit]:
        found = []
        for number, (regime, value) in enumerate(self._regimes.names):
            cells = table.where(table.regime == number)
            if 0 < cells.count() < self._ticks:  # one that holds throughout says nothing new
                figures, seconds = vars(degradation(cells, self._ours, fullest)), cells.count() / self._rig.tick_hz
                audit = RegimeAudit(
                    **figures, regime=regime, value=value, seconds=seconds, uses=uses(cells, self._ours)
                )
                scored = cells.scores(("subset", fullest)) if fullest else metrics.Scores(0)
                found.append((2 if scored.accuracy is None else scored.accuracy, audit))
        return [audit for _, audit in sorted(found, key=lambda pair: pair[0])]

    def _sweeps(self, fullest: int, units: Units) -> Sweeps | None:
        if not fullest or (clips := self._clips.clips(fullest)) is None:
            return None
        return sweep(self._ours, clips, units.at(clips.drives, clips.elapsed_ns), fullest)
