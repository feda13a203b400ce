"""The same work on many drives: in this process, on all cores, or on a Dask cluster."""

import contextlib
import logging
import os
import platform
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from limphome.runtime.common.extras import needing_extra
from limphome.runtime.common.files import printable
from limphome.runtime.common.versions import sha256
from limphome.runtime.errors import InputError, LimphomeError
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.offline.fleet.cache import (
    Cache,
    code_digest,
    digest_of,
    files_of,
    is_cacheable,
)
from limphome.runtime.offline.fleet.worker import (
    DRIVE_MARK,
    BackendSpec,
    Work,
    attempt,
    attempt_elsewhere,
    end_with_parent,
    pack,
    unpack,
)
from limphome.runtime.rig.spec import Rig

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_BYTES_TO_SHARE = 32 * 2**20  # for less, starting processes takes longer than it saves
WORKER_MB = 500
CLUSTER_DRIVES = 64  # that are under way at once
CONNECT_S = 10


@dataclass(frozen=True)
class Fleet:
    """Where the work is done."""

    # Processes on this machine; by default one for each core, if that pays.
    workers: int | None = None
    scheduler: str | None = None  # the address of a Dask scheduler
    cache: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"The number of workers must be 1 or more, not {self.workers}.")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    drive: Path
    result: T | None
    error: str | None


@dataclass
class _Job:
    drive: Path
    files: dict[Path, tuple[int, int]]
    key: str = ""
    cached: bytes | None = None
    future: "Future[bytes] | None" = None


def over_drives(
    work: Work[T],
    kind: type[T],
    backends: list[Backend],
    drives: Sequence[Path],
    fleet: Fleet,
    progress: Callable[[int], object] = lambda _: None,
    rig: Rig | None = None,
) -> Iterator[Outcome[T]]:
    """Yield each drive's result or error, in order.

    Only work in this process reports its `progress`.

    `rig` is the one that the work reads the drives with, in place of the first bundle's.
    """
    rigs = [rig or backends[0].bundle.rig, *(backend.bundle.rig for backend in backends[1:])]
    with contextlib.ExitStack() as stack:
        dispatcher = _Dispatcher(work, backends, rigs, drives, fleet, stack)
        waiting: deque[_Job] = deque()
        for job in dispatcher.jobs:
            waiting.append(dispatcher.start(job))
            if len(waiting) >= dispatcher.at_once:
                yield dispatcher.finish(waiting.popleft(), kind, progress)
        while waiting:
            yield dispatcher.finish(waiting.popleft(), kind, progress)


class _Dispatcher:
    def __init__(
        self,
        work: Work[object],
        backends: list[Backend],
        rigs: Sequence[Rig],
        drives: Sequence[Path],
        fleet: Fleet,
        stack: contextlib.ExitStack,
    ) -> None:
        self._work = work
        self._backends = backends
        self._fleet = fleet
        self._stack = stack
        self._specs = list(map(BackendSpec.of, backends))
        self._rigs = rigs
        self._cache = Cache() if fleet.cache and all(map(is_cacheable, rigs)) else None
        models = [(spec.description, spec.manifest_digest) for spec in self._specs]
        self._setting = pack([code_digest(), platform.machine(), type(work).__name__, work, models])
        self.jobs = list(map(self._job, drives))
        self._workers = min(fleet.workers or self._paying_workers(), len(drives))
        self.at_once = CLUSTER_DRIVES if fleet.scheduler else 2 * self._workers - 1
        self._pool: Executor | None = _cluster(fleet.scheduler, stack) if fleet.scheduler else None
        if self._cache:
            stack.callback(self._cache.trim)

    def _job(self, drive: Path) -> _Job:
        try:
            return _Job(drive, files_of(drive, self._rigs))
        except (InputError, OSError):  # the work says what is wrong
            return _Job(drive, {})

    def _paying_workers(self) -> int:
        size = sum(size for job in self.jobs for size, _ in job.files.values())
        if size < MIN_BYTES_TO_SHARE or any(
            backend.name != "onnxruntime" for backend in self._backends
        ):
            return 1
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
        return max(1, min(len(os.sched_getaffinity(0)), memory_mb // (2 * WORKER_MB)))

    def start(self, job: _Job) -> _Job:
        if self._cache and job.files:
            with contextlib.suppress(OSError):
                job.key = sha256(self._setting + digest_of(job.drive, job.files).encode())
                job.cached = self._cache.get(job.key)
        if job.cached is None and (self._fleet.scheduler or self._workers > 1):
            job.future = self._submit(job)
        return job

    def _call(self, job: _Job) -> Callable[[], bytes]:
        return partial(
            attempt_elsewhere, self._work, self._specs, job.drive.absolute(), code_digest()
        )

    def _submit(self, job: _Job) -> "Future[bytes]":
        with contextlib.suppress(BrokenExecutor):
            if self._pool:  # one that has lost a process takes no more
                return self._pool.submit(self._call(job))
        self._pool = self._stack.enter_context(_processes(self._workers))
        return self._pool.submit(self._call(job))

    def finish(self, job: _Job, kind: type[T], progress: Callable[[int], object]) -> Outcome[T]:
        elsewhere = job.cached or job.future
        try:
            content = job.cached or (self._await(job) if job.future else None)
        except _LostError as error:
            return Outcome(job.drive, None, printable(f"{job.drive}: {error}"))
        content = content or attempt(self._work, self._backends, job.drive, progress)
        job.cached = job.future = None
        parcel = unpack(content, kind)
        for level, message in parcel.messages if elsewhere else ():
            log.log(level, "%s", message.replace(DRIVE_MARK, str(job.drive)))
        fresh = not isinstance(elsewhere, bytes) and parcel.error is None
        if self._cache and job.key and fresh and self._job(job.drive).files == job.files:
            self._cache.put(job.key, content)
        return Outcome(
            job.drive,
            parcel.result,
            parcel.error and parcel.error.replace(DRIVE_MARK, printable(job.drive)),
        )

    def _await(self, job: _Job) -> bytes:
        """Return a job's result.

        A process that dies takes its pool's other drives with it, so each is tried again alone.
        """
        assert job.future is not None
        with contextlib.suppress(Exception):
            return job.future.result()
        try:
            if self._fleet.scheduler:  # which has tried other workers already
                return job.future.result()
            with _processes(1) as alone:
                return alone.submit(self._call(job)).result()
        except LimphomeError:
            raise
        except Exception as error:
            raise _LostError(
                f"its worker failed more than once, with {type(error).__name__}: {str(error)[:200]}"
            ) from error


class _LostError(Exception):
    pass


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Executor]:
    # Unlike the standard library's, it does not run the user's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=end_with_parent, initargs=(os.getpid(),))
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _cluster(address: str, stack: contextlib.ExitStack) -> Executor:
    with needing_extra("A cluster", "dask"):
        from distributed import Client
    try:
        client = stack.enter_context(Client(address, timeout=CONNECT_S, set_as_default=False))
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}.") from error
    if not client.nthreads():
        log.warning("The scheduler at %s has no workers yet. Waiting for one.", address)
    executor: Executor = client.get_executor(pure=False)
    return executor
