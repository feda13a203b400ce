"""All that the audit collects of one target, from one drive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limphome.calibration.auditing.collect.answers import (
    DRIVEN,
    PATH,
    Column,
    Inferred,
    SubsetScorer,
)
from limphome.calibration.auditing.collect.outages import Failures
from limphome.calibration.auditing.collect.parts import Part
from limphome.calibration.auditing.collect.recorded_answers import Basis, RecordedAnswers
from limphome.calibration.auditing.collect.sums import Conditions, DriveSums, Ledger
from limphome.calibration.auditing.collect.sweep_sample import ClipSample, ClipSampler
from limphome.calibration.auditing.collect.timeline import Timeline, TimelineWatch
from limphome.calibration.auditing.collect.unnoticed import UnnoticedSums, UnnoticedWatch
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import Outcomes, Truth
from limphome.runtime.common.types import Doubles, Ints
from limphome.runtime.core.faults import Fault
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.subsets import subsets_of


@dataclass(frozen=True)
class TargetResult:
    floor: float | None  # of the rig that the drive was read with
    cells: DriveSums
    clips: ClipSample
    unnoticed: UnnoticedSums
    timeline: Timeline


@dataclass(frozen=True)
class Ticks:
    """What all targets share at the ticks of one part of a drive."""

    part: Part
    elapsed_ns: Ints
    regimes: Ints  # [ways, ticks]
    failures: Failures
    ours: Inferred
    theirs: tuple[SubsetScorer, Inferred] | None  # of the bundle to compare with


class TargetPass:
    def __init__(
        self,
        drive: Drive,
        scorer: SubsetScorer,
        assessor: Assessor,
        faults: Sequence[Fault],
        sweep_windows: int,
    ) -> None:
        rig = drive.rig
        self._folder = drive.folder
        self._scorer = scorer
        self._assessor = assessor
        self._ledger = Ledger(rig, assessor)
        self._clips = ClipSampler(rig, sweep_windows)
        self._timeline = TimelineWatch(rig, assessor.measure)
        self._unnoticed = UnnoticedWatch(rig, assessor.measure)
        self._recorded = None
        if drive.recording:
            self._recorded = RecordedAnswers(drive, scorer.bundle, assessor, faults)

    def add(
        self, ticks: Ticks, singles: Sequence[Estimates], truth_values: Doubles
    ) -> tuple[Outcomes, Ints]:
        """Return the outcomes as driven, and each tick's `Basis`."""
        part = ticks.part
        step = part.as_run
        truth = Truth(truth_values, [self._folder] * len(truth_values))
        answers = self._scorer.columns(self._assessor, ticks.ours, singles, truth)
        basis = np.full(len(truth_values), Basis.REDONE)
        if self._recorded and part.span:
            answers, basis = self._recorded.fill_in(answers, truth, part.replayed, step, part.span)
        if ticks.theirs:
            answers |= self._compared(answers, *ticks.theirs, truth)
        # A user's score may say that a tick has no truth.
        labelled = np.where(answers[PATH].answered, answers[PATH].scored, ~np.isnan(truth_values))
        self._unnoticed.add(step, ticks.failures, answers)
        self._clips.add(ticks.elapsed_ns, part.replayed, np.where(labelled, truth_values, np.nan))
        if len(labelled):
            conditions = Conditions(
                ticks.elapsed_ns,
                ticks.regimes,
                subsets_of(step.present),
                ticks.failures.injected,
                basis,
                subsets_of(part.replayed.present),
            )
            self._ledger.add(conditions, answers, labelled)
            known = basis != Basis.UNSCORED
            self._timeline.add(ticks.elapsed_ns, step.present, known, answers[DRIVEN])
        return answers[DRIVEN], basis

    def _compared(
        self,
        answers: dict[Column, Outcomes],
        theirs: SubsetScorer,
        inferred: Inferred,
        truth: Truth,
    ) -> dict[Column, Outcomes]:
        _, *by_subset = inferred.outcomes(theirs.assessors[self._assessor.target.name], truth)
        found: dict[Column, Outcomes] = {}
        for subset, their in zip(theirs.subsets, by_subset, strict=True):
            our = answers["subset", subset]
            found["ours", subset] = our.only(their.answered)
            found["theirs", subset] = their.only(our.answered)
        return found

    def row_columns(self, driven: Outcomes, truth: Doubles) -> dict[str, NDArray[Any]]:
        target = self._assessor.target
        prefix = "" if target.short else f"target.{target.name}."
        return {prefix + name: own for name, own in self._assessor.columns(driven, truth).items()}

    def result(self) -> TargetResult:
        return TargetResult(
            self._assessor.floor,
            self._ledger.cells(),
            self._clips.sample(),
            self._unnoticed.sums(),
            self._timeline.timeline(),
        )
