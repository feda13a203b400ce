"""Planted faults are each found, and a sound model raises none."""

import shutil

import pytest

from limphome.calibration import Limits, audit, calibrate
from limphome.runtime import InputError
from support.commands import limphome, refusal
from support.planted import Bayes, write_drives


def kinds(found):
    return {(finding.kind, "".join(finding.sensors), finding.regime) for finding in found.findings}


@pytest.mark.parametrize(("seed", "count"), [(10, 8), (11, 5), (12, 1), (13, 2)])
def test_a_sound_model_raises_nothing(planted, tmp_path, seed, count):
    found = audit(
        planted.sound,
        write_drives(tmp_path, seed, count, 300),
        limits=Limits(min_floor=0.75, gate=True),
    )
    assert (found.findings, found.seen_groups, found.passed) == ([], [], True)
    assert {curve.verdict for curve in found.sweeps.curves} == {"graceful"}
    assert "Kept: floor, monotonicity, ECE, uplift." in found.answer["The contract"]
    assert any("flatters the uplift" in caution for caution in found.cautions)


def test_a_harmful_sensor_is_named_and_fails_the_gate(planted, tmp_path):
    def deafen(values, sign, noise, _):
        values[:, 2] = 3 * noise[:, 2]

    drives = write_drives(tmp_path, 14, change=deafen)
    found = audit(planted.sound, drives, sweep_windows=0)
    assert {each for each in kinds(found) if each[0] == "harm"} == {("harm", "c", None)}
    assert ("no_uplift", "", None) in kinds(found)
    assert found.passed
    done = limphome(
        "audit",
        planted.sound,
        *drives,
        "--max-harm=0.05",
        "--json",
        tmp_path / "out.json",
        status=1,
    )
    assert "limits are not met (monotonicity: fail)" in done.stderr
    assert "c does harm" in done.stdout
    assert (tmp_path / "out.json").exists()


def test_a_sensor_that_does_harm_in_one_regime_only_is_named_with_it(planted, tmp_path):
    def dazzle(values, sign, noise, night):
        values[night, 0] = noise[night, 0] - sign[night]
        values[~night, 0] += 2 * sign[~night]

    found = audit(planted.sound, write_drives(tmp_path, 15, change=dazzle), sweep_windows=0)
    assert found.regimes[0].name == "light = night"
    assert ("harm", "a") in {each[:2] for each in kinds(found)}
    assert (
        found.regimes[0].least_gains[0].gain.high
        < -0.1
        < 0
        < found.regimes[-2].least_gains[0].gain.low
    )


def test_a_brittle_model_is_found(planted):
    found = audit(planted.export(Bayes(panic=2), "brittle"), planted.drives)
    assert kinds(found) == {("brittle", "a", None)}
    assert [(c.sensor, c.kind) for c in found.sweeps.curves if c.verdict == "brittle"] == [
        ("a", "occlude")
    ]


def test_a_sensor_that_matters_in_one_regime_only_is_found(planted, tmp_path):
    def blind_by_day(values, sign, noise, night):
        values[:, 2] = noise[:, 2] / 10 + 3 * sign * night

    found = audit(planted.sound, write_drives(tmp_path, 16, change=blind_by_day), sweep_windows=0)
    assert {each for each in kinds(found) if each[0] == "one_regime"} >= {
        ("one_regime", "c", "light = night")
    }
    assert not any(each[0] == "harm" for each in kinds(found))


def test_an_overconfident_subset_is_found(planted, tmp_path):
    def echo(values, *_):
        values[:, 1] = values[:, 0]  # counted twice, so only subsets with both are too sure

    found = audit(
        planted.sound,
        write_drives(tmp_path, 17, change=echo),
        limits=Limits(max_ece=0.04),
        sweep_windows=0,
    )
    assert (
        "ab"
        in {sensors for kind, sensors, _ in kinds(found) if kind == "overconfident"}
        <= {"ab", "abc"}
    )
    assert ("below_promise", "ab", None) in kinds(found)
    assert found.problems == ["ece: fail"]


def test_a_leaked_drive_is_found_by_its_group_and_by_its_data(planted, tmp_path):
    leaked = [
        shutil.copytree(old, tmp_path / f"new-{n}")
        for n, old in enumerate((planted.training[1], planted.calibration[0]))
    ]
    (sibling := shutil.copytree(planted.drives[0], tmp_path / "sibling")).joinpath(
        "drive.toml"
    ).write_text('group = "Drive-0-0"')
    found = audit(
        planted.sound,
        [*leaked, sibling, *planted.drives[1:]],
        faults=["a:noise=1", "b:noise=1"],
        sweep_windows=0,
    )
    assert [drive.seen_as for drive in found.drives[:4]] == [
        "drive-0-1",
        "drive-1-0",
        "Drive-0-0",
        None,
    ]
    assert found.findings[0].kind == "seen"
    done = limphome("audit", planted.sound, *leaked, "--gate", "--sweep-windows=0", status=1)
    assert done.stdout.startswith(
        "The model has seen 2 of these groups in training or calibration (new-0, new-1)"
    )


def test_a_drive_with_one_sensor_dead_throughout_gets_a_useful_audit(planted, copy):
    drive = copy(planted.drives[0])
    (drive / "all.csv").write_text((drive / "all.csv").read_text().replace("time,a", "time,gone"))
    found = audit(planted.sound, [drive], limits=Limits(gate=True))
    assert "a was out throughout (timeout)" in found.answer["What failed"]
    assert all((subset.accuracy is None) == ("a" in subset.sensors) for subset in found.subsets)
    assert found.fullest == [each.sensor for each in found.leave_one_out] == ["b", "c"]
    assert found.fusion.uplift.low > 0
    assert {curve.sensor for curve in found.sweeps.curves} == {None, "b", "c"}
    assert found.problems == ["too little data with a"]


def test_too_little_data_is_not_judged_and_passes_no_gate(planted, tmp_path):
    def invert(values, *_):
        values[:, 0] *= -3

    found = audit(
        planted.sound, write_drives(tmp_path, 18, 1, 30, invert), limits=Limits(gate=True)
    )
    assert (
        {check.outcome for check in found.checks}
        == {curve.verdict for curve in found.sweeps.curves}
        == {"too little data"}
    )
    assert {finding.kind for finding in found.findings} <= {"drift"}
    assert not found.passed


@pytest.mark.parametrize(
    ("limits", "problems"),
    [
        (Limits(min_floor=0.7, max_harm=0, max_ece=0.05, min_uplift=0.1), []),
        (Limits(min_floor=0.85), ["floor: fail"]),
        (Limits(min_uplift=0.2), ["uplift: fail"]),
    ],
)
def test_each_limit_that_is_given_is_a_gate(planted, limits, problems):
    assert audit(planted.sound, planted.drives, limits=limits, sweep_windows=0).problems == problems


def test_wrong_options_are_refused_before_the_work(planted, tmp_path):
    assert "such as 0.05 for 5%" in refusal(
        "audit", planted.sound, planted.drives[0], "--min-floor=70"
    )
    with pytest.raises(InputError, match=r"\.csv or \.parquet"):
        audit(planted.sound, planted.drives, rows=tmp_path / "rows.xlsx")
    with pytest.raises(InputError, match="holds no data"):
        audit(planted.sound, [tmp_path], rows=tmp_path / "rows.csv")
    assert list(tmp_path.iterdir()) == []


def test_neither_an_unlabelled_drive_nor_copies_of_one_count_as_further_groups(
    planted, copy, tmp_path
):
    (unlabelled := copy(planted.drives[4])).joinpath("labels.csv").unlink()
    copies = [
        shutil.copytree(planted.drives[0], tmp_path / f"copy-{number}") for number in range(5)
    ]
    assert (
        audit(planted.sound, [*planted.drives[:4], unlabelled], sweep_windows=0).bootstrap_units
        == 48
    )
    one, five = (audit(planted.sound, each, sweep_windows=0) for each in (copies[:1], copies))
    assert vars(five.driven_accuracy) == pytest.approx(vars(one.driven_accuracy))


def test_what_only_the_other_model_has_seen_is_not_held_against_this_one(planted, copy):
    calibrate(other := copy(planted.sound), planted.drives[:2])
    found = audit(
        planted.sound, planted.drives, against=other, limits=Limits(gate=True), sweep_windows=0
    )
    assert (found.seen_groups, found.passed) == ([], True)
    assert (
        "The other model, sound, has seen 2 of these drives, which flatters it." in found.cautions
    )


def test_a_tag_divides_all_of_the_time_in_any_letter_case(planted, tmp_path):
    first, second = write_drives(tmp_path, 19, 2, 300)
    (first / "labels.csv").write_text("start,end,label,Weather\n0,110,up,WET\n")
    (first / "drive.toml").write_text("tags = {weather = 'Sunny'}")
    regimes = audit(planted.sound, [second, first], sweep_windows=0).regimes
    seconds = {
        regime.value: round(regime.seconds) for regime in regimes if regime.regime == "weather"
    }
    assert seconds == {"wet": 110, "sunny": 190, "unknown": 300}


def test_no_output_replaces_an_input(planted, copy):
    bundle, drive = copy(planted.sound), copy(planted.drives[0])
    for option in (f"--rows={drive}/all.csv", f"--json={bundle}/manifest.json"):
        assert "nothing was overwritten" in refusal("audit", bundle, drive, option)
