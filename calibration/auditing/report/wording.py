"""An audit's figures as text, and its answer in a few sentences."""

from collections import Counter
from collections.abc import Iterable, Sequence

from limphome.calibration.auditing.analyse.bootstrap import MIN_UNITS, Estimate
from limphome.calibration.auditing.analyse.subset_scores import Use
from limphome.calibration.auditing.collect.outages import DriveOutage
from limphome.calibration.auditing.results import Audit

MOST_NAMED = 5


def _plain(number: float, form: str) -> str:
    """Never "-0.0"."""
    return format(float(format(number, form)) + 0.0, form)


def _spelt(figure: Estimate | float | None, form: str, scale: int, unit: str) -> str:
    if figure is None:
        return "-"
    if not isinstance(figure, Estimate):
        return f"{_plain(scale * figure, form)}{unit}"
    if figure.low is None or figure.high is None:
        return f"{_plain(scale * figure.value, form)}{unit} (too little data)"
    value, low, high = (
        _plain(scale * number, form) for number in (figure.value, figure.low, figure.high)
    )
    return f"{value}{unit} ({low} to {high})"


def percent(figure: Estimate | float | None) -> str:
    return _spelt(figure, ".1f", 100, "%")


def points(figure: Estimate | float | None) -> str:
    return _spelt(figure, "+.1f", 100, " points")


def decimals(figure: Estimate | float | None, digits: int = 3) -> str:
    return _spelt(figure, f".{digits}f", 1, "")


def duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def joined(sensors: Iterable[str]) -> str:
    return " + ".join(sensors) or "no sensor"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def method(audit: Audit) -> str:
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
    if audit.ticks_as_recorded:
        found.append(
            f"{_cannot_be_redone(audit.ticks_as_recorded, audit)} Their failures and their "
            "answers are those that the run recorded, and they cannot show what the unrecorded "
            "sensors add."
        )
    if audit.ticks_unscored:
        found.append(
            f"{_cannot_be_redone(audit.ticks_unscored, audit)} Their failures are those that the "
            "run recorded. They are not scored, since no run answered them with this model and "
            "calibration, on the same inputs."
        )
    if 0 < audit.labelled_ticks < 0.99 * audit.ticks:
        found.append(
            f"{percent(1 - audit.labelled_ticks / audit.ticks)} of the time has no label, and is "
            "not scored."
        )
    found += [
        f"Left out, since it cannot be read: {why}"
        for why in list(audit.failed.values())[:MOST_NAMED]
    ]
    if len(audit.failed) > MOST_NAMED:
        found.append(
            f"{len(audit.failed) - MOST_NAMED} more drives cannot be read. The JSON lists all."
        )
    if audit.fusion and not audit.has_baselines:
        found.append(
            "The bundle has no models trained on one sensor, so its own single-sensor paths stand "
            "in for them. This flatters the uplift."
        )
    return found


def answer(audit: Audit) -> dict[str, str]:
    return {
        "What failed": _failures(audit),
        "What it cost": _cost(audit),
        "The contract": _contract(audit),
    }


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


def _cost(audit: Audit) -> str:
    silent = (
        f"There was no answer at {percent(audit.ticks_without_answer / audit.ticks)} of the ticks."
    )
    if audit.ticks_below_floor:
        silent += (
            f" At {percent(audit.ticks_below_floor / audit.ticks)}, that was because of the rig's "
            "accuracy floor."
        )
    if audit.ticks_unscored:
        silent += f" {percent(audit.ticks_unscored / audit.ticks)} of the ticks are not scored."
    if (
        audit.scored or (audit.ticks_unscored and audit.labelled_ticks)
    ) and not audit.driven.windows:
        return silent
    if not audit.driven.windows:
        guess = (
            f" Going by its own confidence, the model was {percent(audit.estimated_accuracy)} "
            "right: an estimate."
        )
        return (
            "No answer has a label, so accuracy is not "
            f"measured.{guess if audit.estimated_accuracy else ''} {silent}"
        )
    text = f"As driven, the answers were {percent(audit.driven_accuracy)} right"
    scored = [use for use in audit.uses if use.windows]
    fewer = [
        use
        for use in scored
        if not use.injected and len(use.sensors) < len(audit.fullest) and audit.outages
    ]
    parts = {
        f"with {joined(audit.fullest)}": [
            use for use in scored if not use.injected and use.sensors == audit.fullest
        ],
        "with fewer sensors": fewer,
        "under injected faults": [use for use in scored if use.injected],
    }
    told = [f"{_accuracy_in(uses)} {when}" for when, uses in parts.items() if uses]
    return f"{text}: {', '.join(told)}. {silent}" if len(told) > 1 else f"{text}. {silent}"


def _accuracy_in(uses: list[Use]) -> str:
    right = sum(use.windows * (use.accuracy or 0) for use in uses)
    accuracy = right / sum(use.windows for use in uses)
    scored_s = sum(use.seconds - use.unscored_seconds for use in uses)
    return f"{percent(accuracy)} in {duration(scored_s)}"


def _contract(audit: Audit) -> str:
    outcomes: dict[str, list[str]] = {}
    for check in audit.checks:
        outcomes.setdefault(check.outcome, []).append("ECE" if check.name == "ece" else check.name)
    words = {
        "fail": "Broken",
        "unclear": "In doubt",
        "too little data": "Too little data",
        "pass": "Kept",
    }
    text = " ".join(
        f"{word}: {', '.join(outcomes[key])}." for key, word in words.items() if key in outcomes
    )
    fusion = audit.fusion
    if fusion:
        text += (
            f" Against {fusion.best_single} alone, the best single sensor, fusion gives "
            f"{points(fusion.uplift)}."
        )
    return text
