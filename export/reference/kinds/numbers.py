"""Training for a number."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from limphome.calibration.fit import windows_to_fit
from limphome.calibration.kinds.base import MIN_WINDOWS
from limphome.export.reference.features import CHUNK, Statistics
from limphome.export.reference.folds import NO_FOLD, too_few_groups
from limphome.export.reference.kinds.base import Batch, Kind, Objective, balanced
from limphome.export.reference.kinds.number_layers import (
    NumberBaselines,
    NumberLearner,
    NumberWeights,
    split_joint,
)
from limphome.export.reference.recipe import Design, Recipe
from limphome.export.reference.regressions import Regression, fit_regression
from limphome.export.reference.trends import Trends
from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.errors import InputError
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.subsets import mask_of

# The sensors share this many trends, which bounds the work of a ridge regression.
TRENDS = 512
MIN_TRENDS = 16  # of each sensor
WILD_SHARE = 0.005  # of the truth at each end, which does not count towards its deviation
HUBER_KNEE = 3.0  # in scales of the error
SCALE_WEIGHT = 0.3
# Adam moves every weight alike, so a layer with more inputs than this gets a lower rate.
FULL_RATE_INPUTS = 64
LEAST_VARIANCE = 1e-10  # keeps the log of an exact subset's error finite


def _centre_and_deviation(truth: Doubles) -> tuple[float, float]:
    tame = truth.clip(*np.quantile(truth, (WILD_SHARE, 1 - WILD_SHARE)))
    if tame.min() == tame.max():
        tame = truth
    return float(tame.mean()), float(tame.std())


def _huber(errors: Tensor, scales: Tensor) -> Tensor:
    """Its gradient is bounded, and alike in size for a precise subset and a poor one."""
    ratios = errors / scales
    zeros = torch.zeros_like(ratios)
    return scales * nn.functional.huber_loss(ratios, zeros, reduction="none", delta=HUBER_KNEE)


class NumberObjective(Objective):
    step_range = (200, 800)
    learning_rate = 1e-2
    augments = False  # a bias cannot be told from a change in value, so it only costs precision
    pull = 0.002

    def __init__(self, dataset: Dataset, recipe: Recipe) -> None:
        super().__init__(dataset, recipe)
        self._values = values = dataset.truth[self.target.name]
        if values.min() == values.max():
            raise InputError(
                f"The drives hold one value only of {self.target.name}. Training needs it to vary."
            )
        self._centre, self._deviation = _centre_and_deviation(values)
        self.truth = torch.tensor((values - self._centre) / self._deviation, dtype=torch.float32)
        self.weights = balanced(dataset.groups, len(dataset.group_names))[dataset.groups]
        self.strata = np.ones((len(dataset), 1), bool)

    def check_folds(self, judged: Bools) -> None:
        if len(np.unique(self._values[judged])) < 2:
            need = f"two groups must have the truth of {self.target.name}, and it must vary there"
            raise too_few_groups(self.dataset, need)

    def fit_front(self, front: Trends, sensor: int) -> None:
        front.fit(torch.tensor(self.dataset.sample(sensor)))

    def prepare(
        self, model: Any, learners: Mapping[int, NumberLearner], dataset: Dataset, folds: Ints
    ) -> None:
        model.trust.set_unit(self._centre, self._deviation)
        subsets = learners[NO_FOLD].subsets
        examples = windows_to_fit(dataset, subsets, dataset.present.any(axis=1))
        regress = self._regressor(model.fronts, dataset, examples, folds[examples])
        found = {subset: regression for subset in subsets if (regression := regress(subset, True))}
        ranked = sorted(found, key=lambda subset: (subset.bit_count(), -found[subset].ridge.error))
        singles = [regress(1 << sensor, False) for sensor in range(len(model.fronts))]
        for fold, learner in learners.items():
            for rank, subset in enumerate(ranked, start=1):
                learner.set_regression(subset, rank, *found[subset].forms(fold))
            for sensor, single in enumerate(singles):
                if single:
                    learner.set_own_regression(sensor, *single.forms(fold))

    def _regressor(
        self, fronts: Sequence[Trends], dataset: Dataset, examples: Ints, folds: Ints
    ) -> Callable[[int, bool], Regression | None]:
        """Return what fits a subset on these examples, with products or without."""
        chunks = np.split(examples, range(CHUNK, len(examples), CHUNK))
        trends = [
            torch.cat([front(torch.tensor(windows.take(chunk)))[1] for chunk in chunks])
            for front, windows in zip(fronts, dataset.windows, strict=True)
        ]
        truth = self.truth[examples]
        weights = torch.tensor(self.weights[examples])

        def regress(subset: int, products: bool) -> Regression | None:
            sensors = np.flatnonzero(mask_of(subset, len(fronts))).tolist()
            usable = dataset.present[examples][:, sensors].all(axis=1)
            # Within one fold, no penalty can be chosen.
            if usable.sum() < MIN_WINDOWS or len(np.unique(folds[usable])) < 2:
                return None
            rows = torch.tensor(usable)
            own = torch.cat([trends[sensor][rows] for sensor in sensors], dim=1)
            factors = [fronts[sensor].factors for sensor in sensors] if products else []
            return fit_regression(own, factors, truth[rows], weights[rows], folds[usable])

        return regress

    def parameter_groups(self, parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        by_rate = defaultdict(list)
        for parameter in parameters:
            inputs = parameter.shape[1] if parameter.ndim == 2 else 1
            by_rate[self.learning_rate * min(1, FULL_RATE_INPUTS / inputs)].append(parameter)
        return [{"params": members, "lr": rate} for rate, members in by_rate.items()]

    def loss(self, learner: NumberLearner, batch: Batch) -> Tensor:
        truth = batch.truth[:, None]
        tokens, own = learner.encode(batch.views)
        values, log_scale = split_joint(learner.joint_vote(tokens, batch.kept))
        errors = values - truth
        scale = log_scale.exp()
        # A likelihood with heavy tails, so that one wild error cannot upset the scale.
        scale_loss = log_scale + 2 * (errors[:, -1:].detach().abs() / scale).log1p()
        loss = _huber(errors, scale.detach()).sum(dim=1) + SCALE_WEIGHT * scale_loss[:, 0]
        if self.recipe.uses("votes"):
            own_errors = own[:, :, 1] - truth
            own_scales = own_errors.detach().abs().mean(dim=0) + LEAST_VARIANCE**0.5
            loss = loss + (_huber(own_errors, own_scales) * batch.present).sum(dim=1)
        return loss.mean()

    def vote_loss(
        self, trust: NumberWeights, votes: Sequence[Tensor], truth: Tensor, subsets: Tensor
    ) -> Tensor:
        """By the log of its mean squared error, a precise subset counts as a poor one does."""
        own, joint, present = votes
        errors = trust.average(own, split_joint(joint)[0], present)[:, 0] - truth
        counts = subsets.bincount()
        sums = torch.zeros(len(counts)).index_add(0, subsets, errors.square())
        return (sums / counts.clamp(min=1) + LEAST_VARIANCE).log().mean()


class NumberKind(Kind):
    objective = NumberObjective

    def front(self, statistics: Statistics) -> Trends:
        return Trends(statistics, max(MIN_TRENDS, TRENDS // len(self.rig.sensors)))

    def learner(self, fronts: Sequence[Trends], design: Design) -> NumberLearner:
        return NumberLearner(fronts, design)

    def trust(self, design: Design) -> NumberWeights:
        return NumberWeights(len(self.rig.sensors), design)

    def baselines(self, models: Sequence[nn.Module]) -> NumberBaselines:
        return NumberBaselines(models)
