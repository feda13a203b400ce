"""One tick's result, and the answer that it holds for each kind of target."""

import math
from typing import ClassVar

import msgspec

from limphome.runtime.common.types import Floats
from limphome.runtime.rig.targets import Target

FLOAT_DIGITS = 7


def within(value: float, margin: float) -> str:
    """Write a value with enough digits to show two of its margin."""
    digits = math.log10(abs(value) / margin) if value and margin else FLOAT_DIGITS
    return format(value, f".{min(FLOAT_DIGITS, max(0, math.ceil(digits))) + 2}g")


class ClassAnswer(msgspec.Struct, tag_field="kind", tag="class"):
    label: str | None = None
    confidence: float | None = None
    probs: list[float] | None = None
    label_set: list[str] = []
    no_answer: str | None = None
    truth: str | None = None  # by the target's reference signal

    TALLIED: ClassVar = ("accuracy",)

    def text(self) -> str:
        others = f" (or {', '.join(self.label_set[1:])})" if self.label_set[1:] else ""
        return f"{self.label} {self.confidence:.0%}{others}"

    def tally(self) -> tuple[float, ...] | None:
        """Return what to add up for a running score, if it has both an answer and a truth."""
        return None if self.label is None or self.truth is None else (self.label == self.truth,)

    @staticmethod
    def tallied(means: list[float]) -> list[str]:
        """Spell the figures of TALLIED, from the means of `tally`."""
        return [f"{means[0]:.1%}"]


class NumberAnswer(msgspec.Struct, tag_field="kind", tag="number"):
    value: float | None = None
    low: float | None = None
    high: float | None = None
    no_answer: str | None = None
    truth: float | None = None

    TALLIED: ClassVar = ("RMSE", "coverage", "width")

    @property
    def half_width(self) -> float:
        return 0.0 if self.low is None or self.high is None else (self.high - self.low) / 2

    def text(self) -> str:
        return f"{within(self.value or 0, self.half_width)} +/- {self.half_width:.2g}"

    def tally(self) -> tuple[float, ...] | None:
        if self.value is None or self.truth is None:
            return None
        error = self.value - self.truth
        return error * error, abs(error) <= self.half_width, 2 * self.half_width

    @staticmethod
    def tallied(means: list[float]) -> list[str]:
        squared_error, coverage, width = means
        return [f"{squared_error**0.5:.3g}", f"{coverage:.1%}", f"{width:.3g}"]


class TensorAnswer(msgspec.Struct, tag_field="kind", tag="tensor", dict=True):
    """Its `value` is no field, and so stays out of the JSON."""

    no_answer: str | None = None

    TALLIED: ClassVar = ()

    @property
    def value(self) -> Floats | None:
        return vars(self).get("value")

    def holding(self, value: Floats) -> "TensorAnswer":
        vars(self)["value"] = value
        return self

    def __copy__(self) -> "TensorAnswer":
        copied = TensorAnswer(self.no_answer)
        vars(copied).update(vars(self))
        return copied

    def __reduce__(self) -> tuple[object, ...]:
        """Keep the value when pickled, as in a queue to another process."""
        return TensorAnswer, (self.no_answer,), vars(self)

    def text(self) -> str:
        return "a tensor"

    def tally(self) -> None:
        return None

    @staticmethod
    def tallied(means: list[float]) -> list[str]:
        return []


Answer = ClassAnswer | NumberAnswer | TensorAnswer


class Prediction(msgspec.Struct):
    """One tick's result.

    The answer to `[task] classes` has its fields here, and the others are in `targets`. A rig
    without those classes has `no_answer` here if none of its targets has an answer.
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
    truth: str | None = None
    targets: dict[str, Answer] = {}

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def answer_to(self, target: Target) -> Answer:
        return self.class_answer() if target.short else self.targets[target.name]

    def class_answer(self) -> ClassAnswer:
        """Return the fields at the top as an answer like the others."""
        return ClassAnswer(
            self.label, self.confidence, self.probs, self.label_set, self.no_answer, self.truth
        )

    def set_class_answer(self, answer: ClassAnswer) -> None:
        self.label = answer.label
        self.confidence = answer.confidence
        self.probs = answer.probs
        self.label_set = answer.label_set
        self.no_answer = answer.no_answer
        self.truth = answer.truth

    def answers(self) -> dict[str, Answer]:
        """Return every answer by its target, with that to `[task] classes` under no name.

        Where no target has an answer, the named ones stand for it too.
        """
        declined_alone = self.no_answer and self.answered
        if self.label is not None or declined_alone or not self.targets:
            return {"": self.class_answer(), **self.targets}
        return self.targets

    @property
    def answered(self) -> bool:
        """Whether any target has an answer."""
        return self.label is not None or any(not own.no_answer for own in self.targets.values())
