"""Each subset's regression on its sensors' trends, and on a few products of two signals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from limphome.export.reference.folds import NO_FOLD
from limphome.export.reference.ridge import INTERACTIONS, Ridge, moments_of, with_interactions
from limphome.runtime.common.types import Ints

MAX_FACTORS = 16  # with more signals, there are too many pairs to search
# A regression is held as linear forms: one that is added, and two to multiply for each product.
FORMS = 1 + 2 * INTERACTIONS


@dataclass(frozen=True)
class Regression:
    ridge: Ridge
    pairs: Tensor  # [products, 2, trends], the factors of each product

    def forms(self, fold: int) -> tuple[Tensor, Tensor]:
        """Return the forms, [FORMS, trends], and the intercept, as fitted without this fold."""
        # A fold with no example of the subset takes nothing from the fit on all folds.
        solution = self.ridge.solutions.get(fold, self.ridge.solutions[NO_FOLD])
        count, _, width = self.pairs.shape
        forms = torch.zeros(FORMS, width)
        forms[0] = solution[:width]
        forms[1 : 1 + count] = self.pairs[:, 0] * solution[width:-1, None]
        forms[1 + INTERACTIONS :][:count] = self.pairs[:, 1]
        return forms, solution[-1]


def evaluated(forms: Tensor) -> Tensor:
    """Return a regression's value, [batch, 1], from those of its forms."""
    added, left, right = torch.split(forms, [1, INTERACTIONS, INTERACTIONS], dim=1)
    return added + (left * right).sum(dim=1, keepdim=True)


def fit_regression(
    trends: Tensor, factors: Sequence[Tensor], truth: Tensor, weights: Tensor, folds: Ints
) -> Regression:
    """`factors` are those of each sensor's front end, or none for a regression with no products."""
    levels = torch.zeros(0, trends.shape[1])
    if 0 < sum(map(len, factors)) <= MAX_FACTORS:
        levels = torch.block_diag(*factors)  # type: ignore[no-untyped-call]
    pairs = torch.triu_indices(len(levels), len(levels)).T
    features = torch.cat([trends, (trends @ levels.T)[:, pairs].prod(dim=2)], dim=1)
    moments = {}
    for fold in np.unique(folds).tolist():
        rows = torch.tensor(folds == fold)
        moments[fold] = moments_of(features[rows], truth[rows], weights[rows])
    ridge, chosen = with_interactions(moments, len(pairs))
    return Regression(ridge, levels[pairs[chosen]])
