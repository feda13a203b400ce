"""Fitting how a subset's logits become probabilities, at any scale of logits."""

import math
from dataclasses import dataclass

import numpy as np

from limphome.runtime.common.types import Doubles, Floats, Ints
from limphome.runtime.inference.kinds.classes import softmax

TEMPERATURE_REACH = 1e6  # a temperature is sought within this factor of the logits' usual spread
BISECTIONS = 32
NEWTON_STEPS = 50
HALVINGS = 30
SETTLED_LOSS = 1e-10

USUAL_QUANTILE = 0.9
WILD_SPREAD = 10  # times the usual one

# Knowledge is measured as the part of the cross-entropy of the classes' shares that the logits
# save.
EVIDENT_KNOWLEDGE = 0.05  # this much needs no further test
# A temperature serves alone if it gives this part of what it would with biases.
KEPT_KNOWLEDGE = 0.5
BLOCKS = 20
STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Scaling:
    """The fields of a `SubsetFit` that turn logits into probabilities."""

    temperature: float
    shares: list[float] | None = None
    biases: list[float] | None = None


def fit_scaling(logits: Floats, labels: Ints) -> Scaling:
    """Return a temperature alone if it serves.

    Otherwise add biases or, if the logits know nothing, ignore them.

    A temperature keeps the model's own answers, so it is preferred. But it cannot undo an offset in
    one class's logit, and the most that it can doubt is to make all classes equally likely.
    """
    shares = class_shares(labels, logits.shape[1])
    blind_loss = shares_loss(labels, logits.shape[1])
    temperature = fit_temperature(logits, labels)
    # Classes that these windows lack are left out here, or lacking them would count in favour of
    # the shares.
    seen, seen_labels = np.unique(labels, return_inverse=True)
    plain_gain = blind_loss - cross_entropy(
        softmax(_tamed(logits)[0][:, seen], temperature), seen_labels
    )
    if plain_gain >= KEPT_KNOWLEDGE * blind_loss:
        return Scaling(temperature)

    offsets = np.median(logits - logits.mean(axis=1, keepdims=True, dtype=np.float64), axis=0)
    centred, spread = _tamed(logits - offsets)
    centred /= spread
    slope, biases = _fit_slope_and_biases(centred, labels, shares)
    gain = blind_loss - cross_entropy(softmax(slope * centred + biases, 1), labels)
    moves = centred - centred.mean(axis=0)
    leans_to_truth = _clearly_positive(moves[np.arange(len(labels)), labels] - moves @ shares)
    if slope > 0 and (leans_to_truth or gain >= EVIDENT_KNOWLEDGE * blind_loss):
        if plain_gain >= KEPT_KNOWLEDGE * gain:
            return Scaling(temperature)
        temperature = spread / slope
        return Scaling(temperature, shares.tolist(), (biases - offsets / temperature).tolist())

    # Logits may name the right class although their size means nothing.
    if _clearly_positive(1.0 * (logits.argmax(axis=1) == labels) - (labels == shares.argmax())):
        return Scaling(temperature)
    return Scaling(1.0, shares.tolist())


def fit_temperature(logits: Floats, labels: Ints) -> float:
    """Return the temperature with the least cross-entropy."""
    centred, spread = _tamed(logits)
    target = np.vdot(_targets(labels, logits.shape[1]), centred)
    # The loss is convex in 1/T, and its slope is the expected logit less the target's.
    low = spread / TEMPERATURE_REACH
    high = spread * TEMPERATURE_REACH
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        if (softmax(centred, middle) * centred).sum() > target:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)


def class_shares(labels: Ints, classes: int) -> Doubles:
    """Return each class's share of the windows. None is quite zero."""
    shares: Doubles = _targets(labels, classes).mean(axis=0)
    return shares


def shares_loss(labels: Ints, classes: int) -> float:
    """Return the cross-entropy of answering every window with the classes' shares."""
    return float(-np.log(class_shares(labels, classes)[labels]).mean())


def cross_entropy(probs: Doubles, labels: Ints) -> float:
    return float(-np.log(probs[np.arange(len(labels)), labels].clip(1e-12)).mean())


def _targets(labels: Ints, classes: int) -> Doubles:
    """Return the probabilities to aim for, as [windows, classes].

    One window's worth of weight is spread over all classes, so that a set with no mistake in it
    does not drive the temperature to zero.
    """
    doubt = 1 / (len(labels) + 2)
    targets = np.full((len(labels), classes), doubt / classes)
    targets[np.arange(len(labels)), labels] += 1 - doubt
    return targets


def _tamed(logits: Floats | Doubles) -> tuple[Doubles, float]:
    """Return each window's logits less their mean, and their usual spread from lowest to highest.

    A window with a wild spread is scaled down, since one such mistake would outweigh all the other
    windows.
    """
    centred = logits - logits.mean(axis=1, keepdims=True, dtype=np.float64)
    spreads = np.ptp(centred, axis=1, keepdims=True)
    usual = float(np.quantile(spreads[spreads > 0], USUAL_QUANTILE)) if spreads.any() else 1.0
    limit = WILD_SPREAD * usual
    return centred * (limit / spreads.clip(limit)), usual


def _fit_slope_and_biases(logits: Doubles, labels: Ints, shares: Doubles) -> tuple[float, Doubles]:
    """Minimise the cross-entropy of `slope * logits + biases`, by Newton's method."""
    targets = _targets(labels, len(shares))

    def probs_of(parameters: Doubles) -> Doubles:
        return softmax(parameters[0] * logits + parameters[1:], 1)

    def loss_of(parameters: Doubles) -> float:
        return float(-(targets * np.log(probs_of(parameters).clip(1e-300))).sum() / len(labels))

    parameters = np.append(0.0, np.log(shares))
    loss = loss_of(parameters)
    for _ in range(NEWTON_STEPS):
        step = _newton_step(logits, probs_of(parameters), targets)
        for _ in range(HALVINGS):
            new_loss = loss_of(parameters - step)
            if new_loss <= loss:
                break
            step /= 2
        if loss - new_loss < SETTLED_LOSS:
            break
        parameters -= step
        loss = new_loss
    return float(parameters[0]), parameters[1:]


def _newton_step(logits: Doubles, probs: Doubles, targets: Doubles) -> Doubles:
    """Return what to take from the slope, and then from each bias."""
    errors = probs - targets
    gradient = np.append((errors * logits).sum(), errors.sum(axis=0))
    deviations = logits - (probs * logits).sum(axis=1, keepdims=True)
    hessian = np.empty((len(gradient), len(gradient)))
    hessian[0, 0] = (probs * deviations**2).sum()
    hessian[0, 1:] = hessian[1:, 0] = (probs * deviations).sum(axis=0)
    hessian[1:, 1:] = np.diag(probs.sum(axis=0)) - probs.T @ probs
    # The matrix is singular, since adding one number to every bias changes nothing.
    step: Doubles = np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]
    return step


def _clearly_positive(values: Doubles) -> bool:
    """Tell whether the mean is above zero by more than chance.

    Blocks are counted, as neighbours are alike.
    """
    means = np.array([block.mean() for block in np.array_split(values, min(BLOCKS, len(values)))])
    return bool(means.mean() > STANDARD_ERRORS * means.std(ddof=1) / math.sqrt(len(means)))
