"""The audit: one pass over the drives, then the figures, the sweeps and the verdicts."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from limphome.calibration.auditing.analyse.checks import Limits, checks
from limphome.calibration.auditing.analyse.findings import findings
from limphome.calibration.auditing.analyse.merge import AuditMerger
from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.calibration.auditing.collect.drive_pass import (
    AuditDrive,
    CountSubsets,
    DriveResult,
    ReadOptions,
)
from limphome.calibration.auditing.report import wording
from limphome.calibration.auditing.results import Audit
from limphome.calibration.kinds.tensors import TensorScore
from limphome.runtime.common.files import printable
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.types import PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import distinct_folders
from limphome.runtime.drives.groups import GroupNamer
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.offline.fleet.dispatch import Fleet, over_drives
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import TensorTarget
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
    scores: Mapping[str, TensorScore] | None = None,
    sweep_windows: int = SWEEP_WINDOWS,
    rows: PathLike | None = None,
    backend: str = "auto",
    fleet: Fleet | None = None,
) -> Audit:
    """Say what failed on these drives, what it cost, and how good each subset of sensors is.

    `scores` has, for some tensor targets, a function that scores each tick's tensor.
    """
    bundle = as_bundle(bundle)
    limits = limits or Limits()
    faults = list(faults)
    scores = dict(scores or {})
    _require_tensors(scores, bundle.rig)
    limits.require_use(bundle.rig, scores)
    other = None if against is None else _comparable(as_bundle(against), bundle)
    if sweep_windows < 0:
        raise InputError(
            f"The number of windows to sweep on must be 0 or more, not {sweep_windows}."
        )
    given = bundle.rig_for_run(rig)
    folders = distinct_folders(drives)
    fleet = fleet or Fleet()
    if scores:
        # What a user's function reads is not known, nor whether another process can run it.
        fleet = replace(
            fleet, cache=False, workers=fleet.workers or (None if fleet.scheduler else 1)
        )
    parsed = parse_faults(faults, given, bundle.profiles)
    read_options = ReadOptions(None if rig is None else given.files, faults)
    namer = GroupNamer(folders)
    failed = {}
    with contextlib.ExitStack() as stack:
        scratch = None
        if rows is not None:
            from limphome.calibration.auditing.collect import tick_rows

            scratch = stack.enter_context(tick_rows.scratch_for(Path(rows)))
            fleet = replace(fleet, cache=False)
        backends = [
            stack.enter_context(open_backend(model, backend)) for model in (bundle, other) if model
        ]
        subsets = _subsets(read_options, backends[0], given, folders, fleet)
        scorer = SubsetScorer(backends[0], subsets, scores, given)
        merger = AuditMerger(scorer, other, parsed, sweep_windows)
        with progress_bar("Auditing", " ticks", unit_scale=True) as progress:
            work = AuditDrive(read_options, subsets, sweep_windows, scratch, scores)
            outcomes = over_drives(
                work, DriveResult, backends, folders, fleet, progress.update, given
            )
            for done, outcome in enumerate(outcomes, 1):
                progress.set_postfix_str(f"{done} of {len(folders)} drives")
                if outcome.result:
                    group = namer.group_of(outcome.drive, outcome.result.facts.named_group)
                    merger.add(outcome.drive, group, outcome.result)
                else:
                    failed[printable(outcome.drive)] = str(outcome.error)
        if not merger.audited:
            raise InputError(next(iter(failed.values()), "There is no drive to audit."))
        found = replace(merger.figures(faults), failed=failed)
        if rows is not None and scratch:
            named = [(audited.folder, audited.name, audited.group) for audited in merger.audited]
            tick_rows.write_rows(Path(rows), scratch, named)
    found = replace(found, checks=checks(found, limits, scores), findings=findings(found, limits))
    return replace(
        found, answer=wording.answer(found), cautions=wording.cautions(found) + found.cautions
    )


def _require_tensors(scores: Mapping[str, TensorScore], rig: Rig) -> None:
    tensors = [target.name for target in rig.targets_of(TensorTarget)]
    for name in scores:
        if name not in tensors:
            raise InputError(f"There is no tensor {name!r} to score. {suggest(name, tensors)}")


def _comparable(other: Bundle, bundle: Bundle) -> Bundle:
    def facts_of(rig: Rig) -> dict[str, object]:
        return {**rig.target_facts(), "sensors": list(rig.sensor_names), "tick_hz": rig.tick_hz}

    theirs = facts_of(other.rig)
    for what, ours in facts_of(bundle.rig).items():
        if theirs[what] != ours:
            raise InputError(
                f"{other.folder} cannot be compared: its {what} is {theirs[what]}, and not {ours}."
            )
    return other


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
