"""The running score in a live run, of each target that has a reference signal."""

from collections.abc import Iterator

from limphome.runtime.common.terminal import tabulate
from limphome.runtime.inference.prediction import Answer, Prediction
from limphome.runtime.subsets import text_of

Cell = tuple[str, str]  # a subset and a regime


class Scoreboard:
    def __init__(self) -> None:
        self._kinds: dict[str, type[Answer]] = {}  # by target
        # By target and cell: the number of ticks, and then the sums of their tallies.
        self._sums: dict[str, dict[Cell, list[float]]] = {}

    def add(self, tick: Prediction) -> None:
        for target, answer in tick.answers().items():
            tally = answer.tally()
            if tally is None:
                continue
            self._kinds[target] = type(answer)
            cells = self._sums.setdefault(target, {})
            for regime in ("all", *map("=".join, tick.regimes.items())):
                sums = cells.setdefault((text_of(tick.present), regime), [0.0] * (1 + len(tally)))
                for place, value in enumerate((1, *tally)):
                    sums[place] += value

    def tables(self) -> Iterator[str]:
        for target, cells in self._sums.items():
            kind = self._kinds[target]
            rows = [
                (*cell, f"{ticks:.0f}", *kind.tallied([total / ticks for total in totals]))
                for cell, (ticks, *totals) in sorted(cells.items())
            ]
            table = tabulate(("sensors", "regime", "ticks", *kind.TALLIED), rows)
            yield f"{target or 'Accuracy'} so far:\n{table}"
