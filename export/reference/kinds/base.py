"""What the reference model and its training need of every kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from limphome.export.reference.features import Statistics
from limphome.export.reference.recipe import Design, Recipe
from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig

View = tuple[Tensor, Tensor]  # what a front end says of one sensor's windows


class Learner(nn.Module, ABC):
    """The voters: all that is learned from the truth of the training groups."""

    encoders: nn.ModuleList

    def encode(self, views: Sequence[View]) -> tuple[Tensor, Tensor]:
        """Return tokens [batch, sensors, width], and own votes [batch, sensors, 2, ...]."""
        tokens, votes = zip(
            *(encoder(*view) for encoder, view in zip(self.encoders, views, strict=True)),
            strict=True,
        )
        return torch.stack(tokens, dim=1), torch.stack(votes, dim=1)

    @abstractmethod
    def joint_vote(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Return what the voters that see all present sensors say."""


class Baselines(nn.Module, ABC):
    """A model for each sensor alone. Returns their calibrated outputs, as [batch, sensors, ...]."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, *windows: Tensor) -> Tensor:
        alone = torch.ones_like(windows[0].flatten(1)[:, :1])
        outputs = [model(window, alone) for model, window in zip(self.models, windows, strict=True)]
        return self.calibrated(torch.stack(outputs, dim=1))

    @abstractmethod
    def calibrate(self, index: int, fit: Any) -> None:
        """Make one model's outputs those of its fit's answers."""

    @abstractmethod
    def calibrated(self, outputs: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Batch:
    views: Sequence[View]
    present: Tensor
    kept: Tensor  # the present sensors that dropout has left
    truth: Tensor  # as `Objective.truth`


class Objective(ABC):
    """How one target is learned, from a dataset that has its truth in every example."""

    step_range: ClassVar[tuple[int, int]]
    learning_rate: ClassVar[float]
    augments: ClassVar[bool]  # whether the recipe's noise is of use
    pull: ClassVar[float]  # of the votes' weights towards equal ones, divided by the groups

    truth: Tensor  # of each example, as the losses take it
    weights: Doubles  # how often each example is drawn, in proportion
    strata: Bools  # [examples, strata], of which every fold is to have a like share

    def __init__(self, dataset: Dataset, recipe: Recipe) -> None:
        self.dataset = dataset
        self.recipe = recipe
        (self.target,) = dataset.rig.targets

    @abstractmethod
    def check_folds(self, judged: Bools) -> None:
        """Refuse, or warn, if these examples are too few to judge the model on."""

    def fit_front(self, front: Any, sensor: int) -> None:  # noqa: B027
        """Fit what a sensor's front end has beside its statistics."""

    @abstractmethod
    def prepare(
        self, model: Any, learners: Mapping[int, Any], dataset: Dataset, folds: Ints
    ) -> None:
        """Set what needs no gradient descent. Each of the `learners` must not see its fold.

        The `dataset` has the objective's examples, and the model's sensors.
        """

    def parameter_groups(self, parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        return [{"params": list(parameters), "lr": self.learning_rate}]

    @abstractmethod
    def loss(self, learner: Any, batch: Batch) -> Tensor: ...

    @abstractmethod
    def vote_loss(
        self, trust: Any, votes: Sequence[Tensor], truth: Tensor, subsets: Tensor
    ) -> Tensor:
        """Return how poor the weights of `trust` are, for votes from these numbered subsets."""


class Kind(ABC):
    """Makes the parts of a model for a rig with one target."""

    objective: ClassVar[type[Objective]]

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    @abstractmethod
    def front(self, statistics: Statistics) -> nn.Module:
        """Return a sensor's fixed front end. All targets share its `statistics`."""

    @abstractmethod
    def learner(self, fronts: Sequence[Any], design: Design) -> Learner: ...

    @abstractmethod
    def trust(self, design: Design) -> nn.Module | None:
        """Return what makes the output of the votes, or None if the joint vote is the output."""

    @abstractmethod
    def baselines(self, models: Sequence[nn.Module]) -> Baselines: ...


def balanced(members: Ints, count: int) -> Doubles:
    """Return how often to draw an example of each class or group: by the root of its rarity."""
    weights: Doubles = np.bincount(members, minlength=count).clip(1) ** -0.5
    return weights
