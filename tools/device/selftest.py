"""The self-test: are the paths right on this machine, and how fast at the real tick rate?"""

import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from limphome.runtime.common.terminal import progress_bar, tabulate
from limphome.runtime.common.types import MILLISECOND, SECOND, Floats, PathLike
from limphome.runtime.errors import CheckError, LimphomeError
from limphome.runtime.inference.backends.base import TOLERANCES, Backend
from limphome.runtime.inference.backends.selection import open_backend, open_standby
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.live.host import power_mode
from limphome.runtime.live.runner import duration_ns
from limphome.runtime.subsets import names_of, ordered, text_of
from limphome.tools.device import system
from limphome.tools.device.plain_loop import PlainLoop

log = logging.getLogger(__name__)

SELFTEST_VERSION = 1
# With more paths, only the switches to and from the largest subset are timed.
MAX_PATHS_FOR_ALL_SWITCHES = 8
MEMORY_SHARE = 0.2  # of the duration, spent on choosing between copied and mapped memory
MIN_MEMORY_TICKS = 20
MAPPED_MUST_SAVE = 0.05

Infer = Callable[[int, Sequence[Floats]], object]


@dataclass(frozen=True)
class Latency:
    ticks: int
    p50_ms: float
    p99_ms: float
    worst_ms: float

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Latency":
        return cls(len(times_ms), *np.percentile(times_ms, [50, 99, 100]).round(4).tolist())


@dataclass(frozen=True)
class PathResult:
    sensors: list[str]
    steady: Latency
    after_switch: Latency | None
    plain_loop: Latency | None


@dataclass(frozen=True)
class SwitchResult:
    before: list[str]
    after: list[str]
    latency: Latency


@dataclass
class SelfTest:
    """Holds no host name, user name or sensor data, so that it can be sent to others."""

    version: int
    versions: dict[str, str]
    power_mode: str | None
    precision: str
    tick_hz: float
    tolerance: float
    passed: bool = False
    problem: str | None = None
    backend: str | None = None
    standby: str | None = None
    cuda_graphs: bool = False
    mapped_memory: bool = False
    # "copied" and "mapped", on an integrated GPU
    memory: dict[str, Latency] = field(default_factory=dict)
    largest_error: float | None = None
    # The ratio of the medians over all paths; the goal is 0.5 at most.
    share_of_plain_loop: float | None = None
    paths: list[PathResult] = field(default_factory=list)
    switches: list[SwitchResult] = field(default_factory=list)


def selftest(
    bundle: Bundle | PathLike, *, backend: str = "auto", duration_s: float = 60
) -> SelfTest:
    """Build and verify every path, then time each path and switch for about `duration_s`."""
    bundle = as_bundle(bundle)
    ticks = int(duration_ns(duration_s) / SECOND * bundle.rig.tick_hz)
    precision = bundle.manifest.precision
    result = SelfTest(
        SELFTEST_VERSION,
        system.versions(),
        power_mode(),
        precision,
        bundle.rig.tick_hz,
        TOLERANCES[precision],
    )
    try:
        with contextlib.ExitStack() as stack:
            opened = stack.enter_context(open_backend(bundle, backend))
            plain = None
            stack.enter_context(opened.held())  # as in a live run
            result.backend = opened.description
            if isinstance(opened, TensorRtBackend):
                standby = open_standby(bundle)
                if standby:
                    result.standby = stack.enter_context(standby).description
                if opened.integrated:
                    opened = _choose_memory(opened, stack, int(ticks * MEMORY_SHARE), result)
                    ticks -= int(ticks * MEMORY_SHARE)
                result.cuda_graphs = opened.uses_graphs
                result.mapped_memory = opened.mapped
                plain = stack.enter_context(contextlib.closing(PlainLoop(opened)))
            _time_paths(opened, plain, ticks, result)
            # Again, now that every switch has been made.
            result.largest_error = opened.check_known()
    except Exception as error:  # whatever went wrong, there must be a result to send
        result.problem = str(error) if isinstance(error, LimphomeError) else repr(error)
        return result
    slowest_ms = max(path.steady.p50_ms for path in result.paths)
    if slowest_ms > 1000 / bundle.rig.tick_hz:
        result.problem = f"A path takes {slowest_ms:.1f} ms, which is longer than a tick."
    result.passed = result.problem is None
    return result


def _at_tick_rate(bundle: Bundle, calls: Sequence[tuple[Infer, int]]) -> list[float]:
    """Return each call's milliseconds.

    A GPU drops its clocks between ticks, so a tight loop would flatter it.
    """
    windows = [window[0] for window in bundle.known.windows]
    times_ms: list[float] = []
    for infer, subset in progress_bar("Timing", "tick", calls):
        time.sleep(max(0, 1 / bundle.rig.tick_hz - (times_ms[-1] / 1000 if times_ms else 0)))
        began_ns = time.perf_counter_ns()
        infer(subset, windows)
        times_ms.append((time.perf_counter_ns() - began_ns) / MILLISECOND)
    return times_ms


def _choose_memory(
    first: TensorRtBackend, stack: contextlib.ExitStack, ticks: int, result: SelfTest
) -> TensorRtBackend:
    """Mapped memory saves two copies, but some boards read it slowly.

    The winner is kept for `run`.
    """
    bundle = first.bundle
    try:
        other = stack.enter_context(TensorRtBackend(bundle, mapped=not first.mapped).checked())
    except CheckError as error:
        log.warning(
            "%s memory does not work here: %s", "Copied" if first.mapped else "Mapped", error
        )
        return first
    copied, mapped = (other, first) if first.mapped else (first, other)
    full = int(bundle.known.subsets[0])
    times_ms = _at_tick_rate(
        bundle, [(copied.infer, full), (mapped.infer, full)] * (max(ticks, MIN_MEMORY_TICKS) // 2)
    )
    result.memory = {"copied": Latency.of(times_ms[::2]), "mapped": Latency.of(times_ms[1::2])}
    winner = (
        mapped
        if result.memory["mapped"].p50_ms < (1 - MAPPED_MUST_SAVE) * result.memory["copied"].p50_ms
        else copied
    )
    winner.cache.prefer_mapped(winner.mapped)
    return winner


def _route(bundle: Bundle) -> list[int]:
    """Return a round of subsets that takes every path, and makes every switch between them."""
    own = [subset for subset in bundle.paths if subset is not None]
    masked = [subset for subset in bundle.known.subsets.tolist() if subset not in own]
    subsets = ordered([*own, *masked[:1], *masked[-1:]])
    route = []
    for index, hub in enumerate(
        subsets if len(subsets) <= MAX_PATHS_FOR_ALL_SWITCHES else subsets[:1]
    ):
        route += [
            hub,
            *itertools.chain.from_iterable((other, hub) for other in subsets[index + 1 :]),
        ]
    return route


def _time_paths(backend: Backend, plain: PlainLoop | None, ticks: int, result: SelfTest) -> None:
    bundle = backend.bundle
    route = _route(backend.bundle)
    # At each stop: the first tick after the switch, the plain loop, then a steady tick.
    loops: list[Infer] = [backend.infer, *([plain.infer] if plain else []), backend.infer]
    stops = route * max(1, ticks // (len(route) * len(loops)))
    for subset, infer in itertools.product(set(route), loops):
        infer(subset, [window[0] for window in bundle.known.windows])
    times_ms = np.reshape(
        _at_tick_rate(bundle, [(infer, stop) for stop in stops for infer in loops]),
        (len(stops), -1),
    )
    switches: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (before, after), first_ms in zip(
        itertools.pairwise(stops), times_ms[1:, 0].tolist(), strict=True
    ):
        if before != after:
            switches[before, after].append(first_ms)
    _report(
        result,
        bundle.rig.sensor_names,
        {stop: times_ms[np.equal(stops, stop)] for stop in ordered(route)},
        switches,
    )
    if plain:
        result.share_of_plain_loop = float(np.median(times_ms[:, -1]) / np.median(times_ms[:, 1]))


def _report(
    result: SelfTest,
    sensors: Sequence[str],
    stops: Mapping[int, Floats],
    switches: Mapping[tuple[int, int], list[float]],
) -> None:
    for subset, times_ms in stops.items():
        arrivals = [
            time_ms
            for (_, after), times in switches.items()
            if after == subset
            for time_ms in times
        ]
        _, *plain, steady = (Latency.of(column) for column in times_ms.T.tolist())
        after_switch = Latency.of(arrivals) if arrivals else None
        result.paths.append(
            PathResult(names_of(subset, sensors), steady, after_switch, plain[0] if plain else None)
        )
    for (before, after), times in switches.items():
        result.switches.append(
            SwitchResult(names_of(before, sensors), names_of(after, sensors), Latency.of(times))
        )


def selftest_text(result: SelfTest) -> str:
    def cell(latency: Latency | None) -> str:
        return (
            "-"
            if latency is None
            else f"{latency.p50_ms:.3f} {latency.p99_ms:.3f} {latency.worst_ms:.3f}"
        )

    rows = [
        (
            text_of(path.sensors),
            str(path.steady.ticks),
            *map(cell, (path.steady, path.after_switch, path.plain_loop)),
        )
        for path in result.paths
    ]
    lines = [
        f"{result.backend}, {result.precision}, at {result.tick_hz:g} ticks a second. In ms, as "
        "p50, p99 and worst:",
        tabulate(("path", "ticks", "steady", "after a switch", "plain loop"), rows),
    ]
    if result.largest_error is not None:
        lines.append(
            f"Known outputs are met within {result.largest_error:.1e} ({result.tolerance:g} "
            "allowed)."
        )
    if result.share_of_plain_loop is None:
        lines.append("No GPU was used, so there is no plain loop to compare with.")
    else:
        lines.append(
            f"A tick takes {result.share_of_plain_loop:.2f} of the plain loop's time (the goal is "
            f"0.5), {'with' if result.cuda_graphs else 'without'} CUDA graphs, in "
            f"{'mapped' if result.mapped_memory else 'copied'} memory."
        )
    return "\n".join(lines)
