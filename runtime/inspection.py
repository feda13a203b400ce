"""What a drive holds for each sensor: rows, rate, gaps, rejects and outages."""

import bisect
import contextlib
import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.runtime.core import Change
from limphome.runtime.drives import Drive
from limphome.runtime.faults import parse_faults
from limphome.runtime.files import as_text, new_folder
from limphome.runtime.health import State
from limphome.runtime.rig import Rig, Sensor
from limphome.runtime.rig_file import as_rig
from limphome.runtime.rows import Arrivals
from limphome.runtime.units import FOREVER, NO_TIMES, SECOND, PathLike

RARE_SHARE = 0.02


@dataclass(frozen=True)
class Outage:
    """From when a sensor left until it was back, its refilling included, with the reason that it left for."""

    start_s: float
    end_s: float
    reason: str


@dataclass(frozen=True)
class SensorReport:
    rows: int
    rate_hz: float | None  # while it was sending
    declared_rate_hz: float
    max_gap_s: float | None
    rejected: int
    outages: list[Outage]


@dataclass(frozen=True)
class Inspection:
    start_s: float  # on the drive's own clock; the other times count from here
    duration_s: float
    sensors: dict[str, SensorReport]
    stalls: list[tuple[float, float]]


class _Tally:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._rows = self._rejected = self._max_gap_ns = 0
        self._latest_ns = NO_TIMES
        self._gaps = np.zeros((2, 2))  # within the timeout and beyond it: their number, and their sum

    def add(self, arrivals: Arrivals) -> None:
        self._rows += len(arrivals.row_ns)
        self._rejected += len(arrivals.rejected_ns)
        row_ns = np.concatenate((self._latest_ns, arrivals.row_ns))
        gaps_ns, self._latest_ns = np.diff(row_ns), row_ns[-1:]
        self._max_gap_ns = int(gaps_ns.max(initial=self._max_gap_ns))
        long = gaps_ns > self._sensor.timeouts_ns[0]
        self._gaps += [(len(each), each.sum()) for each in (gaps_ns[~long], gaps_ns[long])]

    def report(self, outages: list[Outage]) -> SensorReport:
        # Silences are left out, unless they are so common that they are the sensor's way of sending.
        silences_are_rare = self._gaps[1, 0] < RARE_SHARE * self._rows
        count, span_ns = (self._gaps[0] if silences_are_rare else self._gaps.sum(axis=0)).tolist()
        rate_hz = count * SECOND / span_ns if span_ns else None
        max_gap_s = self._max_gap_ns / SECOND if self._rows > 1 else None
        return SensorReport(self._rows, rate_hz, self._sensor.rate_hz, max_gap_s, self._rejected, outages)


def inspect(
    rig: Rig | PathLike, drive: PathLike, *, faults: Iterable[str] = (), csv_folder: PathLike | None = None
) -> Inspection:
    """Read a drive through the core. With `csv_folder`, also write each sensor's rows there."""
    rig = as_rig(rig)
    tallies = list(map(_Tally, rig.sensors))
    changes: list[Change] = []
    stalls_ns: list[tuple[int, int]] = []
    with contextlib.nullcontext() if csv_folder is None else new_folder(csv_folder) as folder:
        start_ns, steps = Drive(drive, rig).steps(parse_faults(faults, rig))
        end_ns = start_ns
        for step in steps:
            for sensor, tally, arrivals in zip(rig.sensors, tallies, step.arrivals, strict=True):
                tally.add(arrivals)
                if folder:
                    _append_rows(folder / f"{sensor.name}.csv", sensor, arrivals)
            changes += step.changes
            stalls_ns += step.block.stalls_ns
            end_ns = step.block.until_ns
    reports = {}
    for sensor, tally in zip(rig.sensors, tallies, strict=True):
        outages = [
            Outage((begin - start_ns) / SECOND, (end - start_ns) / SECOND, state.word)
            for begin, end, state in outages_of(sensor.name, changes, stalls_ns, end_ns)
        ]
        reports[sensor.name] = tally.report(outages)
    stalls = [(begin / SECOND, end / SECOND) for begin, end in stalls_ns]
    return Inspection(start_ns / SECOND, (end_ns - start_ns) / SECOND, reports, stalls)


def outages_of(
    sensor: str, changes: Sequence[Change], stalls_ns: Sequence[tuple[int, int]], end_ns: int
) -> list[tuple[int, int, State]]:
    """Return when the sensor left, when it was back, and why it left."""
    spans = []
    left: Change | None = None
    for change in (change for change in changes if change.sensor == sensor):
        if change.state != State.PRESENT:
            left = left or change
        elif left:
            spans.append((left.t_ns, change.t_ns, left.state))
            left = None
    spans += [(left.t_ns, end_ns, left.state)] if left else []
    return [span for span in spans if not _within(*span[:2], stalls_ns)]


def _within(begin_ns: int, end_ns: int, stalls_ns: Sequence[tuple[int, int]]) -> bool:
    """A sensor that seemed silent only while the host was not reading had its data waiting."""
    latest = bisect.bisect_right(stalls_ns, (begin_ns, FOREVER)) - 1
    return latest >= 0 and end_ns <= stalls_ns[latest][1]


def _append_rows(path: Path, sensor: Sensor, arrivals: Arrivals) -> None:
    import polars as pl

    with path.open("a", encoding="utf-8", newline="") as file:
        if not file.tell():
            csv.writer(file, lineterminator="\n").writerow(["time", *map(as_text, sensor.signals)])
        columns = {str(index): column for index, column in enumerate((arrivals.row_ns / SECOND, *arrivals.rows.T))}
        file.write(pl.DataFrame(columns).write_csv(include_header=False))
