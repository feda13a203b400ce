"""Merging the passes over each drive into the audit's figures."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from limphome.calibration import metrics
from limphome.calibration.auditing.analyse.fault_sweeps import Sweeps, sweep
from limphome.calibration.auditing.analyse.query import BootstrapUnits, SumsQuery, query_of
from limphome.calibration.auditing.analyse.subset_scores import (
    comparisons,
    degradation,
    fullest_subset,
    uses,
)
from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, SubsetScorer
from limphome.calibration.auditing.collect.drift import DriftWatch
from limphome.calibration.auditing.collect.drive_pass import DriveResult
from limphome.calibration.auditing.collect.outages import DriveOutage, Unnoticed
from limphome.calibration.auditing.collect.recorded_answers import Basis
from limphome.calibration.auditing.collect.regimes import Regimes
from limphome.calibration.auditing.collect.seen_drives import DuplicateDrives, seen_as
from limphome.calibration.auditing.collect.sums import (
    ALL_CONFIDENCE,
    ANSWERED,
    LABELLED,
    OVERALL,
    Ledger,
)
from limphome.calibration.auditing.collect.sweep_sample import ClipSampler
from limphome.calibration.auditing.collect.tick_timing import TimingWatch
from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.auditing.results import Against, Audit, DriveAudit, RegimeAudit
from limphome.runtime.common.types import SECOND
from limphome.runtime.core.faults import Fault
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.bundle import Bundle
from limphome.runtime.subsets import names_of, text_of


@dataclass(frozen=True)
class _Audited:
    drive: Drive
    group: str
    seen_as: list[str | None]  # by each bundle
    length_ns: int
    lost_s: float
    timeline: Timeline


class AuditMerger:
    def __init__(
        self,
        ours: SubsetScorer,
        theirs: Bundle | None,
        tags: Sequence[str],
        faults: Sequence[Fault],
        sweep_windows: int,
    ) -> None:
        """`tags` are those of all the drives."""
        self._ours = ours
        self._theirs = theirs
        self._tags = tags
        self._faults = faults
        self._rig = rig = ours.bundle.rig
        self._ledger = Ledger(rig)
        self._regimes = Regimes()
        self._clips = ClipSampler(rig, sweep_windows)
        self._timing = TimingWatch()
        self._drift = DriftWatch(rig, ours.bundle.profiles)
        self._duplicates = DuplicateDrives()
        self._outages: list[DriveOutage] = []
        self._unnoticed: dict[tuple[str, bool], Unnoticed] = {}
        self._ticks = 0
        self._floor = 0.0
        self.audited: list[_Audited] = []

    def add(self, drive: Drive, group: str, found: DriveResult) -> None:
        index = len(self.audited)
        bundles = filter(None, (self._ours.bundle, self._theirs))
        self._ledger.merge(index, found.cells, self._regimes.adopt(found.regimes, self._tags))
        self._clips.merge(index, found.clips)
        self._drift.merge(found.drift)
        self._timing.merge(found.timing)
        self._duplicates.add(drive.name, group, found.seen)
        self._outages += [dataclasses.replace(outage, drive=drive.name) for outage in found.outages]
        for cost in found.unnoticed:
            key = (cost.sensor, cost.injected)
            self._unnoticed.setdefault(key, Unnoticed(*key)).merge(cost)
        self._floor = max(self._floor, found.accuracy_floor)
        seen = [seen_as(*pair, group) for pair in zip(bundles, found.seen.originals, strict=True)]
        self.audited.append(
            _Audited(drive, group, seen, found.length_ns, found.lost_s, found.timeline)
        )

    def figures(self, faults: list[str], accuracy_floor: float) -> Audit:
        """Return the audit, as yet without verdicts."""
        bundle = self._ours.bundle
        ours = self._ours
        all_cells, units = query_of(self._ledger, self._duplicates.drives)
        table = all_cells.where(all_cells.regime == OVERALL)
        fullest = fullest_subset(table)
        self._ticks = table.count()
        known = table.where(table.basis != Basis.UNSCORED)
        drives = [
            self._drive(index, table.where(table.drive == index))
            for index in range(len(self.audited))
        ]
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
            accuracy_floor=max(accuracy_floor, self._floor),
            bootstrap_units=table.unit_count,
            bootstrap_block_s=units.block_ns and units.block_ns / SECOND,
            seconds=sum(drive.seconds for drive in drives),
            ticks=self._ticks,
            labelled_ticks=table.count(LABELLED),
            ticks_as_recorded=sum(drive.ticks_as_recorded for drive in drives),
            ticks_unscored=self._ticks - known.count(),
            ticks_without_answer=known.count() - table.count(ANSWERED),
            ticks_below_floor=round(table.total(PATH)[ANSWERED]) - table.count(ANSWERED),
            ticks_without_sensors=known.where(known.present == 0).count(),
            driven=table.scores(DRIVEN),
            driven_accuracy=table.estimate(DRIVEN, metrics.accuracy_of),
            estimated_accuracy=table.mean(DRIVEN, ALL_CONFIDENCE),
            uses=uses(table, ours),
            outages=self._outages,
            unnoticed=list(self._unnoticed.values()),
            timing=self._timing.timing(),
            regimes=self._by_regime(all_cells, fullest),
            sweeps=self._sweeps(fullest, units),
            drift=self._drift.drifts(),
            against=Against(self._theirs.name, comparisons(table, ours)) if self._theirs else None,
            drives=drives,
        )

    def _cautions(self) -> list[str]:
        found = []
        recordings = [
            audited.drive.recording for audited in self.audited if audited.drive.recording
        ]
        if self._theirs and (
            count := sum(audited.seen_as[1] is not None for audited in self.audited)
        ):
            found.append(
                f"The other model, {self._theirs.name}, has seen {count} of these drives, which "
                "flatters it."
            )
        ours = self._ours.bundle.graphs_hash, self._ours.bundle.calibration
        ran = [recording.header.model for recording in recordings]
        count = sum((facts.graphs_hash, facts.calibration) != ours for facts in ran if facts)
        if count:
            found.append(
                f"Another model or calibration ran on {count} of these drives. The answers here "
                "are this bundle's."
            )
        lost_s = sum(audited.lost_s for audited in self.audited)
        if lost_s:
            found.append(
                f"The recordings lack {lost_s:.1f} s in gaps. What happened then is not known."
            )
        played = dict.fromkeys(
            fault for recording in recordings for fault in recording.rig.played_faults
        )
        if played:
            found.append(
                "Some recordings are of a bench test, with these faults injected: "
                f"{', '.join(played)}."
            )
        count = sum(
            seen.group != own.group
            for seen, own in zip(self._duplicates.drives, self.audited, strict=True)
        )
        if count:
            found.append(
                f"{count} of these drives hold the data of another, so they do not narrow the "
                "intervals."
            )
        longest_ns = max(audited.length_ns for audited in self.audited)
        if any(fault.from_ns > longest_ns for fault in self._faults):
            found.append("A fault begins after every drive has ended, so it does nothing.")
        return found

    def _drive(self, index: int, table: SumsQuery) -> DriveAudit:
        own = self.audited[index]
        sensors = self._rig.sensor_names
        return DriveAudit(
            own.drive.name,
            own.group,
            own.seen_as[0],
            dict(own.drive.config.tags),
            own.length_ns / SECOND - own.lost_s,
            table.count(),
            table.count(LABELLED),
            table.where(table.basis == Basis.RECORDED).count(),
            table.where(table.basis == Basis.UNSCORED).count(),
            table.scores(DRIVEN),
            {
                text_of(names_of(subset, sensors)): table.scores(("subset", subset))
                for subset in self._ours.subsets
            },
            {name: table.scores(("single", at)) for at, name in enumerate(sensors)},
            own.timeline,
        )

    def _by_regime(self, table: SumsQuery, fullest: int) -> list[RegimeAudit]:
        found = []
        for number, (regime, value) in enumerate(self._regimes.names):
            cells = table.where(table.regime == number)
            if 0 < cells.count() < self._ticks:  # one that holds throughout says nothing new
                figures = vars(degradation(cells, self._ours, fullest))
                seconds = cells.count() / self._rig.tick_hz
                audit = RegimeAudit(
                    **figures,
                    regime=regime,
                    value=value,
                    seconds=seconds,
                    uses=uses(cells, self._ours),
                )
                scored = cells.scores(("subset", fullest)) if fullest else metrics.Scores(0)
                found.append((2 if scored.accuracy is None else scored.accuracy, audit))
        return [audit for _, audit in sorted(found, key=lambda pair: pair[0])]

    def _sweeps(self, fullest: int, units: BootstrapUnits) -> Sweeps | None:
        if not fullest or (clips := self._clips.clips(fullest)) is None:
            return None
        return sweep(self._ours, clips, units.at(clips.drives, clips.elapsed_ns), fullest)
