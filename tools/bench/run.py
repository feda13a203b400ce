"""`limphome bench`: Limphome beside what users would write. docs/speed.md has the method."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError, suggest
from limphome.tools.bench import buses, cases, offline, startup_and_scaling
from limphome.tools.bench.timing import Row

PARTS = ("rav4", "borealtc", "simulated", "others")
MAX_LIVE_S = 15


def run_bench(
    data: PathLike | None = None, *, minutes: float = 60, only: Sequence[str] = ()
) -> Iterator[str]:
    """Yield the lines of a Markdown table, as they are measured.

    Without `data`, only simulated traffic is timed.
    """
    folder = None if data is None else Path(data)
    parts = _parts(data, only)
    if not 0.1 <= minutes <= 600:
        raise InputError(f"A drive must be from 0.1 to 600 minutes long, not {minutes}.")
    yield "| input | work | measured | figure | target | met |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for part in parts:
        with tempfile.TemporaryDirectory(prefix="limphome-bench-") as scratch, _quiet():
            for row in _rows(part, folder, Path(scratch), minutes):
                target = f"{'at most' if row.at_most else 'at least'} {row.target:g}"
                cells = (
                    part,
                    row.work,
                    row.measured,
                    f"{row.figure:.3g}",
                    target,
                    "yes" if row.met else "**no**",
                )
                yield f"| {' | '.join(cells)} |"


def _parts(data: PathLike | None, only: Sequence[str]) -> Sequence[str]:
    for name in only:
        if name not in PARTS:
            raise InputError(f"The benchmark has no part {name!r}. {suggest(name, PARTS)}")
        if data is None and name in PARTS[:2]:
            raise InputError(f"The part {name} needs --data.")
    if data is not None and not Path(data, cases.RAV4).is_dir():
        raise InputError(f"{data} is not the benchmark's data: it has no {cases.RAV4}.")
    return only or (PARTS if data else PARTS[2:])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The messages of training and export say nothing of speed."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _rows(part: str, data: Path | None, folder: Path, minutes: float) -> Iterable[Row]:
    live_s = min(MAX_LIVE_S, 10 * minutes)
    if part == "others":
        demo = startup_and_scaling.demo_run(folder, 3 + 3 * live_s)
        nmea = startup_and_scaling.nmea(data) if data else ()
        return itertools.chain(demo, nmea, startup_and_scaling.many_sensors(folder))
    traffic = cases.simulated() if part == "simulated" or not data else getattr(cases, part)(data)
    case = cases.make_case(folder / "case", traffic)
    drive = cases.write_drive(case.folder / "drive", traffic, minutes)
    return itertools.chain(
        offline.candump(case, drive),
        offline.mf4(case, minutes),
        offline.replay(case, drive),
        offline.audit_table(case),
        offline.windows(case),
        *(buses.live_cpu(case, live_s, tick_hz) for tick_hz in (10, 100)),
        startup_and_scaling.long_drives(case, drive, minutes)
        if part == ("rav4" if data else "simulated")
        else (),
    )
