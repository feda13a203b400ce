"""The audit's figures, against scikit-learn, SciPy and what `replay` answers."""

import csv
import json

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score

from limphome.calibration import audit
from limphome.calibration.auditing.analyse.bootstrap import paired_gain
from limphome.calibration.metrics import Measure
from limphome.export.reference.checkpoint import load_checkpoint
from limphome.runtime import InputError, inspect, load_dataset, replay
from support.commands import limphome
from support.planted import NOISE, ROWS, Bayes, write_drives, write_rig


def truth_at(drive, ticks, column="label"):
    spans = list(csv.DictReader((drive / "labels.csv").read_text().splitlines()))
    return [
        next((s[column] for s in spans if float(s["start"]) <= t.t < float(s["end"])), None)
        for t in ticks
    ]


def figures(ticks, truth):
    answers, confidence = (
        [tick.label for tick in ticks],
        np.array([tick.confidence for tick in ticks]),
    )
    right, sure = calibration_curve(
        np.equal(truth, answers), confidence, n_bins=15, strategy="uniform"
    )
    counts = np.histogram(confidence, 15, (0, 1))[0]
    return {
        "windows": len(ticks),
        "accuracy": accuracy_score(truth, answers),
        "confidence": confidence.mean(),
        "ece": np.average(abs(right - sure), weights=counts[counts > 0]),
        "coverage": np.mean(
            [label in tick.label_set for label, tick in zip(truth, ticks, strict=True)]
        ),
        "label_set_size": np.mean([len(tick.label_set) for tick in ticks]),
    }


def test_each_subsets_figures_are_those_of_a_replay_with_the_other_sensors_dropped(
    bundle, material, tmp_path
):
    drive = material.held_out[0]
    limphome("audit", bundle, drive, "--json", tmp_path / "audit.json", "--sweep-windows=0")
    subsets = json.loads((tmp_path / "audit.json").read_text())["subsets"]
    assert len(subsets) == 7
    for subset in subsets:
        faults = [
            f"{name}:drop"
            for name in ("imu", "current", "odometry")
            if name not in subset["sensors"]
        ]
        ticks = [
            tick
            for tick in replay(bundle, drive, faults=faults)
            if tick.present == subset["sensors"]
        ]
        expected = figures(ticks, truth_at(drive, ticks))
        assert {key: subset[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_uplift_average_and_oracle_are_those_of_the_checkpoints_baselines_in_pytorch(
    checkpoint, bundle, material
):
    dataset = load_dataset(material.rig, material.held_out)
    dataset = dataset.select(dataset.with_subset(0b111))
    windows, loaded = (
        list(map(torch.tensor, dataset.inputs(slice(None)))),
        load_checkpoint(checkpoint),
    )
    probs = loaded.baselines(*windows).softmax(dim=2).detach().numpy()
    right = probs.argmax(axis=2) == dataset.labels[:, None]
    fused = accuracy_score(
        dataset.labels, loaded.model(*windows, torch.ones(len(dataset), 3)).argmax(dim=1)
    )
    average = accuracy_score(dataset.labels, probs.mean(axis=1).argmax(axis=1))
    found = audit(bundle, material.held_out, sweep_windows=0).fusion
    assert [single.value for single in found.singles.values()] == pytest.approx(right.mean(axis=0))
    assert [
        each.value
        for each in (found.fused, found.average, found.oracle, found.uplift, found.over_average)
    ] == (
        pytest.approx(
            [
                fused,
                average,
                right.any(axis=1).mean(),
                fused - right.mean(axis=0).max(),
                fused - average,
            ]
        )
    )


@pytest.fixture(scope="module")
def troubled(planted, tmp_path_factory):
    """On one drive `a` really fails, across two of the blocks that a drive is read in.

    `b` fails by injection.
    """
    (drive,) = write_drives(tmp_path_factory.mktemp("troubled"), 6, count=1, seconds=200)
    table = pl.read_csv(drive / "all.csv")
    table.with_columns(a=pl.when(~pl.col("time").is_between(119.9, 160)).then("a")).write_csv(
        drive / "all.csv"
    )
    faults = ["b:drop@41-62", "b:drop@151-173"]
    found = audit(
        planted.sound, [drive], faults=faults, rows=drive.with_name("rows.parquet"), sweep_windows=0
    )
    return drive, faults, found, list(replay(planted.sound, drive, faults=faults))


def test_real_outages_are_kept_apart_from_injected_ones(planted, troubled):
    drive, faults, found, _ = troubled
    assert [(o.sensor, o.injected) for o in found.outages] == [
        ("b", True),
        ("a", False),
        ("b", True),
    ]
    seen = inspect(planted.rig, drive, faults=faults).sensors
    assert [(o.start_s, o.end_s, o.reason) for o in found.outages] == sorted(
        (o.start_s, o.end_s, o.reason) for name in "ab" for o in seen[name].outages
    )
    assert [("".join(use.sensors), use.injected) for use in found.uses if use.seconds > 1] == [
        ("abc", False),
        ("bc", False),
        ("ac", True),
        ("c", True),
    ]
    assert (
        "a was out once, for 40.3 s (invalid). By injected faults, b was out 2 times"
        in found.answer["What failed"]
    )


def test_what_was_answered_in_each_regime_is_what_a_replay_answers(troubled):
    drive, _, found, ticks = troubled
    truth, light = truth_at(drive, ticks), truth_at(drive, ticks, "light")
    assert {regime.name for regime in found.regimes} > {
        "light = day",
        "light = night",
        "speed = slow",
        "speed = fast",
    }
    for regime in found.regimes:
        values = light if regime.regime == "light" else [tick.regimes["speed"] for tick in ticks]
        for use in (use for use in regime.uses if use.windows):
            at = [
                i
                for i, t in enumerate(ticks)
                if t.present == use.sensors and values[i] == regime.value and truth[i]
            ]
            expected = figures([ticks[i] for i in at], [truth[i] for i in at])
            assert {key: getattr(use, key) for key in expected} == pytest.approx(expected, abs=1e-5)
    accuracies = [
        regime.subsets[0].accuracy for regime in found.regimes if regime.subsets[0].windows
    ]
    assert len(accuracies) == 4
    assert accuracies == sorted(accuracies)
    assert found.labelled_ticks == np.count_nonzero(truth)
    assert "6.0% of the time has no label, and is not scored." in found.cautions


def test_differences_are_taken_on_the_ticks_that_both_subsets_have(planted, troubled):
    drive, faults, found, ticks = troubled
    without = list(replay(planted.sound, drive, faults=[*faults, "a:drop"]))
    rows = [
        (t.label == label) - (w.label == label)
        for t, w, label in zip(ticks, without, truth_at(drive, ticks), strict=True)
        if label and len(t.present) == 3
    ]
    assert (found.leave_one_out[0].sensor, found.leave_one_out[0].gain.value) == (
        "a",
        pytest.approx(np.mean(rows)),
    )
    agreed = [
        t.label == w.label for t, w in zip(ticks, without, strict=True) if len(t.present) == 3
    ]
    assert found.subsets[3].agreement == pytest.approx(np.mean(agreed))


def test_the_ticks_between_a_failure_and_its_detection(planted, troubled):
    drive, faults, found, ticks = troubled
    for cost, blind in zip(found.unnoticed, ([41, 41.1, 151, 151.1], [119.9, 120]), strict=True):
        without = replay(planted.sound, drive, faults=[*faults, f"{cost.sensor}:drop"])
        rows = [
            row
            for row in zip(ticks, without, truth_at(drive, ticks), strict=True)
            if row[0].t in blind and row[2]
        ]
        assert (cost.ticks, cost.seconds, cost.labelled_ticks) == (
            len(blind),
            pytest.approx(len(blind) / 10),
            len(rows),
        )
        assert [cost.right, cost.right_without] == [
            sum(row[at].label == row[2] for row in rows) for at in (0, 1)
        ]


def test_the_rows_and_the_timeline_hold_what_a_replay_answers(troubled):
    drive, _, found, ticks = troubled
    rows = pl.read_parquet(drive.with_name("rows.parquet"))
    assert rows["t", "label", "truth", "sensor.b", "regime.speed"].rows() == [
        (tick.t, tick.label, truth, tick.absent.get("b", "present"), tick.regimes["speed"])
        for tick, truth in zip(ticks, truth_at(drive, ticks), strict=True)
    ]
    assert rows["right"].mean() == pytest.approx(found.driven.accuracy)
    timeline = found.drives[0].timeline
    steps = rows.group_by(pl.col("t") // timeline.step_s, maintain_order=True)
    expected = steps.agg(pl.col("confidence").mean(), (pl.col("sensor.a") != "present").mean())
    assert timeline.stated == pytest.approx(expected["confidence"].to_list(), abs=1e-4)
    assert timeline.absent["a"] == pytest.approx(expected["sensor.a"].to_list(), abs=1e-4)


def mean_by_unit(totals, counts):
    return paired_gain(Measure("accuracy"), np.arange(len(counts)), counts, totals, 0 * totals)


def test_an_interval_is_scipys_bootstrap_and_holds_the_truth_even_with_few_groups():
    rng = np.random.default_rng(0)
    counts = rng.integers(50, 500, 200)
    totals = counts * rng.beta(6, 2, 200)
    expected = stats.bootstrap(
        (totals, counts), lambda a, b: a.sum() / b.sum(), paired=True, method="percentile", rng=0
    )
    found = mean_by_unit(totals, counts)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.003)
    few = [mean_by_unit(rng.normal(0.5, 0.05, 5), np.ones(5)) for _ in range(1000)]
    assert np.mean([each.low < 0.5 < each.high for each in few]) == pytest.approx(0.95, abs=0.025)


def test_intervals_are_over_groups_or_else_over_blocks_and_say_so(planted, tmp_path):
    many, one = (
        audit(planted.sound, each, sweep_windows=0) for each in (planted.drives, planted.drives[:1])
    )
    assert [(each.bootstrap_units, each.bootstrap_block_s) for each in (many, one)] == [
        (8, None),
        (12, 10),
    ]
    by_drive = np.array(
        [(d.driven.accuracy * d.driven.windows, d.driven.windows) for d in many.drives]
    ).T
    assert vars(many.driven_accuracy) == pytest.approx(vars(mean_by_unit(*by_drive)))
    long = audit(planted.sound, write_drives(tmp_path, 7, count=1, seconds=1500), sweep_windows=0)
    assert (long.bootstrap_units, long.bootstrap_block_s) == (38, 40)
    assert (
        long.driven_accuracy.low
        < stats.norm.cdf((3 * ROWS) ** 0.5 / NOISE)
        < long.driven_accuracy.high
    )
    assert "the bootstrap is over 12 blocks of 10.0 s" in " ".join(
        limphome("audit", planted.sound, planted.drives[0]).stdout.split()
    )


def test_the_curves_are_those_that_theory_gives(planted):
    curves = {
        (c.sensor, c.kind): c
        for c in audit(planted.sound, planted.drives, sweep_windows=4000).sweeps.curves
    }
    right, sd = stats.norm.cdf, (1 + NOISE**2) ** 0.5
    alone, pair, full = (right((count * ROWS) ** 0.5 / NOISE) for count in (1, 2, 3))
    for point in curves["a", "noise"].points:
        spread = (ROWS * (3 * NOISE**2 + (point.level * sd) ** 2)) ** 0.5
        assert point.accuracy == pytest.approx(right(3 * ROWS / spread), abs=0.02)
    for kind, reached in (("bias", np.ones(1)), ("drift", np.linspace(0, 1))):
        for point in curves["b", kind].points:
            shifted = ROWS * (3 + np.outer([-1, 1], point.level * sd * reached))
            assert point.accuracy == pytest.approx(
                right(shifted / (3 * ROWS) ** 0.5 / NOISE).mean(), abs=0.025
            )
    for point in curves[None, "dropout"].points:
        shares = stats.binom.pmf([1, 2, 3], 3, 1 - point.level)
        assert point.accuracy == pytest.approx(shares @ [alone, pair, full], abs=0.025)
        assert point.singles["a"] == pytest.approx((1 - point.level) * alone, abs=0.025)
    assert curves["c", "lose"].without == pytest.approx(pair, abs=0.02)
    assert curves["b", "bias"].points[-1].ece > 0.15 > 0.03 > curves["b", "bias"].points[0].ece


@pytest.mark.parametrize(("kind", "amount"), [("lose", 0.5), ("delay", 0.4), ("occlude", 0.5)])
def test_a_point_of_a_curve_is_what_that_fault_does_to_the_whole_drives(
    planted, tmp_path, kind, amount
):
    # several short ones would all lose the same samples
    drives = write_drives(tmp_path, 9, count=1, seconds=1200)
    curves = audit(planted.sound, drives, sweep_windows=4000).sweeps.curves
    (point,) = [
        p
        for c in curves
        if (c.sensor, c.kind) == ("a", kind)
        for p in c.points
        if p.level == {0.4: 1}.get(amount, amount)
    ]
    found = audit(planted.sound, drives, faults=[f"a:{kind}={amount}"], sweep_windows=0)
    assert point.accuracy == pytest.approx(found.driven.accuracy, abs=0.02)
    assert point.singles["a"] == pytest.approx(
        found.subsets[4].accuracy * found.subsets[4].windows / found.driven.windows, abs=0.04
    )


def test_with_no_labels_accuracy_is_an_estimate_and_drift_is_the_distance_that_scipy_gives(
    planted, tmp_path
):
    def shift(values, *_):
        values[:, 1] += 4

    drives = write_drives(tmp_path, 8, change=shift)
    windows = [
        load_dataset(planted.rig, each).inputs(slice(None))[1].mean(axis=(1, 2))
        for each in (planted.training, drives)
    ]
    for drive in drives:
        (drive / "labels.csv").unlink()
    found = audit(planted.sound, drives)
    confidence = [
        tick.confidence for drive in drives for tick in replay(planted.sound, drive) if tick.label
    ]
    assert (found.driven.accuracy, found.estimated_accuracy) == (
        None,
        pytest.approx(np.mean(confidence)),
    )
    assert "right: an estimate" in found.answer["What it cost"]
    assert [(finding.kind, finding.sensors) for finding in found.findings] == [("drift", ["b"])]
    assert found.drift[1].distance == pytest.approx(stats.ks_2samp(*windows).statistic, abs=0.03)
    assert found.drift[1].outside == pytest.approx(
        np.mean(windows[1] > np.quantile(windows[0], 0.995)), abs=0.03
    )
    assert (
        "agrees with all"
        in limphome("audit", planted.sound, *drives, "--html", tmp_path / "page.html").stdout
    )


def test_another_bundle_is_compared_on_the_same_ticks_even_with_longer_windows(
    planted, bundle, tmp_path
):
    other = planted.export(Bayes(), "longer", write_rig(tmp_path, window_s=2))
    drive = planted.drives[0]
    (compared, *_) = audit(planted.sound, [drive], against=other, sweep_windows=0).against.subsets
    ours, theirs = (list(replay(each, drive)) for each in (planted.sound, other))
    rows = np.array(
        [
            (a.label == t, b.label == t)
            for a, b, t in zip(ours, theirs, truth_at(drive, ours), strict=True)
            if t and b.label
        ]
    )
    assert (compared.ours.accuracy, compared.theirs.accuracy) == pytest.approx(rows.mean(axis=0))
    assert compared.gain.value == pytest.approx(rows[:, 0].mean() - rows[:, 1].mean())
    with pytest.raises(InputError, match=r"cannot be compared: its task\.classes"):
        audit(planted.sound, [drive], against=bundle)
