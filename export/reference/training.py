"""`limphome train`: from labelled drives to a checkpoint of the reference model."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from limphome.calibration.fit import fit_calibration
from limphome.export.graphs.evidence import HeldOut
from limphome.export.parts.dropout import SubsetSampler
from limphome.export.reference.checkpoint import Checkpoint, save_checkpoint
from limphome.export.reference.cross_fit import TargetTrainer, Trained
from limphome.export.reference.features import Statistics
from limphome.export.reference.kinds.table import KINDS
from limphome.export.reference.model import by_target
from limphome.export.reference.recipe import Recipe
from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError
from limphome.runtime.inference.calibration import Calibration, warn_of_weak_subsets
from limphome.runtime.offline.dataset import Dataset, load_dataset
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import key_subsets

log = logging.getLogger(__name__)

MAX_WIDTH = 2048
OWN_MODEL = (
    "Train a model of your own, and export it with limphome.export.export_model, or as an ONNX "
    "file with `limphome export MODEL.onnx`."
)


def train(
    rig: Rig | PathLike,
    drives: Iterable[PathLike],
    out: PathLike,
    *,
    seed: int = 0,
    recipe: Recipe | None = None,
) -> Calibration:
    """Train on all groups, calibrate each subset by cross-fitting, and write a checkpoint."""
    out = Path(out)
    rig = as_rig(rig)
    recipe = recipe or Recipe()
    if out.exists():
        raise InputError(f"{out} already exists. Choose another name; nothing was overwritten.")
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed must be a whole number from 0 up, not {seed}.")
    for target in rig.targets:
        if target.kind not in KINDS:
            raise InputError(
                f"{target.name} is a {target.kind}, and the reference model learns only classes "
                f"and numbers. {OWN_MODEL}"
            )
    for sensor in rig.sensors:
        if sensor.width > MAX_WIDTH:
            raise InputError(
                f"{sensor.name} has {sensor.width:,} values in a row, and the reference model "
                f"takes {MAX_WIDTH:,}. {OWN_MODEL}"
            )
    # Refuses a wrong setting before the drives are read.
    SubsetSampler(rig, recipe.drop_rate, recipe.subset_weights)
    checkpoint = fit(load_dataset(rig, drives), recipe, seed)
    save_checkpoint(checkpoint, out)
    warn_of_weak_subsets(checkpoint.calibration, rig)
    return checkpoint.calibration


def fit(dataset: Dataset, recipe: Recipe, seed: int) -> Checkpoint:
    rig = dataset.rig
    rng = np.random.default_rng(seed)
    trainers = [TargetTrainer(dataset, target, recipe, rng) for target in rig.targets]
    wanted = {subset for trainer in trainers for subset in trainer.subsets}
    subsets = [subset for subset in key_subsets(len(rig.sensors)) if subset in wanted]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.info(
        "Training on %d windows from %d groups, on %s.",
        len(dataset),
        len(dataset.groups_used()),
        device.type,
    )
    unwatched = [sensor.name for sensor in rig.sensors if not sensor.frozen_limit]
    if unwatched:
        log.info(
            "No freeze will be noticed in %s, which may stand still. frozen_s in the rig sets a "
            "limit.",
            ", ".join(unwatched),
        )
    with _repeatable(seed):
        statistics = list(map(Statistics, rig.sensors))
        for sensor, front in enumerate(statistics):
            front.fit(torch.tensor(dataset.sample(sensor)), dataset.profiles[sensor])
        trained = [trainer.train(statistics, subsets, device, rng) for trainer in trainers]
    held_out = _held_out(dataset, subsets, trained)
    baselines = [result.baselines for result in trained if result.baselines]
    return Checkpoint(
        fit_calibration(held_out.dataset, subsets, held_out.outputs_of, recipe.coverage),
        held_out,
        dataset.groups_used(),
        list(dataset.drives),
        dataset.profiles,
        by_target(rig, [result.model for result in trained]).eval(),
        by_target(rig, baselines).eval() if baselines else None,
        recipe.design,
    )


def _held_out(dataset: Dataset, subsets: Sequence[int], trained: Sequence[Trained]) -> HeldOut:
    """Join the targets' held-out examples. Each keeps its truth only where a twin judged it."""
    examples = np.unique(np.concatenate([result.examples for result in trained]))
    truth = {}
    outputs = {}
    for target, result in zip(dataset.rig.targets, trained, strict=True):
        judged = np.isin(examples, result.examples)
        truth[target.name] = np.where(judged, dataset.truth[target.name][examples], np.nan)
        outputs[target.output] = np.zeros((len(subsets), len(examples), target.size), np.float32)
        outputs[target.output][:, judged] = result.outputs
    return HeldOut(dataclasses.replace(dataset.select(examples), truth=truth), subsets, outputs)


@contextlib.contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """Make training repeatable, on one thread.

    The layers are too small to share, and threads that spin for each other crawl under load.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False),
        ):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
