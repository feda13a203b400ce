"""Training for a class."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from limphome.calibration.fit import of_target
from limphome.export.parts.augment import distillation_loss
from limphome.export.reference.features import Statistics
from limphome.export.reference.folds import too_few_groups
from limphome.export.reference.kinds.base import Batch, Kind, Objective, balanced
from limphome.export.reference.kinds.class_layers import ClassBaselines, ClassLearner, ClassWeights
from limphome.export.reference.recipe import Design, Recipe
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.errors import InputError
from limphome.runtime.offline.dataset import Dataset

log = logging.getLogger(__name__)

LABEL_SMOOTHING = 0.1
DISTILLATION_WEIGHT = 0.5


class ClassObjective(Objective):
    step_range = (150, 500)
    learning_rate = 3e-3
    augments = True
    pull = 0.02

    def __init__(self, dataset: Dataset, recipe: Recipe) -> None:
        super().__init__(dataset, recipe)
        labels = dataset.labels
        classes = len(dataset.rig.classes)
        if len(np.unique(labels)) < 2:
            raise InputError(
                f"The drives hold one class only{of_target(self.target)}. Training needs at least "
                "two."
            )
        self._class_weights = balanced(labels, classes)
        self.truth = torch.tensor(labels)
        self.weights = self._class_weights[labels]
        self.strata = labels[:, None] == np.arange(classes)

    def check_folds(self, judged: Bools) -> None:
        judged_classes = self.strata[judged].any(axis=0)
        if np.count_nonzero(judged_classes) < 2:
            need = f"at least two classes{of_target(self.target)} must each occur in two groups"
            raise too_few_groups(self.dataset, need)
        for index, name in enumerate(self.dataset.rig.classes):
            words = name + of_target(self.target)
            if not self.strata[:, index].any():
                log.warning("No drive has the class %s, so the model cannot learn it.", words)
            elif not judged_classes[index]:
                log.warning(
                    "No group with the class %s can be spared, so confidence is fitted without it.",
                    words,
                )

    def prepare(
        self, model: Any, learners: Mapping[int, ClassLearner], dataset: Dataset, folds: Ints
    ) -> None:
        if model.trust:
            lost = -np.log(self._class_weights)
            model.trust.prior.copy_(torch.tensor(lost - lost.mean()))

    def loss(self, learner: ClassLearner, batch: Batch) -> Tensor:
        labels = batch.truth
        smoothing = LABEL_SMOOTHING if self.recipe.uses("smoothing") else 0.0
        tokens, own = learner.encode(batch.views)
        joint = learner.joint_vote(tokens, batch.kept)
        loss = cross_entropy(joint, labels, label_smoothing=smoothing)
        if self.recipe.uses("votes"):
            targets = labels[:, None, None].expand(own.shape[:3])
            losses = cross_entropy(
                own.permute(0, 3, 1, 2), targets, reduction="none", label_smoothing=smoothing
            )
            loss = loss + (losses.sum(dim=2) * batch.present).sum(dim=1).mean()
        if self.recipe.uses("distillation") and len(batch.views) > 1:
            with torch.no_grad():
                teacher = learner.joint_vote(tokens, batch.present)
            loss = loss + DISTILLATION_WEIGHT * distillation_loss(joint, teacher)
        return loss

    def vote_loss(
        self, trust: ClassWeights, votes: Sequence[Tensor], truth: Tensor, subsets: Tensor
    ) -> Tensor:
        return cross_entropy(trust(*votes), truth)


class ClassKind(Kind):
    objective = ClassObjective

    def front(self, statistics: Statistics) -> Statistics:
        return statistics

    def learner(self, fronts: Sequence[Statistics], design: Design) -> ClassLearner:
        return ClassLearner(fronts, len(self.rig.classes), design)

    def trust(self, design: Design) -> ClassWeights | None:
        return ClassWeights(len(self.rig.sensors), len(self.rig.classes)) if design.votes else None

    def baselines(self, models: Sequence[nn.Module]) -> ClassBaselines:
        return ClassBaselines(models, len(self.rig.classes))
