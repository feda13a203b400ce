"""Training the reference model, its single-sensor baselines, and the twins that calibrate them."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from limphome.calibration.fit import fit_calibration, windows_to_fit
from limphome.calibration.kinds.base import MIN_WINDOWS
from limphome.export.graphs.evidence import HeldOut
from limphome.export.parts.dropout import SubsetSampler
from limphome.export.reference.checkpoint import Baselines, Checkpoint, save_checkpoint
from limphome.export.reference.features import Statistics
from limphome.export.reference.folds import NO_FOLD, deal_folds
from limphome.export.reference.model import FusionModel, Learner
from limphome.export.reference.recipe import Recipe
from limphome.export.reference.sgd import TrainingJob, class_weights, run_sgd
from limphome.export.reference.vote_weights import fit_vote_weights, held_out_votes
from limphome.runtime.common.types import Ints, PathLike
from limphome.runtime.errors import InputError
from limphome.runtime.inference.calibration import Calibration, warn_of_weak_subsets
from limphome.runtime.offline.dataset import Dataset, load_dataset
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import key_subsets, names_of, text_of

log = logging.getLogger(__name__)

MAX_WIDTH = 2048
THREADS = 2  # more would only wait for Python's lock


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
    for sensor in rig.sensors:
        if sensor.width > MAX_WIDTH:
            raise InputError(
                f"{sensor.name} has {sensor.width:,} values in a row, and the reference model "
                f"takes {MAX_WIDTH:,}. Train a model of your own, and export it with "
                "limphome.export.export_model."
            )
    # Refuses a wrong setting before the drives are read.
    SubsetSampler(rig, recipe.drop_rate, recipe.subset_weights)
    checkpoint = fit(load_dataset(rig, drives), recipe, seed)
    save_checkpoint(checkpoint, out)
    warn_of_weak_subsets(checkpoint.calibration, rig)
    return checkpoint.calibration


def fit(dataset: Dataset, recipe: Recipe, seed: int) -> Checkpoint:
    rng = np.random.default_rng(seed)
    sensors = range(len(dataset.windows))
    folds = deal_folds(dataset, rng)
    for name, count in zip(
        dataset.rig.sensor_names, dataset.present[folds != NO_FOLD].sum(axis=0), strict=True
    ):
        if count < MIN_WINDOWS:
            raise InputError(
                f"Too few groups have {name} to judge the model on one that it never saw: "
                f"it must be present in two, for {MIN_WINDOWS} labelled windows or more."
            )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.info(
        "Training on %d windows from %d groups, on %s.",
        len(dataset),
        len(dataset.groups_used()),
        device.type,
    )
    unwatched = [sensor.name for sensor in dataset.rig.sensors if not sensor.frozen_limit]
    if unwatched:
        log.info(
            "No freeze will be noticed in %s, which may stand still. frozen_s in the rig sets a "
            "limit.",
            ", ".join(unwatched),
        )
    with _repeatable(seed):
        fronts = list(map(Statistics, dataset.rig.sensors))
        profiles = dataset.profiles
        for sensor, front in enumerate(fronts):
            front.fit(torch.tensor(dataset.sample(sensor)), profiles[sensor])
        fused = _CrossFit(dataset, list(sensors), fronts, folds, recipe)
        wanted = sensors if recipe.uses("baselines") and len(sensors) > 1 else ()
        singles = [
            _CrossFit(dataset.of_sensor(sensor), [sensor], fronts, folds, recipe)
            for sensor in wanted
        ]
        jobs = [job for model in (fused, *singles) for job in model.jobs.values()]
        modules = torch.nn.ModuleList([*fronts, *(job.learner for job in jobs)]).to(device)
        with ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            run_sgd(jobs, fronts, dataset, recipe, rng, pool)
        modules.cpu().eval()
        held_out, calibration = fused.calibrate(rng)
        baselines = (
            Baselines([single.model for single in singles], len(dataset.rig.classes))
            if singles
            else None
        )
        if baselines:
            baselines.calibrate([single.calibrate(rng)[1].subsets[0] for single in singles])
    groups = dataset.groups_used()
    drives = list(dataset.drives)
    return Checkpoint(
        calibration,
        held_out,
        groups,
        drives,
        profiles,
        fused.model.eval(),
        baselines,
        recipe.design,
    )


class _CrossFit:
    """A model that learns from every group, and for each fold a twin that learns without it."""

    def __init__(
        self,
        dataset: Dataset,
        sensors: list[int],
        fronts: Sequence[Statistics],
        folds: Ints,
        recipe: Recipe,
    ) -> None:
        fronts = [fronts[sensor] for sensor in sensors]
        self._dataset = dataset
        self._coverage = recipe.coverage
        self.model = FusionModel(dataset.rig, recipe.design, fronts)
        usable = dataset.present.sum(axis=1) > 0
        self._folds = np.where(usable, folds, NO_FOLD)
        self.jobs = {NO_FOLD: TrainingJob(self.model.learner, sensors, usable)}
        for fold in np.setdiff1d(self._folds, NO_FOLD).tolist():
            twin = Learner(fronts, len(dataset.rig.classes), recipe.design)
            self.jobs[fold] = TrainingJob(twin, sensors, usable & (folds != fold))

    def calibrate(self, rng: np.random.Generator) -> tuple[HeldOut, Calibration]:
        """Fit the votes' weights and the confidence, on the twins' held-out answers."""
        judged = self._dataset.select(self._folds != NO_FOLD)
        subsets = []
        for subset in key_subsets(len(judged.windows)):
            if len(judged.with_subset(subset)) >= MIN_WINDOWS:
                subsets.append(subset)
            else:
                names = text_of(names_of(subset, judged.rig.sensor_names))
                log.warning(
                    "Too few drives have %s together, so that subset borrows a cautious "
                    "confidence.",
                    names,
                )
        examples = windows_to_fit(self._dataset, subsets, self._folds != NO_FOLD)
        dataset = self._dataset.select(examples)
        twins = {fold: job.learner for fold, job in self.jobs.items() if fold != NO_FOLD}
        votes = held_out_votes(self.model, twins, dataset, self._folds[examples], subsets)
        trust = self.model.trust
        if trust:
            lost = -np.log(class_weights(self._dataset))
            trust.prior.copy_(torch.tensor(lost - lost.mean()))
            fit_vote_weights(trust, votes, dataset, rng)
        held_out = HeldOut(dataset, subsets, {dataset.rig.targets[0].output: votes.logits(trust)})
        return held_out, fit_calibration(dataset, subsets, held_out.outputs_of, self._coverage)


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
