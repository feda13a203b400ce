"""What a drive holds for each sensor: rows, rate, gaps, rejects and outages."""

import contextlib
import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import DROPPED_ID, ERROR_FLAG
from limphome.runtime.common.files import as_text, new_folder
from limphome.runtime.common.types import NO_TIMES, SECOND, PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Change
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.drives.as_run import RunReplay
from limphome.runtime.drives.drive import Drive
from limphome.runtime.recording.reader import Gap
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.parse_links import default_timeout_ns
from limphome.runtime.rig.spec import CanLink, Rig

RARE_SHARE = 0.02
GAP_EDGES_NS = np.geomspace(1e5, 1e13, 401)
USUAL_GAPS = 0.99  # a timeout should be twice as long as this share of the gaps
RATE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Outage:
    """From when a sensor left until it was back and refilled, with the reason that it left."""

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
    suggested: dict[str, float]  # rate_hz and timeout_s, where the rig's do not suit this drive


@dataclass
class BusReport:
    error_frames: int = 0
    dropped_frames: int = 0  # by the kernel of the host that recorded


@dataclass(frozen=True)
class Inspection:
    start_s: float  # on the drive's own clock; the other times count from here
    duration_s: float
    sensors: dict[str, SensorReport]
    stalls: list[tuple[float, float]]
    buses: dict[str, BusReport]
    gaps: list[Gap]  # in a recording


class _Tally:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._rows = self._rejected = self._max_gap_ns = 0
        self._latest_ns = NO_TIMES
        # The count and the sum of the gaps, binned by their length.
        self._gaps = np.zeros((2, len(GAP_EDGES_NS) + 1))

    def add(self, arrivals: SensorRows, *, gap: bool) -> None:
        self._rows += len(arrivals.row_ns)
        self._rejected += len(arrivals.rejected_ns)
        row_ns = NO_TIMES if gap else np.concatenate((self._latest_ns, arrivals.row_ns))
        gaps_ns = np.diff(row_ns)
        self._latest_ns = row_ns[-1:]
        self._max_gap_ns = int(gaps_ns.max(initial=self._max_gap_ns))
        bins = GAP_EDGES_NS.searchsorted(gaps_ns)
        self._gaps += [
            np.bincount(bins, weights, self._gaps.shape[1]) for weights in (None, gaps_ns)
        ]

    def report(self, outages: list[Outage]) -> SensorReport:
        sensor = self._sensor
        counts = self._gaps[0].cumsum()
        # Silences are left out, unless they are so common that they are the sensor's way of
        # sending.
        within = int(GAP_EDGES_NS.searchsorted(sensor.timeouts_ns[0]))
        silences_are_rare = counts[-1] - counts[within] < RARE_SHARE * self._rows
        count, span_ns = (
            self._gaps[:, : within + 1 if silences_are_rare else None].sum(axis=1).tolist()
        )
        rate_hz = count * SECOND / span_ns if span_ns else None
        suggested = {}
        if rate_hz:
            if abs(rate_hz / sensor.rate_hz - 1) > RATE_TOLERANCE:
                suggested["rate_hz"] = float(f"{rate_hz:.3g}")
            usual_ns = GAP_EDGES_NS.take(counts.searchsorted(USUAL_GAPS * counts[-1]), mode="clip")
            if 1.5 * usual_ns > (
                default_timeout_ns(rate_hz) if suggested else sensor.timeouts_ns[0]
            ):
                suggested["timeout_s"] = float(f"{2 * usual_ns / SECOND:.2g}")
        max_gap_s = self._max_gap_ns / SECOND if self._rows > 1 else None
        return SensorReport(
            self._rows, rate_hz, sensor.rate_hz, max_gap_s, self._rejected, outages, suggested
        )


def inspect(
    rig: Rig | PathLike,
    drive: PathLike,
    *,
    faults: Iterable[str] = (),
    csv_folder: PathLike | None = None,
) -> Inspection:
    """Read a drive through the core. With `csv_folder`, also write each sensor's rows there."""
    rig = as_rig(rig)
    tallies = list(map(_Tally, rig.sensors))
    buses = {name: BusReport() for name, link in rig.links.items() if isinstance(link, CanLink)}
    changes: list[Change] = []
    stalls_ns: list[tuple[int, int]] = []
    with contextlib.nullcontext() if csv_folder is None else new_folder(csv_folder) as folder:
        opened = Drive(drive, rig)
        start_ns, blocks = opened.read_with_records()
        run = RunReplay(opened.core(start_ns, parse_faults(faults, rig)), rig, opened.recording)
        end_ns = start_ns
        for block, span in blocks:
            _, step = run.step(block, span)
            for sensor, tally, arrivals in zip(rig.sensors, tallies, step.arrivals, strict=True):
                tally.add(arrivals, gap=step.block.gap)
                if folder and sensor.width == len(sensor.signals):
                    _append_rows(folder / f"{sensor.name}.csv", sensor, arrivals)
            for name in buses.keys() & step.block.packets.keys():
                ids = step.block.packets[name].ids
                buses[name].error_frames += int(
                    ((ids & ERROR_FLAG > 0) & (ids != DROPPED_ID)).sum()
                )
                buses[name].dropped_frames += step.block.packets[name].dropped()
            changes += step.changes
            stalls_ns += step.block.stalls_ns
            end_ns = step.block.until_ns
    reports = {}
    for sensor, tally in zip(rig.sensors, tallies, strict=True):
        outages = [
            Outage((begin - start_ns) / SECOND, (end - start_ns) / SECOND, state.word)
            for begin, end, state in outages_of(sensor.name, changes, end_ns)
        ]
        reports[sensor.name] = tally.report(outages)
    stalls = [(begin / SECOND, end / SECOND) for begin, end in stalls_ns]
    gaps = opened.recording.gaps if opened.recording else []
    return Inspection(start_ns / SECOND, (end_ns - start_ns) / SECOND, reports, stalls, buses, gaps)


def outages_of(sensor: str, changes: Sequence[Change], end_ns: int) -> list[tuple[int, int, State]]:
    """Return when the sensor left, when it was back, and why it left."""
    spans = []
    left: Change | None = None
    for change in (change for change in changes if change.sensor == sensor):
        if change.state.is_outage:
            left = left or change
        elif left:
            spans.append((left.t_ns, change.t_ns, left.state))
            left = None
    return [*spans, (left.t_ns, end_ns, left.state)] if left else spans


def _append_rows(path: Path, sensor: Sensor, arrivals: SensorRows) -> None:
    import polars as pl

    with path.open("a", encoding="utf-8", newline="") as file:
        if not file.tell():
            csv.writer(file, lineterminator="\n").writerow(["time", *map(as_text, sensor.signals)])
        rows = np.column_stack([arrivals.row_ns / SECOND, arrivals.rows])
        if arrivals.unrecorded is not None:
            rows = rows[~arrivals.unrecorded]
        columns = {str(index): column for index, column in enumerate(rows.T)}
        file.write(pl.DataFrame(columns).write_csv(include_header=False))
