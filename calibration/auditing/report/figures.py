"""Figures as text, each in the way that suits its target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from limphome.calibration.auditing.analyse.bootstrap import Estimate
from limphome.calibration.auditing.analyse.subset_scores import SubsetScores
from limphome.calibration.metrics import Measure, Scores

MOST_DECIMALS = 7

Figure = Estimate | float | None


def _plain(number: float, form: str) -> str:
    """Never "-0.0"."""
    return format(float(format(number, form)) + 0.0, form)


def _spelt(figure: Figure, form: str, scale: int, unit: str) -> str:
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


def percent(figure: Figure) -> str:
    return _spelt(figure, ".1f", 100, "%")


def points(figure: Figure) -> str:
    return _spelt(figure, "+.1f", 100, " points")


def decimals(figure: Figure, digits: int = 3) -> str:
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


@dataclass(frozen=True)
class Words:
    """How to speak of one target's scores. This one is for a score of the user's own."""

    measure: Measure
    title = "score"
    stated = ""  # what its answers say of themselves

    def score(self, figure: Figure) -> str:
        return decimals(figure)

    def gain(self, figure: Figure) -> str:
        return _spelt(figure, "+.3f", 1, "")

    def effect(self, gain: Estimate) -> str:
        """End the sentence "This sensor ..."."""
        return f"adds {self.gain(gain)}"

    def state(self, figure: Figure) -> str:
        """End the sentence "The answers were ..."."""
        return f"at a score of {self.score(figure)}"

    def calibration(self, scores: Scores) -> dict[str, str]:
        """Return the figures that stand beside a score, by their headings. The main come first."""
        return {}

    def label_free(self, scores: SubsetScores) -> dict[str, str]:
        """Likewise, for those that need no labels. The last is against the fullest subset."""
        return {"distance from all": _spelt(scores.distance, ".3g", 1, "")}

    def claim(self, scores: Scores) -> str:
        """Set what the answers said of themselves against what they came to."""
        return ""


class ClassWords(Words):
    title = "accuracy"
    stated = "confidence"

    def score(self, figure: Figure) -> str:
        return percent(figure)

    def gain(self, figure: Figure) -> str:
        return points(figure)

    def state(self, figure: Figure) -> str:
        return f"{percent(figure)} right"

    def calibration(self, scores: Scores) -> dict[str, str]:
        return {
            "confidence": percent(scores.confidence),
            "ECE": decimals(scores.ece),
            "coverage": percent(scores.coverage),
            "set size": decimals(scores.label_set_size, 2),
        }

    def label_free(self, scores: SubsetScores) -> dict[str, str]:
        return {
            "confidence": percent(scores.mean_confidence),
            "agrees with all": percent(scores.agreement),
        }

    def claim(self, scores: Scores) -> str:
        return f"{percent(scores.confidence)} sure and {self.state(scores.accuracy)}"


class NumberWords(Words):
    title = "RMSE"
    stated = "width"

    def _size(self, figure: Figure, sign: str = "") -> str:
        """Give three digits of a tenth of the truth's deviation, so that columns line up."""
        digits = 3 - math.floor(math.log10(self.measure.scale))
        form = f"{sign}.{max(0, digits)}f" if digits <= MOST_DECIMALS else f"{sign}.2e"
        return _spelt(figure, form, 1, f" {self.measure.unit}".rstrip())

    def score(self, figure: Figure) -> str:
        return self._size(figure)

    def gain(self, figure: Figure) -> str:
        return self._size(figure, "+")

    def effect(self, gain: Estimate) -> str:
        if gain.value < 0:
            return f"raises the RMSE by {self._size(-gain)}"
        return f"lowers the RMSE by {self._size(gain)}"

    def state(self, figure: Figure) -> str:
        return f"at an RMSE of {self.score(figure)}"

    def calibration(self, scores: Scores) -> dict[str, str]:
        return {
            "width": self._size(scores.width),
            "coverage": percent(scores.coverage),
            "MAE": self._size(scores.mae),
        }

    def label_free(self, scores: SubsetScores) -> dict[str, str]:
        return {
            "width": self._size(scores.mean_width),
            "distance from all": self._size(scores.distance),
        }

    def claim(self, scores: Scores) -> str:
        return f"its intervals hold the truth at {percent(scores.coverage)} of the ticks"


def words_for(measure: Measure) -> Words:
    return {"accuracy": ClassWords, "rmse": NumberWords}.get(measure.name, Words)(measure)
