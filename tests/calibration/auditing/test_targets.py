"""The audit of a number, a class and a tensor, against replays and against theory."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from limphome.calibration import Limits, audit, report_html
from limphome.export import export_model
from limphome.runtime import Fleet, InputError, replay
from support.commands import limphome, refusal
from support.tank import NOISES, Tank, level_at, nearness, write_rig


def replayed(bundle, drives, sensors):
    """Return a row for each tick that these sensors answered, with the others dropped."""
    faults = [f"{name}:drop" for name in NOISES if name not in sensors]
    return pl.DataFrame(
        {
            "t": tick.t,
            "truth": level_at(drive, tick.t),
            "ground": tick.regimes["ground"],
            **{name: getattr(tick.targets["level"], name) for name in ("value", "low", "high")},
        }
        for drive in drives
        for tick in replay(bundle, drive, faults=faults)
        if tick.present == list(sensors)
    )


def scores_of(rows):
    return pytest.approx(
        {
            "windows": len(rows),
            "rmse": root_mean_squared_error(rows["truth"], rows["value"]),
            "mae": mean_absolute_error(rows["truth"], rows["value"]),
            "coverage": rows["truth"].is_between(rows["low"], rows["high"]).mean(),
            "width": (rows["high"] - rows["low"]).mean(),
        },
        rel=1e-3,
    )


def figures(subset):
    return {name: subset[name] for name in ("windows", "rmse", "mae", "coverage", "width")}


@pytest.fixture(scope="module")
def outputs(tank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    files = [f"--{kind}={folder / name}" for kind, name in OUTPUTS.items()]
    text = limphome("audit", tank.bundle, *tank.drives, "--gate", *files).stdout
    return folder, text, json.loads((folder / "audit.json").read_text())


OUTPUTS = {"json": "audit.json", "html": "audit.html", "rows": "rows.csv"}


def test_a_numbers_figures_by_subset_and_regime_are_those_of_a_replay(tank, outputs):
    level = outputs[2]["targets"]["level"]
    assert [regime["value"] for regime in level["regimes"]] == ["rough", "smooth"]
    for place in (0, 3, 6):
        subset = level["subsets"][place]
        rows = replayed(tank.bundle, tank.drives, subset["sensors"])
        assert figures(subset) == scores_of(rows)
        for regime in level["regimes"]:
            in_regime = rows.filter(ground=regime["value"])
            assert figures(regime["subsets"][place]) == scores_of(in_regime)


def test_the_baselines_and_the_uplift_are_those_of_each_sensors_replay(tank, outputs):
    fusion = outputs[2]["targets"]["level"]["fusion"]
    fused, *alone = (replayed(tank.bundle, tank.drives, names) for names in ("abc", *"abc"))
    errors = np.array([rows["value"] - rows["truth"] for rows in (fused, *alone)])
    rmse = np.sqrt(np.square(errors).mean(axis=1))
    expected = {
        "fused": rmse[0],
        "uplift": rmse[1] - rmse[0],
        "average": np.sqrt(np.square(errors[1:].mean(axis=0)).mean()),
        "oracle": np.sqrt(np.square(errors[1:]).min(axis=0).mean()),
    }
    assert fusion["best_single"] == "a"
    assert {name: fusion[name]["value"] for name in expected} == pytest.approx(expected, rel=2e-3)
    assert 0 < fusion["uplift"]["low"] < fusion["uplift"]["value"] < fusion["uplift"]["high"]


def test_a_curve_of_noise_is_what_theory_gives(outputs):
    curves = outputs[2]["targets"]["level"]["sweeps"]["curves"]
    (curve,) = (own for own in curves if (own["sensor"], own["kind"]) == ("c", "noise"))
    clean, *noisy = curve["points"]
    deviation = np.sqrt(1.4**2 / 2 + 5 * NOISES["c"] ** 2)  # of that signal, in calibration
    for point in noisy:
        expected = np.hypot(clean["singles"]["c"], point["level"] * deviation / 2)  # over four rows
        assert point["singles"]["c"] == pytest.approx(expected, rel=0.07)
    assert noisy[-1]["coverage"] < clean["coverage"] == pytest.approx(0.9, abs=0.04)


def test_every_output_has_every_target(tank, outputs):
    folder, text, found = outputs
    page = (folder / "audit.html").read_text()
    for name in ("level", "side", "box"):
        assert f"What it cost ({name})" in text
        assert f'<h1 class="target">{name} ' in page
    assert found["targets"]["side"]["subsets"][0]["accuracy"] > 0.9
    assert {check["target"] for check in found["checks"]} == {"level", "side"}
    rows = pl.read_csv(folder / "rows.csv").drop_nulls("target.level.value")
    expected = replayed(tank.bundle, tank.drives, "abc")
    for name in ("value", "low", "high", "truth"):
        np.testing.assert_allclose(rows[f"target.level.{name}"], expected[name], atol=1e-4)
    assert rows["target.side.right"].mean() == pytest.approx(
        found["targets"]["side"]["driven"]["score"]
    )


def boxes(tank, faults=()):
    ticks = replay(tank.bundle, tank.drives[0], faults=faults)
    return {tick.t: tick.targets["box"].value for tick in ticks if tick.present}


def test_a_tensor_with_no_score_is_set_against_the_answer_with_all_sensors(tank):
    found = audit(tank.bundle, tank.drives[:1], sweep_windows=0).targets["box"]
    blind = np.sqrt(np.square(np.array(list(boxes(tank).values())) + 1).mean())
    expected = [0 if "a" in subset.sensors else blind for subset in found.subsets]
    assert [subset.distance for subset in found.subsets] == pytest.approx(expected, rel=1e-4)


def test_a_users_score_gets_the_whole_audit(tank):
    found = audit(tank.bundle, tank.drives, scores={"box": nearness}, limits=Limits(min_floor=0.5))
    box = found.targets["box"]
    own = [nearness(value, tank.drives[0], t) for t, value in boxes(tank).items() if t >= 20]
    assert box.drives[0].driven.score == pytest.approx(np.mean(own), rel=1e-5)
    assert box.labelled_ticks == 6 * (len(own) + 1)  # the first tick has no answer to ask about
    assert [least.sensor for least in box.leave_one_out if least.gain.low > 0.5] == ["a"]
    assert box.fusion.uplift.value == pytest.approx(0, abs=1e-6)
    assert box.sweeps.curves[1].points[0].score == pytest.approx(box.driven.score, abs=0.02)
    assert [regime.value for regime in box.regimes] == ["rough", "smooth"]
    assert found.problems == ["box: floor: fail"]
    assert "at a score of" in report_html(found)
    elsewhere = audit(
        tank.bundle, tank.drives[:2], scores={"box": nearness}, sweep_windows=0, fleet=Fleet(2)
    )
    assert elsewhere.targets["box"].drives[0].driven.score == pytest.approx(np.mean(own), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": {"level": nearness}}, "There is no tensor 'level' to score"),
        ({"scores": {"box": lambda *_: 75}}, "must be from 0 to 1"),
        ({"limits": Limits(max_error={"side": 1})}, "there is no number 'side'"),
    ],
)
def test_a_score_or_limit_that_cannot_apply_is_refused(tank, options, message):
    with pytest.raises(InputError, match=message):
        audit(tank.bundle, tank.drives[:1], **options)


def test_a_limit_for_a_kind_that_the_model_lacks_is_refused(bundle, material):
    message = refusal("audit", bundle, material.held_out[0], "--max-error", "0.1")
    assert "max_error is for a number, and this model has none" in message


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ("--max-error=level=0.5", "level: floor: fail"),
        ("--min-coverage=0.95", "level: coverage: fail"),
        ("--max-error=1", None),
    ],
)
def test_a_numbers_limits_are_gates(tank, limit, problem):
    arguments = "audit", tank.bundle, *tank.drives, "--sweep-windows=0", limit
    assert (problem or "") in limphome(*arguments, status=1 if problem else 0).stderr


def test_a_model_that_leans_on_its_worst_gauge_is_found_out(tank, tmp_path):
    rig = write_rig(tmp_path / "rig.toml", level={"max_error": 0.7})
    model = Tank([1.0, 1.0, 4.0])
    poor = export_model(
        model, rig, tank.calibration, tmp_path / "poor", training_groups=[], layout="masked"
    )
    found = audit(poor, tank.drives, against=tank.bundle, faults=["a:drop@0-30"], sweep_windows=0)
    level = found.targets["level"]
    of_level = {(own.kind, *own.sensors) for own in found.findings if own.target == "level"}
    assert {("harm", "c"), ("no_uplift",)} <= of_level
    assert any("it raises the RMSE by 0." in finding.text for finding in found.findings)
    assert level.against.subsets[0].gain.high < -0.3
    assert level.against.subsets[-1].gain.value == pytest.approx(0, abs=1e-6)
    assert level.ticks_below_floor == pytest.approx(6 * 300, abs=6)  # b and c are above max_error
    assert found.targets["side"].ticks_below_floor == 0
    outcomes = {check.name: check.outcome for check in found.checks if check.target == "level"}
    assert outcomes == {
        "floor": "fail",
        "monotonicity": "fail",
        "coverage": "pass",
        "uplift": "fail",
    }
