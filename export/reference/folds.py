"""Dealing whole groups into folds, each of which is judged by a model that never saw it."""

import logging

import numpy as np

from limphome.runtime.common.types import Ints
from limphome.runtime.errors import InputError
from limphome.runtime.offline.dataset import Dataset

log = logging.getLogger(__name__)

FOLDS = 5
NO_FOLD = -1


def deal_folds(dataset: Dataset, rng: np.random.Generator) -> Ints:
    """Return each example's fold. The folds get like shares of each class and sensor.

    What is left without a fold keeps every class and sensor, so a group that alone has one is in no
    fold.
    """
    classes = len(dataset.rig.classes)
    kinds = np.column_stack([dataset.labels[:, None] == np.arange(classes), dataset.present])
    counts = np.stack(
        [np.bincount(dataset.groups[kind], minlength=len(dataset.group_names)) for kind in kinds.T],
        1,
    )
    total = counts.sum(axis=0)
    if np.count_nonzero(total[:classes]) < 2:
        raise InputError("The drives hold one class only. Training needs at least two.")
    folds = np.full(len(counts), NO_FOLD)
    held = np.zeros((FOLDS, len(total)), np.int64)
    shares = counts / total.clip(1)
    for group in np.argsort(-shares.max(axis=1) * rng.uniform(0.5, 1, len(counts))):
        fits = ((held + counts[group] < total) | (total == 0)).all(axis=1)
        if fits.any():
            folds[group] = np.where(fits, held / total.clip(1) @ shares[group], np.inf).argmin()
            held[folds[group]] += counts[group]
    judged = held.sum(axis=0)[:classes]
    if np.count_nonzero(judged) < 2:
        raise InputError(
            f"Too few groups ({', '.join(dataset.groups_used()[:10])}) to judge the model on some "
            "that it never saw: at least two classes must each occur in two groups. A group is "
            "what drive.toml or --group names, else a recording's device and day, else the "
            "folder."
        )
    for name, everywhere, kept in zip(dataset.rig.classes, total, judged, strict=False):
        if not everywhere:
            log.warning("No drive has the class %s, so the model cannot learn it.", name)
        elif not kept:
            log.warning(
                "No group with the class %s can be spared, so confidence is fitted without it.",
                name,
            )
    found: Ints = folds[dataset.groups]
    return found
