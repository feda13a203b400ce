"""Gradient descent for many learners at once.

They share each batch, so its windows are augmented and described only once.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from tqdm import trange

from limphome.export.parts.augment import Spoiler
from limphome.export.parts.dropout import SubsetSampler
from limphome.export.reference.kinds.base import Batch, Learner, Objective
from limphome.runtime.common.types import Bools, Ints

BATCH = 128
EPOCHS = 8
WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class TrainingJob:
    learner: Learner
    sensors: list[int]  # that it reads
    examples: Bools  # that it may learn from


def run_sgd(
    jobs: Sequence[TrainingJob],
    fronts: Sequence[nn.Module],
    objective: Objective,
    rng: np.random.Generator,
    pool: Executor,
) -> None:
    """No two jobs share a weight, so the order in which the `pool` takes them changes nothing."""
    dataset = objective.dataset
    recipe = objective.recipe
    steps = int(np.clip(math.ceil(EPOCHS * len(dataset) / BATCH), *objective.step_range))
    parameters = [parameter for job in jobs for parameter in job.learner.parameters()]
    device = parameters[0].device
    on_device = partial(torch.tensor, device=device)
    groups = objective.parameter_groups(parameters)
    rates = [group["lr"] for group in groups]
    optimiser = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rates, total_steps=steps)
    sampler = SubsetSampler(dataset.rig, recipe.drop_rate, recipe.subset_weights)
    spoiler = Spoiler(dataset)
    shares = objective.weights / objective.weights.sum()
    drawn = rng.choice(len(dataset), (steps, BATCH), p=shares)
    for step in trange(steps, desc="Training", unit="step", disable=None, leave=False):
        examples = drawn[step]
        windows = dataset.take(examples)
        if objective.augments and recipe.uses("noise"):
            windows = spoiler.spoil(windows, rng)
        present = dataset.present[examples]
        batch = Batch(
            [front(on_device(window)) for front, window in zip(fronts, windows, strict=True)],
            on_device(present).float(),
            on_device(sampler.draw(present, rng)).float(),
            objective.truth[torch.tensor(examples)].to(device),
        )
        optimiser.zero_grad()
        list(pool.map(partial(_learn, objective, examples, batch), jobs))
        optimiser.step()
        schedule.step()


def _learn(objective: Objective, examples: Ints, batch: Batch, job: TrainingJob) -> None:
    rows = torch.tensor(np.flatnonzero(job.examples[examples]), device=batch.truth.device)
    if len(rows):
        views = [
            (batch.views[sensor][0][rows], batch.views[sensor][1][rows]) for sensor in job.sensors
        ]
        present = batch.present[rows][:, job.sensors]
        kept = batch.kept[rows] if len(job.sensors) > 1 else present
        own = Batch(views, present, kept, batch.truth[rows])
        torch.autograd.backward(objective.loss(job.learner, own))
