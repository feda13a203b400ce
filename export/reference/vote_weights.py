"""Deciding how much each vote counts, from how the voters did on groups that they never saw.

On its own training drives every sensor looks helpful, even one that only tells which drive it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from limphome.export.reference.model import FusionModel, Learner, VoteWeights
from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.subsets import mask_of

BATCH = 256
FITTED_VOTES = 400_000  # about this many are enough to fit the weights
ITERATIONS = 60
PULL = 0.02  # towards equal weights, divided by the number of groups


@dataclass(frozen=True)
class Votes:
    own: Tensor  # [examples, sensors, 2, classes]
    joint: Tensor  # [subsets, examples, classes]
    masks: Tensor  # [subsets, sensors]

    def logits(self, trust: VoteWeights | None) -> Floats:
        """Return [subsets, examples, classes]."""
        with torch.no_grad():
            pairs = zip(self.joint, self.masks, strict=True)
            votes = [
                trust(self.own, joint, mask[None]) if trust else joint for joint, mask in pairs
            ]
            return torch.stack(votes).numpy()


def held_out_votes(
    model: FusionModel,
    learners: Mapping[int, Learner],
    dataset: Dataset,
    folds: Ints,
    subsets: Sequence[int],
) -> Votes:
    """Have each example judged by the learner that never saw its fold."""
    sensors = len(dataset.windows)
    classes = len(dataset.rig.classes)
    masks = torch.tensor(mask_of(np.array(subsets), sensors), dtype=torch.float32)
    votes = Votes(
        torch.empty(len(folds), sensors, 2, classes),
        torch.empty(len(masks), len(folds), classes),
        masks,
    )
    with torch.no_grad():
        for fold, learner in learners.items():
            examples = np.flatnonzero(folds == fold)
            for start in range(0, len(examples), BATCH):
                batch = examples[start : start + BATCH]
                places = torch.tensor(batch)
                windows = zip(model.fronts, dataset.take(batch), strict=True)
                tokens, votes.own[places] = learner.encode(
                    [front(torch.tensor(window)) for front, window in windows]
                )
                for joint, mask in zip(votes.joint, masks, strict=True):
                    joint[places] = learner.joint_vote(tokens, mask.expand(len(batch), -1))
    return votes


def fit_vote_weights(
    trust: VoteWeights, votes: Votes, dataset: Dataset, rng: np.random.Generator
) -> None:
    """Find the weights with the least cross-entropy, with every subset counting alike."""
    masks = votes.masks.numpy() > 0
    per_subset = max(1, FITTED_VOTES // (len(masks) * (2 * masks.shape[1] + 2)))
    drawn = [
        rng.permutation(np.flatnonzero(dataset.present[:, mask].all(axis=1)))[:per_subset]
        for mask in masks
    ]
    subsets = torch.tensor(np.arange(len(masks)).repeat(list(map(len, drawn))))
    examples = torch.tensor(np.concatenate(drawn))
    arguments = votes.own[examples], votes.joint[subsets, examples], votes.masks[subsets]
    labels = torch.tensor(dataset.labels)[examples]
    pull = PULL / len(dataset.groups_used())
    optimiser = torch.optim.LBFGS(
        trust.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        trust.zero_grad()
        size = (
            torch.nn.utils.parameters_to_vector(trust.parameters()).square().sum() / masks.shape[1]
        )
        found: Tensor = torch.nn.functional.cross_entropy(trust(*arguments), labels) + pull * size
        torch.autograd.backward(found)
        return found.detach()

    optimiser.step(loss)  # type: ignore[no-untyped-call]
