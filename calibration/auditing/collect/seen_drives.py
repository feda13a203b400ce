"""Which audited drives a model has seen, and which are copies of one another."""

from collections.abc import Sequence
from dataclasses import dataclass

from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.groups import shares_group
from limphome.runtime.inference.bundle import Bundle
from limphome.runtime.inference.fingerprints import DriveFingerprint, Fingerprinter, holds_most

MARKS = 256  # more than a bundle keeps, since two audited drives meet only in their marks


@dataclass(frozen=True)
class SeenResult:
    originals: list[str | None]  # for each bundle, the drive that it has seen with the same data
    marks: dict[str, bytes]
    values: dict[str, int]  # how much lively data each sensor has


def _seen_by(bundle: Bundle) -> list[DriveFingerprint]:
    return [*bundle.seen.trained_on, *bundle.seen.calibrated_on]


class SeenCollector:
    """Follows one drive."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self._seen = list(map(_seen_by, bundles))
        self._fingerprinter = Fingerprinter(
            bundles[0].rig, [drive for drives in self._seen for drive in drives], MARKS
        )

    def add(self, step: Step) -> None:
        self._fingerprinter.add(step)

    def seen(self) -> SeenResult:
        names = [
            found.name if (found := self._fingerprinter.original(drives)) else None
            for drives in self._seen
        ]
        return SeenResult(
            names, self._fingerprinter.fingerprint("", "").marks, dict(self._fingerprinter.values)
        )


def seen_as(bundle: Bundle, original: str | None, group: str) -> str | None:
    """Return the drive or group by which a bundle's training or calibration knew this one."""
    known = [*bundle.manifest.training_groups, *(drive.group for drive in _seen_by(bundle))]
    return original or (group if shares_group(group, known) else None)


class DuplicateDrives:
    """The audited drives.

    A copy of an earlier one is no new evidence, so it takes that one's name and group.
    """

    def __init__(self) -> None:
        self.drives: list[DriveFingerprint] = []
        self._owners: dict[tuple[str, bytes], int] = {}

    def add(self, name: str, group: str, seen: SeenResult) -> None:
        shared: dict[int, set[str]] = {}
        for sensor, marks in seen.marks.items():
            for at in range(0, len(marks), 8):
                owner = self._owners.setdefault((sensor, marks[at : at + 8]), len(self.drives))
                shared.setdefault(owner, set()).add(sensor)
        shared.pop(len(self.drives), None)
        originals = (
            self.drives[owner] for owner in sorted(shared) if holds_most(shared[owner], seen.values)
        )
        self.drives.append(next(originals, DriveFingerprint(name, group, {})))
