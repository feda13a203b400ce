"""The layers that answer a number. Every vote is a value, in deviations from the truth's centre."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from limphome.export.parts.fusion import FUSIONS
from limphome.export.reference.kinds.base import Baselines, Learner
from limphome.export.reference.recipe import Design
from limphome.export.reference.regressions import FORMS, evaluated
from limphome.export.reference.trends import Trends
from limphome.runtime.inference.kinds.numbers import NumberFit
from limphome.runtime.subsets import key_subsets, mask_of

PRODUCTS = 16
HIDDEN = 64
PROJECTED = 2 * PRODUCTS + HIDDEN  # the products' factors, and a network's first layer
SCORE_HIDDEN = 16
LEAST_SHARE = 1e-6
LOG_SCALE_RANGE = (-10.0, 4.0)
# A joint vote holds the values of these voters: linear, products, trends and statistics.
JOINT_VOTERS = 4


def _silent_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a layer that starts by giving zeros."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """Returns a sensor's token, and its two votes: a linear one, and one from its statistics."""

    # Its part in the forms of each key subset's regression, and last its own regression.
    coefficients: Tensor
    intercepts: Tensor

    def __init__(self, front: Trends, subsets: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(subsets * FORMS + 1, front.width))
        self.register_buffer("intercepts", torch.zeros(subsets * FORMS + 1))
        self.projection = nn.Linear(front.width, PROJECTED)
        self.statistics = nn.Linear(front.statistics_width + front.width, HIDDEN)
        self.voter = _silent_linear(HIDDEN, 1)

    def forward(self, statistics: Tensor, trends: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.statistics(torch.cat([statistics, trends], dim=1)).relu()
        linear = nn.functional.linear(trends, self.coefficients, self.intercepts)
        terms, own = torch.split(linear, len(self.intercepts) - 1, dim=1)
        votes = torch.cat([own, self.voter(hidden)], dim=1)
        return torch.cat([terms, self.projection(trends), hidden], dim=1), votes


class NumberLearner(Learner):
    masks: Tensor  # [sensors, key subsets]
    # Of each key subset's ridge regression, or 0 if it has none. Of those whose sensors are all
    # present, the one with the highest votes.
    ranks: Tensor

    def __init__(self, fronts: Sequence[Trends], design: Design) -> None:
        super().__init__()
        sensors = len(fronts)
        self.subsets = subsets = list(key_subsets(sensors))
        masks = torch.tensor(mask_of(np.array(subsets), sensors).T, dtype=torch.float32)
        self.register_buffer("masks", masks.contiguous(), persistent=False)
        self.register_buffer("ranks", torch.zeros(len(subsets)))
        self.encoders = nn.ModuleList(Encoder(front, len(subsets)) for front in fronts)
        self.feedback = nn.Linear(1, PROJECTED, bias=False)
        self.product_gains = _silent_linear(sensors, PRODUCTS)
        self.trend_head = nn.Sequential(
            nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), _silent_linear(HIDDEN, 1)
        )
        self.fusion = fusion = FUSIONS[design.absence](sensors, HIDDEN)
        self.head = nn.Sequential(
            nn.Linear(fusion.out_features, HIDDEN), nn.ReLU(), _silent_linear(HIDDEN, 2)
        )

    def set_regression(self, subset: int, rank: int, forms: Tensor, intercept: Tensor) -> None:
        place = self.subsets.index(subset)
        self.ranks[place] = rank
        members = np.flatnonzero(mask_of(subset, len(self.encoders))).tolist()
        encoders = [cast(Encoder, self.encoders[index]) for index in members]
        parts = torch.split(forms, [encoder.projection.in_features for encoder in encoders], dim=1)
        for encoder, coefficients in zip(encoders, parts, strict=True):
            encoder.coefficients[place * FORMS :][:FORMS] = coefficients
        encoders[0].intercepts[place * FORMS] = intercept

    def set_own_regression(self, sensor: int, forms: Tensor, intercept: Tensor) -> None:
        encoder = cast(Encoder, self.encoders[sensor])
        encoder.coefficients[-1] = forms[0]
        encoder.intercepts[-1] = intercept

    def joint_vote(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Return the joint voters' values, and then the log scale of the last one's error."""
        forms = len(self.subsets) * FORMS
        summed, hidden = torch.split(tokens, [forms + PROJECTED, HIDDEN], dim=2)
        summed = torch.where(present[:, :, None] > 0.5, summed, 0).sum(dim=1)
        terms, projected = torch.split(summed, [forms, PROJECTED], dim=1)
        by_subset = torch.unflatten(terms.detach(), 1, (-1, FORMS))
        linear = evaluated((by_subset * self._chosen(present)[:, :, None]).sum(dim=1))
        # The linear vote may be a faint difference of signals, which descent would not find.
        projected = projected + self.feedback(linear)
        left, right, first_layer = torch.split(projected, [PRODUCTS, PRODUCTS, HIDDEN], dim=1)
        products = (left * right * self.product_gains(present)).mean(dim=1, keepdim=True)
        votes = [linear, linear + products, linear + self.trend_head(first_layer)]
        return torch.cat([*votes, self.head(self.fusion(hidden, present))], dim=1)

    def _chosen(self, present: Tensor) -> Tensor:
        missing = (1 - present) @ self.masks
        ranks = torch.where(missing < 0.5, self.ranks, 0)
        return (ranks >= ranks.amax(dim=1, keepdim=True).clamp(min=1)).float()


def split_joint(joint: Tensor) -> tuple[Tensor, Tensor]:
    """Return the joint voters' values, and the log scale."""
    values, log_scale = torch.split(joint, [JOINT_VOTERS, 1], dim=1)
    return values, log_scale.clamp(*LOG_SCALE_RANGE)


class NumberWeights(nn.Module):
    """Averages the votes, with weights that depend on which sensors are present.

    Returns the value in the target's unit, and the log of its scale.
    """

    gains: Tensor
    offsets: Tensor

    def __init__(self, sensors: int, design: Design) -> None:
        super().__init__()
        # The last voter always says the truth's centre, for subsets that know little.
        voters = JOINT_VOTERS + 2 * sensors + 1
        scores = nn.Sequential(
            nn.Linear(sensors + 1, SCORE_HIDDEN), nn.Tanh(), _silent_linear(SCORE_HIDDEN, voters)
        )
        self.scores = scores if design.votes else None
        self.register_buffer("gains", torch.ones(2))
        self.register_buffer("offsets", torch.zeros(2))

    def set_unit(self, centre: float, deviation: float) -> None:
        self.gains[0] = deviation
        self.offsets.copy_(torch.tensor([centre, math.log(deviation)]))

    def forward(self, own: Tensor, joint: Tensor, present: Tensor) -> Tensor:
        values, log_scale = split_joint(joint)
        value = self.average(own, values, present)
        return torch.cat([value, log_scale], dim=1) * self.gains + self.offsets

    def average(self, own: Tensor, values: Tensor, present: Tensor) -> Tensor:
        if self.scores is None:
            return values.mean(dim=1, keepdim=True)
        # Dropout rarely leaves few of many sensors, so the joint voters may be poor there.
        fewness = 1 / present.sum(dim=1, keepdim=True).clamp(min=1)
        scores = self.scores(torch.cat([present, fewness], dim=1))
        heard = torch.stack([present, present], dim=2).flatten(1)
        # With a softmax, a weight that fell near zero early in the fit would stay there.
        shares = (1 + scores).square() + LEAST_SHARE
        shares = shares * nn.functional.pad(heard, (JOINT_VOTERS, 1), value=1)
        weights: Tensor = shares / shares.sum(dim=1, keepdim=True)
        votes = torch.cat([values, torch.where(heard > 0.5, own.flatten(1), 0)], dim=1)
        return (weights[:, :-1] * votes).sum(dim=1, keepdim=True)


class NumberBaselines(Baselines):
    gains: Tensor
    constants: Tensor

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__(models)
        self.register_buffer("gains", torch.ones(len(models), 2))
        self.register_buffer("constants", torch.zeros(len(models), 2))

    def calibrate(self, index: int, fit: NumberFit) -> None:
        if fit.constant is not None:
            self.gains[index, 0] = 0
            self.constants[index, 0] = fit.constant

    def calibrated(self, outputs: Tensor) -> Tensor:
        return outputs * self.gains + self.constants
