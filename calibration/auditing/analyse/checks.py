"""Holding an audit's figures against limits. Nothing fails that noise could explain."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.report.figures import joined, words_for
from limphome.calibration.auditing.results import Audit, Check, Outcome, TargetAudit
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import ClassTarget, NumberTarget

# These two are shares of a measure's scale.
MAX_HARM = 0.02
MIN_UPLIFT = 0.0
MAX_ECE = 0.1
COVERAGE_MARGIN = 0.05  # below the coverage that the bundle aims for

SHARES = ("min_floor", "max_harm", "max_ece", "min_uplift", "min_coverage")


@dataclass(frozen=True)
class Limits:
    """A limit that is given must be met. With `gate`, so must the defaults of the others."""

    min_floor: float | None = None
    max_harm: float | None = None
    max_ece: float | None = None
    min_uplift: float | None = None
    gate: bool = False
    max_error: float | Mapping[str, float] | None = None  # for every number, or by target
    min_coverage: float | None = None

    def __post_init__(self) -> None:
        for name in SHARES:
            lowest = -1 if name == "min_uplift" else 0
            limit = getattr(self, name)
            if limit is not None and not lowest <= limit <= 1:
                raise InputError(
                    f"{name} is a share from {lowest} to 1, such as 0.05 for 5%, not {limit:g}."
                )
        errors = (
            self.max_error.values() if isinstance(self.max_error, Mapping) else [self.max_error]
        )
        for error in errors:
            if error is not None and not 0 <= error < math.inf:
                raise InputError(f"max_error is an RMSE from 0 up, not {error:g}.")

    def max_error_of(self, target: str) -> float | None:
        return self.max_error.get(target) if isinstance(self.max_error, Mapping) else self.max_error

    def require_use(self, rig: Rig, scored_tensors: Collection[str]) -> None:
        """Refuse a limit that applies to no target, and so could never fail."""
        classes = [target.name for target in rig.targets_of(ClassTarget)]
        numbers = [target.name for target in rig.targets_of(NumberTarget)]
        for name in self.max_error if isinstance(self.max_error, Mapping) else ():
            if name not in numbers:
                raise InputError(
                    f"max_error: there is no number {name!r}. {suggest(name, numbers)}"
                )
        uses = {
            "min_floor": ("a class, or a tensor with a score", [*classes, *scored_tensors]),
            "max_ece": ("a class", classes),
            "max_error": ("a number", numbers),
            "min_coverage": ("a number", numbers),
        }
        for name in (*SHARES, "max_error", "gate"):
            what, targets = uses.get(
                name, ("a target with a score", [*classes, *numbers, *scored_tensors])
            )
            given = self.gate if name == "gate" else getattr(self, name) is not None
            if given and not targets:
                raise InputError(f"{name} is for {what}, and this model has none.")


class _Rule(NamedTuple):
    name: str
    cases: Sequence[tuple[str, Estimate]]
    given: float | None
    default: float | None  # None where there is a check only if a limit is given
    at_least: bool


def _outcome(excess: Estimate, limit: float) -> Outcome:
    if excess.low is None:
        return "too little data"
    return "pass" if excess.value <= limit else "fail" if excess.low > limit else "unclear"


def _check(target: str, rule: _Rule, limit: float, gates: bool) -> Check:
    """Hold the worst of a rule's cases against a limit."""
    sign = -1 if rule.at_least else 1

    def judged(case: tuple[str, Estimate]) -> tuple[int, float]:
        excess = case[1].times(sign)
        return get_args(Outcome).index(_outcome(excess, sign * limit)), excess.value

    what = "nothing to measure"
    estimate = None
    outcome: Outcome = "too little data"
    if rule.cases:
        what, estimate = max(rule.cases, key=judged)
        outcome = _outcome(estimate.times(sign), sign * limit)
    return Check(target, rule.name, what, limit, rule.at_least, estimate, outcome, gates)


def _rules(audit: Audit, target: TargetAudit, limits: Limits) -> Iterator[_Rule]:
    measure = target.measure
    title = words_for(measure).title
    scored = [subset for subset in target.subsets if subset.windows]
    fuses = len(audit.sensors) > 1

    def scaled(share: float | None) -> float | None:
        return None if share is None else share * measure.scale

    def by_subset(what: str, figure: str) -> list[tuple[str, Estimate]]:
        return [(f"{what} of {joined(own.sensors)}", own.intervals[figure]) for own in scored]

    singles = [
        (f"{title} of {subset.sensors[0]} alone", subset.intervals[measure.name])
        for subset in scored
        if len(subset.sensors) == 1
    ]
    floor = limits.max_error_of(target.target) if measure.is_error else limits.min_floor
    yield _Rule("floor", singles, floor, target.floor, at_least=not measure.is_error)
    harms = [
        (f"harm by {least.sensor} beside {joined(least.beside)}", -least.gain)
        for least in target.least_gains
    ]
    most_harm = scaled(MAX_HARM) if fuses else None
    yield _Rule("monotonicity", harms, scaled(limits.max_harm), most_harm, at_least=False)
    if target.kind == ClassTarget.kind:
        yield _Rule("ece", by_subset("ECE", "ece"), limits.max_ece, MAX_ECE, at_least=False)
    if target.kind == NumberTarget.kind:
        least = round(audit.target_coverage - COVERAGE_MARGIN, 6)
        coverages = by_subset("coverage", "coverage")
        yield _Rule("coverage", coverages, limits.min_coverage, least, at_least=True)
    fusion = target.fusion
    uplifts = [(f"gain of fusion on {fusion.best_single} alone", fusion.uplift)] if fusion else []
    least_uplift = scaled(MIN_UPLIFT) if fuses else None
    yield _Rule("uplift", uplifts, scaled(limits.min_uplift), least_uplift, at_least=True)


def checks(audit: Audit, limits: Limits, scored_tensors: Collection[str]) -> list[Check]:
    found = []
    for target in audit.all_targets:
        if target.kind == "tensor" and target.target not in scored_tensors:
            continue
        for rule in _rules(audit, target, limits):
            limit = rule.default if rule.given is None else rule.given
            if limit is not None:
                gates = rule.given is not None or limits.gate
                found.append(_check(target.target, rule, limit, gates))
    return found
