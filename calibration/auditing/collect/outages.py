"""One drive's outages: which were injected, and for how long each went unnoticed."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.common.types import FOREVER, NEVER, SECOND, Bools, Ints, to_ns
from limphome.runtime.core.faults import ADDED, Fault, parse_faults
from limphome.runtime.core.health.rate import recovery_ns
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Change, Step
from limphome.runtime.drives.drive import Drive
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.spec import Rig, SerialLink

PLAYER_LAG_NS = 2 * SECOND  # a player starts a moment after the recording does


@dataclass(frozen=True)
class DriveOutage:
    drive: str
    sensor: str
    start_s: float  # from the drive's start
    end_s: float
    reason: str
    injected: bool
    to_the_end: bool  # of its drive, as when one log merely stops before the others


@dataclass(frozen=True)
class Delay:
    """The time from a sensor's first missed row until it left. Its stale window was still fused."""

    sensor: int
    injected: bool
    from_ns: int
    to_ns: int


@dataclass(frozen=True)
class Failures:
    """What one step shows."""

    injected: Bools  # the ticks that were under an injected fault
    delays: list[Delay]
    settled_ns: list[int]  # for each sensor: no later delay reaches back to a tick by this time


def _share_a_message(rig: Rig, one: Sensor, other: Sensor) -> bool:
    """On a serial link, the player drops all messages or none."""
    shared = (
        rig.messages(one.link, one.signals).keys() & rig.messages(other.link, other.signals).keys()
    )
    return one.link == other.link and (bool(shared) or isinstance(rig.links[one.link], SerialLink))


def _played_spans_ns(rig: Rig, sensor: Sensor, played: Sequence[Fault]) -> list[tuple[int, int]]:
    """Return the times in which a bench test's faults can keep a sensor out, merged."""
    wired = {other.name for other in rig.sensors if _share_a_message(rig, sensor, other)}
    spans_ns: list[tuple[int, int]] = []
    for fault in sorted(played, key=lambda fault: fault.from_ns):
        if fault.sensor in wired and (fault.kind not in ADDED or sensor.ranges):
            start_ns = fault.from_ns
            end_ns = fault.to_ns + PLAYER_LAG_NS + recovery_ns(sensor)
            if spans_ns and start_ns <= spans_ns[-1][1]:
                start_ns, earlier_end_ns = spans_ns.pop()
                end_ns = max(end_ns, earlier_end_ns)
            spans_ns.append((start_ns, end_ns))
    return spans_ns


@dataclass
class _Span:
    start_ns: int
    end_ns: int
    reason: State


class _Outages:
    """The times at which one sensor is out.

    One that begins within an `excused` span counts from that span's end.
    """

    def __init__(self, sensor: str, excused_ns: Sequence[tuple[int, int]] = ()) -> None:
        self._sensor = sensor
        self._excused_ns = excused_ns
        self.spans: list[_Span] = []  # the last ends at FOREVER while the sensor is out

    def add(self, step: Step) -> list[Change]:
        """Return the changes with which an outage begins."""
        leavings = []
        for change in (change for change in step.changes if change.sensor == self._sensor):
            current = self.spans[-1] if self.spans and self.spans[-1].end_ns == FOREVER else None
            if change.state.is_outage and not current:
                ends_ns = (
                    end_ns
                    for start_ns, end_ns in self._excused_ns
                    if start_ns <= change.t_ns < end_ns
                )
                self.spans.append(
                    _Span(min(next(ends_ns, change.t_ns), FOREVER), FOREVER, change.state)
                )
                leavings.append(change)
            elif current and not change.state.is_outage:
                current.end_ns = change.t_ns
                if current.start_ns > current.end_ns:
                    self.spans.pop()
            elif current and change.t_ns < current.start_ns:
                current.reason = change.state
        return leavings

    def overlapping(self, start_ns: int, end_ns: int) -> list[_Span]:
        first = bisect.bisect_right(self.spans, start_ns, key=lambda span: span.end_ns)
        last = bisect.bisect_right(self.spans, end_ns, key=lambda span: span.start_ns)
        return self.spans[first:last]

    def covers(self, ticks_ns: Ints) -> Bools:
        covered = np.zeros(len(ticks_ns), bool)
        for span in self.overlapping(ticks_ns[0], ticks_ns[-1]) if len(ticks_ns) else ():
            first, last = ticks_ns.searchsorted([span.start_ns, span.end_ns])
            covered[first:last] = True
        return covered


class _SensorWatch:
    """An outage is real where the drive has it with no fault injected.

    The rest of the time out is injected.
    """

    def __init__(self, index: int, sensor: Sensor, played_ns: Sequence[tuple[int, int]]) -> None:
        self.index = index
        self.sensor = sensor
        self._all = _Outages(sensor.name)
        self._real = _Outages(sensor.name, played_ns)
        self._last_row_ns = NEVER
        self.settled_ns = NEVER

    def add(self, step: Step, faultless: Step, delays: list[Delay]) -> Bools:
        """Tell at which ticks the sensor was out because of an injected fault."""
        self._real.add(faultless)
        self._last_row_ns = NEVER if step.block.gap else self._last_row_ns
        rows_ns = np.concatenate(([self._last_row_ns], step.arrivals[self.index].row_ns))
        for change in self._all.add(step):
            last_ns = int(rows_ns[rows_ns.searchsorted(change.t_ns, "right") - 1])
            missed_ns = last_ns + to_ns(1 / self.sensor.rate_hz)
            if last_ns != NEVER and missed_ns < change.t_ns and not _in_stall(change, step):
                injected = not self._real.overlapping(change.t_ns, change.t_ns)
                delays.append(Delay(self.index, injected, missed_ns, change.t_ns))
        self._last_row_ns = int(rows_ns[-1])
        # No later outage can be blamed on a tick before the last row, or on one in a gap.
        self.settled_ns = step.block.until_ns if step.block.gap else self._last_row_ns
        return self._all.covers(step.block.ticks_ns) & ~self._real.covers(step.block.ticks_ns)

    def outages(self, drive_end_ns: int) -> Iterator[tuple[_Span, bool]]:
        """Yield each outage, and whether it was injected."""
        for real in self._real.spans:
            if real.start_ns <= drive_end_ns:
                yield _Span(real.start_ns, min(real.end_ns, drive_end_ns), real.reason), False
        for span in self._all.spans:
            start_ns = span.start_ns
            end_ns = min(span.end_ns, drive_end_ns)
            for real in self._real.overlapping(start_ns, end_ns):
                if start_ns < real.start_ns:
                    yield _Span(start_ns, real.start_ns, span.reason), True
                start_ns = real.end_ns
            if start_ns < end_ns:
                yield _Span(start_ns, end_ns, span.reason), True


def _in_stall(change: Change, step: Step) -> bool:
    return any(start <= change.t_ns <= end for start, end in step.block.stalls_ns)


class OutageWatch:
    def __init__(self, drive: Drive, start_ns: int, faults: Sequence[Fault]) -> None:
        self._start_ns = self.end_ns = start_ns
        rig = drive.rig
        played = (
            parse_faults(drive.recording.rig.played_faults, drive.recording.rig)
            if drive.recording
            else ()
        )
        self._spoiling = [fault for fault in (*faults, *played) if fault.kind != "drop"]
        self._sensors = [
            _SensorWatch(index, sensor, _played_spans_ns(rig, sensor, played))
            for index, sensor in enumerate(rig.sensors)
        ]

    def add(self, step: Step, faultless: Step) -> Failures:
        """`faultless` is the same step without the audit's faults."""
        self.end_ns = step.block.until_ns
        delays: list[Delay] = []
        injected = [fault.covers(step.block.ticks_ns - self._start_ns) for fault in self._spoiling]
        injected += [watch.add(step, faultless, delays) for watch in self._sensors]
        settled_ns = [watch.settled_ns for watch in self._sensors]
        return Failures(np.sum(injected, axis=0) > 0, delays, settled_ns)

    def outages(self) -> list[DriveOutage]:
        """Return them as yet with no drive's name."""
        found = [
            DriveOutage(
                "",
                watch.sensor.name,
                (span.start_ns - self._start_ns) / SECOND,
                (span.end_ns - self._start_ns) / SECOND,
                span.reason.word,
                injected,
                span.end_ns == self.end_ns,
            )
            for watch in self._sensors
            for span, injected in watch.outages(self.end_ns)
        ]
        return sorted(found, key=lambda outage: outage.start_s)
