"""Whether a sensor is present, and if not why, at every instant.

Between arrivals data only ages, so the state follows from the latest arrival. It changes at exact
times that do not depend on the ticks or on how the data was cut into blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.blocks import LinkEvent
from limphome.runtime.common.types import FOREVER, NEVER, NO_TIMES, SECOND, Bools, Ints
from limphome.runtime.core.health.content import ContentJudge
from limphome.runtime.core.health.judge import Judge, combined_verdicts
from limphome.runtime.core.health.rate import (
    LEAVE_FACTOR,
    RETURN_FACTOR,
    RateJudge,
    oldest_row_age_ns,
)
from limphome.runtime.core.health.states import State
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.feeds import Sensor

# A sensor that has sent nothing yet is `starting` for this long, or for as long as its window may
# take.
MIN_START_NS = SECOND


@dataclass(frozen=True)
class _Timeline:
    """What holds after each arrival of a block.

    The first entry is the last arrival before the block.
    """

    t_ns: Ints
    deadline_ns: Ints  # when a message times out
    oldest_ns: Ints  # the time of the window's oldest row
    expiry_ns: Ints  # when the sensor leaves, for either cause, unless more arrives


class Health:
    def __init__(self, sensor: Sensor, start_ns: int, state: State = State.STARTING) -> None:
        """After a gap in a recording, the first state is UNRECORDED."""
        self._timeout_ns = sensor.timeouts_ns[0]
        self._leave_age_ns = oldest_row_age_ns(sensor, LEAVE_FACTOR)
        self._return_age_ns = oldest_row_age_ns(sensor, RETURN_FACTOR)
        self._start_ends_ns = start_ns + max(self._leave_age_ns, MIN_START_NS)
        self._judges: list[Judge] = [
            RateJudge(sensor),
            ContentJudge(sensor, after_gap=state == State.UNRECORDED),
        ]
        self.state = state
        self._awaiting: State | None = state
        if state == State.UNRECORDED and FOREVER in sensor.timeouts_ns:
            # An event may have come in the gap.
            self._start_ends_ns = FOREVER
        self._until_ns = start_ns - 1
        # As of the latest arrival, rejected sample and link event:
        self._arrival_ns = NEVER
        self._deadline_ns = NEVER
        self._oldest_ns = NEVER
        self._resumed_ns = NEVER
        self._rejected_ns = NEVER
        self._admitted = False
        self._link_up = True

    def advance(
        self, arrivals: SensorRows, oldest_ns: Ints, link_events: Sequence[LinkEvent], until_ns: int
    ) -> tuple[Ints, Ints]:
        """Return the times up to `until_ns` at which the state changes, and each new state."""
        blocking_states = combined_verdicts(self._judges, arrivals)
        changes = NO_TIMES, NO_TIMES
        if blocking_states is not None or not self._stays(arrivals, link_events, until_ns):
            changes = self._changes(arrivals, oldest_ns, blocking_states, link_events, until_ns)
        if len(oldest_ns):
            self._arrival_ns = arrivals.t_ns.item(-1)
            self._deadline_ns = arrivals.deadline_ns.item(-1)
            self._oldest_ns = oldest_ns.item(-1)
        if len(arrivals.rejected_ns):
            self._rejected_ns = arrivals.rejected_ns[-1]
        if link_events:
            self._link_up = link_events[-1].up
        self._until_ns = until_ns
        return changes

    def _stays(self, arrivals: SensorRows, link_events: Sequence[LinkEvent], until_ns: int) -> bool:
        """Tell whether the state plainly cannot change, as in most of a live run's blocks."""
        expiry_ns = min(self._deadline_ns, self._oldest_ns + self._leave_age_ns + 1)
        if not self.state:  # arrivals only put its leaving off
            return until_ns < expiry_ns
        moments_ns = (
            expiry_ns,
            self._deadline_ns,
            self._start_ends_ns,
            self._rejected_ns + self._timeout_ns,
        )
        eventful = len(arrivals.t_ns) or len(arrivals.rejected_ns) or link_events
        return not eventful and not any(
            self._until_ns < moment_ns <= until_ns for moment_ns in moments_ns
        )

    def _changes(
        self,
        arrivals: SensorRows,
        oldest_ns: Ints,
        blocking_states: Ints | None,
        link_events: Sequence[LinkEvent],
        until_ns: int,
    ) -> tuple[Ints, Ints]:
        t_ns = np.concatenate(([self._arrival_ns], arrivals.t_ns))
        deadline_ns = np.concatenate(([self._deadline_ns], arrivals.deadline_ns))
        oldest_ns = np.concatenate(([self._oldest_ns], oldest_ns))
        expiry_ns = np.minimum(deadline_ns, oldest_ns + (self._leave_age_ns + 1))
        unbroken = (
            self.state == State.PRESENT
            and until_ns < expiry_ns[-1]
            and not (t_ns[1:] > expiry_ns[:-1]).any()
        )
        if unbroken and (blocking_states is None or not blocking_states.any()):
            return NO_TIMES, NO_TIMES
        line = _Timeline(t_ns, deadline_ns, oldest_ns, expiry_ns)
        at_ns = self._moments(line, arrivals.rejected_ns, link_events, until_ns)
        silence = self._cause_of_silence(at_ns, arrivals.rejected_ns, link_events)
        blocking_states = (
            np.zeros_like(t_ns)
            if blocking_states is None
            else blocking_states[np.concatenate(([0], arrivals.row_count))]
        )
        states = self._states(line, blocking_states, at_ns, silence)
        changed = states != np.concatenate(([self.state], states))[:-1]
        if len(states):
            self.state = State(states[-1])
            self._awaiting = self._awaiting if (states == self._awaiting).all() else None
        return at_ns[changed], states[changed]

    def _moments(
        self, line: _Timeline, rejected_ns: Ints, link_events: Sequence[LinkEvent], until_ns: int
    ) -> Ints:
        """Return, in order, every time in this block at which the state may change."""
        runs_out = line.expiry_ns < np.append(line.t_ns[1:], until_ns + 1)
        others = [
            self._start_ends_ns,
            self._rejected_ns + self._timeout_ns,
            *(event.t_ns for event in link_events),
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

    def _cause_of_silence(
        self, at_ns: Ints, rejected_ns: Ints, link_events: Sequence[LinkEvent]
    ) -> Ints:
        """Return the reason to give at each time, should a message have timed out then."""
        rejected_ns = np.concatenate(([self._rejected_ns], rejected_ns))
        garbled = at_ns < rejected_ns[_latest(rejected_ns, at_ns)] + self._timeout_ns
        link_ns = np.array([NEVER, *(event.t_ns for event in link_events)])
        link_up = np.array([self._link_up, *(event.up for event in link_events)])[
            _latest(link_ns, at_ns)
        ]
        return np.where(link_up, np.where(garbled, State.INVALID, State.TIMEOUT), State.LINK_DOWN)

    def _states(self, line: _Timeline, blocking_states: Ints, at_ns: Ints, silence: Ints) -> Ints:
        arrived_ns = line.t_ns[1:]
        blocked = blocking_states > 0
        fresh = (
            (line.t_ns - line.oldest_ns <= self._return_age_ns)
            & (line.t_ns < line.deadline_ns)
            & ~blocked
        )
        admitted = _latch(
            self._admitted, fresh[1:], (arrived_ns > line.expiry_ns[:-1]) | blocked[1:]
        )
        ends_gap = np.where(arrived_ns > line.deadline_ns[:-1], arrived_ns, NEVER)
        resumed_ns = np.maximum.accumulate(np.concatenate(([self._resumed_ns], ends_gap)))
        self._admitted = admitted[-1]
        self._resumed_ns = resumed_ns[-1]

        i = _latest(line.t_ns, at_ns)
        gap_in_window = resumed_ns[i] > line.oldest_ns[i]
        states = np.where(
            blocked[i], blocking_states[i], np.where(gap_in_window, State.REFILLING, State.RATE)
        )
        states = np.where(at_ns >= line.deadline_ns[i], silence, states)
        states[admitted[i] & (at_ns < line.expiry_ns[i])] = State.PRESENT
        if self._awaiting:
            awaited = (
                (line.deadline_ns[i] == NEVER)
                & (at_ns < self._start_ends_ns)
                & (states != State.LINK_DOWN)
            )
            states[np.logical_and.accumulate(awaited | (states == State.REFILLING))] = (
                self._awaiting
            )
        return states


def _latest(times_ns: Ints, at_ns: Ints) -> Ints:
    return times_ns.searchsorted(at_ns, "right") - 1


def _latch(before: bool, on: Bools, off: Bools) -> Bools:
    """Follow a switch from its position `before`. Where it is told both, `on` wins."""
    told = np.where(on | off, np.arange(1, len(on) + 1), 0)
    positions: Bools = np.concatenate(([before], on))
    return positions[np.maximum.accumulate(np.concatenate(([0], told)))]
