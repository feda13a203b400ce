"""The audit: one pass over the drives, then the figures, the sweeps and the verdicts."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from limphome.calibration.auditing.analyse import verdicts
from limphome.calibration.auditing.analyse.merge import AuditMerger
from limphome.calibration.auditing.analyse.verdicts import Limits
from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.calibration.auditing.collect.drive_pass import (
    AuditDrive,
    CountSubsets,
    DriveResult,
    ReadOptions,
)
from limphome.calibration.auditing.collect.regimes import tags_of
from limphome.calibration.auditing.report import wording
from limphome.calibration.auditing.results import Audit
from limphome.runtime.common.files import printable
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.types import PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import Drive, distinct_folders
from limphome.runtime.drives.groups import groups_of
from limphome.runtime.errors import InputError, problem_of
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.offline.fleet.dispatch import Fleet, over_drives
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import MAX_SENSORS_FOR_ALL_SUBSETS, key_subsets, ordered

__all__ = ["Audit", "Limits", "audit"]

SWEEP_WINDOWS = 1000
MAX_SEEN_SUBSETS = 32


def audit(
    bundle: Bundle | PathLike,
    drives: Iterable[PathLike],
    *,
    limits: Limits | None = None,
    against: Bundle | PathLike | None = None,
    rig: Rig | PathLike | None = None,
    faults: Iterable[str] = (),
    sweep_windows: int = SWEEP_WINDOWS,
    rows: PathLike | None = None,
    backend: str = "auto",
    fleet: Fleet | None = None,
) -> Audit:
    """Say what failed on these drives, what it cost, and how good each subset of sensors is."""
    bundle = as_bundle(bundle)
    limits = limits or Limits()
    faults = list(faults)
    other = None if against is None else _comparable(as_bundle(against), bundle)
    if sweep_windows < 0:
        raise InputError(
            f"The number of windows to sweep on must be 0 or more, not {sweep_windows}."
        )
    given = bundle.rig_for_run(rig)
    folders = distinct_folders(drives)
    fleet = fleet or Fleet()
    parsed = parse_faults(faults, given, bundle.profiles)
    read_options = ReadOptions(None if rig is None else given.files, faults)
    opened, tags, failed = _open(folders, given)
    groups = dict(zip(opened, groups_of(list(opened.values())), strict=True))
    with contextlib.ExitStack() as stack:
        scratch = None
        if rows is not None:
            from limphome.calibration.auditing.collect import tick_rows

            scratch = stack.enter_context(tick_rows.scratch_for(Path(rows)))
            fleet = replace(fleet, cache=False)
        backends = [
            stack.enter_context(open_backend(model, backend)) for model in (bundle, other) if model
        ]
        subsets = _subsets(read_options, backends[0], given, list(opened), fleet)
        merger = AuditMerger(SubsetScorer(backends[0], subsets), other, tags, parsed, sweep_windows)
        with progress_bar("Auditing", " ticks", unit_scale=True) as progress:
            work = AuditDrive(read_options, subsets, sweep_windows, scratch)
            outcomes = over_drives(
                work, DriveResult, backends, list(opened), fleet, progress.update, given
            )
            for done, outcome in enumerate(outcomes, 1):
                progress.set_postfix_str(f"{done} of {len(opened)} drives")
                if outcome.result:
                    merger.add(opened[outcome.drive], groups[outcome.drive], outcome.result)
                else:
                    failed[printable(outcome.drive)] = str(outcome.error)
        if not merger.audited:
            raise InputError(next(iter(failed.values()), "There is no drive to audit."))
        found = replace(merger.figures(faults, given.accuracy_floor), failed=failed)
        if rows is not None and scratch:
            named = [
                (audited.drive.folder, audited.drive.name, audited.group)
                for audited in merger.audited
            ]
            tick_rows.write_rows(Path(rows), scratch, named)
    found = replace(
        found, checks=verdicts.checks(found, limits), findings=verdicts.findings(found, limits)
    )
    return replace(
        found, answer=wording.answer(found), cautions=wording.cautions(found) + found.cautions
    )


def _comparable(other: Bundle, bundle: Bundle) -> Bundle:
    for what in ("classes", "sensor_names", "tick_hz"):
        theirs = getattr(other.rig, what)
        ours = getattr(bundle.rig, what)
        if theirs != ours:
            raise InputError(
                f"{other.folder} cannot be compared: its {what} are {theirs}, and not {ours}."
            )
    return other


def _open(folders: Sequence[Path], rig: Rig) -> tuple[dict[Path, Drive], list[str], dict[str, str]]:
    """Return the drives that open, the names of their tags, and what is wrong with the others."""
    opened = {}
    tags = dict[str, None]()
    failed = {}
    for folder in folders:
        try:
            tags |= dict.fromkeys(tags_of(drive := Drive(folder, rig)))
            opened[folder] = drive
        except (InputError, OSError) as error:
            failed[printable(folder)] = printable(problem_of(error))
    return opened, list(tags), failed


def _subsets(
    read_options: ReadOptions, backend: Backend, rig: Rig, folders: Sequence[Path], fleet: Fleet
) -> list[int]:
    """Return the subsets to score: all of them, unless there are many sensors.

    Then they are the singles, the commonest sets, and the full and the commonest set with each
    sensor left out.
    """
    count = len(backend.bundle.rig.sensors)
    if count <= MAX_SENSORS_FOR_ALL_SUBSETS:
        return key_subsets(count)
    seen = Counter[int]()
    for outcome in over_drives(
        CountSubsets(read_options), dict[int, int], [backend], folders, fleet, rig=rig
    ):
        seen.update(outcome.result or {})
    common = [subset for subset, _ in seen.most_common(MAX_SEEN_SUBSETS + 1) if subset][
        :MAX_SEEN_SUBSETS
    ]
    singles = [1 << index for index in range(count)]
    wholes = [(1 << count) - 1, *common[:1]]
    return ordered(
        filter(
            None,
            [*wholes, *singles, *common, *(whole & ~one for whole in wholes for one in singles)],
        )
    )
