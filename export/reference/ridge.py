"""Ridge regression in closed form, with the penalty that does best on folds that it never saw."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from limphome.export.reference.folds import NO_FOLD

PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-5, 1e-8)
INTERACTIONS = 2  # at most
LEAST_GAIN = 0.02  # the share of the held-out squared error that an interaction must save
JITTER = 1e-6


@dataclass(frozen=True)
class Ridge:
    # By the fold that was left out, or NO_FOLD: the coefficients, and last the intercept.
    solutions: dict[int, Tensor]
    error: float  # the mean squared one, on the folds that were left out


def moments_of(features: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sums of the products of the features, a one and the truth."""
    columns = torch.column_stack([features, torch.ones_like(truth), truth]).double()
    return columns.T @ (weights[:, None] * columns)


def fit_ridge(moments: Mapping[int, Tensor]) -> Ridge:
    """Fit on all folds, and without each. The `moments` are by fold."""
    total = torch.stack(list(moments.values())).sum(dim=0)
    held_out = {fold: own for fold, own in moments.items() if fold != NO_FOLD}
    solutions = {fold: _solve(total - own) for fold, own in held_out.items()}
    errors = torch.zeros(len(PENALTIES), dtype=torch.float64)
    for fold, own in held_out.items():
        residual = torch.nn.functional.pad(solutions[fold], (0, 1), value=-1)
        errors += (residual @ own * residual).sum(dim=1)
    solutions[NO_FOLD] = _solve(total)
    best = int(errors.argmin())
    chosen = {fold: by_penalty[best].float() for fold, by_penalty in solutions.items()}
    return Ridge(chosen, float(errors[best] / total[-2, -2]))


def with_interactions(moments: Mapping[int, Tensor], candidates: int) -> tuple[Ridge, list[int]]:
    """Fit with the few candidates that help on held-out folds, and say which those are.

    The candidates are the last features of the `moments`, and come last in the solutions.
    """
    total = torch.stack(list(moments.values())).sum(dim=0)
    base = len(total) - 2 - candidates
    best = fit_ridge(_with_features(moments, [*range(base)]))
    chosen: list[int] = []
    for _ in range(min(INTERACTIONS, candidates)):
        tried = [*chosen, _most_promising(total, [*range(base), *chosen])]
        ridge = fit_ridge(_with_features(moments, [*range(base), *tried]))
        if tried[-1] < base or ridge.error >= (1 - LEAST_GAIN) * best.error:
            break
        best = ridge
        chosen = tried
    return best, [feature - base for feature in chosen]


def _with_features(moments: Mapping[int, Tensor], features: list[int]) -> dict[int, Tensor]:
    kept = [*features, -2, -1]
    return {fold: own[kept][:, kept] for fold, own in moments.items()}


def _most_promising(moments: Tensor, used: list[int]) -> int:
    """Return the feature that explains most of what the `used` ones leave."""
    moments = moments / moments[-2, -2]
    known = [*used, -2]
    inner = moments[known][:, known] + JITTER * torch.eye(len(known))
    left = moments - moments[:, known] @ torch.linalg.solve(inner, moments[known])
    gains = left[-1].square() / (left.diagonal().abs() + JITTER)
    gains[used] = -1
    return int(gains[:-2].argmax())


def _solve(moments: Tensor) -> Tensor:
    """Return a solution for each penalty. With no examples, they are zeros."""
    moments = moments / moments[-2, -2].clamp(min=1e-6)
    means = moments[-2]
    covariance = moments - means[:, None] * means
    variances, directions = torch.linalg.eigh(covariance[:-2, :-2])
    penalties = torch.tensor(PENALTIES, dtype=torch.float64)[:, None]
    along = covariance[-1, :-2] @ directions / (variances.clamp(min=0) + penalties)
    coefficients = along @ directions.T
    return torch.column_stack([coefficients, means[-1] - coefficients @ means[:-2]])
