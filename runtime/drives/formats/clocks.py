"""Refusing times that cannot be when a log's rows came.

The checks take a log piece by piece, and keep little of it.
"""

from pathlib import Path

import numpy as np

from limphome.runtime.common.types import NO_TIMES, SECOND, Ints
from limphome.runtime.drives.formats.reading import MAX_STEP_BACK_NS
from limphome.runtime.errors import InputError
from limphome.runtime.rig.feeds import Sensor

MIN_ROWS_TO_JUDGE = 20
# More rows than a second's burst, or a multiplexer's other values, can explain.
WRONG_RATE_FACTOR = 100
MAX_ROWS_PER_SECOND = 1_000_000  # of any log
MIN_STILL_NS = 3 * MAX_STEP_BACK_NS // 2  # a step back that is flattened stands still for less
MAX_BACKLOG_NS = 60 * SECOND  # of rows that wait for a stalled logger

MAX_PACKED_STEP_NS = 20 * SECOND
CERTAIN_MINUTES = 3


class LastSecond:
    """The times of a log's last second, and the one before them.

    Refuses more than `most_rows` in any second.
    """

    def __init__(
        self, path: Path, rows_name: str = "rows", most_rows: int = MAX_ROWS_PER_SECOND
    ) -> None:
        self.t_ns = NO_TIMES
        self._path = path
        self._rows_name = rows_name
        self._most_rows = most_rows

    def add(self, t_ns: Ints) -> None:
        if not len(t_ns):
            return
        t_ns = np.concatenate((self.t_ns, t_ns))
        crowded = t_ns[self._most_rows :] - t_ns[: -self._most_rows] < SECOND
        if crowded.any():
            raise InputError(
                f"{self._path}: over {self._most_rows:,} {self._rows_name} lie within a second of "
                f"{t_ns[crowded.argmax()] / SECOND:.3f} s. Does its clock stand still there?"
            )
        self.t_ns = t_ns[max(0, int(t_ns.searchsorted(t_ns[-1] - SECOND)) - 1) :].copy()


class SensorClock:
    """Checks the times of one signal against its sensor's rate and its timeout."""

    def __init__(self, path: Path, sensor: Sensor, signal: str) -> None:
        self._path = path
        self._sensor = sensor
        self._timeout_ns = sensor.timeouts_ns[sensor.signals.index(signal)]
        self._sets_pace = signal == sensor.signals[0]  # the other signals may come at any rate
        most_rows = (
            int(WRONG_RATE_FACTOR * (1 + sensor.rate_hz))
            if self._sets_pace
            else MAX_ROWS_PER_SECOND
        )
        self._recent = LastSecond(path, f"rows of {sensor.name}", most_rows)
        self._opening = NO_TIMES  # the first few
        self._rows = 0
        self._longest_run = 0  # of rows with one time

    def add(self, t_ns: Ints) -> None:
        if not len(t_ns):
            return
        if self._rows < MIN_ROWS_TO_JUDGE:
            opening = np.concatenate((self._opening, t_ns))
            self._opening = opening[:MIN_ROWS_TO_JUDGE].copy()
            if self._sets_pace and len(opening) >= MIN_ROWS_TO_JUDGE:
                self._check_steps(opening)
        self._rows += len(t_ns)
        self._check_movement(np.concatenate((self._recent.t_ns, t_ns)))
        self._recent.add(t_ns)

    def _check_steps(self, t_ns: Ints) -> None:
        """Refuse times of the wrong kind, which show from the start."""
        sensor = self._sensor
        steps = np.diff(t_ns)
        steps_s = steps[steps > 0] / SECOND
        if len(t_ns) > WRONG_RATE_FACTOR * (1 + steps_s.sum() * sensor.rate_hz):
            raise InputError(
                f"{self._path}: {len(t_ns)} rows of {sensor.name} lie within {steps_s.sum():g} s. "
                "Do its times stand still, or are they too coarse, in another unit, or the steps "
                "between rows, as `candump -td` writes?"
            )
        if not 0 < 2 * len(steps_s) <= len(t_ns):
            return
        step_s = np.median(steps_s)
        timeout_s = self._timeout_ns / SECOND
        if step_s >= timeout_s:
            raise InputError(
                f"{self._path}: its times move in steps of {step_s:g} s, which is too coarse for "
                f"{sensor.name}, with a timeout of {timeout_s:g} s. Use a log with finer times "
                "or, if its rows do come in bursts, a longer timeout_s."
            )

    def _check_movement(self, t_ns: Ints) -> None:
        """Refuse too many rows with one time, unless they are a burst after a silence."""
        steps = np.diff(t_ns, prepend=t_ns[0] - 1)
        if steps.all():
            return
        starts = np.flatnonzero(steps)
        runs = np.diff(starts, append=len(t_ns))
        self._longest_run = max(self._longest_run, int(runs.max()))
        period_ns = SECOND / self._sensor.rate_hz
        if self._rows - self._longest_run >= MIN_ROWS_TO_JUDGE:  # the rig may understate the rate
            period_ns = min(
                period_ns, (t_ns[-1] - self._opening[0]) / (self._rows - self._longest_run)
            )
        limit_ns = max(self._timeout_ns, MIN_STILL_NS)
        long = (runs - 1) * period_ns > limit_ns
        new = starts + runs > len(self._recent.t_ns)
        for start, run in zip(starts[long & new], runs[long & new], strict=True):
            silence_ns = int(steps[t_ns.searchsorted(t_ns[start] - SECOND) : start + 1].max())
            if (run - 1) * period_ns > limit_ns + min(silence_ns, MAX_BACKLOG_NS):
                raise InputError(
                    f"{self._path}: its time stands still at {t_ns[start] / SECOND:.3f} s, for "
                    f"{run:,} rows of {self._sensor.name}. Use times that run throughout, or "
                    "remove that part of the log."
                )


class PackedTimes:
    """Refuses times of day packed as HHMMSS, in which 101459.9 is followed by 101500.0.

    Seconds look the same only if they never reach 60 past a hundred, and fall silent for just those
    40 s.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._possible = True
        self._recent = NO_TIMES
        self._turns: list[tuple[int, int]] = []  # the times on both sides of each new minute

    def add(self, t_ns: Ints) -> None:
        if not self._possible:
            return
        t_ns = np.concatenate((self._recent, t_ns))
        packed_minutes, seconds_ns = np.divmod(t_ns, 100 * SECOND)
        hours, minutes = np.divmod(packed_minutes, 100)
        self._possible = bool(
            ((seconds_ns < 60 * SECOND) & (minutes < 60) & (hours >= 0) & (hours < 24)).all()
        )
        steps = np.diff((hours * 60 + minutes) * 60 * SECOND + seconds_ns)
        turning = np.diff(packed_minutes) > 0
        within = steps[~turning & (steps > 0)]
        if len(within) and np.median(within) <= MAX_PACKED_STEP_NS:
            turns = np.flatnonzero(turning & (steps > 0) & (steps <= 3 * np.median(within)))
            self._turns = sorted(
                {*self._turns, *zip(t_ns[turns].tolist(), t_ns[turns + 1].tolist(), strict=True)}
            )
        self._recent = t_ns[-MIN_ROWS_TO_JUDGE:].copy()
        if len(self._turns) >= CERTAIN_MINUTES:
            self.finish()

    def finish(self) -> None:
        if not self._possible or not self._turns:
            return
        before_s, after_s = (t_ns / SECOND for t_ns in self._turns[0])
        if len(self._turns) == 1 and after_s < 10_000:
            # More likely an outage soon after 0 than just past midnight.
            return
        raise InputError(
            f"{self._path}: its times go from {before_s:.10g} to {after_s:.10g}, so they look "
            "like a time of day packed as HHMMSS. Convert them to seconds or, if they are "
            "seconds, name the column like 'time (s)'."
        )
