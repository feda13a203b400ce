import numpy as np
import pytest
from sklearn.metrics import log_loss

from limphome.calibration.fit import fit_subset, fit_temperature
from limphome.calibration.metrics import Answers, scores_of, sums_of
from limphome.runtime.confidence import label_sets, softmax


def drawn(count, temperature, seed):
    """Logits that are too sure by a known temperature."""
    rng = np.random.default_rng(seed)
    honest = rng.normal(0, 1.5, (count, 5))
    return (honest * temperature).astype(np.float32), (honest + rng.gumbel(size=honest.shape)).argmax(axis=1)


@pytest.mark.parametrize("temperature", [0.3, 1, 6])
def test_the_temperature_is_the_planted_one_and_the_best_by_scikit_learns_loss(temperature):
    logits, labels = drawn(20_000, temperature, 0)
    found = fit_temperature(logits, labels)
    assert found == pytest.approx(temperature, rel=0.03)
    losses = [log_loss(labels, softmax(logits, found * factor)) for factor in (0.99, 1, 1.01)]
    assert losses[1] == min(losses)


def test_a_calibration_set_with_no_mistake_does_not_give_certainty():
    labels = np.arange(50) % 2
    logits = np.eye(2, dtype=np.float32)[labels]
    assert 0.97 < softmax(logits, fit_temperature(logits, labels)).max() < 0.995


@pytest.mark.parametrize("coverage", [0.9, 0.98])
def test_label_sets_reach_their_coverage_on_new_windows(coverage):
    fit = fit_subset(["a"], *drawn(5000, 3, 0), coverage)
    logits, labels = drawn(20_000, 3, 1)
    in_set = label_sets(softmax(logits, fit.temperature), fit.threshold)
    assert in_set[np.arange(len(labels)), labels].mean() == pytest.approx(coverage, abs=0.015)


def test_the_scores_of_a_case_worked_by_hand():
    # The first two share the top bin: 97.5% sure and 50% right. The third is 60% sure and right.
    # The last two have no answer and no label.
    probs = np.array([[1.0, 0.0], [0.95, 0.05], [0.4, 0.6], [np.nan, np.nan], [0.2, 0.8]])
    scores = scores_of(sums_of(Answers.of(probs, probs > 0.3), np.array([0, 1, 1, 0, -1]))[0])
    assert (scores.windows, scores.accuracy, scores.coverage, scores.label_set_size) == (3, 2 / 3, 2 / 3, 4 / 3)
    assert (scores.confidence, scores.ece) == pytest.approx((0.85, (2 * 0.475 + 0.4) / 3))
