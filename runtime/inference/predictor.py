"""From windows to predictions: the path for each tick's subset, then its calibration."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from limphome.runtime.common.types import SECOND
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import subset_of

UNKNOWN_REGIME = "unknown"
BELOW_FLOOR = "below_floor"
MOST_SITUATIONS = 256
STATE_WORDS = [state.word for state in State]


class _Situation(NamedTuple):
    """What follows from the sensors' states."""

    subset: int  # the empty one where the floors forbid every answer
    present: list[str]
    absent: dict[str, str]
    reasons: list[str]  # for each target, should it have no answer


class Predictor:
    def __init__(
        self, rig: Rig, backend: Backend, calibration: Calibration, *, batched: bool = False
    ) -> None:
        self._rig = rig
        self._infer = backend.infer_many if batched else backend.infer_each
        self._answerers = calibration.answerers(rig)
        self._situation = lru_cache(MOST_SITUATIONS)(self._situation_of)
        self._regimes = lru_cache(MOST_SITUATIONS)(self._regimes_of)

    def predict(self, step: Step) -> list[Prediction]:
        """Return one prediction for each tick of the step."""
        situations = [self._situation(*states) for states in step.states.tolist()]
        subsets = np.array([[situation.subset for situation in situations]], np.int64)
        outputs = self._infer(subsets, step.windows)
        ticks = zip(step.block.ticks_ns.tolist(), situations, step.bands.tolist(), strict=True)
        predictions = [
            Prediction(
                t_ns / SECOND,
                situation.present.copy(),
                situation.absent.copy(),
                regimes=self._regimes(*bands).copy(),
            )
            for t_ns, situation, bands in ticks
        ]
        for index, answerer in enumerate(self._answerers):
            target = answerer.target
            reasons = [situation.reasons[index] for situation in situations]
            output = outputs[target.output][0]
            if BELOW_FLOOR in reasons:
                output[np.equal(reasons, BELOW_FLOOR)] = np.nan
            answers = answerer.answers(answerer.estimate(subsets[0], output), reasons)
            if target.reference:
                for answer, truth in zip(
                    answers, step.references[target.name].tolist(), strict=True
                ):
                    if not math.isnan(truth):
                        answerer.add_truth(answer, truth)
            for prediction, answer in zip(predictions, answers, strict=True):
                if target.short:
                    prediction.set_class_answer(answer)
                else:
                    prediction.targets[target.name] = answer
        first = self._rig.targets[0]
        for prediction in () if first.short else predictions:
            if not prediction.answered:
                prediction.no_answer = prediction.targets[first.name].no_answer
        return predictions

    def _situation_of(self, *states: int) -> _Situation:
        sensors = self._rig.sensor_names
        absent = {
            name: STATE_WORDS[state] for name, state in zip(sensors, states, strict=True) if state
        }
        present = [name for name in sensors if name not in absent]
        subset = subset_of(present, sensors)
        withheld = [answerer.withheld(np.array([subset]))[0] for answerer in self._answerers]
        otherwise = "non_finite_output" if subset else "no_sensors"
        reasons = [BELOW_FLOOR if too_poor else otherwise for too_poor in withheld]
        return _Situation(0 if all(withheld) else subset, present, absent, reasons)

    def _regimes_of(self, *bands: int) -> dict[str, str]:
        """An unknown band is -1, which picks the last name."""
        return {
            regime.name: (*regime.bands, UNKNOWN_REGIME)[at]
            for regime, at in zip(self._rig.regimes, bands, strict=True)
        }
