"""What a run answered at the ticks that cannot be redone, for want of their raw data."""

import dataclasses
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np

from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, Column, SubsetScorer
from limphome.calibration.metrics import Answers
from limphome.runtime.common.types import SECOND, Bools, Ints
from limphome.runtime.core.faults import Fault
from limphome.runtime.core.health.rate import recovery_ns
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.core.regimes import UNKNOWN_BAND
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.confidence import Confidence
from limphome.runtime.inference.predictor import Prediction
from limphome.runtime.recording.reader import RecordedSpan
from limphome.runtime.rig.spec import UNLABELLED, Rig
from limphome.runtime.subsets import names_of, subsets_of


class Basis(IntEnum):
    """Where the audit has a tick's answer from."""

    REDONE = 0
    RECORDED = 1
    UNSCORED = 2


def _predictions_at(ticks_ns: Ints, span: RecordedSpan) -> list[Prediction | None]:
    by_time = {prediction.t: prediction for prediction in span.predictions()}
    return [by_time.get(t_ns / SECOND) for t_ns in ticks_ns.tolist()]


def with_recorded_regimes(step: Step, span: RecordedSpan, rig: Rig, recorded_rig: Rig) -> Step:
    """Return a gap's step with the bands and truth that the run noted, where the rigs agree."""
    bands = step.bands.copy()
    reference = None if step.reference is None else step.reference.copy()
    same_truth = rig.reference == recorded_rig.reference and rig.classes == recorded_rig.classes
    for tick, prediction in enumerate(_predictions_at(step.block.ticks_ns, span)):
        if prediction is None:
            continue
        for index, regime in enumerate(rig.regimes):
            band = prediction.regimes.get(regime.name)
            known = regime in recorded_rig.regimes and band in regime.bands
            bands[tick, index] = regime.bands.index(band) if known else UNKNOWN_BAND
        if reference is not None and same_truth:
            reference[tick] = (
                UNLABELLED if prediction.truth is None else rig.classes.index(prediction.truth)
            )
    return dataclasses.replace(step, bands=bands, reference=reference)


def _same_decoding(rig: Rig, recorded_rig: Rig) -> bool:
    """Tell whether each sensor reads the same values, from the same place on the wire."""
    for sensor, recorded in zip(rig.sensors, recorded_rig.sensors, strict=True):
        if (sensor.link, sensor.ranges) != (recorded.link, recorded.ranges):
            return False
        link = rig.links[sensor.link]
        recorded_link = recorded_rig.links[sensor.link]
        if any(
            link.place_of(signal) != recorded_link.place_of(signal) for signal in sensor.signals
        ):
            return False
    return True


def _merged(answers: Answers, others: Answers) -> Answers:
    """Return `answers`, with the `others` at the ticks that those have."""
    taken = others.answered
    return Answers(
        np.where(taken, others.labels, answers.labels),
        np.where(taken, others.confidence, answers.confidence),
        np.where(taken[:, None], others.in_set, answers.in_set),
    )


class RecordedAnswers:
    """Supplies the run's own answers for ticks that cannot be redone.

    One counts only if the audit would have given it too: the same model, on the same data.
    """

    def __init__(self, drive: Drive, scorer: SubsetScorer, faults: Sequence[Fault]) -> None:
        assert drive.recording is not None
        self._rig = drive.rig
        self._confidence = scorer.confidence
        self._recorded_rig = drive.recording.rig
        # None unless this model ran, on the same decoding
        self._recorded_confidence: Confidence | None = None
        ran = drive.recording.header.model
        same_model = ran and ran.graphs_hash == scorer.bundle.graphs_hash
        same_inputs = not self._rig.model_difference(self._recorded_rig)
        if (
            ran
            and same_model
            and same_inputs
            and _same_decoding(drive.decoding_rig(), self._recorded_rig)
        ):
            self._recorded_confidence = Confidence(ran.calibration, self._rig.sensor_names)
        # A window holds what a fault has spoilt for some time after that has ended.
        recoveries_ns = {sensor.name: recovery_ns(sensor) for sensor in self._rig.sensors}
        self._faults = [
            dataclasses.replace(fault, to_ns=fault.to_ns + recoveries_ns[fault.sensor])
            for fault in faults
        ]

    def fill_in(
        self, columns: Mapping[Column, Answers], replayed: Step, as_run: Step, span: RecordedSpan
    ) -> tuple[dict[Column, Answers], Ints]:
        """Fill in the run's answers where a sensor is unrecorded, and give each tick's `Basis`."""
        redone = (replayed.states != State.UNRECORDED).all(axis=1)
        if redone.all():
            return dict(columns), np.full(len(redone), Basis.REDONE)
        present = subsets_of(as_run.present)
        below_floor = self._confidence.below(self._rig.accuracy_floor, present)
        recorded, usable = self._recorded(as_run, span, ~redone, below_floor)
        filled = {}
        for column, answers in columns.items():
            if column == PATH:
                filled[column] = _merged(answers.only(redone), recorded)
            elif column == DRIVEN:
                filled[column] = _merged(answers.only(redone), recorded.only(~below_floor))
            elif column[0] == "subset":
                filled[column] = _merged(
                    answers.only(redone | usable), recorded.only(present == column[1])
                )
            else:
                filled[column] = answers.only(redone)
        return filled, np.select([redone, usable], [Basis.REDONE, Basis.RECORDED], Basis.UNSCORED)

    def _recorded(
        self, as_run: Step, span: RecordedSpan, wanted: Bools, below_floor: Bools
    ) -> tuple[Answers, Bools]:
        """Return the run's answers at the `wanted` ticks, and which of them can be used."""
        ticks_ns = as_run.block.ticks_ns
        classes = self._rig.classes
        probs = np.full((len(ticks_ns), len(classes)), np.nan)
        in_set = np.zeros(probs.shape, bool)
        usable = np.zeros(len(ticks_ns), bool)
        for fault in self._faults:
            wanted = wanted & ~fault.covers(ticks_ns)
        predictions = _predictions_at(ticks_ns, span)
        subsets = subsets_of(as_run.present).tolist()
        for tick in np.flatnonzero(wanted).tolist():
            prediction = predictions[tick]
            if prediction is None or not self._would_give(
                prediction, subsets[tick], below_floor[tick]
            ):
                continue
            usable[tick] = True
            if prediction.probs:
                probs[tick] = prediction.probs
                in_set[tick] = [name in prediction.label_set for name in classes]
        return Answers.of(probs, in_set), usable

    def _would_give(self, prediction: Prediction, subset: int, below_floor: bool) -> bool:
        if self._recorded_confidence is None or prediction.present != names_of(
            subset, self._rig.sensor_names
        ):
            return False
        if prediction.no_answer == "below_floor":
            return below_floor
        return not subset or self._recorded_confidence.of(subset) == self._confidence.of(subset)
