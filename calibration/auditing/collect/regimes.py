"""The regimes that ticks fall into: bands of signals, and the tags of drives and labels."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from limphome.calibration.auditing.collect.sums import OVERALL
from limphome.runtime.common.types import Ints
from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.predictor import UNKNOWN_REGIME

# A tag with more is a remark or a serial number; further values are lumped together.
MAX_VALUES = 24
OTHER = "(other)"


def _folded(tags: Mapping[str, str]) -> dict[str, str]:
    return {name.strip().casefold(): value.strip().casefold() for name, value in tags.items()}


def tags_of(drive: Drive) -> list[str]:
    return list(
        dict.fromkeys(
            name for tags in (drive.config.tags, *drive.labels.tags) for name in _folded(tags)
        )
    )


def regimes_at(drive: Drive, names: Sequence[str], step: Step) -> dict[str, tuple[list[str], Ints]]:
    """Return, for each way of dividing the ticks, some values and which of them each tick has."""
    stretches, of_tick = np.unique(
        drive.labels.stretch_at(step.block.ticks_ns), return_inverse=True
    )
    tags = [
        _folded(drive.config.tags) | _folded(drive.labels.tags[stretch])
        for stretch in stretches.tolist()
    ]
    found = {name: ([tag.get(name, UNKNOWN_REGIME) for tag in tags], of_tick) for name in names}
    for regime, bands in zip(drive.rig.regimes, step.bands.T, strict=True):
        found[regime.name] = [*regime.bands, UNKNOWN_REGIME], bands
    return found


class Regimes:
    def __init__(self) -> None:
        self.names: list[tuple[str, str]] = [("", "")]  # by number; the first is OVERALL
        self._numbers: dict[tuple[str, str], int] = {}
        self._values: Counter[str] = Counter()
        self._drives: list[set[str]] = []  # the ways of dividing each that was adopted

    def adopt(self, names: Sequence[tuple[str, str]]) -> list[int]:
        """Return the number that each regime of the next drive has here."""
        self._drives.append({name for name, _ in names})
        return [OVERALL, *(self._number(*name) for name in names[1:])]

    def whole_drives(self) -> dict[int, list[int]]:
        """Return, by regime, the drives that lie in it throughout since they lack its tag."""
        found = {}
        for name in list(self._values):
            lacking = [index for index, own in enumerate(self._drives) if name not in own]
            if lacking:
                found[self._number(name, UNKNOWN_REGIME)] = lacking
        return found

    def numbered(self, found: dict[str, tuple[list[str], Ints]], ticks: int) -> Ints:
        """Return [ways, ticks], where the first way is OVERALL."""
        ways = [
            np.array([self._number(name, value) for value in values])[at]
            for name, (values, at) in found.items()
        ]
        return np.stack([np.full(ticks, OVERALL), *ways])

    def _number(self, name: str, value: str) -> int:
        if (name, value) not in self._numbers and self._values[name] >= MAX_VALUES:
            value = OTHER
        if (name, value) not in self._numbers:
            self._numbers[name, value] = len(self.names)
            self._values[name] += 1
            self.names.append((name, value))
        return self._numbers[name, value]
