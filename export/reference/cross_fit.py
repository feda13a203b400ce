"""Training one target's model and baselines, and the twins that calibrate them."""

import dataclasses
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from limphome.calibration.fit import fit_calibration, of_target, windows_to_fit
from limphome.calibration.kinds.base import MIN_WINDOWS
from limphome.export.graphs.evidence import HeldOut
from limphome.export.reference.features import Statistics
from limphome.export.reference.folds import NO_FOLD, deal_folds
from limphome.export.reference.kinds.base import Baselines, Objective
from limphome.export.reference.kinds.table import kind_of
from limphome.export.reference.model import FusionModel, fronts_of, rig_of_target
from limphome.export.reference.recipe import Recipe
from limphome.export.reference.sgd import TrainingJob, run_sgd
from limphome.export.reference.vote_weights import fit_vote_weights, held_out_votes
from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.errors import InputError
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.targets import Target
from limphome.runtime.subsets import key_subsets, names_of, text_of

log = logging.getLogger(__name__)

THREADS = 2  # more would only wait for Python's lock


@dataclass(frozen=True)
class Trained:
    model: FusionModel
    baselines: Baselines | None
    examples: Ints  # of the whole dataset, to calibrate on
    outputs: Floats  # [subsets, examples, ...], from twins that never saw them


class TargetTrainer:
    """Learns one target from the examples that have its truth, in folds of its own."""

    def __init__(
        self, dataset: Dataset, target: Target, recipe: Recipe, rng: np.random.Generator
    ) -> None:
        """Raises InputError unless every sensor alone can be calibrated."""
        self._examples = np.flatnonzero(dataset.has_truth(target))
        if not len(self._examples):
            raise InputError(
                f"No drive has the truth of {target.name} at a tick with a sensor present. Add "
                "drives that have it, or take the target out of the rig."
            )
        own = dataset.select(self._examples)
        self._dataset = own = dataclasses.replace(
            own, rig=rig_of_target(own.rig, target), truth={target.name: own.truth[target.name]}
        )
        self._objective = objective = kind_of(own.rig).objective(own, recipe)
        self._folds = deal_folds(own, objective.strata, rng)
        judged = self._folds != NO_FOLD
        objective.check_folds(judged)
        for index, name in enumerate(own.rig.sensor_names):
            if own.present[judged, index].sum() < MIN_WINDOWS:
                raise InputError(
                    f"Too few groups have {name} to judge the model on one that it never saw: it "
                    f"must be present in two, for {MIN_WINDOWS} labelled windows"
                    f"{of_target(target)} or more."
                )
        self.subsets = _subsets_to_fit(own.select(judged), target)

    def train(
        self,
        statistics: Sequence[Statistics],
        subsets: Sequence[int],
        device: torch.device,
        rng: np.random.Generator,
    ) -> Trained:
        dataset = self._dataset
        objective = self._objective
        fronts = fronts_of(dataset.rig, statistics)
        for sensor, front in enumerate(fronts):
            objective.fit_front(front, sensor)
        sensors = list(range(len(fronts)))
        fused = _CrossFit(objective, dataset, sensors, fronts, self._folds)
        wanted = sensors if objective.recipe.uses("baselines") and len(sensors) > 1 else []
        singles = [
            _CrossFit(objective, dataset.of_sensor(sensor), [sensor], fronts, self._folds)
            for sensor in wanted
        ]
        jobs = [job for model in (fused, *singles) for job in model.jobs.values()]
        modules = nn.ModuleList([*fronts, *(job.learner for job in jobs)]).to(device)
        with ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            run_sgd(jobs, fronts, objective, rng, pool)
        modules.cpu().eval()
        examples, outputs = fused.weigh_votes(subsets, rng)
        baselines = self._baselines(singles, rng) if singles else None
        return Trained(fused.model, baselines, self._examples[examples], outputs)

    def _baselines(self, singles: Sequence["_CrossFit"], rng: np.random.Generator) -> Baselines:
        target = self._objective.target
        coverage = self._objective.recipe.coverage
        baselines = kind_of(self._dataset.rig).baselines([single.model for single in singles])
        alone = [1]
        for index, single in enumerate(singles):
            examples, outputs = single.weigh_votes(alone, rng)
            dataset = single.dataset.select(examples)
            held_out = HeldOut(dataset, alone, {target.output: outputs})
            calibration = fit_calibration(dataset, alone, held_out.outputs_of, coverage)
            baselines.calibrate(index, calibration.fits_of(target).subsets[0])
        return baselines


def _subsets_to_fit(judged: Dataset, target: Target) -> list[int]:
    subsets = []
    for subset in key_subsets(len(judged.windows)):
        if len(judged.with_subset(subset)) >= MIN_WINDOWS:
            subsets.append(subset)
        else:
            log.warning(
                "Too few drives have %s together, so that subset borrows a cautious confidence%s.",
                text_of(names_of(subset, judged.rig.sensor_names)),
                of_target(target),
            )
    return subsets


class _CrossFit:
    """A model that learns from every group, and for each fold a twin that learns without it."""

    def __init__(
        self,
        objective: Objective,
        dataset: Dataset,
        sensors: list[int],
        fronts: Sequence[nn.Module],
        folds: Ints,
    ) -> None:
        fronts = [fronts[sensor] for sensor in sensors]
        design = objective.recipe.design
        self._objective = objective
        self.dataset = dataset
        self.model = FusionModel(dataset.rig, design, fronts)
        usable = dataset.present.any(axis=1)
        self._folds = np.where(usable, folds, NO_FOLD)
        self.jobs = {NO_FOLD: TrainingJob(self.model.learner, sensors, usable)}
        for fold in np.setdiff1d(self._folds, NO_FOLD).tolist():
            twin = kind_of(dataset.rig).learner(fronts, design)
            self.jobs[fold] = TrainingJob(twin, sensors, usable & (folds != fold))
        learners = {fold: job.learner for fold, job in self.jobs.items()}
        objective.prepare(self.model, learners, dataset, self._folds)

    def weigh_votes(self, subsets: Sequence[int], rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Fit the votes' weights on held-out examples. Return those, and the outputs for them."""
        objective = self._objective
        examples = windows_to_fit(self.dataset, subsets, self._folds != NO_FOLD)
        dataset = self.dataset.select(examples)
        twins = {fold: job.learner for fold, job in self.jobs.items() if fold != NO_FOLD}
        votes = held_out_votes(self.model.fronts, twins, dataset, self._folds[examples], subsets)
        trust = self.model.trust
        if trust and objective.recipe.uses("votes"):
            fit_vote_weights(trust, votes, dataset, objective.truth[examples], objective, rng)
        return examples, votes.outputs(trust)
