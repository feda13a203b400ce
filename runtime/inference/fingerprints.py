"""Marks by which a drive is known again when it has been renamed, saved in another format, or cut.

A mark is the hash of a short run of one sensor's rows. A drive keeps its smallest hashes, which lie
all over it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from limphome.runtime.core.pipeline import Step
from limphome.runtime.core.rows import SensorRows
from limphome.runtime.rig.spec import Rig

RUN_ROWS = 16
MIN_DISTINCT_ROWS = 13  # a duller run, as of a parked vehicle, may occur in any drive
MARKS = 48  # for each sensor of a drive
# An unrecorded row is hashed as this throughout. The marks that bundles hold depend on it.
_UNRECORDED_AS = np.finfo(np.float32).min

Hashes = NDArray[np.uint64]
_MARK = np.dtype("<u8")
_NONE: Hashes = np.empty(0, np.uint64)


class DriveFingerprint(msgspec.Struct, frozen=True):
    name: str
    group: str
    marks: dict[str, bytes]  # by sensor


def _hash(values: NDArray[np.unsignedinteger]) -> Hashes:
    """Return a hash of each row."""
    factors = np.full(values.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
    summed: Hashes = values.astype(np.uint64) @ factors
    return (summed ^ summed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)


def _lively_runs(arrivals: SensorRows) -> Hashes:
    if len(arrivals.rows) < RUN_ROWS:
        return _NONE
    rows = arrivals.rows.astype(np.float32, order="C") + np.float32(0)  # -0 is 0
    if arrivals.unrecorded is not None:
        rows[arrivals.unrecorded] = _UNRECORDED_AS
    of_rows = _hash(rows.view(np.uint32))
    runs = np.lib.stride_tricks.sliding_window_view(of_rows, RUN_ROWS)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(runs.astype(np.uint32))), axis=1)
    return _hash(runs[distinct >= MIN_DISTINCT_ROWS])


class Fingerprinter:
    """Follows one drive: takes its marks, and looks for those of known drives."""

    def __init__(
        self, rig: Rig, known: Sequence[DriveFingerprint] = (), count: int = MARKS
    ) -> None:
        self._known = known
        self._count = count
        self._smallest = dict.fromkeys(rig.sensor_names, _NONE)
        self.values: Counter[str] = Counter()
        self._found: dict[int, set[str]] = {}  # the sensors in which each known drive was found
        self._sought = {}
        for sensor in rig.sensor_names:
            marks = [np.frombuffer(drive.marks.get(sensor, b""), _MARK) for drive in known]
            self._sought[sensor] = (
                np.concatenate([_NONE, *marks]),
                np.arange(len(known)).repeat(list(map(len, marks))),
            )

    def add(self, step: Step) -> None:
        for (sensor, (marks, owners)), arrivals in zip(
            self._sought.items(), step.arrivals, strict=True
        ):
            runs = np.sort(_lively_runs(arrivals))
            if len(runs):
                self.values[sensor] += len(runs) * arrivals.rows.shape[1]
                self._smallest[sensor] = np.union1d(self._smallest[sensor], runs[: self._count])[
                    : self._count
                ]
                for owner in owners[
                    runs.take(runs.searchsorted(marks), mode="clip") == marks
                ].tolist():
                    self._found.setdefault(owner, set()).add(sensor)

    def fingerprint(self, name: str, group: str) -> DriveFingerprint:
        marks = {
            sensor: hashes.astype(_MARK).tobytes() for sensor, hashes in self._smallest.items()
        }
        return DriveFingerprint(name, group, marks)

    def original(self, among: Sequence[DriveFingerprint] | None = None) -> DriveFingerprint | None:
        """Return a known drive that shares rows with this one."""
        for owner, sensors in self._found.items():
            if holds_most(sensors, self.values) and (among is None or self._known[owner] in among):
                return self._known[owner]
        return None


def holds_most(sensors: Iterable[str], values: Mapping[str, int]) -> bool:
    """Tell whether these sensors hold most of a drive's data.

    Shared rows count only then, since a scripted command repeats from drive to drive.
    """
    return 2 * sum(values.get(sensor, 0) for sensor in sensors) > sum(values.values())
