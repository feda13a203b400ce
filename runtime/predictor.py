"""From the core's windows to predictions: the path for each tick's subset, then that subset's calibration."""

import msgspec
import numpy as np

from limphome.runtime.backends.base import Backend
from limphome.runtime.confidence import Calibration, Confidence
from limphome.runtime.core import Step
from limphome.runtime.health import State
from limphome.runtime.rig import UNLABELLED, Rig
from limphome.runtime.subsets import subsets_of
from limphome.runtime.units import SECOND

UNKNOWN_REGIME = "unknown"
STATE_WORDS = [state.word for state in State]


class Prediction(msgspec.Struct):
    """One tick's result. With no answer, `no_answer` says why and the label, confidence and probs are None."""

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


class Predictor:
    def __init__(self, rig: Rig, backend: Backend, calibration: Calibration, *, batched: bool = False) -> None:
        self._rig = rig
        self._sensors = rig.sensor_names
        self._infer = backend.infer_many if batched else backend.infer_each
        self._confidence = Confidence(calibration, self._sensors)
        # An unknown band is -1, which picks the last name.
        self._bands = [(regime.name, (*regime.bands, UNKNOWN_REGIME)) for regime in rig.regimes]

    def predict(self, step: Step) -> list[Prediction]:
        """Return one prediction for each tick of the step."""
        predictions = [
            self._unanswered(*tick)
            for tick in zip(step.block.ticks_ns.tolist(), step.states.tolist(), step.bands.tolist(), strict=True)
        ]
        if step.reference is not None:
            for prediction, truth in zip(predictions, step.reference.tolist(), strict=True):
                prediction.truth = None if truth == UNLABELLED else self._rig.classes[truth]
        subsets = subsets_of(step.present)
        if floor := self._rig.accuracy_floor:
            for tick in np.flatnonzero(self._confidence.below(floor, subsets)).tolist():
                predictions[tick].no_answer, subsets[tick] = "below_floor", 0
        all_probs, in_set = self._confidence.apply(subsets, self._infer(subsets[None], step.windows)[0])
        ranks, classes = (-all_probs).argsort(axis=1, kind="stable").tolist(), self._rig.classes
        answers = zip(predictions, all_probs.tolist(), ranks, in_set.sum(axis=1).tolist(), strict=True)
        for prediction, probs, ranked, size in answers:
            if size:
                prediction.label, prediction.confidence = classes[ranked[0]], probs[ranked[0]]
                prediction.probs, prediction.no_answer = probs, None
                prediction.label_set = [classes[index] for index in ranked[:size]]
        return predictions

    def _unanswered(self, t_ns: int, states: list[int], bands: list[int]) -> Prediction:
        absent = {name: STATE_WORDS[state] for name, state in zip(self._sensors, states, strict=True) if state}
        return Prediction(
            t_ns / SECOND,
            [name for name in self._sensors if name not in absent],
            absent,
            regimes={name: names[band] for (name, names), band in zip(self._bands, bands, strict=True)},
            no_answer="no_sensors" if all(states) else "non_finite_output",
        )
