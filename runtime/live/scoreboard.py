"""Running accuracy in a live run whose rig has a reference signal."""

from collections import Counter

from limphome.runtime.common.terminal import tabulate
from limphome.runtime.inference.predictor import Prediction
from limphome.runtime.subsets import text_of


class Scoreboard:
    def __init__(self) -> None:
        self._ticks: Counter[tuple[str, str]] = Counter()  # by subset and regime
        self._right: Counter[tuple[str, str]] = Counter()

    def add(self, tick: Prediction) -> None:
        if tick.truth is not None and tick.label is not None:
            for regime in ("all", *map("=".join, tick.regimes.items())):
                self._ticks[text_of(tick.present), regime] += 1
                self._right[text_of(tick.present), regime] += tick.label == tick.truth

    def table(self) -> str | None:
        rows = [
            (*key, str(ticks), f"{self._right[key] / ticks:.1%}")
            for key, ticks in sorted(self._ticks.items())
        ]
        return tabulate(("sensors", "regime", "ticks", "accuracy"), rows) if rows else None
