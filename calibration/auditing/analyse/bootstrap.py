"""95% intervals by a bootstrap.

It draws whole groups or blocks of time, since neighbouring windows are much alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from limphome.calibration.metrics import Measure, summed
from limphome.runtime.common.types import Doubles, Ints

DRAWS = 1000
MIN_UNITS = 5
Z = 1.96


@dataclass(frozen=True)
class Estimate:
    """`low` and `high` are None where there is too little data for an interval."""

    value: float
    low: float | None = None
    high: float | None = None

    def __neg__(self) -> "Estimate":
        return Estimate(
            -self.value, *(None if end is None else -end for end in (self.high, self.low))
        )

    def times(self, sign: int) -> "Estimate":
        return self if sign > 0 else -self

    def clearly_above(self, limit: float) -> bool:
        return self.low is not None and self.low > limit


@lru_cache(maxsize=64)
def _draws(units: int) -> Doubles:
    """Return how often each unit is drawn, [draws, units].

    Figures on the same units share their draws.
    """
    return (
        np.random.default_rng(0)
        .multinomial(units, np.full(units, 1 / units), DRAWS)
        .astype(np.float64)
    )


def _widening(units: int) -> float:
    """Return how much to widen the interval.

    With few units a bootstrap is too narrow, by about the ratio of Student's t to the normal
    quantile.
    """
    freedom = units - 1
    t_over_z = 1 + (Z**2 + 1) / (4 * freedom) + (5 * Z**4 + 16 * Z**2 + 3) / (96 * freedom**2)
    return float(t_over_z * (units / freedom) ** 0.5)


def estimate(
    sums: Doubles,
    figure: Callable[[Doubles], Doubles],
    *,
    lowest: float = 0,
    highest: float = 1,
    inflated: bool = False,
) -> Estimate | None:
    """Return a figure of the sums, which are given as [units, sums] for the units that have data.

    `inflated` is for a figure that noise can only raise, such as ECE: its draws are reflected about
    its value.
    """
    if not len(sums):
        return None
    value = float(figure(sums.sum(axis=0)))
    if len(sums) < MIN_UNITS:
        return Estimate(value)
    drawn = (figure(_draws(len(sums)) @ sums) - value) * (-1 if inflated else 1)
    reach = _widening(len(sums)) * np.quantile(drawn, (0.025, 0.975))
    low, high = (value + reach).clip(lowest, highest).tolist()
    return Estimate(value, min(low, value), max(high, value))


def paired_gain(
    measure: Measure, units: Ints, windows: Doubles, ours: Doubles, theirs: Doubles
) -> Estimate | None:
    """Return how much better our score is than theirs on the same windows.

    Each entry has its unit, a count of windows, and the total of their scores for each side.
    """
    count = int(units.max(initial=0)) + 1
    sums = np.column_stack([summed(units, count, values) for values in (windows, ours, theirs)])

    def gain_of(sums: Doubles) -> Doubles:
        our_score, their_score = (
            measure.of_total(sums[..., side], sums[..., 0]) for side in (1, 2)
        )
        return measure.sign * (our_score - their_score)

    return estimate(sums[sums[:, 0] > 0], gain_of, lowest=-measure.highest, highest=measure.highest)
