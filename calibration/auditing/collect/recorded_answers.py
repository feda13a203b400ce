"""What a run answered at the ticks that cannot be redone, for want of their raw data."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum

import numpy as np

from limphome.calibration.auditing.collect.answers import DRIVEN, PATH, Column
from limphome.calibration.kinds.base import Assessor
from limphome.calibration.metrics import Outcomes, Truth
from limphome.runtime.common.types import SECOND, Bools, Ints
from limphome.runtime.core.faults import Fault
from limphome.runtime.core.health.rate import recovery_ns
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.bundle import Bundle
from limphome.runtime.inference.calibration import AnyAnswerer, answerer_of
from limphome.runtime.inference.prediction import Answer, Prediction
from limphome.runtime.inference.predictor import BELOW_FLOOR
from limphome.runtime.recording.reader import RecordedSpan
from limphome.runtime.rig.feeds import UNKNOWN_BAND
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target, TensorTarget
from limphome.runtime.subsets import names_of, subsets_of


class Basis(IntEnum):
    """Where the audit has a tick's answer from."""

    REDONE = 0
    RECORDED = 1
    UNSCORED = 2


def _predictions_at(ticks_ns: Ints, span: RecordedSpan, rig: Rig) -> list[Prediction | None]:
    predictions = span.predictions(rig.targets_of(TensorTarget))
    by_time = {prediction.t: prediction for prediction in predictions}
    return [by_time.get(t_ns / SECOND) for t_ns in ticks_ns.tolist()]


def with_recorded_regimes(
    step: Step, span: RecordedSpan, answerers: Iterable[AnyAnswerer], rig: Rig, recorded_rig: Rig
) -> Step:
    """Return a gap's step with the bands and truth that the run noted, where the rigs agree."""
    bands = step.bands.copy()
    references = {name: truth.copy() for name, truth in step.references.items()}
    noted = {_truth_facts(target) for target in recorded_rig.targets if target.reference}
    same_truth = [own for own in answerers if _truth_facts(own.target) in noted]
    for tick, prediction in enumerate(_predictions_at(step.block.ticks_ns, span, recorded_rig)):
        if prediction is None:
            continue
        for index, regime in enumerate(rig.regimes):
            band = prediction.regimes.get(regime.name)
            known = regime in recorded_rig.regimes and band in regime.bands
            bands[tick, index] = regime.bands.index(band) if known else UNKNOWN_BAND
        for answerer in same_truth:
            answer = prediction.answer_to(answerer.target)
            references[answerer.target.name][tick] = answerer.truth_in(answer)
    return dataclasses.replace(step, bands=bands, references=references)


def _truth_facts(target: Target) -> Hashable:
    return target.output, target.description, target.reference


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


class RecordedAnswers:
    """Supplies the run's own answers to one target, for ticks that cannot be redone.

    One counts only if the audit would have given it too: the same model, on the same data.
    """

    def __init__(
        self, drive: Drive, bundle: Bundle, assessor: Assessor, faults: Sequence[Fault]
    ) -> None:
        assert drive.recording is not None
        self._rig = drive.rig
        self._assessor = assessor
        self._answerer = assessor.answerer
        self._recorded_rig = drive.recording.rig
        # None unless this model ran, on the same decoding
        self._ran: AnyAnswerer | None = None
        ran = drive.recording.header.model
        same_model = ran and ran.graphs_hash == bundle.graphs_hash
        same_inputs = not self._rig.model_difference(self._recorded_rig)
        if (
            ran
            and same_model
            and same_inputs
            and _same_decoding(drive.decoding_rig(), self._recorded_rig)
        ):
            target = assessor.target
            fits = ran.calibration.fits_of(target)
            self._ran = answerer_of(target, self._rig.sensor_names, fits, ran.calibration.coverage)
        # A window holds what a fault has spoilt for some time after that has ended.
        recoveries_ns = {sensor.name: recovery_ns(sensor) for sensor in self._rig.sensors}
        self._faults = [
            dataclasses.replace(fault, to_ns=fault.to_ns + recoveries_ns[fault.sensor])
            for fault in faults
        ]

    def fill_in(
        self,
        columns: Mapping[Column, Outcomes],
        truth: Truth,
        replayed: Step,
        as_run: Step,
        span: RecordedSpan,
    ) -> tuple[dict[Column, Outcomes], Ints]:
        """Fill in the run's answers where a sensor is unrecorded, and give each tick's `Basis`."""
        redone = (replayed.states != State.UNRECORDED).all(axis=1)
        if redone.all():
            return dict(columns), np.full(len(redone), Basis.REDONE)
        present = subsets_of(as_run.present)
        below_floor = self._answerer.withheld(present)
        answers = self._recorded(as_run, span, ~redone, below_floor)
        estimates = self._answerer.estimates_of(answers)
        recorded = self._assessor.outcomes(estimates, truth)
        # A tensor that was answered may have been left out of the recording.
        declined = np.array([bool(answer and answer.no_answer) for answer in answers])
        usable = estimates.answered | declined
        filled = {}
        for column, outcomes in columns.items():
            if column == PATH:
                filled[column] = outcomes.only(redone).overlaid(recorded)
            elif column == DRIVEN:
                filled[column] = outcomes.only(redone).overlaid(recorded.only(~below_floor))
            elif column[0] == "subset":
                in_use = recorded.only(present == column[1])
                filled[column] = outcomes.only(redone | usable).overlaid(in_use)
            else:
                filled[column] = outcomes.only(redone)
        return filled, np.select([redone, usable], [Basis.REDONE, Basis.RECORDED], Basis.UNSCORED)

    def _recorded(
        self, as_run: Step, span: RecordedSpan, wanted: Bools, below_floor: Bools
    ) -> list[Answer | None]:
        """Return the run's answer at each of the `wanted` ticks where it can be used."""
        ticks_ns = as_run.block.ticks_ns
        answers: list[Answer | None] = [None] * len(ticks_ns)
        if self._ran is None:
            return answers
        for fault in self._faults:
            wanted = wanted & ~fault.covers(ticks_ns)
        predictions = _predictions_at(ticks_ns, span, self._recorded_rig)
        subsets = subsets_of(as_run.present).tolist()
        for tick in np.flatnonzero(wanted).tolist():
            prediction = predictions[tick]
            subset = subsets[tick]
            if prediction is None or prediction.present != names_of(subset, self._rig.sensor_names):
                continue
            answer = prediction.answer_to(self._answerer.target)
            if answer.no_answer == BELOW_FLOOR:
                would_give = below_floor[tick]
            else:
                would_give = not subset or self._ran.of(subset) == self._answerer.of(subset)
            answers[tick] = answer if would_give else None
        return answers
