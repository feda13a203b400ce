"""From an audit's figures to its checks and findings.

Nothing is called a fault that noise could explain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.subset_scores import Degradation
from limphome.calibration.auditing.report.wording import joined, percent, points
from limphome.calibration.auditing.results import Audit, Check, Finding, Outcome
from limphome.runtime.errors import InputError

MAX_HARM = 0.02
MAX_ECE = 0.1
MIN_UPLIFT = 0.0
CLEAR_GAP = 0.05  # between two accuracies, or between confidence and accuracy
MAX_OUTSIDE = 0.25  # of a signal's windows, beyond the range of training


@dataclass(frozen=True)
class Limits:
    """A limit that is given must be met. With `gate`, so must the defaults of the others."""

    min_floor: float | None = None
    max_harm: float | None = None
    max_ece: float | None = None
    min_uplift: float | None = None
    gate: bool = False

    def __post_init__(self) -> None:
        for name in ("min_floor", "max_harm", "max_ece", "min_uplift"):
            lowest = -1 if name == "min_uplift" else 0
            limit = getattr(self, name)
            if limit is not None and not lowest <= limit <= 1:
                raise InputError(
                    f"{name} is a share from {lowest} to 1, such as 0.05 for 5%, not {limit:g}."
                )


def _outcome(excess: Estimate, limit: float) -> Outcome:
    if excess.low is None:
        return "too little data"
    return "pass" if excess.value <= limit else "fail" if excess.low > limit else "unclear"


def _check(
    name: str, cases: Sequence[tuple[str, Estimate]], limit: float, gates: bool, *, at_least: bool
) -> Check:
    """Hold the worst of some cases against a limit."""

    def judged(case: tuple[str, Estimate]) -> tuple[int, float]:
        excess, most = (-case[1], -limit) if at_least else (case[1], limit)
        return get_args(Outcome).index(_outcome(excess, most)), excess.value

    if not cases:
        return Check(name, "nothing to measure", limit, None, "too little data", gates)
    what, estimate = worst = max(cases, key=judged)
    return Check(name, what, limit, estimate, get_args(Outcome)[judged(worst)[0]], gates)


def checks(audit: Audit, limits: Limits) -> list[Check]:
    scored = [subset for subset in audit.subsets if subset.windows]
    fusion = audit.fusion
    singles = [
        (f"accuracy of {s.sensors[0]} alone", s.intervals["accuracy"])
        for s in scored
        if len(s.sensors) == 1
    ]
    harms = [
        (f"harm by {least_gain.sensor} beside {joined(least_gain.beside)}", -least_gain.gain)
        for least_gain in audit.least_gains
    ]
    eces = [(f"ECE of {joined(subset.sensors)}", subset.intervals["ece"]) for subset in scored]
    uplifts = [(f"gain of fusion on {fusion.best_single} alone", fusion.uplift)] if fusion else []
    fuses = len(audit.sensors) > 1
    return [
        _check(
            name,
            cases,
            default if given is None else given,
            given is not None or limits.gate,
            at_least=at_least,
        )
        for name, cases, given, default, at_least, applies in (
            (
                "floor",
                singles,
                limits.min_floor,
                audit.accuracy_floor,
                True,
                audit.accuracy_floor > 0,
            ),
            ("monotonicity", harms, limits.max_harm, MAX_HARM, False, fuses),
            ("ece", eces, limits.max_ece, MAX_ECE, False, True),
            ("uplift", uplifts, limits.min_uplift, MIN_UPLIFT, True, fuses),
        )
        if applies or given is not None
    ]


def findings(audit: Audit, limits: Limits) -> list[Finding]:
    most = MAX_HARM if limits.max_harm is None else limits.max_harm
    harms = list(_harms(audit, most))
    for regime in audit.regimes:
        harms += [
            new
            for new in _harms(regime, most, regime.name)
            if all(new.sensors != old.sensors for old in harms)
        ]
    return [
        *_leaks(audit),
        *harms,
        *_of_subsets(audit),
        *_brittleness(audit),
        *_of_regimes(audit),
        *_drifts(audit),
    ]


def _leaks(audit: Audit) -> Iterator[Finding]:
    seen = [
        d.name + f" (as {d.seen_as})" * (d.seen_as != d.name) for d in audit.drives if d.seen_as
    ]
    if seen:
        more = f" and {len(seen) - 5} more" if len(seen) > 5 else ""
        yield Finding("seen", f"Training or calibration saw {', '.join(seen[:5])}{more}.")


def _harms(table: Degradation, most: float, regime: str | None = None) -> Iterator[Finding]:
    for least_gain in table.least_gains:
        if (-least_gain.gain).clearly_above(most):
            where = f"Where {regime}, " if regime else ""
            text = (
                f"{where}{least_gain.sensor} does harm: beside {joined(least_gain.beside)} it "
                f"adds {points(least_gain.gain)}."
            )
            yield Finding("harm", text, [least_gain.sensor], regime)


def _of_subsets(audit: Audit) -> Iterator[Finding]:
    for subset in audit.subsets:
        if not subset.windows:
            continue
        name = joined(subset.sensors)
        gap = subset.intervals["overconfidence"]
        accuracy = subset.intervals["accuracy"]
        state = f"{percent(subset.confidence)} sure and {percent(subset.accuracy)} right"
        if gap.clearly_above(CLEAR_GAP):
            yield Finding(
                "overconfident", f"With {name} the model is too sure: {state}.", subset.sensors
            )
        if (-gap).clearly_above(CLEAR_GAP):
            yield Finding(
                "underconfident", f"With {name} the model is too modest: {state}.", subset.sensors
            )
        if (-accuracy).clearly_above(CLEAR_GAP - subset.expected_accuracy):
            text = (
                f"With {name} it is {percent(accuracy)} right, and "
                f"{percent(subset.expected_accuracy)} was promised."
            )
            yield Finding("below_promise", text, subset.sensors)
        if subset.expected_accuracy >= audit.accuracy_floor and (-accuracy).clearly_above(
            -audit.accuracy_floor
        ):
            text = (
                f"With {name} it answers, but is {percent(accuracy)} right, which is below the "
                "rig's floor."
            )
            yield Finding("below_floor", text, subset.sensors)
    if audit.fusion and (-audit.fusion.uplift).clearly_above(0):
        fusion = audit.fusion
        yield Finding(
            "no_uplift", f"Fusion loses to {fusion.best_single} alone, by {points(-fusion.uplift)}."
        )


def _brittleness(audit: Audit) -> Iterator[Finding]:
    brittle = [
        curve
        for curve in (audit.sweeps.curves if audit.sweeps else ())
        if curve.verdict == "brittle"
    ]
    for sensor in dict.fromkeys(curve.sensor for curve in brittle):
        if sensor is None:
            yield Finding(
                "brittle",
                "The model is brittle: when sensors drop out, one sensor's model does better.",
            )
        else:
            kinds = ", ".join(curve.kind for curve in brittle if curve.sensor == sensor)
            yield Finding(
                "brittle", f"The model is brittle under mild faults of {sensor}: {kinds}.", [sensor]
            )


def _of_regimes(audit: Audit) -> Iterator[Finding]:
    """Find each sensor that clearly matters more in one regime than in the others of its kind."""
    gains: dict[tuple[str, str], dict[str, Estimate]] = {}
    for regime in audit.regimes:
        for difference in regime.leave_one_out:
            if difference.gain.low is not None:
                gains.setdefault((regime.regime, difference.sensor), {})[regime.name] = (
                    difference.gain
                )
    for (_, sensor), by_regime in gains.items():
        name, gain = max(by_regime.items(), key=lambda item: item[1].value)
        others = [other for key, other in by_regime.items() if key != name]
        slight = all(
            other.value <= MAX_HARM and gain.clearly_above(other.high or 0) for other in others
        )
        if others and slight and gain.clearly_above(CLEAR_GAP):
            text = f"{sensor} matters only where {name}: there it adds {points(gain)}."
            yield Finding("one_regime", text, [sensor], name)


def _drifts(audit: Audit) -> Iterator[Finding]:
    for drift in audit.drift:
        if drift.outside > MAX_OUTSIDE:
            text = (
                f"The {drift.of} of {drift.signal} is beyond the range of training in "
                f"{drift.outside:.0%} of windows."
            )
            yield Finding("drift", text, [drift.sensor])
