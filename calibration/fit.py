"""Fitting a calibration for every target and subset, and choosing the windows to fit it on."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from limphome.calibration.kinds.base import MIN_WINDOWS
from limphome.calibration.kinds.table import fitter_of
from limphome.runtime.common.types import Bools, Ints, PathLike
from limphome.runtime.drives.drive import open_drives
from limphome.runtime.drives.groups import groups_of, shares_group
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.bundle import Outputs
from limphome.runtime.inference.calibration import Calibration, Fits
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.inference.kinds.tensors import TensorFits
from limphome.runtime.offline.dataset import Dataset, evenly, read_dataset
from limphome.runtime.offline.replay import with_recorded_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target
from limphome.runtime.subsets import names_of, text_of

COVERAGE = 0.9
# Fitted on, spread evenly over the drives; more would not move the fit.
WINDOW_RANGE = (2000, 20_000)
MAX_OUTPUT_VALUES = 8_000_000  # held at once, of all subsets together


def fitted_targets(rig: Rig) -> list[Target]:
    return [target for target in rig.targets if target.has_truth]


def of_target(target: Target) -> str:
    """Return words that name a target in a sentence, where it has a name."""
    return "" if target.short else f" of {target.name}"


def examples_for(dataset: Dataset, target: Target, subset: int) -> Ints:
    """Return the examples that have the subset's sensors, and the target's truth."""
    examples = dataset.with_subset(subset)
    return examples[dataset.has_truth(target)[examples]]


def require_windows(dataset: Dataset, subsets: Sequence[int]) -> None:
    """Refuse a dataset on which one of these subsets cannot be fitted."""
    for index, sensor in enumerate(dataset.rig.sensor_names):
        if not dataset.present[:, index].any() and not fitted_targets(dataset.rig):
            raise InputError(f"{sensor} is never present in the calibration drives.")
    for target in fitted_targets(dataset.rig):
        truth = dataset.truth[target.name][dataset.has_truth(target)]
        problem = fitter_of(target).problem(truth) if len(truth) else "no truth"
        if problem:
            raise InputError(
                f"The calibration drives hold {problem}{of_target(target)}. Confidence cannot be "
                "fitted on that."
            )
        for subset in subsets:
            count = len(examples_for(dataset, target, subset))
            if count < MIN_WINDOWS:
                raise InputError(
                    f"The calibration drives have {count} labelled windows{of_target(target)} "
                    f"with {text_of(names_of(subset, dataset.rig.sensor_names))} present, and "
                    f"confidence cannot be fitted on fewer than {MIN_WINDOWS}. Add drives, in "
                    "other groups, that have these sensors."
                )


def check_coverage(coverage: float) -> None:
    if not 0.5 <= coverage < 1:
        raise InputError(
            f"The coverage must be from 0.5 to below 1, such as {COVERAGE}, not {coverage:g}."
        )


def windows_to_fit(dataset: Dataset, subsets: Sequence[int], among: Bools | bool = True) -> Ints:
    """Return examples from all over the dataset, with enough of each subset, however rare."""
    targets = fitted_targets(dataset.rig)
    values = len(subsets) * sum(target.size for target in targets)
    most = int(np.clip(MAX_OUTPUT_VALUES // max(1, values), *WINDOW_RANGE))
    allowed = np.broadcast_to(among, len(dataset))
    chosen = np.zeros(len(dataset), bool)
    chosen[evenly(np.flatnonzero(allowed), most)] = True
    for target in targets:
        for subset in subsets:
            examples = examples_for(dataset, target, subset)
            if chosen[examples].sum() < 10 * MIN_WINDOWS:
                chosen[evenly(examples[allowed[examples]], 20 * MIN_WINDOWS)] = True
    return np.flatnonzero(chosen)


def calibration_windows(
    rig: Rig,
    drives: Iterable[PathLike],
    training_groups: Sequence[str],
    training_drives: Sequence[DriveFingerprint],
    subsets: Sequence[int],
) -> Dataset:
    """Read drives to calibrate on.

    A model is too sure of itself on what it was trained on, so that is refused.
    """
    opened = list(map(with_recorded_rig, open_drives(drives, rig)))
    seen = sorted({group for group in groups_of(opened) if shares_group(group, training_groups)})
    if seen:
        raise InputError(
            f"The model was trained on {', '.join(seen[:10])}, so calibrating there would make it "
            "too sure of itself. Calibrate on drives from other groups."
        )
    dataset = read_dataset(rig, opened, trained_on=training_drives)
    return dataset.select(windows_to_fit(dataset, subsets))


def fitted_outputs(backend: Backend, choices: Ints, dataset: Dataset) -> Outputs:
    """As `infer_many`, for the targets that are fitted. Tensors are dropped as they come."""
    rig = dataset.rig
    size = max(1, MAX_OUTPUT_VALUES // (len(choices) * sum(target.size for target in rig.targets)))
    names = [target.output for target in fitted_targets(rig)]
    parts = []
    for start in range(0, len(dataset), size) if names else ():
        examples = np.arange(start, min(start + size, len(dataset)))
        outputs = backend.infer_many(choices[:, examples], dataset.select(examples).windows)
        parts.append({name: outputs[name] for name in names})
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in names}


def fit_calibration(
    dataset: Dataset,
    subsets: Sequence[int],
    outputs_of: Callable[[int, Ints], Outputs],
    coverage: float,
) -> Calibration:
    """Fit each subset on the examples in which its sensors were present.

    `outputs_of(subset, examples)` must come from a model that never saw those examples' groups. A
    subset with too few examples of a target's truth gets no fit for it, and so borrows one.
    """
    rig = dataset.rig
    by_target: dict[Target, list[object]] = {target: [] for target in fitted_targets(rig)}
    for subset in subsets if by_target else ():
        sensors = names_of(subset, rig.sensor_names)
        examples = dataset.with_subset(subset)
        all_outputs = outputs_of(subset, examples)
        for target, fits in by_target.items():
            known = dataset.has_truth(target)[examples]
            outputs = all_outputs[target.output][known]
            if not np.isfinite(outputs).all():
                raise CheckError(
                    f"The model's output{of_target(target)} is not finite for some windows of "
                    f"{text_of(sensors)}."
                )
            if len(outputs) >= MIN_WINDOWS:
                truth = dataset.truth[target.name][examples[known]]
                fits.append(fitter_of(target).fit(sensors, outputs, truth, coverage))
    collected: dict[Target, Fits] = {}
    for target in rig.targets:
        if target.has_truth:
            truth = dataset.truth[target.name][dataset.has_truth(target)]
            collected[target] = fitter_of(target).collected(by_target[target], truth)
        else:
            collected[target] = TensorFits()
    return Calibration.of(coverage, dataset.groups_used(), collected)
