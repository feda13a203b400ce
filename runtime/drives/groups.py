"""Groups: the drives that belong together, and must not be split between training and testing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from limphome.runtime.common.files import printable
from limphome.runtime.drives.drive import Drive


class GroupNamer:
    """Names the groups of some drives. Folders of the same name are told apart by their parents."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._namesakes = Counter(_group_key(_resolved(folder).name) for folder in folders)
        self._spellings: dict[str, str] = {}

    def group_of(self, folder: Path, named_group: str | None) -> str:
        folder = _resolved(folder)
        unique = self._namesakes[_group_key(folder.name)] == 1
        group = named_group or (folder.name if unique else f"{folder.parent.name}/{folder.name}")
        return self._spellings.setdefault(_group_key(group), group)


def _resolved(folder: Path) -> Path:
    return Path(printable(folder.resolve()))


def groups_of(drives: Sequence[Drive]) -> list[str]:
    namer = GroupNamer(drive.folder for drive in drives)
    return [namer.group_of(drive.folder, drive.named_group) for drive in drives]


def shares_group(group: str, known: Iterable[str]) -> bool:
    """Tell whether a group is among some that were named at another time, perhaps with a parent."""
    key = _group_key(group)
    return any(key.endswith(other) or other.endswith(key) for other in map(_group_key, known))


def _group_key(group: str) -> str:
    """Two spellings of one group must not land on both sides of a split."""
    return "/" + " ".join(group.casefold().split())
