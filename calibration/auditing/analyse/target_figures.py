"""Merging the passes over each drive into one target's figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.calibration.auditing.analyse.fault_sweeps import Sample, Sweeps, sweep
from limphome.calibration.auditing.analyse.query import BootstrapUnits, SumsQuery, query_of
from limphome.calibration.auditing.analyse.subset_scores import (
    comparisons,
    degradation,
    fullest_subset,
    uses,
)
from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, SubsetScorer
from limphome.calibration.auditing.collect.drive_facts import DriveFacts
from limphome.calibration.auditing.collect.recorded_answers import Basis
from limphome.calibration.auditing.collect.regimes import Regimes
from limphome.calibration.auditing.collect.sums import OVERALL, Ledger
from limphome.calibration.auditing.collect.sweep_sample import ClipSampler
from limphome.calibration.auditing.collect.target_pass import TargetResult
from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.auditing.collect.unnoticed import UnnoticedWatch
from limphome.calibration.auditing.results import Against, DriveAudit, RegimeAudit, TargetAudit
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import ALL_STATED, ANSWERED, LABELLED
from limphome.runtime.common.types import SECOND
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.subsets import names_of, text_of


@dataclass(frozen=True)
class Audited:
    folder: Path
    name: str
    group: str
    seen_as: list[str | None]  # by each bundle
    facts: DriveFacts


class TargetMerger:
    def __init__(self, scorer: SubsetScorer, assessor: Assessor, sweep_windows: int) -> None:
        self._scorer = scorer
        self._assessor = assessor
        self._rig = rig = scorer.bundle.rig
        self._ledger = Ledger(rig, assessor)
        self._clips = ClipSampler(rig, sweep_windows)
        self._unnoticed = UnnoticedWatch(rig, assessor.measure)
        self._timelines: list[Timeline] = []
        self._floors = [assessor.floor]

    def add(self, found: TargetResult, regimes: Sequence[int]) -> None:
        """Add the next drive. `regimes` has the audit's number for each of the drive's own."""
        index = len(self._timelines)
        self._ledger.merge(index, found.cells, regimes)
        self._clips.merge(index, found.clips)
        self._unnoticed.merge(found.unnoticed)
        self._timelines.append(found.timeline)
        self._floors.append(found.floor)

    def figures(
        self,
        audited: Sequence[Audited],
        originals: Sequence[DriveFingerprint],
        regimes: Regimes,
        against: str | None,
    ) -> TargetAudit:
        """`originals` has each drive's name and group, or those of the drive that it copies."""
        scorer = self._scorer
        measure = self._assessor.measure
        all_cells, units = query_of(self._ledger, originals)
        table = all_cells.where(all_cells.regime == OVERALL)
        fullest = fullest_subset(table)
        known = table.where(table.basis != Basis.UNSCORED)
        drives = [
            self._drive(own, timeline, table.where(table.drive == index))
            for index, (own, timeline) in enumerate(zip(audited, self._timelines, strict=True))
        ]
        floors = [floor for floor in self._floors if floor is not None]
        strictest = max(floors, key=lambda floor: measure.sign * floor, default=None)
        driven_score = table.score(DRIVEN)
        return TargetAudit(
            **vars(degradation(table, scorer, fullest)),
            target=self._assessor.target.name,
            kind=self._assessor.target.kind,
            measure=measure,
            fullest=names_of(fullest, self._rig.sensor_names),
            floor=strictest,
            accuracy_floor=measure.as_accuracy(strictest or 0.0),
            bootstrap_units=table.unit_count,
            bootstrap_block_s=units.block_ns and units.block_ns / SECOND,
            labelled_ticks=table.count(LABELLED),
            ticks_as_recorded=sum(drive.ticks_as_recorded for drive in drives),
            ticks_unscored=table.count() - known.count(),
            ticks_without_answer=known.count() - table.count(ANSWERED),
            ticks_below_floor=round(table.total(PATH)[ANSWERED]) - table.count(ANSWERED),
            ticks_without_sensors=known.where(known.present == 0).count(),
            driven=table.scores(DRIVEN),
            driven_score=driven_score,
            driven_accuracy=measure.as_accuracy(driven_score),
            estimated_accuracy=measure.as_accuracy(table.mean(DRIVEN, ALL_STATED)),
            uses=uses(table, scorer),
            unnoticed=self._unnoticed.unnoticed(),
            regimes=self._by_regime(all_cells, regimes, table.count(), fullest),
            sweeps=self._sweeps(audited, fullest, units),
            against=Against(against, comparisons(table, scorer)) if against else None,
            drives=drives,
        )

    def _drive(self, own: Audited, timeline: Timeline, table: SumsQuery) -> DriveAudit:
        sensors = self._rig.sensor_names
        return DriveAudit(
            own.name,
            own.group,
            own.seen_as[0],
            own.facts.tags,
            own.facts.length_ns / SECOND - own.facts.lost_s,
            table.count(),
            table.count(LABELLED),
            table.where(table.basis == Basis.RECORDED).count(),
            table.where(table.basis == Basis.UNSCORED).count(),
            table.scores(DRIVEN),
            {
                text_of(names_of(subset, sensors)): table.scores(("subset", subset))
                for subset in self._scorer.subsets
            },
            {name: table.scores(("single", at)) for at, name in enumerate(sensors)},
            timeline,
        )

    def _by_regime(
        self, table: SumsQuery, regimes: Regimes, ticks: int, fullest: int
    ) -> list[RegimeAudit]:
        """The worst come first, and those with no score last."""
        found = []
        whole_drives = regimes.whole_drives()
        for number, (regime, value) in enumerate(regimes.names):
            throughout = np.isin(table.drive, whole_drives.get(number, []))
            cells = table.where((table.regime == number) | (table.regime == OVERALL) & throughout)
            if 0 < cells.count() < ticks:  # one that holds throughout says nothing new
                audit = RegimeAudit(
                    **vars(degradation(cells, self._scorer, fullest)),
                    regime=regime,
                    value=value,
                    seconds=cells.count() / self._rig.tick_hz,
                    uses=uses(cells, self._scorer),
                )
                score = cells.scores(("subset", fullest)).score if fullest else None
                rank = math.inf if score is None else self._assessor.measure.sign * score
                found.append((rank, audit))
        return [audit for _, audit in sorted(found, key=lambda pair: pair[0])]

    def _sweeps(
        self, audited: Sequence[Audited], fullest: int, units: BootstrapUnits
    ) -> Sweeps | None:
        clips = self._clips.clips(fullest) if fullest else None
        if clips is None:
            return None
        folders = [audited[drive].folder for drive in clips.drives.tolist()]
        sample = Sample(clips, folders, units.at(clips.drives, clips.elapsed_ns))
        return sweep(self._scorer, self._assessor, sample, fullest)
