"""From an audit's figures to its findings. Nothing is called a fault that noise could explain."""

import dataclasses
from collections.abc import Iterator

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.checks import MAX_HARM, Limits
from limphome.calibration.auditing.analyse.subset_scores import Degradation
from limphome.calibration.auditing.report.figures import Words, joined, words_for
from limphome.calibration.auditing.results import Audit, Finding, TargetAudit

# Between two scores as a share of the measure's scale, or between a claim and what came of it.
CLEAR_GAP = 0.05
MAX_OUTSIDE = 0.25  # of a signal's windows, beyond the range of training


def findings(audit: Audit, limits: Limits) -> list[Finding]:
    of_targets = [
        dataclasses.replace(
            finding, text=audit.titled(target.target, finding.text), target=target.target
        )
        for target in audit.all_targets
        for finding in _of_target(target, limits)
    ]
    return [*_leaks(audit), *of_targets, *_drifts(audit)]


def _of_target(target: TargetAudit, limits: Limits) -> list[Finding]:
    words = words_for(target.measure)
    most = target.measure.scale * (MAX_HARM if limits.max_harm is None else limits.max_harm)
    harms = list(_harms(target, words, most))
    for regime in target.regimes:
        harms += [
            new
            for new in _harms(regime, words, most, regime.name)
            if all(new.sensors != old.sensors for old in harms)
        ]
    return [*harms, *_of_subsets(target, words), *_brittleness(target), *_of_regimes(target, words)]


def _leaks(audit: Audit) -> Iterator[Finding]:
    seen = [
        d.name + f" (as {d.seen_as})" * (d.seen_as != d.name) for d in audit.drives if d.seen_as
    ]
    if seen:
        more = f" and {len(seen) - 5} more" if len(seen) > 5 else ""
        yield Finding("seen", f"Training or calibration saw {', '.join(seen[:5])}{more}.")


def _harms(
    table: Degradation, words: Words, most: float, regime: str | None = None
) -> Iterator[Finding]:
    for least_gain in table.least_gains:
        if (-least_gain.gain).clearly_above(most):
            where = f"Where {regime}, " if regime else ""
            text = (
                f"{where}{least_gain.sensor} does harm: beside {joined(least_gain.beside)} it "
                f"{words.effect(least_gain.gain)}."
            )
            yield Finding("harm", text, [least_gain.sensor], regime)


def _of_subsets(target: TargetAudit, words: Words) -> Iterator[Finding]:
    measure = target.measure
    for subset in target.subsets:
        if not subset.windows:
            continue
        name = joined(subset.sensors)
        gap = subset.intervals.get("overconfidence")
        for kind, fault, sign in (("overconfident", "sure", 1), ("underconfident", "modest", -1)):
            if gap and gap.times(sign).clearly_above(CLEAR_GAP):
                text = f"With {name} the model is too {fault}: {words.claim(subset)}."
                yield Finding(kind, text, subset.sensors)
        expected = subset.expected_score
        if expected is None:
            continue
        score = subset.intervals[measure.name]
        # From here on a higher figure is a worse one.
        sign = -measure.sign
        badness = score.times(sign)
        if badness.clearly_above(sign * expected + CLEAR_GAP * measure.scale):
            promised = words.score(expected)
            text = f"With {name} it is {words.state(score)}, and {promised} was promised."
            yield Finding("below_promise", text, subset.sensors)
        floor = target.floor
        if (
            floor is not None
            and sign * expected <= sign * floor
            and badness.clearly_above(sign * floor)
        ):
            limit = "above the rig's max_error" if measure.is_error else "below the rig's floor"
            text = f"With {name} it answers, but is {words.state(score)}, which is {limit}."
            yield Finding("below_floor", text, subset.sensors)
    fusion = target.fusion
    if fusion and (-fusion.uplift).clearly_above(0):
        loss = words.gain(-fusion.uplift)
        yield Finding("no_uplift", f"Fusion loses to {fusion.best_single} alone, by {loss}.")


def _brittleness(target: TargetAudit) -> Iterator[Finding]:
    brittle = [
        curve
        for curve in (target.sweeps.curves if target.sweeps else ())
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


def _of_regimes(target: TargetAudit, words: Words) -> Iterator[Finding]:
    """Find each sensor that clearly matters more in one regime than in the others of its kind."""
    gains: dict[tuple[str, str], dict[str, Estimate]] = {}
    scale = target.measure.scale
    for regime in target.regimes:
        for difference in regime.leave_one_out:
            if difference.gain.low is not None:
                gains.setdefault((regime.regime, difference.sensor), {})[regime.name] = (
                    difference.gain
                )
    for (_, sensor), by_regime in gains.items():
        name, gain = max(by_regime.items(), key=lambda item: item[1].value)
        others = [other for key, other in by_regime.items() if key != name]
        slight = all(
            other.value <= MAX_HARM * scale and gain.clearly_above(other.high or 0)
            for other in others
        )
        if others and slight and gain.clearly_above(CLEAR_GAP * scale):
            text = f"{sensor} matters only where {name}: there it {words.effect(gain)}."
            yield Finding("one_regime", text, [sensor], name)


def _drifts(audit: Audit) -> Iterator[Finding]:
    for drift in audit.drift:
        if drift.outside > MAX_OUTSIDE:
            text = (
                f"The {drift.of} of {drift.signal} is beyond the range of training in "
                f"{drift.outside:.0%} of windows."
            )
            yield Finding("drift", text, [drift.sensor])
