import msgspec
import numpy as np
import pytest
from sklearn.metrics import log_loss

from limphome.calibration.kinds.classes import ClassFitter
from limphome.calibration.kinds.scaling import fit_temperature
from limphome.calibration.kinds.table import assessor_of
from limphome.calibration.metrics import Truth
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.inference.kinds.classes import ClassAnswerer, ClassFits, label_sets, softmax
from limphome.runtime.rig.targets import ClassTarget


def target_of(count):
    return ClassTarget(name="class", short=True, classes=tuple("abcde"[:count]))


def fit_subset(sensors, logits, labels, coverage=0.9):
    fitter = ClassFitter(target_of(logits.shape[1]))
    return fitter.fit(sensors, logits, labels.astype(float), coverage)


def scores_of(probs, in_set, labels):
    assessor = assessor_of(ClassAnswerer(target_of(probs.shape[1]), "a", ClassFits([]), 0.9))
    outcomes = assessor.outcomes(Estimates(probs, in_set), Truth(np.array(labels, float)))
    return assessor.scores(assessor.sums(outcomes)[0])


def drawn(count, temperature, seed):
    """Logits that are too sure by a known temperature."""
    rng = np.random.default_rng(seed)
    honest = rng.normal(0, 1.5, (count, 5))
    return (honest * temperature).astype(np.float32), (
        honest + rng.gumbel(size=honest.shape)
    ).argmax(axis=1)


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


UNEVEN = np.array([0.1, 0.6, 0.25, 0.05])
SCALES = [1e-6, 1, 1e4, 1e9]


def uneven(count, seed, signal):
    """Return logits that know nothing of the classes' shares, the labels, and the true
    probabilities by Bayes' rule.
    """
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, count, p=UNEVEN)
    logits = signal * np.eye(4)[labels] + rng.normal(size=(count, 4))
    return logits, labels, softmax(signal * logits + np.log(UNEVEN), 1)


def answers_of(fit, logits):
    """Apply a fit as a bundle does, after a trip through JSON."""
    stored = msgspec.json.decode(msgspec.json.encode(Calibration(0.9, [], [fit])), type=Calibration)
    target = target_of(logits.shape[1])
    answerer = ClassAnswerer(target, "a", stored.fits_of(target), 0.9)
    return answerer.estimate(np.ones(len(logits), int), logits.astype(np.float32))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("offset", [0, -1000])
def test_the_scale_of_logits_and_an_offset_in_all_of_them_change_no_answer(scale, offset):
    logits, labels = drawn(2000, 1, 0)
    moved = (logits + offset) * np.float32(scale)
    fit = fit_subset(["a"], moved, labels)
    assert fit.plain
    expected, _ = answers_of(fit_subset(["a"], logits, labels), logits)
    np.testing.assert_allclose(answers_of(fit, moved)[0], expected, atol=1e-3)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    ("signal", "noise"), [(0, 1), (-2, 1), (0, 0)], ids=["noise", "misleading", "constant"]
)
def test_logits_that_know_nothing_give_the_classes_shares(scale, signal, noise):
    logits, labels, _ = uneven(3000, 0, signal)
    logits = (scale * (noise * logits + [50, 0, 0, 0])).astype(np.float32)
    fit = fit_subset(["a"], logits, labels)
    probs, in_set = answers_of(fit, logits)
    assert fit.knows_nothing
    np.testing.assert_allclose(probs, np.tile(np.bincount(labels) / 3000, (3000, 1)), atol=1e-3)
    assert fit.accuracy == (labels == 1).mean()
    assert (in_set == [True, True, True, False]).all()


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    ("signal", "offsets"), [(2, [300, 0, -1000, 20]), (0.4, [0, 0, 0, 0])], ids=["offset", "weak"]
)
def test_knowledge_that_no_temperature_can_bring_out_gives_the_true_probabilities(
    scale, signal, offsets
):
    logits, labels, _ = uneven(8000, 0, signal)
    fit = fit_subset(["a"], (scale * (logits + offsets)).astype(np.float32), labels)
    logits, labels, truth = uneven(8000, 1, signal)
    probs, in_set = answers_of(fit, scale * (logits + offsets))
    scores = scores_of(probs, in_set, labels)
    assert np.abs(probs - truth).mean() < 0.01
    assert (scores.accuracy, scores.confidence) == pytest.approx(
        (fit.accuracy, fit.accuracy), abs=0.02
    )
    assert scores.coverage == pytest.approx(0.9, abs=0.02)


def test_a_few_wild_windows_do_not_cost_the_others_their_confidence():
    logits, labels = drawn(5000, 3, 0)
    logits[:5] = 1e9 * np.eye(5)[labels[:5] - 1]
    fit = fit_subset(["a"], logits, labels)
    assert fit.plain
    assert fit.temperature == pytest.approx(3, rel=0.1)


def test_logits_that_are_often_wild_keep_their_right_answers():
    labels = np.arange(2000) % 4
    logits = np.eye(4, dtype=np.float32)[labels]
    logits[::5] = 1e6 * np.eye(4)[labels[::5] - 1]
    assert fit_subset(["a"], logits, labels).accuracy == 0.8


def test_knowing_only_a_rare_class_that_occurs_once_is_knowledge():
    labels = (np.arange(2000) < 40).astype(int)
    logits = np.random.default_rng(0).normal(size=(2000, 2)) + np.outer(labels, [0, 12]) + [6, 0]
    assert fit_subset(["a"], logits.astype(np.float32), labels).accuracy > 0.999


def test_a_class_that_the_windows_lack_can_still_be_the_answer():
    logits, labels = drawn(5000, 1, 0)
    weak = logits + np.random.default_rng(1).normal(0, 2, logits.shape).astype(np.float32)
    assert fit_subset(["a"], weak[labels < 3], labels[labels < 3]).plain


def test_the_scores_of_a_case_worked_by_hand():
    # The first two share the top bin: 97.5% sure and 50% right. The third is 60% sure and right.
    # The last two have no answer and no label.
    probs = np.array([[1.0, 0.0], [0.95, 0.05], [0.4, 0.6], [np.nan, np.nan], [0.2, 0.8]])
    scores = scores_of(probs, probs > 0.3, [0, 1, 1, 0, np.nan])
    assert (scores.windows, scores.accuracy, scores.coverage, scores.label_set_size) == (
        3,
        2 / 3,
        2 / 3,
        4 / 3,
    )
    assert (scores.confidence, scores.ece) == pytest.approx((0.85, (2 * 0.475 + 0.4) / 3))
