"""From windows to predictions: the path for each tick's subset, then its calibration."""

from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from limphome.runtime.common.types import SECOND
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.confidence import Calibration, Confidence
from limphome.runtime.rig.spec import UNLABELLED, Rig
from limphome.runtime.subsets import subset_of

UNKNOWN_REGIME = "unknown"
MOST_SITUATIONS = 256
STATE_WORDS = [state.word for state in State]


class Prediction(msgspec.Struct):
    """One tick's result.

    With no answer, `no_answer` says why and the label, confidence and probs are None.
    """

    t: float
    present: list[str]
    absent: dict[str, str]
    label: str | None = None
    confidence: float | None = None
    probs: list[float] | None = None
    label_set: list[str] = []
    regimes: dict[str, str] = {}
    latency_ms: float | None = None  # from the tick's time to the answer, in a live run
    no_answer: str | None = None
    truth: str | None = None  # by the rig's reference signal

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class _Situation(NamedTuple):
    """What follows from the sensors' states."""

    subset: int  # the empty one where the floor forbids an answer
    present: list[str]
    absent: dict[str, str]
    no_answer: str  # should there be none


class Predictor:
    def __init__(
        self, rig: Rig, backend: Backend, calibration: Calibration, *, batched: bool = False
    ) -> None:
        self._rig = rig
        self._infer = backend.infer_many if batched else backend.infer_each
        self._confidence = Confidence(calibration, rig.sensor_names)
        self._situation = lru_cache(MOST_SITUATIONS)(self._situation_of)
        self._regimes = lru_cache(MOST_SITUATIONS)(self._regimes_of)

    def predict(self, step: Step) -> list[Prediction]:
        """Return one prediction for each tick of the step."""
        situations = [self._situation(*states) for states in step.states.tolist()]
        subsets = np.array([[situation.subset for situation in situations]], np.int64)
        all_probs, in_set = self._confidence.apply(
            subsets[0], self._infer(subsets, step.windows)[0]
        )
        classes = self._rig.classes
        predictions = []
        ticks = (
            step.block.ticks_ns.tolist(),
            situations,
            step.bands.tolist(),
            all_probs.tolist(),
            in_set.tolist(),
        )
        for t_ns, situation, bands, probs, members in zip(*ticks, strict=True):
            tick = Prediction(t_ns / SECOND, situation.present.copy(), situation.absent.copy())
            tick.regimes = self._regimes(*bands).copy()
            ranked = sorted(
                compress(range(len(probs)), members), key=probs.__getitem__, reverse=True
            )
            if ranked:
                tick.label = classes[ranked[0]]
                tick.confidence = probs[ranked[0]]
                tick.probs = probs
                tick.label_set = [classes[index] for index in ranked]
            else:
                tick.no_answer = situation.no_answer
            predictions.append(tick)
        if step.reference is not None:
            for prediction, truth in zip(predictions, step.reference.tolist(), strict=True):
                prediction.truth = None if truth == UNLABELLED else classes[truth]
        return predictions

    def _situation_of(self, *states: int) -> _Situation:
        sensors = self._rig.sensor_names
        absent = {
            name: STATE_WORDS[state] for name, state in zip(sensors, states, strict=True) if state
        }
        present = [name for name in sensors if name not in absent]
        subset = subset_of(present, sensors)
        if self._confidence.below(self._rig.accuracy_floor, np.array([subset]))[0]:
            return _Situation(0, present, absent, "below_floor")
        return _Situation(subset, present, absent, "non_finite_output" if subset else "no_sensors")

    def _regimes_of(self, *bands: int) -> dict[str, str]:
        """An unknown band is -1, which picks the last name."""
        return {
            regime.name: (*regime.bands, UNKNOWN_REGIME)[at]
            for regime, at in zip(self._rig.regimes, bands, strict=True)
        }
