"""Deciding how much each vote counts, from how the voters did on groups that they never saw.

On its own training drives every sensor looks helpful, even one that only tells which drive it is.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from limphome.export.reference.kinds.base import Learner, Objective
from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.subsets import mask_of

BATCH = 256
FITTED_VOTES = 400_000  # about this many are enough to fit the weights
ITERATIONS = 60


@dataclass(frozen=True)
class Votes:
    own: Tensor  # [examples, sensors, 2, ...]
    joint: Tensor  # [subsets, examples, ...]
    masks: Tensor  # [subsets, sensors]

    def outputs(self, trust: nn.Module | None) -> Floats:
        """Return [subsets, examples, ...]."""
        with torch.no_grad():
            pairs = zip(self.joint, self.masks, strict=True)
            votes = [
                trust(self.own, joint, mask[None]) if trust else joint for joint, mask in pairs
            ]
            return torch.stack(votes).numpy()


def held_out_votes(
    fronts: Iterable[nn.Module],
    learners: Mapping[int, Learner],
    dataset: Dataset,
    folds: Ints,
    subsets: Sequence[int],
) -> Votes:
    """Have each example judged by the learner that never saw its fold."""
    masks = torch.tensor(mask_of(np.array(subsets), len(dataset.windows)), dtype=torch.float32)
    batches = []
    own_votes = []
    joint_votes = []
    with torch.no_grad():
        for fold, learner in learners.items():
            examples = np.flatnonzero(folds == fold)
            for start in range(0, len(examples), BATCH):
                batch = examples[start : start + BATCH]
                windows = zip(fronts, dataset.take(batch), strict=True)
                views = [front(torch.tensor(window)) for front, window in windows]
                tokens, own = learner.encode(views)
                joint = [learner.joint_vote(tokens, mask.expand(len(batch), -1)) for mask in masks]
                batches.append(batch)
                own_votes.append(own)
                joint_votes.append(torch.stack(joint))
    order = torch.tensor(np.concatenate(batches).argsort())
    return Votes(torch.cat(own_votes)[order], torch.cat(joint_votes, dim=1)[:, order], masks)


def fit_vote_weights(
    trust: nn.Module,
    votes: Votes,
    dataset: Dataset,
    truth: Tensor,
    objective: Objective,
    rng: np.random.Generator,
) -> None:
    """Find the weights with the least loss, with every subset counting alike."""
    masks = votes.masks.numpy() > 0
    per_subset = max(1, FITTED_VOTES // (len(masks) * (2 * masks.shape[1] + 2)))
    drawn = [
        rng.permutation(np.flatnonzero(dataset.present[:, mask].all(axis=1)))[:per_subset]
        for mask in masks
    ]
    subsets = torch.tensor(np.arange(len(masks)).repeat(list(map(len, drawn))))
    examples = torch.tensor(np.concatenate(drawn))
    arguments = votes.own[examples], votes.joint[subsets, examples], votes.masks[subsets]
    truth = truth[examples]
    pull = objective.pull / len(dataset.groups_used())
    optimiser = torch.optim.LBFGS(
        trust.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        trust.zero_grad()
        size = nn.utils.parameters_to_vector(trust.parameters()).square().sum() / masks.shape[1]
        found: Tensor = objective.vote_loss(trust, arguments, truth, subsets) + pull * size
        torch.autograd.backward(found)
        return found.detach()

    optimiser.step(loss)  # type: ignore[no-untyped-call]
