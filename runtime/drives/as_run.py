"""The sensors' states as a run had them, where a replay cannot work them out again.

A replay calls a sensor `unrecorded` while its data is missing from the recording. The run saw that
data, and recorded each change of state, so a failure in that time is still known.
"""

import dataclasses
from bisect import bisect_right

import msgspec
import numpy as np

from limphome.runtime.blocks import Block
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Change, Core, Step
from limphome.runtime.recording.reader import RecordedSpan, Recording
from limphome.runtime.recording.records import HEALTH_TOPIC, SensorHealth
from limphome.runtime.rig.spec import Rig

Timeline = list[tuple[int, State]]  # each state, with the time from which it holds


def lost_ns_of(span: RecordedSpan) -> int:
    """Return how much time at the start of a span left no record, not even its ticks."""
    first_known_ns = span.ticks[0].since_ns if span.ticks else span.until_ns
    return first_known_ns - span.since_ns


def _state_at(timeline: Timeline, t_ns: int) -> State:
    return timeline[bisect_right(timeline, t_ns, key=lambda entry: entry[0]) - 1][1]


def _first_health(span: RecordedSpan) -> dict[str, State]:
    for message in span.messages.get(HEALTH_TOPIC, ()):
        report = msgspec.json.decode(message, type=dict[str, SensorHealth])
        states = {sensor: State.of_word(health.state) for sensor, health in report.items()}
        # A report that a sensor is still starting tells of no failure in the lost time.
        return {sensor: state for sensor, state in states.items() if state != State.STARTING}
    return {}


@dataclasses.dataclass
class _Latest:
    """One sensor's states at the end of the last step."""

    replayed: State = State.STARTING
    recorded: State = State.STARTING  # UNRECORDED where that is lost too
    merged: State = State.STARTING


class RunReplay:
    """Takes a drive's blocks through a core.

    A drive of logs has no recording, and nothing to fill in.
    """

    def __init__(self, core: Core, rig: Rig, recording: Recording | None) -> None:
        self._core = core
        self._latest = {sensor: _Latest() for sensor in rig.sensor_names}
        for sensor in self._latest.keys() - (recording.rig.sensor_names if recording else ()):
            self._latest[sensor].recorded = State.UNRECORDED

    def step(self, block: Block, span: RecordedSpan | None) -> tuple[Step, Step]:
        """Return the core's step, and a copy with the run's states in place of `unrecorded`."""
        replayed = self._core.step(block)
        return replayed, self._fill_in(replayed, span) if span else replayed

    def _fill_in(self, step: Step, span: RecordedSpan) -> Step:
        states = step.states.copy()
        changes = []
        recorded = self._recorded_timelines(span)
        for index, (sensor, latest) in enumerate(self._latest.items()):
            replayed = [(span.since_ns, latest.replayed)]
            replayed += [
                (change.t_ns, change.state) for change in step.changes if change.sensor == sensor
            ]
            merged = [(span.since_ns, latest.merged)]
            for t_ns in sorted({t_ns for t_ns, _ in (*replayed, *recorded[sensor])}):
                state = _state_at(replayed, t_ns)
                if state == State.UNRECORDED:
                    state = _state_at(recorded[sensor], t_ns)
                if state != merged[-1][1]:
                    merged.append((t_ns, state))
                    changes.append(Change(t_ns, sensor, state))
            for tick in np.flatnonzero(states[:, index] == State.UNRECORDED).tolist():
                states[tick, index] = _state_at(merged, step.block.ticks_ns[tick])
            self._latest[sensor] = _Latest(replayed[-1][1], recorded[sensor][-1][1], merged[-1][1])
        changes.sort(key=lambda change: change.t_ns)
        return dataclasses.replace(step, states=states, changes=changes)

    def _recorded_timelines(self, span: RecordedSpan) -> dict[str, Timeline]:
        timelines = {
            sensor: [(span.since_ns, latest.recorded)] for sensor, latest in self._latest.items()
        }
        if lost_ns_of(span):
            timelines = {sensor: [(span.since_ns, State.UNRECORDED)] for sensor in timelines}
        # The changes of a lost time are gone, but a report of all the sensors soon follows it.
        for sensor, state in _first_health(span).items():
            if sensor in timelines and timelines[sensor][0][1] == State.UNRECORDED:
                timelines[sensor].append((span.since_ns + lost_ns_of(span), state))
        for event in span.events():
            if event.kind == "sensor" and event.name in timelines:
                timeline = timelines[event.name]
                timeline.append((max(event.t_ns, timeline[-1][0]), State.of_word(event.detail)))
        return timelines
