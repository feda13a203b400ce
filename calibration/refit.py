"""Refitting a bundle's calibration on labelled drives from the field.

The old one stays in the bundle.
"""

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec
import numpy as np

from limphome.calibration.fit import (
    MIN_WINDOWS,
    calibration_windows,
    check_coverage,
    fit_subset,
    measured,
)
from limphome.calibration.metrics import SUMS, Answers, Scores, scores_of, sums_of
from limphome.calibration.scaling import cross_entropy, shares_loss
from limphome.runtime.common.files import json_file
from limphome.runtime.common.types import Bools, Floats, Ints, PathLike
from limphome.runtime.errors import InputError
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import (
    Bundle,
    SeenDrives,
    load_bundle,
    seen_file,
    version_for,
    write_bundle_files,
)
from limphome.runtime.inference.confidence import (
    Calibration,
    Confidence,
    SubsetFit,
    label_sets,
    warn_of_weak_subsets,
)
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.subsets import key_subsets, ordered, subset_of, subsets_of, text_of

log = logging.getLogger(__name__)

MIN_GROUPS = 2
FOLDS = 5


@dataclass(frozen=True)
class SubsetRefit:
    sensors: list[str]
    old: SubsetFit
    new: SubsetFit
    before: Scores
    after: Scores  # each group is scored by a fit on the others


@dataclass(frozen=True)
class Refit:
    groups: list[str]
    subsets: list[SubsetRefit]
    kept: list[list[str]]  # the subsets that these drives have too little of


def calibrate(
    bundle: Bundle | PathLike,
    drives: Iterable[PathLike],
    *,
    coverage: float | None = None,
    backend: str = "auto",
) -> Refit:
    """Refit each subset that the drives have enough of, and make that the bundle's calibration."""
    bundle = _as_on_disk(bundle)
    old = bundle.calibration
    rig = bundle.rig
    coverage = old.coverage if coverage is None else coverage
    check_coverage(coverage)
    fitted = [subset_of(fit.sensors, rig.sensor_names) for fit in old.subsets]
    subsets = np.array(ordered([*fitted, *key_subsets(len(rig.sensors))]))[:, None]
    trained = bundle.manifest.training_groups, bundle.seen.trained_on
    dataset = calibration_windows(rig, drives, *trained, subsets[:, 0].tolist())
    lack = _lack(dataset)
    if lack:
        raise InputError(f"These drives have {lack}. The calibration is left as it was.")
    missing = [name for index, name in enumerate(rig.classes) if index not in dataset.labels]
    if missing:
        log.warning(
            "These drives have no %s, so confidence is fitted without.", " or ".join(missing)
        )
    with open_backend(bundle, backend) as runner:
        all_logits = runner.infer_many(
            subsets * (subsets_of(dataset.present) & subsets == subsets), dataset.windows
        )
    fits = []
    refitted = []
    kept = []
    for fit, logits in zip(
        map(Confidence(old, rig.sensor_names).of, subsets[:, 0].tolist()), all_logits, strict=True
    ):
        answered = np.isfinite(logits).all(axis=1)
        usable = dataset.select(answered)
        if _lack(usable):
            kept.append(fit.sensors)
            fits += [fit] if fit.windows else []  # one that borrowed goes on borrowing
        else:
            refitted.append(_refit(fit, logits[answered], usable.labels, usable.groups, coverage))
            fits.append(refitted[-1].new)
    if not refitted or (kept and coverage != old.coverage):
        which = (
            f"{text_of(kept[0])} to change its coverage" if refitted else "each subset to refit it"
        )
        raise InputError(
            f"These drives have too little of {which}. The calibration is left as it was."
        )
    new = Calibration(coverage, dataset.groups_used(), fits)
    install_calibration(bundle, new, SeenDrives([], list(dataset.drives)))
    warn_of_weak_subsets(new, rig.accuracy_floor)
    return Refit(dataset.groups_used(), refitted, kept)


def undo_calibration(bundle: Bundle | PathLike) -> Calibration:
    """Go back to the calibration before the one in use, and return it. No file is deleted."""
    bundle = _as_on_disk(bundle)
    *earlier, _ = bundle.manifest.calibrations
    if not earlier:
        raise InputError(
            f"{bundle.folder} has the calibration that it was exported with, so there is nothing "
            "to undo."
        )
    version = version_for(bundle.read(name, Calibration) for name in earlier)
    manifest = msgspec.structs.replace(bundle.manifest, version=version, calibrations=earlier)
    write_bundle_files(bundle.folder, manifest, {})
    return load_bundle(bundle.folder).calibration


def _as_on_disk(bundle: Bundle | PathLike) -> Bundle:
    return load_bundle(bundle.folder if isinstance(bundle, Bundle) else bundle)


def _lack(dataset: Dataset) -> str | None:
    """Say what the examples have too few of, if anything."""
    classes = dataset.rig.classes
    needed = max(2, (len(dataset.rig.classes) + 1) // 2)
    found = [classes[label] for label in np.flatnonzero(np.bincount(dataset.labels) >= MIN_WINDOWS)]
    if len(found) < needed:
        return (
            f"too few classes: {MIN_WINDOWS} windows or more of {', '.join(found) or 'none'}, "
            f"where {needed} of the rig's {len(classes)} are needed"
        )
    if np.count_nonzero(np.bincount(dataset.groups) >= MIN_WINDOWS) < MIN_GROUPS:
        return (
            f"too few groups ({', '.join(dataset.groups_used()[:10])}): a fit needs {MIN_GROUPS}, "
            "such as two days, so that it can be tried on one that it never saw"
        )
    pairs = np.count_nonzero(
        np.bincount(dataset.groups * len(classes) + dataset.labels) >= MIN_WINDOWS
    )
    wanted = max(2 * MIN_GROUPS, len(classes))
    if pairs < wanted:
        return (
            f"too few groups for their classes: a class in a group counts once, and {pairs} is "
            f"less than {wanted}"
        )
    return None


def _refit(
    old: SubsetFit, logits: Floats, labels: Ints, groups: Ints, coverage: float
) -> SubsetRefit:
    """Refit one subset.

    The old probabilities stay if the classes' shares do no better, nor a new fit on groups that it
    was not fitted on.
    """
    folds = np.unique(groups, return_inverse=True)[1] % FOLDS

    def judged(fit_on: Callable[[Bools], SubsetFit]) -> tuple[float, Scores]:
        loss = 0.0
        sums = np.zeros(SUMS)
        for held in (folds == fold for fold in np.unique(folds)):
            fit = fit_on(~held)
            probs = fit.probs(logits[held])
            loss += cross_entropy(probs, labels[held]) * held.mean()
            sums += sums_of(Answers.of(probs, label_sets(probs, fit.threshold)), labels[held])[0]
        return loss, scores_of(sums)

    def fit_anew(windows: Bools) -> SubsetFit:
        return fit_subset(old.sensors, logits[windows], labels[windows], coverage)

    def measure_old(windows: Bools) -> SubsetFit:
        return measured(old, logits[windows], labels[windows], coverage)

    old_loss, before = judged(lambda _: old)
    new_loss, after = judged(fit_anew)
    every_window = np.ones(len(labels), bool)
    if min(new_loss, shares_loss(labels, logits.shape[1])) < old_loss:
        return SubsetRefit(old.sensors, old, fit_anew(every_window), before, after)
    return SubsetRefit(old.sensors, old, measure_old(every_window), before, judged(measure_old)[1])


def install_calibration(bundle: Bundle, calibration: Calibration, seen: SeenDrives) -> None:
    """Add a calibration to the bundle, as the one in use."""
    manifest = bundle.manifest
    name = next(
        name for n in itertools.count(2) if (name := f"calibration-{n}.json") not in manifest.files
    )
    files = {name: json_file(calibration), seen_file(name): json_file(seen)}
    version = max(manifest.version, version_for([calibration]))
    calibrations = [*manifest.calibrations, name]
    manifest = msgspec.structs.replace(manifest, version=version, calibrations=calibrations)
    write_bundle_files(bundle.folder, manifest, files)
