"""Each drive's results, kept by the content of all that they follow from.

Nothing in here is unpickled.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path

import zstandard

from limphome.runtime.common.files import write_whole
from limphome.runtime.decoders.serial.protocols import SERIAL_PROTOCOLS
from limphome.runtime.drives.drive import Drive
from limphome.runtime.rig.spec import Rig, SerialLink

MAX_MB = 2048
MIN_FREE_MB = 2048  # so that a device's recordings never go short for its sake


def digest_of(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(os.fsencode(f"{os.path.relpath(path, root)}\0{path.stat().st_size}\0"))
        with path.open("rb") as file:
            while piece := file.read(2**20):
                digest.update(piece)
    return digest.hexdigest()


@cache
def code_digest() -> str:
    """Hash Limphome's source, so that any change to it makes the cached results stale."""
    folders = [
        Path(str(resources.files(f"limphome.{part}"))) for part in ("runtime", "calibration")
    ]
    return "".join(digest_of(folder, list(folder.rglob("*.py"))) for folder in folders)


def is_cacheable(rig: Rig) -> bool:
    """There is no telling when the code of a plug-in's protocol has changed."""
    protocols = (type(link.protocol) for link in rig.links.values() if isinstance(link, SerialLink))
    return all(protocol in SERIAL_PROTOCOLS.values() for protocol in protocols)


def files_of(drive: Path, rigs: Iterable[Rig]) -> dict[Path, tuple[int, int]]:
    """Return the files that these rigs read of a drive, each with its size and time of change."""
    stats = {path: path.stat() for rig in rigs for path in Drive(drive, rig).files()}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


class Cache:
    """It is only ever a saving: whatever fails in here, the result is worked out instead."""

    def __init__(self) -> None:
        # Path.expanduser would raise for a user with no home.
        usual = os.path.expanduser("~/.cache")  # noqa: PTH111
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or usual, "limphome")

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError, zstandard.ZstdError):
            content = zstandard.decompress((self._folder / key).read_bytes())
            os.utime(self._folder / key)
            return content
        return None

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free > MIN_FREE_MB * 2**20:
                write_whole(
                    self._folder / key,
                    zstandard.ZstdCompressor(write_checksum=True).compress(content),
                )

    def trim(self) -> None:
        """Those that have gone unused for longest give way."""
        with contextlib.suppress(OSError):
            room = MAX_MB * 2**20
            stats = {path: path.stat() for path in self._folder.glob("?" * 64)}
            for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
                room = room - stats[path].st_size
                if room < 0:
                    path.unlink()
