"""What an audit returns. docs/audit.md describes each field."""

from dataclasses import dataclass, field
from typing import Literal

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.fault_sweeps import Sweeps
from limphome.calibration.auditing.analyse.subset_scores import Comparison, Degradation, Use
from limphome.calibration.auditing.collect.drift import Drift
from limphome.calibration.auditing.collect.outages import DriveOutage
from limphome.calibration.auditing.collect.tick_timing import Timing
from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.auditing.collect.unnoticed import Unnoticed
from limphome.calibration.metrics import Measure, Scores
from limphome.runtime.errors import CheckError

AUDIT_VERSION = 3

Outcome = Literal["pass", "too little data", "unclear", "fail"]  # from best to worst


@dataclass(frozen=True)
class Check:
    target: str
    name: str  # floor, monotonicity, ece, coverage or uplift
    what: str
    limit: float
    at_least: bool  # or else at most
    estimate: Estimate | None
    outcome: Outcome
    gates: bool  # whether it sets the exit status


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    sensors: list[str] = field(default_factory=list)
    regime: str | None = None
    target: str | None = None  # None where it is of the drives


@dataclass(frozen=True, kw_only=True)
class RegimeAudit(Degradation):
    regime: str
    value: str
    seconds: float
    uses: list[Use]

    @property
    def name(self) -> str:
        return f"{self.regime} = {self.value}"


@dataclass(frozen=True)
class DriveAudit:
    name: str
    group: str
    seen_as: str | None  # the group or drive of training or calibration that it belongs to
    tags: dict[str, str]
    seconds: float
    ticks: int
    labelled_ticks: int
    ticks_as_recorded: int
    ticks_unscored: int
    driven: Scores
    subsets: dict[str, Scores]  # by names such as "imu+current"
    singles: dict[str, Scores]
    timeline: Timeline


@dataclass(frozen=True)
class Against:
    bundle: str
    subsets: list[Comparison]


@dataclass(frozen=True, kw_only=True)
class TargetAudit(Degradation):
    """The figures of one target."""

    target: str
    kind: str
    measure: Measure
    fullest: list[str]
    floor: float | None  # the worst expected score with which the rig lets a subset answer
    accuracy_floor: float | None  # the same for a class, where 0 is none
    bootstrap_units: int
    bootstrap_block_s: float | None  # None where whole groups are drawn
    labelled_ticks: int
    ticks_as_recorded: int  # that cannot be redone, and have the run's own answer
    ticks_unscored: int  # that cannot be redone, and have no answer that is this audit's
    ticks_without_answer: int
    ticks_below_floor: int
    ticks_without_sensors: int
    driven: Scores
    driven_score: Estimate | None
    driven_accuracy: Estimate | None  # the same, for a class
    estimated_accuracy: float | None  # the mean confidence, which needs no labels
    uses: list[Use]
    unnoticed: list[Unnoticed]
    regimes: list[RegimeAudit]  # the worst first
    sweeps: Sweeps | None
    against: Against | None
    drives: list[DriveAudit]

    @property
    def scored(self) -> bool:
        """Whether any sensor was present at a labelled tick."""
        return any(subset.windows for subset in self.subsets)


@dataclass(frozen=True, kw_only=True)
class Audit(TargetAudit):
    """The figures of the rig's first target, and all that is not of any one target."""

    version: int = AUDIT_VERSION
    bundle: str
    backend: str
    answer: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    sensors: list[str]
    has_baselines: bool
    seen_groups: list[str]
    faults: list[str]
    target_coverage: float
    seconds: float
    ticks: int
    outages: list[DriveOutage]
    timing: Timing | None
    drift: list[Drift]
    targets: dict[str, TargetAudit]  # those under [targets] in the rig
    # The drives that could not be read, each with why.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def all_targets(self) -> list[TargetAudit]:
        return list(({self.target: self} | self.targets).values())

    def titled(self, target: str | None, text: str) -> str:
        """Put a target's name before a text that is of it, unless it is `[task] classes` alone."""
        return f"{target}: {text}" if self.targets and target else text

    @property
    def problems(self) -> list[str]:
        """Why the limits that were given are not met."""
        gates = [check for check in self.checks if check.gates]
        found = [
            self.titled(check.target, f"{check.name}: {check.outcome}")
            for check in gates
            if check.outcome != "pass"
        ]
        if gates and self.failed:
            found.append("some drives could not be read")
        if gates and self.seen_groups:
            found.append("the model has seen some of these drives")
        for target in self.all_targets:
            missing = [name for name in self.sensors if name not in target.fullest]
            if missing and any(check.target == target.target for check in gates):
                found.append(
                    self.titled(target.target, f"too little data with {', '.join(missing)}")
                )
        return found

    @property
    def passed(self) -> bool:
        return not self.problems

    def require(self) -> None:
        """Raise CheckError unless every limit that was given is met."""
        if self.problems:
            raise CheckError(f"The audit's limits are not met ({'; '.join(self.problems)}).")
