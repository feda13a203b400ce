"""Training the reference model on a number."""

import numpy as np
import pytest
import torch

from limphome.export import Recipe
from limphome.export.reference import training
from limphome.export.reference.kinds.number_layers import NumberBaselines
from limphome.export.reference.model import FusionModel
from limphome.runtime import InputError
from limphome.runtime.core.input_stats import profile_of
from limphome.runtime.inference.kinds.numbers import NumberFit

NUMBER = {"n": {"kind": "number"}}
QUICK = Recipe(without=["baselines"])
COUNT = 1200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fits_of(checkpoint):
    return {"+".join(fit.sensors): fit for fit in checkpoint.calibration.targets["n"].subsets}


def outputs(checkpoint, dataset, *present):
    windows = map(torch.tensor, dataset.take(slice(None)))
    mask = torch.tensor([present] * len(dataset)).float()
    return checkpoint.model(*windows, mask).detach().numpy()


def test_a_product_is_learned_and_the_interval_is_wider_with_fewer_sensors(dataset_of, rng):
    def draw():
        x = rng.normal(size=(COUNT, 8))
        y = rng.normal(1, 0.5, COUNT)
        return dataset_of(NUMBER, {"n": x[:, -1] * y + rng.normal(0, 0.1, COUNT)}, x=x, y=y)

    found = training.fit(draw(), QUICK, 0)
    fits = fits_of(found)
    assert 2 * fits["x+y"].width < fits["x"].width < fits["y"].width
    new = draw()
    for name, present, most in (("x+y", (1, 1), 0.13), ("x", (1, 0), 0.58)):
        answers = outputs(found, new, *present)
        errors = np.abs(answers[:, 0] - new.truth["n"])
        assert np.sqrt(np.square(errors).mean()) < most
        covered = errors <= fits[name].half_width * fits[name].widenings(answers)
        assert 0.87 < covered.mean() < 0.96
    # Without y, the error grows with x.
    widenings = fits["x"].widenings(outputs(found, new, 1, 0))
    large = np.abs(new.take(slice(None))[0][:, 0, -1]) > 1
    assert widenings[large].mean() > 1.25 * widenings[~large].mean()


@pytest.mark.parametrize(("offset", "unit"), [(1e5, 1), (0, 1e-9)])
def test_a_faint_difference_is_learned_at_any_offset_and_scale(dataset_of, rng, offset, unit):
    common = rng.normal(0, 100, COUNT)
    difference = rng.standard_t(3, COUNT)
    truth = {"n": offset + unit * difference}
    dataset = dataset_of(NUMBER, truth, x=common + difference, y=common)
    found = training.fit(dataset, QUICK, 0)
    assert fits_of(found)["x+y"].rmse < 0.02 * unit
    assert np.std(outputs(found, dataset, 1, 1)[:, 0] - truth["n"]) < 0.02 * unit


def test_a_gain_that_depends_on_another_signal_holds_beyond_the_training_range(dataset_of, rng):
    def draw(reach):
        x, y = rng.uniform(-reach, reach, (2, COUNT))
        return dataset_of(NUMBER, {"n": x * (2 + y)}, x=x, y=y)

    far = draw(3)
    values = outputs(training.fit(draw(1), QUICK, 0), far, 1, 1)[:, 0]
    assert np.std(values - far.truth["n"]) < 0.05


def test_a_speed_is_learned_from_the_pitch_of_a_vibration(dataset_of, rng):
    hertz = rng.uniform(10, 40, COUNT)
    turns = hertz[:, None] * np.arange(128) / 128 + rng.random((COUNT, 1))
    shaking = np.sin(2 * np.pi * turns) + rng.normal(0, 0.2, turns.shape)
    found = training.fit(dataset_of(NUMBER, {"n": hertz}, x=shaking), QUICK, 0)
    assert fits_of(found)["x"].rmse < 0.3


def test_a_sensor_that_only_tells_the_groups_apart_gets_little_say(dataset_of, rng):
    def draw(groups):
        of_group = np.arange(COUNT) * groups // COUNT
        truth = rng.normal(size=groups)[of_group] + rng.normal(0, 0.3, COUNT)
        x = truth + rng.normal(0, 0.5, COUNT)
        return dataset_of(NUMBER, {"n": truth}, groups, x=x, y=rng.normal(size=groups)[of_group])

    def error(found, *present):
        return np.std(outputs(found, new, *present)[:, 0] - new.truth["n"])

    seen = draw(10)
    new = draw(200)
    weighed = training.fit(seen, QUICK, 0)
    plain = training.fit(seen, Recipe(without=["baselines", "votes"]), 0)
    # Over ten groups, y agrees with the truth a little by chance.
    assert error(weighed, 1, 1) < 1.15 * error(weighed, 1, 0) < error(plain, 1, 1)


def test_sensors_never_seen_together_still_give_a_value(dataset_of, rng):
    truth = rng.normal(5, 1, COUNT)
    dataset = dataset_of(NUMBER, {"n": truth}, 4, x=truth, y=-truth)
    dataset.present[:] = dataset.groups[:, None] % 2 == [0, 1]
    found = training.fit(dataset, QUICK, 0)
    assert list(fits_of(found)) == ["x", "y"]
    assert np.std(outputs(found, dataset, 1, 1)[:, 0] - truth) < 0.2


@pytest.mark.parametrize("rows", [1, 2, 3, 16, 65, 257, 5000])
def test_the_model_takes_windows_of_any_length_flat_or_wild(dataset_of, rng, rows):
    dataset = dataset_of(NUMBER, {"n": np.zeros(20)}, x=rng.normal(size=(20, rows)))
    (windows,) = dataset.take(slice(None))
    model = FusionModel(dataset.rig)
    model.fronts[0].statistics.fit(torch.tensor(windows), profile_of(windows))
    model.fronts[0].fit(torch.tensor(windows))
    windows[0] = 0
    windows[1] = 3e38
    windows[2, :, 0] = -3e38
    assert model(torch.tensor(windows), torch.ones(20, 1)).isfinite().all()


def test_a_baseline_that_knows_nothing_gives_its_constant(dataset_of):
    rig = dataset_of(NUMBER, {"n": [0, 1]}, x=[0, 1]).rig
    baselines = NumberBaselines([FusionModel(rig), FusionModel(rig)])
    baselines.calibrate(0, NumberFit(["x"], 1, 1, 1, 20))
    baselines.calibrate(1, NumberFit(["y"], 1, 1, 1, 20, constant=7.0))
    assert baselines(torch.ones(1, 1, 1), torch.ones(1, 1, 1))[0, :, 0].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (np.ones(200), "one value only of n"),
        (np.full(200, np.nan), "No drive has the truth of n"),
        (np.r_[np.arange(100), np.full(100, np.nan)], "two groups must have the truth of n"),
    ],
)
def test_too_little_truth_is_refused(dataset_of, truth, message):
    with pytest.raises(InputError, match=message):
        training.fit(dataset_of(NUMBER, {"n": truth}, x=np.arange(200)), QUICK, 0)
