"""A judge is one rule by which a sensor's own rows can keep it out."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from limphome.runtime.common.types import Ints
from limphome.runtime.core.rows import SensorRows


class Judge(Protocol):
    def verdicts(self, arrivals: SensorRows) -> Ints | None:
        """Return the `State` that the rule forces before the block's first row, and after each.

        0 is no objection, and None says quickly that all are 0. A judge is given every block in
        order, and must give the same verdicts however the rows are cut into blocks.
        """


def combined_verdicts(judges: Sequence[Judge], arrivals: SensorRows) -> Ints | None:
    """Ask every judge. Where several object, the first one's reason counts."""
    combined = None
    for judge in judges:
        verdicts = judge.verdicts(arrivals)
        if verdicts is not None:
            combined = verdicts if combined is None else np.where(combined, combined, verdicts)
    return combined
