"""An audit's answer in a few sentences, and what a reader must know before its figures."""

from collections import Counter
from collections.abc import Iterator, Sequence

from limphome.calibration.auditing.analyse.bootstrap import MIN_UNITS
from limphome.calibration.auditing.analyse.subset_scores import Use
from limphome.calibration.auditing.collect.outages import DriveOutage
from limphome.calibration.auditing.report.figures import (
    Words,
    counted,
    duration,
    joined,
    percent,
    words_for,
)
from limphome.calibration.auditing.results import Audit, TargetAudit

MOST_NAMED = 5


def method(audit: TargetAudit) -> str:
    """Say where the intervals come from."""
    if audit.bootstrap_block_s is None:
        return (
            "Brackets give 95% intervals, by a bootstrap over "
            f"{counted(audit.bootstrap_units, 'group')}."
        )
    return (
        f"Brackets give 95% intervals. With under {MIN_UNITS} labelled groups, the bootstrap is "
        f"over {counted(audit.bootstrap_units, 'block')} of {duration(audit.bootstrap_block_s)}, "
        "so they do not show how another day would go."
    )


def _cannot_be_redone(ticks: int, audit: Audit) -> str:
    return (
        f"{ticks:,} of the {counted(audit.ticks, 'tick')} cannot be redone, since their data was "
        "not all recorded."
    )


def cautions(audit: Audit) -> list[str]:
    """What a reader must know before the figures."""
    found = []
    seen = audit.seen_groups
    if seen:
        listed = ", ".join(seen[:MOST_NAMED]) + (", ..." if len(seen) > MOST_NAMED else "")
        found.append(
            f"The model has seen {len(seen)} of these groups in training or calibration "
            f"({listed}), so the figures flatter it."
        )
    simulated = sum(drive.tags.get("source") == "simulated" for drive in audit.drives)
    if simulated:
        found.append(f"{simulated} of these {len(audit.drives)} drives are simulated.")
    if audit.faults:
        found.append(f"Every figure is with these faults injected: {', '.join(audit.faults)}.")
    for target in audit.all_targets:
        found += [audit.titled(target.target, text) for text in _target_cautions(audit, target)]
    found += [
        f"Left out, since it cannot be read: {why}"
        for why in list(audit.failed.values())[:MOST_NAMED]
    ]
    if len(audit.failed) > MOST_NAMED:
        found.append(
            f"{len(audit.failed) - MOST_NAMED} more drives cannot be read. The JSON lists all."
        )
    if not audit.has_baselines and any(target.fusion for target in audit.all_targets):
        found.append(
            "The bundle has no models trained on one sensor, so its own single-sensor paths stand "
            "in for them. This flatters the uplift."
        )
    return found


def _target_cautions(audit: Audit, target: TargetAudit) -> Iterator[str]:
    if target.ticks_as_recorded:
        yield (
            f"{_cannot_be_redone(target.ticks_as_recorded, audit)} Their failures and their "
            "answers are those that the run recorded, and they cannot show what the unrecorded "
            "sensors add."
        )
    if target.ticks_unscored:
        yield (
            f"{_cannot_be_redone(target.ticks_unscored, audit)} Their failures are those that the "
            "run recorded. They are not scored, since no run answered them with this model and "
            "calibration, on the same inputs."
        )
    if 0 < target.labelled_ticks < 0.99 * audit.ticks:
        share = percent(1 - target.labelled_ticks / audit.ticks)
        yield f"{share} of the time has no label, and is not scored."


def answer(audit: Audit) -> dict[str, str]:
    texts = {"What failed": _failures(audit)}
    for target in audit.all_targets:
        of_target = f" ({target.target})" if audit.targets else ""
        texts[f"What it cost{of_target}"] = _cost(audit, target)
        contract = _contract(audit, target)
        if contract:
            texts[f"The contract{of_target}"] = contract
    return texts


def _outages(outages: Sequence[DriveOutage], never: Sequence[str]) -> str:
    seconds: dict[str, float] = {}
    for outage in outages:
        seconds[outage.sensor] = seconds.get(outage.sensor, 0) + outage.end_s - outage.start_s
    parts = []
    for sensor in sorted(seconds, key=lambda sensor: -seconds[sensor])[:MOST_NAMED]:
        reasons = Counter(outage.reason for outage in outages if outage.sensor == sensor)
        times = "once" if reasons.total() == 1 else f"{reasons.total():,} times"
        extent = "throughout" if sensor in never else f"{times}, for {duration(seconds[sensor])}"
        last = sum(
            outage.to_the_end
            for outage in outages
            if outage.sensor == sensor and sensor not in never
        )
        ending = f"; {last} until a drive's end" if last else ""
        parts.append(f"{sensor} was out {extent} ({', '.join(reasons)}{ending})")
    return "; ".join(parts) + (
        f"; and {len(seconds) - MOST_NAMED} more sensors" if len(seconds) > MOST_NAMED else ""
    )


def _failures(audit: Audit) -> str:
    real, injected = (
        [outage for outage in audit.outages if outage.injected == kind] for kind in (False, True)
    )
    never = [name for name in audit.sensors if not any(name in use.sensors for use in audit.uses)]
    text = f"In {duration(audit.seconds)} of driving, " + (
        f"{_outages(real, never)}." if real else "no sensor failed."
    )
    if injected:
        text += f" By injected faults, {_outages(injected, never)}."
    if audit.timing and audit.timing.missed_ticks:
        text += f" The host stalled, and missed {counted(audit.timing.missed_ticks, 'tick')}."
    return text


def _silence(audit: Audit, target: TargetAudit) -> str:
    text = (
        f"There was no answer at {percent(target.ticks_without_answer / audit.ticks)} of the ticks."
    )
    if target.ticks_below_floor:
        floor = "max_error" if target.measure.is_error else "accuracy floor"
        share = percent(target.ticks_below_floor / audit.ticks)
        text += f" At {share}, that was because of the rig's {floor}."
    if target.ticks_unscored:
        text += f" {percent(target.ticks_unscored / audit.ticks)} of the ticks are not scored."
    return text


def _cost(audit: Audit, target: TargetAudit) -> str:
    words = words_for(target.measure)
    silent = _silence(audit, target)
    if not target.driven.windows:
        if target.scored or (target.ticks_unscored and target.labelled_ticks):
            return silent
        text = f"No answer has a label, so {words.title} is not measured."
        if target.kind == "tensor":
            text = "It has no score, so each subset is set against the answer with all sensors."
        if target.estimated_accuracy:
            guess = words.state(target.estimated_accuracy)
            text += f" Going by its own confidence, the model was {guess}: an estimate."
        return f"{text} {silent}"
    text = f"As driven, the answers were {words.state(target.driven_score)}"
    real = [use for use in target.uses if use.windows and not use.injected]
    fewer = [use for use in real if len(use.sensors) < len(target.fullest) and audit.outages]
    parts = {
        f"with {joined(target.fullest)}": [use for use in real if use.sensors == target.fullest],
        "with fewer sensors": fewer,
        "under injected faults": [use for use in target.uses if use.windows and use.injected],
    }
    told = [f"{_score_in(uses, words)} {when}" for when, uses in parts.items() if uses]
    return f"{text}: {', '.join(told)}. {silent}" if len(told) > 1 else f"{text}. {silent}"


def _score_in(uses: list[Use], words: Words) -> str:
    power = 2 if words.measure.is_error else 1
    total = sum(use.windows * (use.score or 0) ** power for use in uses)
    score = float(words.measure.of_total(total, sum(use.windows for use in uses)))
    scored_s = sum(use.seconds - use.unscored_seconds for use in uses)
    return f"{words.score(score)} in {duration(scored_s)}"


def _contract(audit: Audit, target: TargetAudit) -> str:
    outcomes: dict[str, list[str]] = {}
    for check in (check for check in audit.checks if check.target == target.target):
        outcomes.setdefault(check.outcome, []).append("ECE" if check.name == "ece" else check.name)
    verdicts = {
        "fail": "Broken",
        "unclear": "In doubt",
        "too little data": "Too little data",
        "pass": "Kept",
    }
    text = " ".join(
        f"{word}: {', '.join(outcomes[key])}." for key, word in verdicts.items() if key in outcomes
    )
    fusion = target.fusion
    if fusion:
        text += (
            f" Against {fusion.best_single} alone, the best single sensor, fusion "
            f"{words_for(target.measure).effect(fusion.uplift)}."
        )
    return text
