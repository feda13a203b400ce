"""Running accuracy in a live run whose rig has a reference signal."""

import logging
from collections import Counter
from collections.abc import Iterable

from limphome.runtime.predictor import Prediction
from limphome.runtime.tabulate import tabulate

log = logging.getLogger(__name__)

LOG_EVERY_S = 60


class Scoreboard:
    def __init__(self) -> None:
        self._ticks: Counter[tuple[str, str]] = Counter()  # by subset and regime
        self._right: Counter[tuple[str, str]] = Counter()
        self._due_s = float(LOG_EVERY_S)

    def add(self, predictions: Iterable[Prediction]) -> None:
        for tick in predictions:
            if tick.truth is not None and tick.label is not None:
                for regime in ("all", *map("=".join, tick.regimes.items())):
                    self._ticks["+".join(tick.present), regime] += 1
                    self._right["+".join(tick.present), regime] += tick.label == tick.truth
            if tick.t >= self._due_s:
                self._due_s = tick.t + LOG_EVERY_S
                self.show()

    def show(self) -> None:
        rows = [(*key, str(ticks), f"{self._right[key] / ticks:.1%}") for key, ticks in sorted(self._ticks.items())]
        if rows:
            log.info("Accuracy so far:\n%s", tabulate(("sensors", "regime", "ticks", "accuracy"), rows))
