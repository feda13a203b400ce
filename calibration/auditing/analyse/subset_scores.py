"""What each sensor is worth: the table over subsets, and the comparisons that are read from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.query import SumsQuery
from limphome.calibration.auditing.collect.answers import (
    AVERAGE,
    DRIVEN,
    ORACLE,
    Column,
    SubsetScorer,
)
from limphome.calibration.auditing.collect.recorded_answers import Basis
from limphome.calibration.metrics import (
    ALL_STATED,
    ANSWERED,
    LABELLED,
    NEARNESS,
    TICKS,
    Bin,
    Scores,
)
from limphome.runtime.subsets import names_of, ordered

MIN_FULLEST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SubsetScores(Scores):
    """Scores, with what is known of a subset even where there are no labels."""

    sensors: list[str]
    expected_score: float | None  # as the bundle promised
    expected_accuracy: float | None  # the same, for a class
    # Of all its answers. The second of each pair is against the answers of the fullest subset.
    mean_confidence: float | None = None
    agreement: float | None = None
    mean_width: float | None = None
    distance: float | None = None  # the root of the mean squared difference


@dataclass(frozen=True, kw_only=True)
class SubsetAudit(SubsetScores):
    ticks_in_use: int  # at which exactly this subset was present
    intervals: dict[str, Estimate]  # of its score and its calibration, where there are labels
    reliability: list[Bin]


@dataclass(frozen=True)
class Difference:
    """How much better the score of some other sensors is with this one."""

    sensor: str
    beside: list[str]
    gain: Estimate


@dataclass(frozen=True)
class Fusion:
    """Scores on the ticks at which exactly the fullest subset was present, and recorded."""

    fused: Estimate
    singles: dict[str, Estimate]
    best_single: str
    average: Estimate
    oracle: Estimate
    uplift: Estimate  # over the best single
    over_average: Estimate


@dataclass(frozen=True, kw_only=True)
class Degradation:
    subsets: list[SubsetAudit]
    least_gains: list[Difference]  # for each sensor, where it adds least; below 0 it does harm
    leave_one_out: list[Difference]
    worst_single: SubsetAudit | None
    fusion: Fusion | None


def fullest_subset(table: SumsQuery) -> int:
    """Return the largest subset that was in use for a fair share of the time.

    Labelled time counts, if there is any.
    """
    place = LABELLED if table.where(table.present > 0).count(LABELLED) else TICKS
    used = [
        subset for subset in ordered(table.present.tolist()) if ("subset", subset) in table.columns
    ]
    ticks = {subset: table.where(table.present == subset).count(place) for subset in used}
    enough = min(MIN_FULLEST_SHARE * sum(ticks.values()), max(ticks.values(), default=0))
    return max(
        (subset for subset in used if ticks[subset] >= enough),
        key=lambda s: (s.bit_count(), ticks[s]),
        default=0,
    )


def degradation(table: SumsQuery, scorer: SubsetScorer, fullest: int) -> Degradation:
    sensors = scorer.bundle.rig.sensor_names
    subsets = [_subset(table, sensors, subset, fullest) for subset in scorer.subsets]
    least_gains = []
    leave_one_out = []
    for index, sensor in enumerate(sensors):
        found = {}
        for subset in scorer.subsets:
            others: Column = ("subset", subset & ~(1 << index))
            if (
                subset >> index & 1
                and others in table.columns
                and (gain := table.gain(("subset", subset), others))
            ):
                found[subset] = Difference(sensor, names_of(others[1], sensors), gain)
        if found:  # the surest harm, or else the least gain
            least_gains.append(
                min(
                    found.values(),
                    key=lambda difference: (
                        min(difference.gain.high or 0, 0),
                        difference.gain.value,
                    ),
                )
            )
        if fullest in found:
            leave_one_out.append(found[fullest])
    singles = [subset for subset in subsets if len(subset.sensors) == 1 and subset.windows]
    sign = table.assessor.measure.sign
    return Degradation(
        subsets=subsets,
        least_gains=least_gains,
        leave_one_out=leave_one_out,
        worst_single=min(singles, key=lambda single: sign * (single.score or 0), default=None),
        fusion=_fusion(
            table.where((table.present == fullest) & (table.basis == Basis.REDONE)),
            sensors,
            fullest,
        ),
    )


def _subset_scores(
    table: SumsQuery, column: Column, sensors: list[str], subset: int, nearness: float | None = None
) -> dict[str, Any]:
    """Return the fields of `SubsetScores`."""
    assessor = table.assessor
    expected = assessor.answerer.of(subset).expected if subset else None
    return {
        **vars(table.scores(column)),
        **assessor.label_free(table.mean(column, ALL_STATED), nearness),
        "sensors": sensors,
        "expected_score": expected,
        "expected_accuracy": assessor.measure.as_accuracy(expected),
    }


def _subset(table: SumsQuery, sensors: tuple[str, ...], subset: int, fullest: int) -> SubsetAudit:
    column: Column = ("subset", subset)
    nearness = table.where(table.present == fullest).mean(column, NEARNESS)
    return SubsetAudit(
        **_subset_scores(table, column, names_of(subset, sensors), subset, nearness),
        ticks_in_use=table.where(table.present == subset).count(),
        intervals=table.estimates(column),
        reliability=table.assessor.reliability(table.total(column)),
    )


def _fusion(table: SumsQuery, sensors: tuple[str, ...], fullest: int) -> Fusion | None:
    full: Column = ("subset", fullest)
    fused = table.score(full) if fullest.bit_count() > 1 else None
    if not fused:
        return None
    found = {name: table.score(("single", index)) for index, name in enumerate(sensors)}
    singles = {name: figure for name, figure in found.items() if figure}
    sign = table.assessor.measure.sign
    best = max(singles, key=lambda name: sign * singles[name].value, default=sensors[0])
    average = table.score(AVERAGE)
    oracle = table.score(ORACLE)
    uplift = table.gain(full, ("single", sensors.index(best)))
    over_average = table.gain(full, AVERAGE)
    if not (average and oracle and uplift and over_average):
        return None
    return Fusion(fused, singles, best, average, oracle, uplift, over_average)


@dataclass(frozen=True, kw_only=True)
class Use(SubsetScores):
    """The answers that were given while exactly these sensors were present."""

    injected: bool  # under an injected fault, not a real one
    seconds: float
    unscored_seconds: float  # of those, the time whose answers are not known
    answered: bool  # at any of its ticks
    score_interval: Estimate | None


def uses(table: SumsQuery, scorer: SubsetScorer) -> list[Use]:
    rig = scorer.bundle.rig
    found = []
    for injected in np.unique(table.injected).tolist():
        alike = table.where(table.injected == injected)
        for subset in ordered(alike.present.tolist()):
            cells = alike.where(alike.present == subset)
            unscored = cells.where(cells.basis == Basis.UNSCORED)
            found.append(
                Use(
                    **_subset_scores(cells, DRIVEN, names_of(subset, rig.sensor_names), subset),
                    injected=bool(injected),
                    seconds=cells.count() / rig.tick_hz,
                    unscored_seconds=unscored.count() / rig.tick_hz,
                    answered=cells.count(ANSWERED) > 0,
                    score_interval=cells.score(DRIVEN),
                )
            )
    return found


@dataclass(frozen=True)
class Comparison:
    """Two bundles, on the ticks that both could answer with these sensors."""

    sensors: list[str]
    ours: Scores
    theirs: Scores
    gain: Estimate | None


def comparisons(table: SumsQuery, scorer: SubsetScorer) -> list[Comparison]:
    return [
        Comparison(
            names_of(subset, scorer.bundle.rig.sensor_names),
            table.scores(("ours", subset)),
            table.scores(("theirs", subset)),
            table.gain(("ours", subset), ("theirs", subset)),
        )
        for subset in scorer.subsets
    ]
