"""Gradient descent for many learners at once.

They share each batch, which is cut, spoilt and described only once.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import trange

from limphome.export.parts.augment import Spoiler, distillation_loss
from limphome.export.parts.dropout import SubsetSampler
from limphome.export.reference.features import Statistics
from limphome.export.reference.model import Features, Learner
from limphome.export.reference.recipe import Recipe
from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.offline.dataset import Dataset

BATCH = 128
EPOCHS = 8
STEP_RANGE = (150, 500)
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.1
DISTILLATION_WEIGHT = 0.5
BALANCE = 0.5  # a class is drawn in proportion to its size to the power of 1 less this


@dataclass(frozen=True)
class TrainingJob:
    learner: Learner
    sensors: list[int]  # that it reads
    examples: Bools  # that it may learn from


def class_weights(dataset: Dataset) -> Doubles:
    """Return how much more often than by chance an example of each class is drawn."""
    weights: Doubles = (
        np.bincount(dataset.labels, minlength=len(dataset.rig.classes)).clip(1) ** -BALANCE
    )
    return weights


def run_sgd(
    jobs: Sequence[TrainingJob],
    fronts: Sequence[Statistics],
    dataset: Dataset,
    recipe: Recipe,
    rng: np.random.Generator,
    pool: Executor,
) -> None:
    """No two pupils share a weight, so the order in which the `pool` takes them changes nothing."""
    steps = int(np.clip(math.ceil(EPOCHS * len(dataset) / BATCH), *STEP_RANGE))
    parameters = [parameter for job in jobs for parameter in job.learner.parameters()]
    device = parameters[0].device
    optimiser = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=steps)
    sampler = SubsetSampler(dataset.rig, recipe.drop_rate, recipe.subset_weights)
    spoiler = Spoiler(dataset)
    weights = class_weights(dataset)[dataset.labels]
    batches = rng.choice(len(dataset), (steps, BATCH), p=weights / weights.sum())
    for step in trange(steps, desc="Training", unit="step", disable=None, leave=False):
        batch = batches[step]
        windows = (
            spoiler.spoil(dataset.take(batch), rng) if recipe.uses("noise") else dataset.take(batch)
        )
        views = [
            front(torch.tensor(window, device=device))
            for front, window in zip(fronts, windows, strict=True)
        ]
        present = dataset.present[batch]
        masks = torch.tensor(
            np.stack([present, sampler.draw(present, rng)]), dtype=torch.float32, device=device
        )
        labels = torch.tensor(dataset.labels[batch], device=device)
        optimiser.zero_grad()
        learn = partial(_learn, batch=batch, views=views, masks=masks, labels=labels, recipe=recipe)
        list(pool.map(learn, jobs))
        optimiser.step()
        schedule.step()


def _learn(
    job: TrainingJob, batch: Ints, views: Features, masks: Tensor, labels: Tensor, recipe: Recipe
) -> None:
    rows = torch.tensor(np.flatnonzero(job.examples[batch]), device=labels.device)
    if len(rows):
        own = [(views[sensor][0][rows], views[sensor][1][rows]) for sensor in job.sensors]
        torch.autograd.backward(
            _loss(job.learner, own, masks[:, rows][:, :, job.sensors], labels[rows], recipe)
        )


def _loss(
    learner: Learner, views: Features, masks: Tensor, labels: Tensor, recipe: Recipe
) -> Tensor:
    present, kept = masks
    smoothing = LABEL_SMOOTHING if recipe.uses("smoothing") else 0.0
    tokens, own = learner.encode(views)
    alone = len(views) == 1
    joint = learner.joint_vote(tokens, present if alone else kept)
    loss = cross_entropy(joint, labels, label_smoothing=smoothing)
    if recipe.uses("votes"):
        targets = labels[:, None, None].expand(own.shape[:3])
        losses = cross_entropy(
            own.permute(0, 3, 1, 2), targets, reduction="none", label_smoothing=smoothing
        )
        loss = loss + (losses.sum(dim=2) * present).sum(dim=1).mean()
    if recipe.uses("distillation") and not alone:
        with torch.no_grad():
            teacher = learner.joint_vote(tokens, present)
        loss = loss + DISTILLATION_WEIGHT * distillation_loss(joint, teacher)
    return loss
