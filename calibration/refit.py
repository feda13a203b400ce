"""Refitting a bundle's calibration on labelled drives from the field.

The old one stays in the bundle.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from limphome.calibration.fit import (
    calibration_windows,
    check_coverage,
    fitted_outputs,
    fitted_targets,
    of_target,
)
from limphome.calibration.kinds.base import MIN_GROUPS, MIN_WINDOWS
from limphome.calibration.kinds.table import assessor_of, fitter_of
from limphome.calibration.metrics import Scores, Truth
from limphome.runtime.common.files import json_file
from limphome.runtime.common.types import Bools, Doubles, Floats, PathLike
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
from limphome.runtime.inference.calibration import (
    AnyAnswerer,
    Calibration,
    Fits,
    answerer_of,
    warn_of_weak_subsets,
)
from limphome.runtime.inference.kinds.base import Fit
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.targets import ClassTarget
from limphome.runtime.subsets import key_subsets, ordered, subsets_of, text_of

log = logging.getLogger(__name__)

FOLDS = 5
UNCHANGED = "The calibration is left as it was."


@dataclass(frozen=True)
class SubsetRefit:
    target: str
    sensors: list[str]
    old: Fit
    new: Fit
    before: Scores
    after: Scores  # each group is scored by a fit on the others


@dataclass(frozen=True)
class Refit:
    groups: list[str]
    subsets: list[SubsetRefit]
    kept: list[list[str]]  # the subsets that these drives have too little of, for some target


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
    if not fitted_targets(rig):
        raise InputError(f"{bundle.folder} answers only with tensors, which have nothing to fit.")
    fitted = [subset for answerer in bundle.answerers for subset in answerer.fits]
    subsets = ordered([*fitted, *key_subsets(len(rig.sensors))])
    trained = bundle.manifest.training_groups, bundle.seen.trained_on
    dataset = calibration_windows(rig, drives, *trained, subsets)
    refitters = _refitters(bundle, dataset, coverage)
    listed = np.array(subsets)[:, None]
    choices = np.where(subsets_of(dataset.present) & listed == listed, listed, 0)
    with open_backend(bundle, backend) as runner:
        outputs = fitted_outputs(runner, choices, dataset)
    fits = {target: old.fits_of(target) for target in rig.targets}
    for refitter in refitters:
        fits[refitter.target] = refitter.refit(subsets, outputs[refitter.target.output])
    refitted = [subset for refitter in refitters for subset in refitter.refitted]
    kept = list({text_of(names): names for own in refitters for names in own.kept}.values())
    if not refitted:
        raise InputError(f"These drives have too little of each subset to refit it. {UNCHANGED}")
    if kept and coverage != old.coverage:
        raise InputError(
            f"These drives have too little of {text_of(kept[0])} to change its coverage. "
            f"{UNCHANGED}"
        )
    new = Calibration.of(coverage, dataset.groups_used(), fits)
    install_calibration(bundle, new, SeenDrives([], list(dataset.drives)))
    warn_of_weak_subsets(new, rig)
    return Refit(dataset.groups_used(), refitted, kept)


def _refitters(bundle: Bundle, dataset: Dataset, coverage: float) -> list["_Refitter"]:
    """Return one for each target that these drives can refit, and warn of the others."""
    able = []
    lacks = []
    for answerer in bundle.answerers:
        target = answerer.target
        if not target.has_truth:
            continue
        refitter = _Refitter(answerer, bundle.calibration.fits_of(target), dataset, coverage)
        lack = refitter.lack(dataset.has_truth(target))
        if lack:
            lacks.append(f"For {target.name}, these" if of_target(target) else "These")
            lacks[-1] += f" drives have {lack}."
        else:
            able.append(refitter)
            refitter.warn_of_missing_classes()
    if not able or (lacks and coverage != bundle.calibration.coverage):
        raise InputError(f"{lacks[0]} {UNCHANGED}")
    for lack in lacks:
        log.warning("%s That target is left as it was.", lack)
    return able


def undo_calibration(bundle: Bundle | PathLike) -> Calibration:
    """Go back to the calibration before the one in use, and return it. No file is deleted."""
    bundle = _as_on_disk(bundle)
    *earlier, _ = bundle.manifest.calibrations
    if not earlier:
        raise InputError(
            f"{bundle.folder} has the calibration that it was exported with, so there is nothing "
            "to undo."
        )
    version = version_for(bundle.manifest, [bundle.read(name, Calibration) for name in earlier])
    manifest = msgspec.structs.replace(bundle.manifest, version=version, calibrations=earlier)
    write_bundle_files(bundle.folder, manifest, {})
    return load_bundle(bundle.folder).calibration


def _as_on_disk(bundle: Bundle | PathLike) -> Bundle:
    return load_bundle(bundle.folder if isinstance(bundle, Bundle) else bundle)


class _Refitter:
    """Refits the subsets of one target."""

    def __init__(self, answerer: AnyAnswerer, old: Fits, dataset: Dataset, coverage: float) -> None:
        self.target = answerer.target
        self._answerer = answerer
        self._fitter = fitter_of(self.target, old)
        self._dataset = dataset
        self._truth = dataset.truth[self.target.name]
        self._coverage = coverage
        self.refitted: list[SubsetRefit] = []
        self.kept: list[list[str]] = []

    def lack(self, examples: Bools) -> str | None:
        """Say what the examples have too few of, if anything."""
        if not examples.any():
            return "no truth"
        groups = self._dataset.groups[examples]
        if np.count_nonzero(np.bincount(groups) >= MIN_WINDOWS) < MIN_GROUPS:
            names = ", ".join(self._dataset.select(examples).groups_used()[:10])
            return (
                f"too few groups ({names}): a fit needs {MIN_GROUPS}, such as two days, so that it "
                "can be tried on one that it never saw"
            )
        return self._fitter.lack(self._truth[examples], groups)

    def warn_of_missing_classes(self) -> None:
        classes = self.target.classes if isinstance(self.target, ClassTarget) else ()
        missing = [name for index, name in enumerate(classes) if index not in self._truth]
        if missing:
            log.warning(
                "These drives have no %s, so confidence is fitted without.", " or ".join(missing)
            )

    def refit(self, subsets: Sequence[int], all_outputs: Floats) -> Fits:
        """`all_outputs` is [subsets, examples, ...], and NaN where a sensor was absent."""
        fits = []
        for subset, outputs in zip(subsets, all_outputs, strict=True):
            old = self._answerer.of(subset)
            finite = np.isfinite(outputs.reshape(len(outputs), -1)).all(axis=1)
            usable = finite & self._dataset.has_truth(self.target)
            if self.lack(usable):
                self.kept.append(old.sensors)
                fits += [old] if old.windows else []  # one that borrowed goes on borrowing
            else:
                self.refitted.append(self._refit_subset(old, outputs[usable], usable))
                fits.append(self.refitted[-1].new)
        return self._fitter.collected(fits, self._truth)

    def _refit_subset(self, old: Fit, outputs: Floats, examples: Bools) -> SubsetRefit:
        """The old answers stay unless a blind guess does better, or a new fit on unseen groups."""
        fitter = self._fitter
        coverage = self._coverage
        truth = self._truth[examples]
        folds = np.unique(self._dataset.groups[examples], return_inverse=True)[1] % FOLDS

        def judged(fit_on: Callable[[Bools], Fit]) -> tuple[float, Scores]:
            loss = 0.0
            sums = []
            for held in (folds == fold for fold in np.unique(folds)):
                fit = fit_on(~held)
                loss += fitter.loss(fit, outputs[held], truth[held], coverage) * held.mean()
                sums.append(self._sums_of(fit, outputs[held], truth[held]))
            return loss, assessor_of(self._answerer).scores(np.sum(sums, axis=0))

        def fit_anew(windows: Bools) -> Any:
            return fitter.fit(old.sensors, outputs[windows], truth[windows], coverage)

        def measure_old(windows: Bools) -> Any:
            return fitter.measured(old, outputs[windows], truth[windows], coverage)

        _, before = judged(lambda _: old)
        old_loss, after_measuring = judged(measure_old)
        new_loss, after = judged(fit_anew)
        every_window = np.ones(len(truth), bool)
        if min(new_loss, fitter.blind_loss(truth, coverage)) < old_loss:
            new = fit_anew(every_window)
        else:
            new = measure_old(every_window)
            after = after_measuring
        return SubsetRefit(self.target.name, old.sensors, old, new, before, after)

    def _sums_of(self, fit: Fit, outputs: Floats, truth: Doubles) -> Doubles:
        fits = self._fitter.collected([fit], truth)
        answerer = answerer_of(self.target, fit.sensors, fits, self._coverage)
        (subset,) = answerer.fits
        assessor = assessor_of(answerer)
        estimates = answerer.estimate(np.full(len(truth), subset), outputs)
        sums: Doubles = assessor.sums(assessor.outcomes(estimates, Truth(truth)))[0]
        return sums


def install_calibration(bundle: Bundle, calibration: Calibration, seen: SeenDrives) -> None:
    """Add a calibration to the bundle, as the one in use."""
    manifest = bundle.manifest
    name = next(
        name for n in itertools.count(2) if (name := f"calibration-{n}.json") not in manifest.files
    )
    files = {name: json_file(calibration), seen_file(name): json_file(seen)}
    version = max(manifest.version, version_for(manifest, [calibration]))
    calibrations = [*manifest.calibrations, name]
    manifest = msgspec.structs.replace(manifest, version=version, calibrations=calibrations)
    write_bundle_files(bundle.folder, manifest, files)
