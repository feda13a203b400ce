"""Groups: the drives that belong together, and must not be split between training and testing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from limphome.runtime.common.files import printable
from limphome.runtime.drives.drive import Drive


def groups_of(drives: Sequence[Drive]) -> list[str]:
    """Return each drive's group. Folders of the same name are told apart by their parents."""
    folders = [Path(printable(drive.folder.resolve())) for drive in drives]
    namesakes = Counter(_group_key(folder.name) for folder in folders)
    spellings: dict[str, str] = {}
    groups = []
    for drive, folder in zip(drives, folders, strict=True):
        unique = namesakes[_group_key(folder.name)] == 1
        group = drive.named_group or (
            folder.name if unique else f"{folder.parent.name}/{folder.name}"
        )
        groups.append(spellings.setdefault(_group_key(group), group))
    return groups


def shares_group(group: str, known: Iterable[str]) -> bool:
    """Tell whether a group is among some that were named at another time, perhaps with a parent."""
    key = _group_key(group)
    return any(key.endswith(other) or other.endswith(key) for other in map(_group_key, known))


def _group_key(group: str) -> str:
    """Two spellings of one group must not land on both sides of a split."""
    return "/" + " ".join(group.casefold().split())
