"""What failed on one drive, whether it was injected, and what was answered before it was noticed."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.calibration.auditing.answering import DRIVEN, Column
from limphome.calibration.metrics import Answers
from limphome.runtime.core import Change, Step
from limphome.runtime.drives import Drive
from limphome.runtime.faults import ADDED, Fault, parse_faults
from limphome.runtime.health import LEAVE_FACTOR
from limphome.runtime.inspection import outages_of
from limphome.runtime.rig import UNLABELLED, Rig, Sensor, SerialLink
from limphome.runtime.subsets import subsets_of
from limphome.runtime.units import NEVER, SECOND, Bools, Ints, to_ns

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


@dataclass
class Unnoticed:
    """The ticks between a sensor's first missed row and its leaving, at which its stale window was still fused."""

    sensor: str
    injected: bool
    outages: int = 0
    seconds: float = 0.0
    ticks: int = 0
    labelled_ticks: int = 0
    right: int = 0
    right_without: int = 0  # had it been left out at once

    def merge(self, other: "Unnoticed") -> None:
        for name in ("outages", "seconds", "ticks", "labelled_ticks", "right", "right_without"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


def _share_a_message(rig: Rig, one: Sensor, other: Sensor) -> bool:
    """On a serial link, the player drops all messages or none."""
    shared = rig.messages(one.link, one.signals).keys() & rig.messages(other.link, other.signals).keys()
    return one.link == other.link and (bool(shared) or isinstance(rig.links[one.link], SerialLink))


class _SensorWatch:
    def __init__(self, index: int, sensor: Sensor, silenced_ns: Sequence[tuple[int, int]]) -> None:
        self.index, self.sensor = index, sensor
        self._silenced_ns = silenced_ns
        self._out, self._last_row_ns = False, NEVER
        self._left_ns, self._injected = [NEVER], [False]
        self._recent = np.empty((4, 0), np.int64)  # for each tick: its time, and labelled, right and right without

    def was_injected(self, left_ns: int) -> bool:
        return self._injected[bisect.bisect_right(self._left_ns, left_ns) - 1]

    def add(self, step: Step, outcomes: Ints, costs: dict[tuple[str, bool], Unnoticed]) -> Bools:
        """Tell at which ticks the sensor was out because of an injected fault."""
        name, earlier = self.sensor.name, len(self._left_ns) - 1
        self._last_row_ns = NEVER if step.block.gap else self._last_row_ns
        rows_ns = np.concatenate(([self._last_row_ns], step.arrivals[self.index].row_ns))
        recent = np.hstack([self._recent, outcomes[:, step.present[:, self.index]]])
        for change in (change for change in step.changes if change.sensor == name):
            if change.state.is_outage and not self._out:
                injected = any(start <= change.t_ns < end for start, end in self._silenced_ns)
                self._left_ns.append(change.t_ns)
                self._injected.append(injected)
                last_ns = int(rows_ns[rows_ns.searchsorted(change.t_ns, "right") - 1])
                missed_ns = last_ns + to_ns(1 / self.sensor.rate_hz)
                if last_ns != NEVER and missed_ns < change.t_ns and not _in_stall(change, step):
                    blind = recent[1:, slice(*recent[0].searchsorted([missed_ns, change.t_ns]))]
                    cost = costs.setdefault((name, injected), Unnoticed(name, injected))
                    _charge(cost, (change.t_ns - missed_ns) / SECOND, blind)
            self._out = change.state.is_outage
        self._last_row_ns, self._recent = int(rows_ns[-1]), recent[:, recent[0] > rows_ns[-1]]
        latest = np.searchsorted(self._left_ns[earlier:], step.block.ticks_ns, "right") - 1
        out: Bools = np.array(self._injected[earlier:])[latest] & ~step.present[:, self.index]
        return out


def _in_stall(change: Change, step: Step) -> bool:
    return any(start <= change.t_ns <= end for start, end in step.block.stalls_ns)


def _charge(cost: Unnoticed, seconds: float, blind: Ints) -> None:
    labelled, right, right_without = blind.sum(axis=1).tolist()
    cost.outages += 1
    cost.seconds += seconds
    cost.ticks += blind.shape[1]
    cost.labelled_ticks += labelled
    cost.right += right
    cost.right_without += right_without


class OutageWatch:
    def __init__(self, drive: Drive, start_ns: int, faults: Sequence[Fault]) -> None:
        self._start_ns = self.end_ns = start_ns
        self.costs: dict[tuple[str, bool], Unnoticed] = {}
        self._changes: list[Change] = []
        rig = drive.rig
        played = parse_faults(drive.recording.rig.played_faults, drive.recording.rig) if drive.recording else ()
        self._spoiling = [fault for fault in (*faults, *played) if fault.kind != "drop"]
        self._sensors = []
        for index, sensor in enumerate(rig.sensors):
            wired = {other.name for other in rig.sensors if _share_a_message(rig, sensor, other)}
            own = [(fault, 0) for fault in faults if fault.sensor == sensor.name]
            own += [(fault, PLAYER_LAG_NS) for fault in played if fault.sensor in wired]
            # A sensor leaves at most this long after a fault has ended.
            late_ns = max(sensor.timeouts_ns[0], SECOND) + to_ns(LEAVE_FACTOR * sensor.window_rows / sensor.rate_hz)
            silenced_ns = [
                (start_ns + fault.from_ns, start_ns + fault.to_ns + lag_ns + late_ns)
                for fault, lag_ns in own
                if fault.kind not in ADDED or sensor.ranges
            ]
            self._sensors.append(_SensorWatch(index, sensor, silenced_ns))

    def add(self, step: Step, answers: Mapping[Column, Answers], truth: Ints) -> Bools:
        """Tell which ticks were under an injected fault."""
        ticks_ns, present = step.block.ticks_ns, subsets_of(step.present)
        self._changes += step.changes
        self.end_ns = step.block.until_ns
        injected = [fault.covers(ticks_ns - self._start_ns) for fault in self._spoiling]
        for watch in self._sensors:
            others = present & ~(1 << watch.index)
            known, right_without = others == 0, np.zeros(len(truth), bool)
            for subset in np.unique(others).tolist():
                if without := answers.get(("subset", subset)):
                    known |= others == subset
                    right_without |= (others == subset) & without.right(truth)
            scored = known & (truth != UNLABELLED)
            outcomes = np.stack([ticks_ns, scored, scored & answers[DRIVEN].right(truth), right_without])
            injected.append(watch.add(step, outcomes, self.costs))
        under_fault: Bools = np.sum(injected, axis=0) > 0
        return under_fault

    def outages(self) -> list[DriveOutage]:
        """Return them as yet with no drive's name."""
        found = [
            DriveOutage(
                "",
                watch.sensor.name,
                (left_ns - self._start_ns) / SECOND,
                (back_ns - self._start_ns) / SECOND,
                state.word,
                watch.was_injected(left_ns),
                back_ns == self.end_ns,
            )
            for watch in self._sensors
            for left_ns, back_ns, state in outages_of(watch.sensor.name, self._changes, self.end_ns)
        ]
        return sorted(found, key=lambda outage: outage.start_s)
