"""Whether a sensor is present, and if not why, at every instant.

Between arrivals data only ages, so the state follows from the latest arrival. It changes at exact times that
do not depend on the ticks or on how the data was cut into blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from limphome.runtime.blocks import UNRECORDED, LinkEvent
from limphome.runtime.rig import Sensor
from limphome.runtime.rows import Arrivals
from limphome.runtime.stillness import Repeats
from limphome.runtime.units import FOREVER, NEVER, NO_TIMES, SECOND, Bools, Doubles, Ints, to_ns

# A sensor leaves when its rate is off by the first factor, and returns within the second.
LEAVE_FACTOR = 1.3
RETURN_FACTOR = 1.2

# A sensor that has sent nothing yet is `starting` for this long, or for as long as its window may take.
MIN_START_NS = SECOND

# A high rate is judged over spans in which one burst counts for little, and over several of them in a
# row, since the backlog after a stall of the host can land in two.
FAST_SPAN_MIN_NS = SECOND // 2
FAST_SPAN_PERIODS = 15
FAST_SPAN_TIMEOUTS = 5
FAST_SPANS = 3


class State(IntEnum):
    PRESENT = 0
    STARTING = 1
    TIMEOUT = 2
    LINK_DOWN = 3
    INVALID = 4
    RATE = 5
    REFILLING = 6
    FROZEN = 7
    UNRECORDED = 8  # in a recording that lacks some of its window

    @property
    def is_outage(self) -> bool:
        return self not in (State.PRESENT, State.UNRECORDED)

    @property
    def word(self) -> str:
        return self.name.lower()

    @classmethod
    def of_word(cls, word: str) -> "State":
        return cls[word.upper()]


def doubt_backlogs(sensor: Sensor, arrivals: Arrivals, stalls_ns: Sequence[tuple[int, int]]) -> tuple[Arrivals, Ints]:
    """Return the arrivals, and the time from which each row's age counts.

    What waited during a stall of the host is stamped with the stall's end. If that is too few rows to fill the
    stall, the sensor stopped or a buffer overflowed, and they may be as old as the stall. Then they are no sign
    of life, and age from its start.
    """
    made_ns = arrivals.row_ns
    for start_ns, end_ns in stalls_ns:
        waited = arrivals.row_ns == end_ns
        vouched_ns = waited.sum() * LEAVE_FACTOR / sensor.rate_hz * SECOND + sensor.timeouts_ns[0]
        if waited.any() and vouched_ns < end_ns - start_ns:
            made_ns = np.where(waited, start_ns, made_ns)
            arrivals = replace(arrivals, deadline_ns=np.where(arrivals.t_ns == end_ns, end_ns, arrivals.deadline_ns))
    return arrivals, made_ns


def excuse_stalls(before: State, at_ns: Ints, states: Ints, stalls_ns: Sequence[tuple[int, int]]) -> tuple[Ints, Ints]:
    """Drop the changes within each stall that a sensor leaves as it entered it, or present: its data was waiting."""
    kept, held = np.ones(len(at_ns), bool), np.concatenate(([before], states))
    for span_ns in stalls_ns:
        first, last = at_ns.searchsorted(span_ns, "right")
        if first < last and held[last] in (held[first], State.PRESENT):
            kept[first:last] = False
            kept[last - 1] = held[last] != held[first]
    return at_ns[kept], states[kept]


def fast_span_ns(sensor: Sensor) -> int:
    """Return the least length of the spans over which a high rate is judged."""
    return max(FAST_SPAN_MIN_NS, to_ns(FAST_SPAN_PERIODS / sensor.rate_hz), FAST_SPAN_TIMEOUTS * sensor.timeouts_ns[0])


def oldest_row_age_ns(sensor: Sensor, factor: float) -> int:
    """Return how old a window's oldest row may be, if the rows come slower than declared by this factor."""
    span_s = (sensor.window_rows - 1) / sensor.rate_hz
    return to_ns(factor * span_s) + sensor.timeouts_ns[0]


def recovery_ns(sensor: Sensor) -> int:
    """Return how long after the end of a fault a sensor may still leave, or be out, because of it."""
    return max(sensor.timeouts_ns[0], SECOND) + to_ns(LEAVE_FACTOR * sensor.window_rows / sensor.rate_hz)


class _RateJudge:
    """Tells whether rows come faster than declared."""

    def __init__(self, sensor: Sensor) -> None:
        self._rate_hz = sensor.rate_hz
        self._span_ns = fast_span_ns(sensor)
        self._began_ns = NEVER
        self._rows = 0
        self._fast_spans = 0

    def too_fast(self, row_ns: Ints) -> Bools | None:
        """Return the verdict before the first row and after each row, or None if it plainly stays no."""
        if self._fast_spans < FAST_SPANS and (not len(row_ns) or row_ns.item(-1) < self._began_ns + self._span_ns):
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
            self._began_ns, self._rows, done = now_ns, 0, closing
        self._rows += len(row_ns) - done
        return verdicts


class _ContentJudge:
    """Tells whether a window is unfit by what its rows hold: it is frozen or has been, or it was not recorded."""

    def __init__(self, sensor: Sensor, *, pushed: bool, after_gap: bool) -> None:
        still, self._pushed, self._window_rows = sensor.stillness, pushed, sensor.window_rows
        limited = still is not None and math.isfinite(still.seconds)
        self._repeats = Repeats(at_zero=still.at_zero) if still and limited else None
        self._limit = max(2, round(still.seconds * sensor.rate_hz)) if still and limited else 0
        self._since = {State.FROZEN: FOREVER, State.UNRECORDED: FOREVER}  # rows since the last such one
        self._verdict = 0
        if after_gap:  # the first row may be the tail of a line
            self._since[State.UNRECORDED], self._verdict = -1, State.UNRECORDED.value

    def verdicts(self, rows: Doubles) -> Ints | None:
        """Return the state before the first row and after each row, or None if all are 0, which is PRESENT."""
        runs = self._repeats.of(rows) if self._repeats else None
        omitted = rows[:, -1] == UNRECORDED if self._pushed else np.False_
        if not self._verdict and runs is None and not (self._pushed and omitted.any()):
            return None
        frozen = self._rows_since(State.FROZEN, len(rows), np.False_ if runs is None else runs >= self._limit)
        # What was not recorded may have been the start of a freeze.
        unknown = self._rows_since(State.UNRECORDED, len(rows), omitted) < self._window_rows + self._limit
        states = np.where(frozen == 0, State.FROZEN, np.where(frozen < self._window_rows, State.REFILLING, 0))
        verdicts = np.concatenate(([self._verdict], np.where(unknown, State.UNRECORDED, states)))
        self._verdict = verdicts[-1]
        return verdicts

    def _rows_since(self, kind: State, count: int, marked: Bools | np.bool_) -> Ints:
        places = np.arange(count)
        since: Ints = places - np.maximum.accumulate(np.where(marked, places, -1 - self._since[kind]))
        self._since[kind] = int(since[-1]) if count else self._since[kind]
        return since


@dataclass(frozen=True)
class _Timeline:
    """What holds after each arrival of a block. The first entry is the last arrival before the block."""

    t_ns: Ints
    deadline_ns: Ints  # when a message times out
    oldest_ns: Ints  # the time of the window's oldest row
    expiry_ns: Ints  # when the sensor leaves, for either cause, unless more arrives


class Health:
    def __init__(self, sensor: Sensor, start_ns: int, state: State = State.STARTING, *, pushed: bool = False) -> None:
        """After a gap in a recording, the first state is UNRECORDED."""
        self._timeout_ns = sensor.timeouts_ns[0]
        self._leave_age_ns = oldest_row_age_ns(sensor, LEAVE_FACTOR)
        self._return_age_ns = oldest_row_age_ns(sensor, RETURN_FACTOR)
        self._start_ends_ns = start_ns + max(self._leave_age_ns, MIN_START_NS)
        self._rate = _RateJudge(sensor)
        self._content = _ContentJudge(sensor, pushed=pushed, after_gap=state == State.UNRECORDED)
        self.state = state
        self._awaiting: State | None = state
        if state == State.UNRECORDED and FOREVER in sensor.timeouts_ns:  # an event may have come in the gap
            self._start_ends_ns = FOREVER
        self._until_ns = start_ns - 1
        # As of the latest arrival, rejected sample and link event:
        self._arrival_ns = self._deadline_ns = self._oldest_ns = self._resumed_ns = self._rejected_ns = NEVER
        self._admitted = False
        self._link_up = True

    def advance(
        self, arrivals: Arrivals, oldest_ns: Ints, link_events: Sequence[LinkEvent], until_ns: int
    ) -> tuple[Ints, Ints]:
        """Return the times up to `until_ns` at which the state changes, and the state from each on."""
        too_fast, bars = self._rate.too_fast(arrivals.row_ns), self._content.verdicts(arrivals.rows)
        if too_fast is not None and too_fast.any():  # `bars` is why its rows alone keep it out, or 0
            bars = np.where(too_fast, State.RATE.value, 0 if bars is None else bars)
        changes = NO_TIMES, NO_TIMES
        if bars is not None or not self._stays(arrivals, link_events, until_ns):
            changes = self._changes(arrivals, oldest_ns, bars, link_events, until_ns)
        if len(oldest_ns):
            self._arrival_ns, self._deadline_ns = arrivals.t_ns.item(-1), arrivals.deadline_ns.item(-1)
            self._oldest_ns = oldest_ns.item(-1)
        if len(arrivals.rejected_ns):
            self._rejected_ns = arrivals.rejected_ns[-1]
        if link_events:
            self._link_up = link_events[-1].up
        self._until_ns = until_ns
        return changes

    def _stays(self, arrivals: Arrivals, link_events: Sequence[LinkEvent], until_ns: int) -> bool:
        """Tell whether the state plainly cannot change, as in most of a live run's blocks."""
        expiry_ns = min(self._deadline_ns, self._oldest_ns + self._leave_age_ns + 1)
        if not self.state:  # arrivals only put its leaving off
            return until_ns < expiry_ns
        moments_ns = expiry_ns, self._deadline_ns, self._start_ends_ns, self._rejected_ns + self._timeout_ns
        eventful = len(arrivals.t_ns) or len(arrivals.rejected_ns) or link_events
        return not eventful and not any(self._until_ns < each <= until_ns for each in moments_ns)

    def _changes(
        self, arrivals: Arrivals, oldest_ns: Ints, bars: Ints | None, link_events: Sequence[LinkEvent], until_ns: int
    ) -> tuple[Ints, Ints]:
        t_ns = np.concatenate(([self._arrival_ns], arrivals.t_ns))
        deadline_ns = np.concatenate(([self._deadline_ns], arrivals.deadline_ns))
        oldest_ns = np.concatenate(([self._oldest_ns], oldest_ns))
        expiry_ns = np.minimum(deadline_ns, oldest_ns + (self._leave_age_ns + 1))
        unbroken = self.state == State.PRESENT and until_ns < expiry_ns[-1] and not (t_ns[1:] > expiry_ns[:-1]).any()
        if unbroken and (bars is None or not bars.any()):
            return NO_TIMES, NO_TIMES
        line = _Timeline(t_ns, deadline_ns, oldest_ns, expiry_ns)
        at_ns = self._moments(line, arrivals.rejected_ns, link_events, until_ns)
        silence = self._cause_of_silence(at_ns, arrivals.rejected_ns, link_events)
        bars = np.zeros_like(t_ns) if bars is None else bars[np.concatenate(([0], arrivals.row_count))]
        states = self._states(line, bars, at_ns, silence)
        changed = states != np.concatenate(([self.state], states))[:-1]
        if len(states):
            self.state = State(states[-1])
            self._awaiting = self._awaiting if (states == self._awaiting).all() else None
        return at_ns[changed], states[changed]

    def _moments(self, line: _Timeline, rejected_ns: Ints, link_events: Sequence[LinkEvent], until_ns: int) -> Ints:
        """Return, in order, every time in this block at which the state may change."""
        runs_out = line.expiry_ns < np.append(line.t_ns[1:], until_ns + 1)
        others = [
            self._start_ends_ns,
            self._rejected_ns + self._timeout_ns,
            *(each.t_ns for each in link_events),
        ]
        at_ns: Ints = np.concatenate(
            (
                line.t_ns,
                line.expiry_ns[runs_out],
                line.deadline_ns[runs_out],
                rejected_ns,
                rejected_ns + self._timeout_ns,
                others,
            )
        )
        return np.sort(at_ns[(at_ns > self._until_ns) & (at_ns <= until_ns)], kind="stable")

    def _cause_of_silence(self, at_ns: Ints, rejected_ns: Ints, link_events: Sequence[LinkEvent]) -> Ints:
        """Return the reason to give at each time, should a message have timed out then."""
        rejected_ns = np.concatenate(([self._rejected_ns], rejected_ns))
        garbled = at_ns < rejected_ns[_latest(rejected_ns, at_ns)] + self._timeout_ns
        link_ns = np.array([NEVER, *(event.t_ns for event in link_events)])
        link_up = np.array([self._link_up, *(event.up for event in link_events)])[_latest(link_ns, at_ns)]
        return np.where(link_up, np.where(garbled, State.INVALID, State.TIMEOUT), State.LINK_DOWN)

    def _states(self, line: _Timeline, bars: Ints, at_ns: Ints, silence: Ints) -> Ints:
        arrived_ns, barred = line.t_ns[1:], bars > 0
        fresh = (line.t_ns - line.oldest_ns <= self._return_age_ns) & (line.t_ns < line.deadline_ns) & ~barred
        admitted = _latch(self._admitted, fresh[1:], (arrived_ns > line.expiry_ns[:-1]) | barred[1:])
        ends_gap = np.where(arrived_ns > line.deadline_ns[:-1], arrived_ns, NEVER)
        resumed_ns = np.maximum.accumulate(np.concatenate(([self._resumed_ns], ends_gap)))
        self._admitted, self._resumed_ns = admitted[-1], resumed_ns[-1]

        i = _latest(line.t_ns, at_ns)
        gap_in_window = resumed_ns[i] > line.oldest_ns[i]
        states = np.where(barred[i], bars[i], np.where(gap_in_window, State.REFILLING, State.RATE))
        states = np.where(at_ns >= line.deadline_ns[i], silence, states)
        states[admitted[i] & (at_ns < line.expiry_ns[i])] = State.PRESENT
        if self._awaiting:
            awaited = (line.deadline_ns[i] == NEVER) & (at_ns < self._start_ends_ns) & (states != State.LINK_DOWN)
            states[np.logical_and.accumulate(awaited | (states == State.REFILLING))] = self._awaiting
        return states


def _latest(times_ns: Ints, at_ns: Ints) -> Ints:
    return times_ns.searchsorted(at_ns, "right") - 1


def _latch(before: bool, on: Bools, off: Bools) -> Bools:
    """Follow a switch from its position `before`. Where it is told both, `on` wins."""
    told = np.where(on | off, np.arange(1, len(on) + 1), 0)
    positions: Bools = np.concatenate(([before], on))
    return positions[np.maximum.accumulate(np.concatenate(([0], told)))]
