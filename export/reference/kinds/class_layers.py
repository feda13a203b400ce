"""The layers that answer a class. Every vote is a logit for each class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from limphome.export.parts.fusion import FUSIONS
from limphome.export.reference.features import Statistics
from limphome.export.reference.kinds.base import Baselines, Learner
from limphome.export.reference.recipe import Design
from limphome.runtime.inference.kinds.classes import SubsetFit

STATISTICS_WIDTH = 64
SHAPE_WIDTH = 16
KERNEL = 5
MAX_STRIDE = 3
MIN_ROWS_AFTER_STRIDE = 16
HIDDEN = 96


class _Shapes(nn.Sequential):
    """Convolutions, for what statistics cannot see: the order of events, and which signal leads."""

    def __init__(self, signals: int, rows: int) -> None:
        layers: list[nn.Module] = []
        for width in (signals, SHAPE_WIDTH):
            stride = min(MAX_STRIDE, max(1, rows // MIN_ROWS_AFTER_STRIDE))
            layers += [nn.Conv1d(width, SHAPE_WIDTH, KERNEL, stride, KERNEL // 2), nn.ReLU()]
            rows //= stride
        super().__init__(*layers)


class Encoder(nn.Module):
    """Returns a sensor's token, and its two votes: from its statistics, and from its shape."""

    def __init__(self, front: Statistics, classes: int, design: Design) -> None:
        super().__init__()
        self.statistics = nn.Sequential(nn.Linear(front.width, STATISTICS_WIDTH), nn.ReLU())
        self.shapes = (
            _Shapes(len(front.centre), front.shape_rows)
            if design.shapes and front.shape_rows
            else None
        )
        self.voters = nn.ModuleList(
            nn.Linear(width, classes) for width in (STATISTICS_WIDTH, SHAPE_WIDTH)
        )

    def forward(self, statistics: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        first = self.statistics(statistics)
        second = 4 * self.shapes(shape).mean(dim=2) if self.shapes else first[:, :SHAPE_WIDTH]
        votes = [voter(part) for voter, part in zip(self.voters, (first, second), strict=True)]
        return torch.cat([first, second], dim=1), torch.stack(votes, dim=1)


class ClassLearner(Learner):
    def __init__(self, fronts: Sequence[Statistics], classes: int, design: Design) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(Encoder(front, classes, design) for front in fronts)
        self.fusion = fusion = FUSIONS[design.absence](len(fronts), STATISTICS_WIDTH + SHAPE_WIDTH)
        self.head = nn.Sequential(
            nn.Linear(fusion.out_features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes)
        )

    def joint_vote(self, tokens: Tensor, present: Tensor) -> Tensor:
        vote: Tensor = self.head(self.fusion(tokens, present))
        return vote


class ClassWeights(nn.Module):
    """Adds up the votes, with weights that depend on which sensors are present."""

    prior: Tensor

    def __init__(self, sensors: int, classes: int) -> None:
        super().__init__()
        self.weights = nn.Linear(sensors, 2 * sensors + 2)
        nn.init.zeros_(self.weights.weight)
        nn.init.zeros_(self.weights.bias)
        # What balancing the classes took out of the votes.
        self.register_buffer("prior", torch.zeros(classes))

    def forward(self, own: Tensor, joint: Tensor, present: Tensor) -> Tensor:
        weights = nn.functional.softplus(self.weights(present))
        heard = torch.where(present[:, :, None, None] > 0.5, own, 0).flatten(1, 2)
        return (
            (weights[:, 2:, None] * heard).sum(dim=1)
            + weights[:, :1] * joint
            + weights[:, 1:2] * self.prior
        )


class ClassBaselines(Baselines):
    temperatures: Tensor
    biases: Tensor

    def __init__(self, models: Sequence[nn.Module], classes: int) -> None:
        super().__init__(models)
        self.register_buffer("temperatures", torch.ones(len(models), 1))
        self.register_buffer("biases", torch.zeros(len(models), classes))

    def calibrate(self, index: int, fit: SubsetFit) -> None:
        self.temperatures[index] = math.inf if fit.knows_nothing else fit.temperature
        if fit.knows_nothing:
            self.biases[index] = torch.tensor(fit.shares).log()
        elif not fit.plain:
            self.biases[index] = torch.tensor(fit.biases)

    def calibrated(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperatures + self.biases
