"""Whether a sensor's rows come at about the rate that the rig declares."""

import numpy as np

from limphome.runtime.common.types import NEVER, SECOND, Bools, Ints, to_ns
from limphome.runtime.core.health.states import State
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.feeds import Sensor

# A sensor leaves when its rate is off by the first factor, and returns within the second.
LEAVE_FACTOR = 1.3
RETURN_FACTOR = 1.2

# A high rate is judged over spans in which one burst counts for little, and over several of them in
# a row, since the backlog after a stall of the host can land in two.
FAST_SPAN_MIN_NS = SECOND // 2
FAST_SPAN_PERIODS = 15
FAST_SPAN_TIMEOUTS = 5
FAST_SPANS = 3


def fast_span_ns(sensor: Sensor) -> int:
    """Return the least length of the spans over which a high rate is judged."""
    return max(
        FAST_SPAN_MIN_NS,
        to_ns(FAST_SPAN_PERIODS / sensor.rate_hz),
        FAST_SPAN_TIMEOUTS * sensor.timeouts_ns[0],
    )


def oldest_row_age_ns(sensor: Sensor, factor: float) -> int:
    """Return how old a window's oldest row may be, if rows come `factor` times too slowly."""
    span_s = (sensor.window_rows - 1) / sensor.rate_hz
    return to_ns(factor * span_s) + sensor.timeouts_ns[0]


def recovery_ns(sensor: Sensor) -> int:
    """Return for how long after a fault has ended it can still keep the sensor out."""
    return max(sensor.timeouts_ns[0], SECOND) + to_ns(
        LEAVE_FACTOR * sensor.window_rows / sensor.rate_hz
    )


class RateJudge:
    """Tells whether rows come faster than declared."""

    def __init__(self, sensor: Sensor) -> None:
        self._rate_hz = sensor.rate_hz
        self._span_ns = fast_span_ns(sensor)
        self._began_ns = NEVER
        self._rows = 0
        self._fast_spans = 0

    def verdicts(self, arrivals: SensorRows) -> Ints | None:
        too_fast = self.too_fast(arrivals.row_ns)
        if too_fast is None or not too_fast.any():
            return None
        return np.where(too_fast, State.RATE.value, 0)

    def too_fast(self, row_ns: Ints) -> Bools | None:
        """Return the verdict before the first row and after each, or None if all are plainly no."""
        if self._fast_spans < FAST_SPANS and (
            not len(row_ns) or row_ns.item(-1) < self._began_ns + self._span_ns
        ):
            self._rows += len(row_ns)
            return None
        verdicts = np.full(len(row_ns) + 1, self._fast_spans >= FAST_SPANS)
        done = 0
        while (closing := int(row_ns.searchsorted(self._began_ns + self._span_ns))) < len(row_ns):
            now_ns = int(row_ns[closing])
            rate_hz = (self._rows + closing - done) * SECOND / (now_ns - self._began_ns)
            factor = RETURN_FACTOR if self._fast_spans >= FAST_SPANS else LEAVE_FACTOR
            self._fast_spans = self._fast_spans + 1 if rate_hz > factor * self._rate_hz else 0
            verdicts[closing + 1 :] = self._fast_spans >= FAST_SPANS
            self._began_ns = now_ns
            self._rows = 0
            done = closing
        self._rows += len(row_ns) - done
        return verdicts
