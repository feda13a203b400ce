"""Merging the passes over each drive into the audit's figures."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from limphome.calibration.auditing.analyse.target_figures import Audited, TargetMerger
from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.calibration.auditing.collect.drift import DriftWatch
from limphome.calibration.auditing.collect.drive_pass import DriveResult
from limphome.calibration.auditing.collect.outages import DriveOutage
from limphome.calibration.auditing.collect.regimes import Regimes
from limphome.calibration.auditing.collect.seen_drives import DuplicateDrives, seen_as
from limphome.calibration.auditing.collect.tick_timing import TimingWatch
from limphome.calibration.auditing.results import Audit
from limphome.runtime.common.files import printable
from limphome.runtime.core.faults import Fault
from limphome.runtime.inference.bundle import Bundle


class AuditMerger:
    def __init__(
        self, ours: SubsetScorer, theirs: Bundle | None, faults: Sequence[Fault], sweep_windows: int
    ) -> None:
        self._ours = ours
        self._theirs = theirs
        self._faults = faults
        self._targets = {
            name: TargetMerger(ours, assessor, sweep_windows)
            for name, assessor in ours.assessors.items()
        }
        self._regimes = Regimes()
        self._timing = TimingWatch()
        self._drift = DriftWatch(ours.bundle.rig, ours.bundle.profiles)
        self._duplicates = DuplicateDrives()
        self._outages: list[DriveOutage] = []
        self.audited: list[Audited] = []

    def add(self, folder: Path, group: str, found: DriveResult) -> None:
        name = printable(folder.resolve().name)
        regimes = self._regimes.adopt(found.regimes)
        for target, merger in self._targets.items():
            merger.add(found.targets[target], regimes)
        self._drift.merge(found.drift)
        self._timing.merge(found.timing)
        self._duplicates.add(name, group, found.seen)
        self._outages += [dataclasses.replace(outage, drive=name) for outage in found.outages]
        bundles = filter(None, (self._ours.bundle, self._theirs))
        seen = [seen_as(*pair, group) for pair in zip(bundles, found.seen.originals, strict=True)]
        self.audited.append(Audited(folder, name, group, seen, found.facts))

    def figures(self, faults: list[str]) -> Audit:
        """Return the audit, as yet without verdicts."""
        bundle = self._ours.bundle
        against = self._theirs.name if self._theirs else None
        targets = {
            name: merger.figures(self.audited, self._duplicates.drives, self._regimes, against)
            for name, merger in self._targets.items()
        }
        first = targets[bundle.rig.targets[0].name]
        return Audit(
            **vars(first),
            bundle=bundle.name,
            backend=self._ours.backend.description,
            cautions=self._cautions(),
            sensors=list(bundle.rig.sensor_names),
            has_baselines=self._ours.baselines is not None,
            seen_groups=sorted({drive.group for drive in first.drives if drive.seen_as}),
            faults=faults,
            target_coverage=bundle.calibration.coverage,
            seconds=sum(drive.seconds for drive in first.drives),
            ticks=sum(drive.ticks for drive in first.drives),
            outages=self._outages,
            timing=self._timing.timing(),
            drift=self._drift.drifts(),
            targets={target.name: targets[target.name] for target in bundle.rig.named_targets},
        )

    def _cautions(self) -> list[str]:
        found = []
        drives = [audited.facts for audited in self.audited]
        count = sum(any(audited.seen_as[1:]) for audited in self.audited)
        if self._theirs and count:
            found.append(
                f"The other model, {self._theirs.name}, has seen {count} of these drives, which "
                "flatters it."
            )
        count = sum(drive.other_model_ran for drive in drives)
        if count:
            found.append(
                f"Another model or calibration ran on {count} of these drives. The answers here "
                "are this bundle's."
            )
        lost_s = sum(drive.lost_s for drive in drives)
        if lost_s:
            found.append(
                f"The recordings lack {lost_s:.1f} s in gaps. What happened then is not known."
            )
        played = dict.fromkeys(fault for drive in drives for fault in drive.played_faults)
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
        longest_ns = max(drive.length_ns for drive in drives)
        if any(fault.from_ns > longest_ns for fault in self._faults):
            found.append("A fault begins after every drive has ended, so it does nothing.")
        return found
