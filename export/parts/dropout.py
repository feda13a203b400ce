"""Modality dropout: which sensors a model is shown for each training example."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from limphome.runtime.common.types import Bools, PathLike
from limphome.runtime.errors import InputError
from limphome.runtime.offline.inspect_drive import inspect
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import mask_of, subset_of

DROP_RATE = 0.25
MEASURED_RATE_RANGE = (0.05, 0.9)  # a sensor that has not failed yet still needs its paths trained


class SubsetSampler:
    """Draws a subset for each example, by each sensor's drop rate or each subset's weight."""

    def __init__(
        self,
        rig: Rig,
        drop_rate: float | Mapping[str, float] = DROP_RATE,
        subset_weights: Mapping[str, float] | None = None,
    ) -> None:
        sensors = rig.sensor_names
        rates = drop_rate if isinstance(drop_rate, Mapping) else dict.fromkeys(sensors, drop_rate)
        subset_of(rates, sensors)
        wrong = [rate for rate in rates.values() if not 0 <= rate < 1]
        if wrong:
            raise InputError(f"A drop rate must be from 0 to below 1, not {wrong[0]}.")
        self._rates = np.array([rates.get(name, DROP_RATE) for name in sensors])
        self._subsets = None
        if subset_weights is not None:
            subsets = [subset_of(names, sensors) for names in subset_weights]
            weights = np.array(list(subset_weights.values()), float)
            if not (all(subsets) and (weights >= 0).all() and 0 < weights.sum() < math.inf):
                raise InputError(
                    "Each weight needs at least one sensor, none may be below 0, and one must be "
                    "above."
                )
            self._subsets = mask_of(np.array(subsets), len(sensors))
            self._shares = weights / weights.sum()

    def draw(self, present: Bools, rng: np.random.Generator) -> Bools:
        """Return which of the `present` sensors, [examples, sensors], to keep.

        One of them always stays.
        """
        luck = rng.random(present.shape)
        if self._subsets is None:
            kept = present & (luck >= self._rates)
        else:
            kept = present & rng.choice(self._subsets, len(present), p=self._shares)
        luckiest = np.where(present, rng.random(present.shape), -1).argmax(axis=1)
        kept[np.arange(len(kept)), luckiest] |= present.any(axis=1) & ~kept.any(axis=1)
        return kept


def failure_rates(rig: Rig | PathLike, drives: Iterable[PathLike]) -> dict[str, float]:
    """Return the share of these drives' time that each sensor was out, kept within 0.05 to 0.9."""
    rig = as_rig(rig)
    found = [inspect(rig, drive) for drive in drives]
    total_s = sum(inspection.duration_s for inspection in found)
    if not total_s:
        raise InputError("Failure rates cannot be measured on drives that hold no time.")
    out_s = {
        name: sum(
            outage.end_s - outage.start_s
            for inspection in found
            for outage in inspection.sensors[name].outages
        )
        for name in rig.sensor_names
    }
    return {
        name: float(np.clip(seconds / total_s, *MEASURED_RATE_RANGE))
        for name, seconds in out_s.items()
    }
