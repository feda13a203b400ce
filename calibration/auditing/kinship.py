"""Which audited drives a model has seen, and which are copies of one another."""

from collections.abc import Sequence

from limphome.runtime.bundle import Bundle
from limphome.runtime.core import Step
from limphome.runtime.drives import shares_group
from limphome.runtime.marks import MarkedDrive, Marker


class Kinship:
    """Follows one drive. `earlier` are the drives that were audited before it."""

    def __init__(self, bundles: Sequence[Bundle], earlier: Sequence[MarkedDrive], name: str, group: str) -> None:
        self._name, self._group = name, group
        self._seen = [[*each.seen.trained_on, *each.seen.calibrated_on] for each in bundles]
        self._training_groups = [each.manifest.training_groups for each in bundles]
        self._earlier = list(earlier)
        self._marker = Marker(bundles[0].rig, [*(drive for each in self._seen for drive in each), *earlier])

    def add(self, step: Step) -> None:
        self._marker.add(step)

    def seen_as(self, bundle: int) -> str | None:
        """Return the drive or group by which that bundle's training or calibration knew this one."""
        if original := self._marker.original(self._seen[bundle]):
            return original.name
        known = [*self._training_groups[bundle], *(drive.group for drive in self._seen[bundle])]
        return self._group if shares_group(self._group, known) else None

    def marked(self) -> MarkedDrive:
        """A copy of an earlier drive is no new evidence, so it takes that one's name and group."""
        original = self._marker.original(self._earlier)
        return self._marker.marked(*((original.name, original.group) if original else (self._name, self._group)))
