"""What each sensor is worth: the table over subsets, and the comparisons that are read from it."""

from dataclasses import dataclass

import numpy as np

from limphome.calibration import metrics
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
from limphome.calibration.auditing.collect.sums import AGREED, ALL_CONFIDENCE, LABELLED, TICKS
from limphome.calibration.metrics import Bin, Scores
from limphome.runtime.subsets import names_of, ordered

MIN_FULLEST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class SubsetAudit(Scores):
    sensors: list[str]
    expected_accuracy: float  # as the bundle promised
    ticks_in_use: int  # at which exactly this subset was present
    # Accuracy, overconfidence, ece and coverage, where there are labels.
    intervals: dict[str, Estimate]
    reliability: list[Bin]
    mean_confidence: float | None  # these two need no labels
    agreement: float | None  # with the answer of the fullest subset


@dataclass(frozen=True)
class Difference:
    """What a sensor adds to the accuracy of some others."""

    sensor: str
    beside: list[str]
    gain: Estimate


@dataclass(frozen=True)
class Fusion:
    """Accuracies on the ticks at which exactly the fullest subset was present, and recorded."""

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
    subsets = [_subset(table, scorer, subset, fullest) for subset in scorer.subsets]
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
    return Degradation(
        subsets=subsets,
        least_gains=least_gains,
        leave_one_out=leave_one_out,
        worst_single=min(singles, key=lambda single: single.accuracy or 0, default=None),
        fusion=_fusion(
            table.where((table.present == fullest) & (table.basis == Basis.REDONE)),
            sensors,
            fullest,
        ),
    )


def _subset(table: SumsQuery, scorer: SubsetScorer, subset: int, fullest: int) -> SubsetAudit:
    column: Column = ("subset", subset)
    intervals = {
        "accuracy": table.estimate(column, metrics.accuracy_of),
        "overconfidence": table.estimate(column, metrics.overconfidence_of, lowest=-1),
        "ece": table.estimate(column, metrics.ece_of, inflated=True),
        "coverage": table.estimate(column, metrics.coverage_of),
    }
    return SubsetAudit(
        **vars(table.scores(column)),
        sensors=names_of(subset, scorer.bundle.rig.sensor_names),
        expected_accuracy=scorer.confidence.of(subset).accuracy,
        ticks_in_use=table.where(table.present == subset).count(),
        intervals={name: interval for name, interval in intervals.items() if interval},
        reliability=metrics.reliability_of(table.total(column)),
        mean_confidence=table.mean(column, ALL_CONFIDENCE),
        agreement=table.where(table.present == fullest).mean(column, AGREED),
    )


def _fusion(table: SumsQuery, sensors: tuple[str, ...], fullest: int) -> Fusion | None:
    full: Column = ("subset", fullest)
    if fullest.bit_count() < 2 or not (fused := table.estimate(full, metrics.accuracy_of)):
        return None
    found = {
        name: table.estimate(("single", index), metrics.accuracy_of)
        for index, name in enumerate(sensors)
    }
    singles = {name: figure for name, figure in found.items() if figure}
    best = max(singles, key=lambda name: singles[name].value, default=sensors[0])
    average, oracle = (table.estimate(column, metrics.accuracy_of) for column in (AVERAGE, ORACLE))
    uplift = table.gain(full, ("single", sensors.index(best)))
    over_average = table.gain(full, AVERAGE)
    if not (average and oracle and uplift and over_average):
        return None
    return Fusion(fused, singles, best, average, oracle, uplift, over_average)


@dataclass(frozen=True, kw_only=True)
class Use(Scores):
    """The answers that were given while exactly these sensors were present."""

    sensors: list[str]
    injected: bool  # under an injected fault, not a real one
    seconds: float
    unscored_seconds: float  # of those, the time whose answers are not known
    expected_accuracy: float | None
    mean_confidence: float | None  # None where there was no answer
    accuracy_interval: Estimate | None


def uses(table: SumsQuery, scorer: SubsetScorer) -> list[Use]:
    rig = scorer.bundle.rig
    found = []
    for injected in np.unique(table.injected).tolist():
        alike = table.where(table.injected == injected)
        for subset in ordered(alike.present.tolist()):
            cells = alike.where(alike.present == subset)
            found.append(
                Use(
                    **vars(cells.scores(DRIVEN)),
                    sensors=names_of(subset, rig.sensor_names),
                    injected=bool(injected),
                    seconds=cells.count() / rig.tick_hz,
                    unscored_seconds=cells.where(cells.basis == Basis.UNSCORED).count()
                    / rig.tick_hz,
                    expected_accuracy=scorer.confidence.of(subset).accuracy if subset else None,
                    mean_confidence=cells.mean(DRIVEN, ALL_CONFIDENCE),
                    accuracy_interval=cells.estimate(DRIVEN, metrics.accuracy_of),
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
