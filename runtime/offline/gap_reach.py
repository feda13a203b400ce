"""Which of a run's decisions may rest on data that its recording lacks.

After a gap, a replay starts afresh, while the run still remembered what came before. That memory
fades at a different pace for each rule of health, and only until then may the two disagree.
"""

import numpy as np

from limphome.runtime.common.types import FOREVER, NEVER, NO_TIMES, SECOND, Ints
from limphome.runtime.core.health.rate import (
    FAST_SPANS,
    LEAVE_FACTOR,
    RETURN_FACTOR,
    fast_span_ns,
    oldest_row_age_ns,
)
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.decoders.can.dbc import SOURCE_BITS
from limphome.runtime.decoders.can.decoder import SENDER_HOLD_NS
from limphome.runtime.inference.predictor import UNKNOWN_REGIME
from limphome.runtime.rig.feeds import Feed, Regime, Sensor
from limphome.runtime.rig.spec import CanLink, Rig

# The time in which a link carries enough to be told from one that talks nonsense.
GARBAGE_MEMORY_NS = 3 * SECOND
SILENT_STATES = {State.TIMEOUT, State.INVALID}
FLOWING_STATES = {State.PRESENT, State.RATE, State.REFILLING}


def _sender_hold_ns(rig: Rig, feed: Feed) -> int:
    """Return for how long a replay may listen to another J1939 sender than the run did."""
    link = rig.links[feed.link]
    if not isinstance(link, CanLink):
        return 0
    from_any_sender = any(
        not link.signals[name].message.mask & SOURCE_BITS for name in feed.signals
    )
    return SENDER_HOLD_NS if from_any_sender else 0


class SensorReach:
    """Follows one sensor through a replay. Ask about a step's ticks before adding the next step."""

    def __init__(self, rig: Rig, sensor: Sensor) -> None:
        self._sensor = sensor
        self._index = rig.sensors.index(sensor)
        self._span_ns = fast_span_ns(sensor)
        self._timeout_ns = max(timeout for timeout in sensor.timeouts_ns if timeout < FOREVER)
        hold_ns = _sender_hold_ns(rig, sensor)
        self._other_rows_ns = hold_ns + oldest_row_age_ns(sensor, LEAVE_FACTOR) if hold_ns else 0
        self._gap_end_ns = NEVER
        self._rows_ns = NO_TIMES  # the recent ones, since the gap
        # The run may have kept a slow sensor that the replay has not admitted.
        self._may_have_stayed = False

    def add(self, step: Step) -> None:
        if step.block.gap:
            self._gap_end_ns = step.block.until_ns
            self._rows_ns = NO_TIMES
        self._rows_ns = np.concatenate((self._recent_rows_ns(), step.arrivals[self._index].row_ns))

    def _recent_rows_ns(self) -> Ints:
        """Return the rows that later verdicts depend on: a window, and the rate's spans."""
        first = len(self._rows_ns) - 1
        for _ in range(FAST_SPANS + 2):
            if first > 0:
                first = int(self._rows_ns.searchsorted(self._rows_ns[first] - self._span_ns)) - 1
        return self._rows_ns[max(0, min(first, len(self._rows_ns) - self._sensor.window_rows)) :]

    def may_have_other_rows(self, t_ns: int) -> bool:
        """Tell whether the run's window may have held other rows than the replay's."""
        return t_ns < self._gap_end_ns + self._other_rows_ns

    def may_differ(self, t_ns: int, recorded: State, replayed: State) -> bool:
        """Tell whether what the recording lacks can explain these two states.

        Call it at every tick.
        """
        if replayed == State.UNRECORDED:
            self._may_have_stayed = True
            return True
        self._may_have_stayed = self._may_have_stayed and self._is_between_age_limits(t_ns)
        if recorded == replayed:
            return False
        since_gap_ns = t_ns - self._gap_end_ns
        if since_gap_ns < self._timeout_ns + self._other_rows_ns:
            return True
        if {recorded, replayed} <= SILENT_STATES:
            return since_gap_ns < self._timeout_ns + GARBAGE_MEMORY_NS
        if recorded == State.PRESENT and replayed in FLOWING_STATES and self._may_have_stayed:
            return True
        return State.RATE in (recorded, replayed) and self._may_or_may_not_be_too_fast(t_ns)

    def _rows_until(self, t_ns: int) -> Ints:
        return self._rows_ns[: self._rows_ns.searchsorted(t_ns, "right")]

    def _is_between_age_limits(self, t_ns: int) -> bool:
        """A window of such an age keeps a sensor in if it was in, and out if it was out."""
        window_ns = self._rows_until(t_ns)[-self._sensor.window_rows :]
        if not len(window_ns):
            return False
        too_old_to_return = window_ns[-1] - window_ns[0] > oldest_row_age_ns(
            self._sensor, RETURN_FACTOR
        )
        return bool(
            too_old_to_return
            and t_ns - window_ns[0] <= oldest_row_age_ns(self._sensor, LEAVE_FACTOR)
        )

    def _may_or_may_not_be_too_fast(self, t_ns: int) -> bool:
        """Tell whether the verdict on the rate depends on where counting began.

        The rate is judged over spans laid end to end, and a gap hides where the run's spans began.

        So try every row as the beginning of one, and tell whether the verdict depends on that
        choice.
        """
        if self._gap_end_ns == NEVER:
            return False
        rows_ns = self._rows_until(t_ns)
        # The last row of the span that begins at each row.
        last_rows = rows_ns.searchsorted(rows_ns + self._span_ns)
        first_rows = np.flatnonzero(last_rows < len(rows_ns))
        last_rows = last_rows[first_rows]
        rates_hz = (last_rows - first_rows) * SECOND / (rows_ns[last_rows] - rows_ns[first_rows])
        rate_factors = rates_hz / self._sensor.rate_hz
        # Walk back from the spans that are still open, as far as a verdict looks.
        may_be_fast = True
        may_be_slow = False
        earliest_row = len(first_rows)
        for _ in range(FAST_SPANS):
            if not len(first_rows) or last_rows[0] >= earliest_row:  # it may have begun in the gap
                return may_be_fast
            spans = last_rows >= earliest_row
            may_be_fast &= bool(rate_factors[spans].max() > RETURN_FACTOR)
            may_be_slow |= bool(rate_factors[spans].min() <= LEAVE_FACTOR)
            earliest_row = int(first_rows[spans][0])
        return may_be_fast and may_be_slow


def regime_may_differ(rig: Rig, regime: Regime, replayed_band: str, since_gap_ns: int) -> bool:
    """Tell whether the run may have known a band that the replay has not heard yet."""
    if since_gap_ns < _sender_hold_ns(rig, regime):
        return True
    return replayed_band == UNKNOWN_REGIME and since_gap_ns < regime.timeouts_ns[0]
