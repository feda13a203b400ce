"""Replaying, or checking, many drives."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import zstandard

from limphome.runtime.common.types import PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import distinct_folders
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.offline.fleet.dispatch import Fleet, over_drives
from limphome.runtime.offline.replay import replay_on
from limphome.runtime.offline.replay_check import ReplayCheck, check_on


@dataclass(frozen=True)
class _Result:
    lines: bytes  # of JSON, compressed
    check: ReplayCheck | None


@dataclass(frozen=True)
class Replayed:
    drive: Path
    error: str | None  # why it could not be replayed
    check: ReplayCheck | None = None
    _lines: bytes = field(default=b"", repr=False)

    def predictions(self) -> Iterator[Prediction]:
        lines = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(self._lines))
        return map(msgspec.json.Decoder(Prediction).decode, lines)


@dataclass(frozen=True)
class _Replay:
    faults: list[str]
    predict: bool
    check: bool

    def __call__(
        self, backends: list[Backend], drive: Path, progress: Callable[[int], object]
    ) -> _Result:
        packer = zstandard.ZstdCompressor().compressobj()
        encoder = msgspec.json.Encoder()
        blocks = replay_on(backends[0], drive, self.faults) if self.predict else ()
        lines = b"".join(
            [*(packer.compress(encoder.encode_lines(block)) for block in blocks), packer.flush()]
        )
        return _Result(lines, check_on(backends[0], drive) if self.check else None)


def replay_drives(
    bundle: Bundle | PathLike,
    drives: Iterable[PathLike],
    *,
    faults: Iterable[str] = (),
    predict: bool = True,
    check: bool = False,
    backend: str = "auto",
    fleet: Fleet | None = None,
) -> Iterator[Replayed]:
    """Yield the replay of each drive, in order.

    One that cannot be read has an `error`, and stops no other.
    """
    bundle = as_bundle(bundle)
    work = _Replay(list(faults), predict, check)
    parse_faults(work.faults, bundle.rig, bundle.profiles)
    with open_backend(bundle, backend) as runner:
        for outcome in over_drives(
            work, _Result, [runner], distinct_folders(drives), fleet or Fleet()
        ):
            found = outcome.result or _Result(b"", None)
            yield Replayed(outcome.drive, outcome.error, found.check, found.lines)
