"""What an audit returns. docs/audit.md describes each field."""

from dataclasses import dataclass, field
from typing import Literal

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.fault_sweeps import Sweeps
from limphome.calibration.auditing.analyse.subset_scores import Comparison, Degradation, Use
from limphome.calibration.auditing.collect.drift import Drift
from limphome.calibration.auditing.collect.outages import DriveOutage, Unnoticed
from limphome.calibration.auditing.collect.tick_timing import Timing
from limphome.calibration.auditing.collect.timeline import Timeline
from limphome.calibration.metrics import Scores
from limphome.runtime.errors import CheckError

AUDIT_VERSION = 2

Outcome = Literal["pass", "too little data", "unclear", "fail"]  # from best to worst


@dataclass(frozen=True)
class Check:
    name: str  # floor, monotonicity, ece or uplift
    what: str
    limit: float
    estimate: Estimate | None
    outcome: Outcome
    gates: bool  # whether it sets the exit status


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    sensors: list[str] = field(default_factory=list)
    regime: str | None = None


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
class Audit(Degradation):
    version: int = AUDIT_VERSION
    bundle: str
    backend: str
    answer: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    sensors: list[str]
    fullest: list[str]
    has_baselines: bool
    seen_groups: list[str]
    faults: list[str]
    target_coverage: float
    accuracy_floor: float
    bootstrap_units: int
    bootstrap_block_s: float | None  # None where whole groups are drawn
    seconds: float
    ticks: int
    labelled_ticks: int
    ticks_as_recorded: int  # that cannot be redone, and have the run's own answer
    ticks_unscored: int  # that cannot be redone, and have no answer that is this audit's
    ticks_without_answer: int
    ticks_below_floor: int
    ticks_without_sensors: int
    driven: Scores
    driven_accuracy: Estimate | None
    estimated_accuracy: float | None  # the mean confidence, which needs no labels
    uses: list[Use]
    outages: list[DriveOutage]
    unnoticed: list[Unnoticed]
    timing: Timing | None
    regimes: list[RegimeAudit]  # the worst first
    sweeps: Sweeps | None
    drift: list[Drift]
    against: Against | None
    drives: list[DriveAudit]
    # The drives that could not be read, each with why.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def scored(self) -> bool:
        """Whether any sensor was present at a labelled tick."""
        return any(subset.windows for subset in self.subsets)

    @property
    def problems(self) -> list[str]:
        """Why the limits that were given are not met."""
        gates = [check for check in self.checks if check.gates]
        found = [f"{check.name}: {check.outcome}" for check in gates if check.outcome != "pass"]
        if gates and self.failed:
            found.append("some drives could not be read")
        if gates and self.seen_groups:
            found.append("the model has seen some of these drives")
        if gates and (missing := [name for name in self.sensors if name not in self.fullest]):
            found.append(f"too little data with {', '.join(missing)}")
        return found

    @property
    def passed(self) -> bool:
        return not self.problems

    def require(self) -> None:
        """Raise CheckError unless every limit that was given is met."""
        if self.problems:
            raise CheckError(f"The audit's limits are not met ({'; '.join(self.problems)}).")
