"""The degradation audit: one pass over the drives, and then the figures, the sweeps and the verdicts."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from limphome.calibration.auditing import verdicts, wording
from limphome.calibration.auditing.answering import Answerer
from limphome.calibration.auditing.results import Audit
from limphome.calibration.auditing.survey import Survey
from limphome.calibration.auditing.verdicts import Limits
from limphome.runtime.backends import open_backend
from limphome.runtime.bundle import Bundle, as_bundle
from limphome.runtime.drives import Drive, open_drives
from limphome.runtime.errors import InputError
from limphome.runtime.faults import Fault, parse_faults
from limphome.runtime.replaying import as_driven
from limphome.runtime.rig import Rig
from limphome.runtime.subsets import MAX_SENSORS_FOR_ALL_SUBSETS, key_subsets, ordered, subsets_of
from limphome.runtime.units import PathLike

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
) -> Audit:
    """Say what failed on these drives, what it cost, and how the model does with each subset of sensors."""
    bundle, limits, faults = as_bundle(bundle), limits or Limits(), list(faults)
    other = None if against is None else _comparable(as_bundle(against), bundle)
    if sweep_windows < 0:
        raise InputError(f"The number of windows to sweep on must be 0 or more, not {sweep_windows}.")
    opened = open_drives(drives, given := bundle.fitting(rig))
    opened = list(map(as_driven, opened)) if rig is None else opened
    refuse_inputs(rows, bundle.folder, [drive.folder for drive in opened])
    parsed = parse_faults(faults, given, bundle.profiles)
    subsets = _subsets(opened, len(given.sensors), parsed)
    with contextlib.ExitStack() as stack:
        written = None
        if rows is not None:
            from limphome.calibration.auditing.tick_rows import tick_rows

            written = stack.enter_context(tick_rows(rows, given))
        ours = Answerer(stack.enter_context(open_backend(bundle, backend)), subsets)
        theirs = Answerer(stack.enter_context(open_backend(other, backend)), subsets) if other else None
        survey = Survey(ours, theirs, opened, parsed, sweep_windows, written)
        with tqdm(desc="Auditing", unit=" ticks", unit_scale=True, disable=None, leave=False) as progress:
            for drive in opened:
                progress.set_postfix_str(f"drive {len(survey.passes) + 1} of {len(opened)}")
                survey.add(drive, progress.update)
        found = survey.figures(faults, given.accuracy_floor)
    found = dataclasses.replace(found, checks=verdicts.checks(found, limits), findings=verdicts.findings(found, limits))
    return dataclasses.replace(found, answer=wording.answer(found), cautions=wording.cautions(found) + found.cautions)


def refuse_inputs(out: PathLike | None, bundle: Path, drives: Sequence[Path]) -> None:
    """Refuse to write over a file of the bundle or of a drive. An earlier page, or a drive's JSON, is neither."""
    if out is not None and (path := Path(out)).is_file() and path.suffix != ".html":
        for folder in (bundle, *(() if path.suffix == ".json" else drives)):
            if folder.resolve() in (*path.resolve().parents, *path.parent.resolve().parents, path.parent.resolve()):
                raise InputError(f"{path} is a file of {folder}. Choose another name; nothing was overwritten.")


def _comparable(other: Bundle, bundle: Bundle) -> Bundle:
    for what in ("classes", "sensor_names", "tick_hz"):
        if (theirs := getattr(other.rig, what)) != (ours := getattr(bundle.rig, what)):
            raise InputError(f"{other.folder} cannot be compared: its {what} are {theirs}, and not {ours}.")
    return other


def _subsets(drives: Sequence[Drive], count: int, faults: Sequence[Fault]) -> list[int]:
    """Return all subsets or, for many sensors, the singles, and the full and commonest sets with each left out."""
    if count <= MAX_SENSORS_FOR_ALL_SUBSETS:
        return key_subsets(count)
    seen = Counter(each for d in drives for step in d.steps(faults)[1] for each in subsets_of(step.present).tolist())
    common = [subset for subset, _ in seen.most_common(MAX_SEEN_SUBSETS + 1) if subset][:MAX_SEEN_SUBSETS]
    singles, wholes = [1 << index for index in range(count)], [(1 << count) - 1, *common[:1]]
    return ordered(filter(None, [*wholes, *singles, *common, *(each & ~one for each in wholes for one in singles)]))
