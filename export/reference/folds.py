"""Dealing whole groups into folds, each of which is judged by a model that never saw it."""

import numpy as np

from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.errors import InputError
from limphome.runtime.offline.dataset import Dataset

FOLDS = 5
NO_FOLD = -1


def deal_folds(dataset: Dataset, strata: Bools, rng: np.random.Generator) -> Ints:
    """Return each example's fold. The folds get like shares of each stratum and sensor.

    What is left without a fold keeps every stratum and sensor, so a group that alone has one is in
    no fold.
    """
    kinds = np.column_stack([strata, dataset.present])
    counts = np.stack(
        [np.bincount(dataset.groups[kind], minlength=len(dataset.group_names)) for kind in kinds.T],
        1,
    )
    total = counts.sum(axis=0)
    folds = np.full(len(counts), NO_FOLD)
    held = np.zeros((FOLDS, len(total)), np.int64)
    shares = counts / total.clip(1)
    for group in np.argsort(-shares.max(axis=1) * rng.uniform(0.5, 1, len(counts))):
        fits = ((held + counts[group] < total) | (total == 0)).all(axis=1)
        if fits.any():
            folds[group] = np.where(fits, held / total.clip(1) @ shares[group], np.inf).argmin()
            held[folds[group]] += counts[group]
    found: Ints = folds[dataset.groups]
    return found


def too_few_groups(dataset: Dataset, need: str) -> InputError:
    return InputError(
        f"Too few groups ({', '.join(dataset.groups_used()[:10])}) to judge the model on some "
        f"that it never saw: {need}. A group is what drive.toml or --group names, else a "
        "recording's device and day, else the folder."
    )
