"""One piece of work on one drive, in this process or another.

Its result, error and messages come back as bytes.
"""

import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from limphome.runtime.common.files import printable
from limphome.runtime.common.versions import sha256
from limphome.runtime.errors import InputError, problem_of
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import load_bundle
from limphome.runtime.offline.fleet.cache import code_digest

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# Stands for the drive's folder in a message, which may be told again of a renamed one.
DRIVE_MARK = "\0"
PARENT_CHECK_S = 0.2

_local = threading.local()


@dataclass(frozen=True)
class BackendSpec:
    """How a worker gets the same back end as the one that is open here."""

    folder: Path
    name: str
    description: str
    manifest_digest: str

    @classmethod
    def of(cls, backend: Backend) -> "BackendSpec":
        manifest = sha256(msgspec.json.encode(backend.bundle.manifest))
        return cls(backend.bundle.folder.resolve(), backend.name, backend.description, manifest)

    def open(self) -> Backend:
        backend = open_backend(load_bundle(self.folder), self.name)
        if BackendSpec.of(backend).manifest_digest != self.manifest_digest:
            backend.close()
            raise InputError(f"A worker finds another bundle at {self.folder}.")
        return backend


class Work(Protocol[T_co]):
    """A job for one drive.

    It is a dataclass, and its result depends only on its fields, the back ends and the drive.
    """

    def __call__(
        self, backends: list[Backend], drive: Path, progress: Callable[[int], object]
    ) -> T_co: ...


class WorkResult(msgspec.Struct, Generic[T]):
    messages: list[tuple[int, str]]
    error: str | None = None
    result: T | None = None


def _to_plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return value.item() if isinstance(value, np.generic) else ascii(value)


def _to_array(_: Any, parts: Any) -> object:
    return np.frombuffer(parts[2], parts[0]).reshape(parts[1])


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_to_plain)


def unpack(content: bytes, kind: type[T]) -> WorkResult[T]:
    return msgspec.msgpack.decode(content, type=WorkResult[kind], dec_hook=_to_array)  # type: ignore[valid-type]


def _marked(message: str, drive: Path) -> str:
    return printable(
        re.sub(rf"(?<!\S){re.escape(str(drive))}(?=[/:\s]|$)", DRIVE_MARK, message, count=1)
    )


class _Listener(logging.Handler):
    def __init__(self, drive: Path) -> None:
        super().__init__(logging.WARNING)
        self._drive = drive
        self._thread = threading.get_ident()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append((record.levelno, _marked(record.getMessage(), self._drive)))


@contextlib.contextmanager
def _listening(drive: Path) -> Iterator[list[tuple[int, str]]]:
    logging.getLogger("limphome").addHandler(listener := _Listener(drive))
    try:
        yield listener.messages
    finally:
        logging.getLogger("limphome").removeHandler(listener)


def attempt(
    work: Work[T], backends: list[Backend], drive: Path, progress: Callable[[int], object]
) -> bytes:
    with _listening(drive) as messages:
        try:
            return pack(WorkResult(messages, None, work(backends, drive, progress)))
        except (InputError, OSError) as error:
            return pack(WorkResult(messages, _marked(problem_of(error), drive)))


def end_with_parent(parent: int) -> None:
    """Make a worker end when the process that started it has, even if that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(PARENT_CHECK_S)
        os._exit(1)

    threading.Thread(target=watch, name="limphome-parent", daemon=True).start()


def attempt_elsewhere(work: Work[T], specs: list[BackendSpec], drive: Path, code: str) -> bytes:
    if code != code_digest():
        raise InputError("A worker has another version of Limphome.")
    # Kept for the next drive.
    opened: dict[BackendSpec, Backend] = _local.__dict__.setdefault("opened", {})
    for spec in opened.keys() - specs:
        opened.pop(spec).close()
    for spec in set(specs) - opened.keys():
        opened[spec] = spec.open()
    return attempt(work, [opened[spec] for spec in specs], drive, lambda _: None)
