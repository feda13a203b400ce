"""Whether a window is unfit by what its rows hold."""

import math

import numpy as np

from limphome.runtime.common.types import FOREVER, Bools, Ints
from limphome.runtime.core.health.frozen import Repeats
from limphome.runtime.core.health.states import State
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.feeds import Sensor


class ContentJudge:
    """Tells whether a window holds frozen rows, or rows that were not recorded."""

    def __init__(self, sensor: Sensor, *, after_gap: bool) -> None:
        frozen_limit = sensor.frozen_limit
        self._window_rows = sensor.window_rows
        self._repeats: Repeats | None = None
        self._limit = 0  # this many equal rows are frozen
        if frozen_limit and math.isfinite(frozen_limit.seconds):
            self._repeats = Repeats(at_zero=frozen_limit.at_zero)
            self._limit = max(2, round(frozen_limit.seconds * sensor.rate_hz))
        # Rows since the last frozen row, and since the last unrecorded one.
        self._since = {State.FROZEN: FOREVER, State.UNRECORDED: FOREVER}
        self._verdict = 0
        if after_gap:  # the first row may be the tail of a line
            self._since[State.UNRECORDED] = -1
            self._verdict = State.UNRECORDED.value

    def verdicts(self, arrivals: SensorRows) -> Ints | None:
        rows = arrivals.rows
        runs = self._repeats.of(rows, arrivals.unrecorded) if self._repeats else None
        if not self._verdict and runs is None and arrivals.unrecorded is None:
            return None
        omitted = np.False_ if arrivals.unrecorded is None else arrivals.unrecorded
        frozen = np.False_ if runs is None else runs >= self._limit
        since_frozen = self._rows_since(State.FROZEN, len(rows), frozen)
        states = np.where(since_frozen < self._window_rows, State.REFILLING, 0)
        states = np.where(since_frozen == 0, State.FROZEN, states)
        since_omitted = self._rows_since(State.UNRECORDED, len(rows), omitted)
        # What was not recorded may have been the start of a freeze.
        unknown = since_omitted < self._window_rows + self._limit
        verdicts = np.concatenate(([self._verdict], np.where(unknown, State.UNRECORDED, states)))
        self._verdict = verdicts[-1]
        return verdicts

    def _rows_since(self, kind: State, count: int, marked: Bools | np.bool_) -> Ints:
        places = np.arange(count)
        since: Ints = places - np.maximum.accumulate(
            np.where(marked, places, -1 - self._since[kind])
        )
        self._since[kind] = int(since[-1]) if count else self._since[kind]
        return since
