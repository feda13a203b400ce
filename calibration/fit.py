"""Fitting each subset's confidence and label sets, and choosing the windows to fit them on."""

import math
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np

from limphome.calibration.scaling import fit_scaling
from limphome.runtime.common.types import Bools, Floats, Ints, PathLike
from limphome.runtime.drives.drive import open_drives
from limphome.runtime.drives.groups import groups_of, shares_group
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.inference.confidence import Calibration, SubsetFit
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.offline.dataset import Dataset, evenly, read_dataset
from limphome.runtime.offline.replay import with_recorded_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import names_of, text_of

COVERAGE = 0.9
MIN_WINDOWS = 20
# Fitted on, spread evenly over the drives; more would not move the fit.
WINDOW_RANGE = (2000, 20_000)
MAX_LOGITS = 8_000_000  # of all subsets together


def fit_subset(
    sensors: list[str], logits: Floats, labels: Ints, coverage: float = COVERAGE
) -> SubsetFit:
    scaling = fit_scaling(logits, labels)
    unmeasured = SubsetFit(sensors, scaling.temperature, 0, 0, 0, scaling.shares, scaling.biases)
    return measured(unmeasured, logits, labels, coverage)


def measured(fit: SubsetFit, logits: Floats, labels: Ints, coverage: float) -> SubsetFit:
    """Return the fit with its threshold and accuracy as measured on these windows."""
    probs = fit.probs(logits)
    truth = np.sort(probs[np.arange(len(labels)), labels])
    # Split conformal prediction: the truth may fall below the threshold in this many windows.
    misses = len(labels) - math.ceil((len(labels) + 1) * coverage)
    threshold = float(truth[misses]) if misses >= 0 else 0.0
    accuracy = float((probs.argmax(axis=1) == labels).mean())
    return msgspec.structs.replace(fit, threshold=threshold, accuracy=accuracy, windows=len(labels))


def require_windows(dataset: Dataset, subsets: Iterable[int]) -> None:
    """Refuse a dataset on which one of these subsets cannot be fitted."""
    if len(np.unique(dataset.labels)) < 2:
        raise InputError(
            "The calibration drives hold one class only. Confidence cannot be fitted on that."
        )
    for subset in subsets:
        count = len(dataset.with_subset(subset))
        if count < MIN_WINDOWS:
            raise InputError(
                f"The calibration drives have {count} labelled windows with "
                f"{text_of(names_of(subset, dataset.rig.sensor_names))} present, and confidence "
                f"cannot be fitted on fewer than {MIN_WINDOWS}. Add drives, in other groups, that "
                "have these sensors."
            )


def check_coverage(coverage: float) -> None:
    if not 0.5 <= coverage < 1:
        raise InputError(
            f"The coverage must be from 0.5 to below 1, such as {COVERAGE}, not {coverage:g}."
        )


def windows_to_fit(dataset: Dataset, subsets: Sequence[int], among: Bools | bool = True) -> Ints:
    """Return examples from all over the dataset, with enough of each subset, however rare."""
    most = int(np.clip(MAX_LOGITS // (len(subsets) * len(dataset.rig.classes)), *WINDOW_RANGE))
    allowed = np.broadcast_to(among, len(dataset))
    chosen = np.zeros(len(dataset), bool)
    chosen[evenly(np.flatnonzero(allowed), most)] = True
    for subset in subsets:
        examples = dataset.with_subset(subset)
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


def fit_calibration(
    dataset: Dataset,
    subsets: Sequence[int],
    logits_of: Callable[[int, Ints], Floats],
    coverage: float,
) -> Calibration:
    """Fit each subset on the examples in which its sensors were present.

    `logits_of(subset, examples)` must come from a model that never saw those examples' groups.
    """
    fits = []
    for subset in subsets:
        sensors = names_of(subset, dataset.rig.sensor_names)
        examples = dataset.with_subset(subset)
        logits = logits_of(subset, examples)
        if not np.isfinite(logits).all():
            raise CheckError(
                f"The model's output is not finite for some windows of {text_of(sensors)}."
            )
        fits.append(fit_subset(sensors, logits, dataset.labels[examples], coverage))
    return Calibration(coverage, dataset.groups_used(), fits)
