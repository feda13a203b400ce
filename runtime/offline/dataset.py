"""Labelled windows from drives, cut by the core exactly as a live run cuts them."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.types import Bools, Doubles, Floats, Ints, PathLike
from limphome.runtime.core.health.frozen import FrozenLimitLearner
from limphome.runtime.core.input_stats import SensorProfile, by_signal, profile_of
from limphome.runtime.core.windows import Windows
from limphome.runtime.drives.drive import Drive, open_drives
from limphome.runtime.drives.groups import groups_of
from limphome.runtime.errors import InputError
from limphome.runtime.inference.fingerprints import DriveFingerprint, Fingerprinter
from limphome.runtime.rig.limits import SensorLimits
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import ClassTarget, Target, labels_of
from limphome.runtime.subsets import mask_of

log = logging.getLogger(__name__)

MAX_MB = 256
SAMPLED_WINDOWS = 5000
SAMPLED_VALUES = 4_000_000  # of each sensor


def evenly(examples: Ints, most: int) -> Ints:
    """Return at most this many of the examples, from all over them."""
    return examples if len(examples) <= most else examples[np.arange(most) * len(examples) // most]


@dataclass(frozen=True)
class Dataset:
    """One example for each tick at which a sensor was present, and some target's truth is known.

    For a rig with only tensors, that is each tick with a sensor.
    """

    rig: Rig
    windows: Sequence[Windows]  # for each sensor
    present: Bools  # [examples, sensors]
    truth: Mapping[str, Doubles]  # by target, and NaN where it is not known
    groups: Ints  # positions in `group_names`
    group_names: Sequence[str]
    drives: Sequence[DriveFingerprint] = ()

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def labels(self) -> Ints:
        """Positions in the rig's `classes`, or UNLABELLED."""
        targets = self.rig.targets_of(ClassTarget)
        return labels_of(self.truth[targets[0].name] if targets else np.full(len(self), np.nan))

    def has_truth(self, target: Target) -> Bools:
        known: Bools = ~np.isnan(self.truth[target.name])
        return known

    def kinds(self) -> Ints:
        """Return a number that examples share if their `labels` and known targets agree."""
        kinds = self.labels
        for truth in self.truth.values():
            kinds = 2 * kinds + np.isnan(truth)
        return kinds

    def take(self, examples: Ints | slice) -> list[Floats]:
        """Return [examples, signals, rows] for each sensor.

        An absent sensor has a real window from elsewhere.
        """
        return [window.take(examples) for window in self.windows]

    def inputs(self, examples: Ints | slice) -> list[Floats]:
        """As `take`, in the shapes that a model is given."""
        taken = zip(self.take(examples), self.rig.sensors, strict=True)
        return [windows.reshape(-1, *sensor.input_shape) for windows, sensor in taken]

    def select(self, examples: Ints | Bools) -> "Dataset":
        return dataclasses.replace(
            self,
            windows=[
                Windows(window.rows, window.starts[examples], window.length)
                for window in self.windows
            ],
            present=self.present[examples],
            truth={name: truth[examples] for name, truth in self.truth.items()},
            groups=self.groups[examples],
        )

    def of_sensor(self, index: int) -> "Dataset":
        """Return the same examples, as a rig with that sensor alone would give them."""
        rig = dataclasses.replace(self.rig, sensors=(self.rig.sensors[index],))
        return dataclasses.replace(
            self, rig=rig, windows=[self.windows[index]], present=self.present[:, [index]]
        )

    def with_subset(self, subset: int) -> Ints:
        """Return the examples in which all of a subset's sensors were present."""
        return np.flatnonzero(self.present[:, mask_of(subset, len(self.windows))].all(axis=1))

    def sample(self, sensor: int) -> Floats:
        """Return real windows of one sensor, from all over the dataset."""
        signals, rows = self.rig.sensors[sensor].shape
        most = min(SAMPLED_WINDOWS, SAMPLED_VALUES // (signals * rows))
        return self.windows[sensor].take(evenly(self.with_subset(1 << sensor), most))

    @cached_property
    def profiles(self) -> list[SensorProfile]:
        return [
            profile_of(by_signal(self.sample(index), sensor))
            for index, sensor in enumerate(self.rig.sensors)
        ]

    def groups_used(self) -> list[str]:
        return [self.group_names[group] for group in np.unique(self.groups).tolist()]


class _Collector:
    """Keeps all examples while they fit in memory.

    After that it keeps every second, fourth and so on of each group and class.
    """

    def __init__(self, max_bytes: float) -> None:
        # Each part comes with its examples' numbers within their group and class.
        self.parts: list[tuple[Dataset, Ints]] = []
        self.stride = 1
        self._max_bytes = max_bytes
        self._bytes = 0
        self._counts: Counter[tuple[int, int]] = Counter()

    def add(self, part: Dataset) -> None:
        numbers = np.empty(len(part), np.int64)
        kinds = part.kinds()
        for number in np.unique(kinds).tolist():
            kind = (int(part.groups[0]), number)
            which = np.flatnonzero(kinds == number)
            numbers[which] = self._counts[kind] + np.arange(len(which))
            self._counts[kind] += len(which)
        self._keep(part, numbers)
        while self._bytes > self._max_bytes and self.stride < max(self._counts.values()):
            parts = self.parts[::-1]
            self.parts = []
            self._bytes = 0
            self.stride = 2 * self.stride
            while parts:
                self._keep(*parts.pop())

    def _keep(self, part: Dataset, numbers: Ints) -> None:
        kept = numbers % self.stride == 0
        if kept.any():
            part = part.select(kept)
            part = dataclasses.replace(part, windows=[window.compact() for window in part.windows])
            self.parts.append((part, numbers[kept]))
            self._bytes += (
                sum(window.rows.nbytes + window.starts.nbytes for window in part.windows)
                + (2 + len(part.truth)) * part.groups.nbytes
            )


def load_dataset(
    rig: Rig | PathLike, drives: Iterable[PathLike], *, max_mb: float = MAX_MB
) -> Dataset:
    """Read labelled drives.

    Where their windows would take more than `max_mb`, an even sample is kept.

    The dataset's rig has the limits for frozen sensors that these drives suggest.
    """
    rig = as_rig(rig)
    dataset = read_dataset(rig, open_drives(drives, rig), max_mb=max_mb)
    for sensor, here in zip(rig.sensor_names, dataset.present.T, strict=True):
        if not here.any():
            raise InputError(
                f"{sensor} is never present at a labelled tick. `limphome inspect` shows why."
            )
    return dataset


def read_dataset(
    rig: Rig,
    drives: Sequence[Drive],
    *,
    trained_on: Sequence[DriveFingerprint] = (),
    max_mb: float = MAX_MB,
) -> Dataset:
    """As `load_dataset`, but a sensor may be absent throughout.

    A copy of a drive in `trained_on` is refused.
    """
    collector = _Collector(max_mb * 2**20)
    fingerprints = list(trained_on)
    names = list[str]()
    progress = progress_bar("Reading", "drive", drives)
    learners = list(map(FrozenLimitLearner, rig.sensors))
    merged: dict[str, str] = {}
    for drive, group in zip(progress, groups_of(drives), strict=True):
        fingerprinter = Fingerprinter(rig, fingerprints)
        labelled = False
        names.append(group)
        for step, truth in drive.labelled(*drive.steps()):
            fingerprinter.add(step)
            for learner, arrivals in zip(learners, step.arrivals, strict=True):
                learner.add(arrivals.rows, arrivals.unrecorded)
            ticks = len(step.states)
            known = np.full(ticks, not truth)
            for values in truth.values():
                known |= ~np.isnan(values)
            labelled |= bool(known.any())
            groups = np.full(ticks, names.index(group))
            every_tick = Dataset(rig, step.windows, step.present, truth, groups, ())
            collector.add(every_tick.select(known & step.present.any(axis=1)))
        if not labelled:
            log.warning("%s has no labelled tick, so it counts for nothing here.", drive.folder)
        original = fingerprinter.original(trained_on)
        if original:
            raise InputError(
                f"{drive.folder} holds data that the model was trained on, as {original.name}."
            )
        original = fingerprinter.original()
        if original and (old := merged.get(group, group)) != (
            new := merged.get(original.group, original.group)
        ):
            log.warning(
                "%s holds data of %s, so their groups count as one.", drive.folder, original.name
            )
            merged = {
                name: new if into == old else into for name, into in {**merged, old: old}.items()
            }
        fingerprints.append(fingerprinter.fingerprint(drive.name, group))
    if not collector.parts:
        raise InputError(
            "No drive has a labelled tick with a sensor present. Classes go in labels.csv or "
            "drive.toml, and numbers in truth.csv, on the drive's own clock; `limphome inspect` "
            "shows whether the sensors are present."
        )
    if collector.stride > 1:
        log.info("To stay within %g MB, one window in %d is used.", max_mb, collector.stride)
    joined = _join([part for part, _ in collector.parts])
    group_names, renumbered = np.unique(
        [merged.get(name, name) for name in names], return_inverse=True
    )
    if joined.present.any(axis=0).all():
        frozen = map(FrozenLimitLearner.frozen_limit, learners, joined.profiles)
        rig = rig.with_limits(dict(zip(rig.sensor_names, map(SensorLimits, frozen), strict=True)))
    return dataclasses.replace(
        joined,
        rig=rig,
        groups=renumbered[joined.groups],
        group_names=group_names.tolist(),
        drives=fingerprints[len(trained_on) :],
    )


def _join(parts: Sequence[Dataset]) -> Dataset:
    present = np.concatenate([part.present for part in parts])
    groups = np.concatenate([part.groups for part in parts])
    truth = {name: np.concatenate([part.truth[name] for part in parts]) for name in parts[0].truth}
    windows = []
    for own, here in zip(
        zip(*(part.windows for part in parts), strict=True), present.T, strict=True
    ):
        offsets = np.cumsum([0, *(len(part.rows) for part in own)])
        starts = np.concatenate(
            [part.starts + offset for part, offset in zip(own, offsets, strict=False)]
        )
        starts[~here] = starts[here.argmax()]
        windows.append(Windows(np.concatenate([part.rows for part in own]), starts, own[0].length))
    return Dataset(parts[0].rig, windows, present, truth, groups, ())
