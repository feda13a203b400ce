"""Fitting a number's intervals, on outputs whose errors are known."""

import msgspec
import numpy as np
import pytest
from scipy import stats

from limphome.calibration import calibrate, undo_calibration
from limphome.calibration.kinds.numbers import NumberFitter
from limphome.runtime import InputError, load_bundle
from limphome.runtime.inference.kinds.numbers import NumberAnswerer, NumberFit, NumberFits
from limphome.runtime.rig.targets import NumberTarget
from support.commands import limphome
from support.tank import save_table, write_drives

TARGET = NumberTarget(name="x")


def drawn(count, seed, unit=1.0):
    """Return outputs whose second column is the log of the errors' true scale, and the truth."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(50, 10, count) * unit
    scale = unit * np.exp(rng.uniform(-2, 1, count))
    outputs = np.column_stack([truth + scale * rng.normal(size=count), np.log(scale)])
    return outputs.astype(np.float32), truth


def intervals(fit, outputs):
    stored = msgspec.json.decode(msgspec.json.encode(NumberFits([fit], 1)), type=NumberFits)
    return NumberAnswerer(TARGET, "a", stored, 0.9).estimate(np.ones(len(outputs), int), outputs)


@pytest.mark.parametrize("coverage", [0.9, 0.99])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e6])
def test_intervals_are_the_normal_ones_where_the_model_knows_its_scale(coverage, unit):
    fit = NumberFitter(TARGET).fit(["a"], *drawn(20_000, 0, unit), coverage)
    outputs, truth = drawn(20_000, 1, unit)
    values, half_widths = intervals(fit, outputs)
    exact = stats.norm.ppf((1 + coverage) / 2) * np.exp(outputs[:, 1])
    np.testing.assert_allclose(half_widths, exact, rtol=0.08)
    assert (np.abs(values - truth) <= half_widths).mean() == pytest.approx(coverage, abs=0.008)
    assert fit.rmse == pytest.approx(np.sqrt(np.square(values - truth).mean()), rel=0.03)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda outputs: outputs[:, 0],
        lambda outputs: outputs[:, :1],
        lambda outputs: outputs * np.float32([1, -1]),
        lambda outputs: np.column_stack([outputs[:, 0], 100 * outputs[::-1, 1]]),
    ],
    ids=["bare", "one column", "a scale that misleads", "a wild scale"],
)
def test_with_no_scale_to_believe_every_interval_is_as_wide(spoil):
    outputs, truth = drawn(5000, 0)
    fit = NumberFitter(TARGET).fit(["a"], spoil(outputs), truth, 0.9)
    _, half_widths = intervals(fit, spoil(outputs))
    np.testing.assert_allclose(half_widths, np.quantile(np.abs(outputs[:, 0] - truth), 0.9), 0.01)


def test_a_value_that_is_far_worse_than_the_mean_gives_way_to_it():
    outputs, truth = drawn(5000, 0)
    fit = NumberFitter(TARGET).fit(["a"], outputs + 1000, truth, 0.9)
    values, half_widths = intervals(fit, outputs)
    assert fit.knows_nothing
    np.testing.assert_allclose(values, truth.mean())
    np.testing.assert_allclose(half_widths, 10 * stats.norm.ppf(0.95), rtol=0.03)


def test_an_output_that_is_not_finite_has_no_answer_and_a_huge_scale_a_finite_one():
    fit = NumberFitter(TARGET).fit(["a"], *drawn(5000, 0), 0.9)
    outputs = np.float32([[1, 0], [np.inf, 0], [1, np.nan], [1, 3e38], [1, -3e38]])
    values, half_widths = intervals(fit, outputs)
    assert np.isnan(values).tolist() == [False, True, True, False, False]
    assert 0 < half_widths[4] < half_widths[0] < half_widths[3] < np.inf


@pytest.mark.parametrize(
    ("constants", "borrowed"),
    [({}, (3, None)), ({"b": 7}, (2, None)), ({"a": 7, "b": 7}, (3, 7)), ({"abcd": 7}, (1, 7))],
)
def test_a_subset_with_no_fit_promises_no_more_than_its_relatives(constants, borrowed):
    errors = {"a": 2, "b": 3, "c": 9, "abcd": 1}
    fits = [
        NumberFit(list(names), rmse, rmse, rmse, 100, constant=constants.get(names))
        for names, rmse in errors.items()
    ]
    fit = NumberAnswerer(TARGET, "abcd", NumberFits(fits, 1), 0.9).of(0b0011)
    assert (fit.sensors, fit.windows, (fit.rmse, fit.constant)) == (["a", "b"], 0, borrowed)


def test_calibrate_widens_the_intervals_for_a_noisier_field_and_can_be_undone(tank, copy, tmp_path):
    bundle = copy(tank.bundle)
    exported = load_bundle(bundle).calibration
    field = write_drives(tmp_path, 3, count=4, noise=1.5)
    for drive in field:
        (drive / "labels.csv").unlink()
    done = limphome("calibrate", bundle, *field)
    assert "For side, these drives have no truth. That target is left as it was." in done.stderr
    assert "level:" in done.stdout
    refitted = load_bundle(bundle).calibration
    assert refitted.targets["side"] == exported.targets["side"]
    for old, new in zip(
        *(own.targets["level"].subsets for own in (exported, refitted)), strict=True
    ):
        assert (new.rmse / old.rmse, new.width / old.width) == pytest.approx((1.5, 1.5), rel=0.1)
    assert undo_calibration(bundle) == exported
    for subset in calibrate(bundle, field).subsets:
        assert subset.before.coverage < 0.85
        assert subset.after.coverage == pytest.approx(0.9, abs=0.02)


def test_drives_whose_truth_hardly_varies_refit_nothing(tank, copy, tmp_path):
    field = write_drives(tmp_path, 3, count=2, seconds=20)
    for drive in field:
        (drive / "labels.csv").unlink()
        save_table(drive / "truth.csv", time=np.arange(200) / 10, level=np.linspace(10, 10.1, 200))
    with pytest.raises(InputError, match="For level, these drives have too little variety"):
        calibrate(copy(tank.bundle), field)
