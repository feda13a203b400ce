import shutil

import numpy as np
import pytest

from limphome.calibration import audit, calibrate, undo_calibration
from limphome.runtime import InputError, load_bundle, replay
from support.commands import contents, limphome, refusal
from support.planted import Bayes, write_drives, write_rig


def weaker(values, sign, noise, _):
    values[:] = sign[:, None] / 2 + noise


@pytest.fixture
def field(tmp_path):
    return write_drives(tmp_path, 3, change=weaker)


def test_a_refit_finds_the_planted_temperature_and_can_be_undone(planted, field, copy, tmp_path):
    bundle, later = copy(planted.sound), write_drives(tmp_path, 4, change=weaker)
    exported, before = load_bundle(bundle).calibration, audit(bundle, later, sweep_windows=0)
    shown = limphome("calibrate", bundle, *field, "--coverage=0.95").stdout
    after = audit(bundle, later, sweep_windows=0)
    assert [fit.temperature for fit in load_bundle(bundle).calibration.subsets] == pytest.approx(
        [2] * 7, rel=0.12
    )
    for old, new in zip(before.subsets, after.subsets, strict=True):
        assert new.ece < 0.04 < 0.08 < old.ece
        assert (new.coverage, new.expected_accuracy) == pytest.approx(
            (0.95, new.accuracy), abs=0.025
        )
    scored = audit(planted.sound, field, sweep_windows=0).subsets[0]
    assert f"{scored.confidence:.1%} > " in shown.splitlines()[2]
    assert audit(bundle, field[:1], sweep_windows=0).seen_groups == [field[0].name]
    limphome("calibrate", bundle, "--undo")
    assert load_bundle(bundle).calibration == exported
    assert (bundle / "calibration-2.json").exists()
    assert "nothing to undo" in refusal("calibrate", bundle, "--undo")


def test_each_refit_is_kept(planted, field, copy):
    bundle, fits = copy(planted.sound), []
    for drives in (field, planted.drives):
        calibrate(bundle, drives)
        fits.append(load_bundle(bundle).calibration)
    assert undo_calibration(bundle) == fits[0] != fits[1]


def test_a_temperature_that_does_not_carry_over_to_other_groups_is_not_taken(
    planted, copy, tmp_path
):
    def stronger(values, sign, noise, _):
        values[:] = 2 * sign[:, None] + noise

    unlike = [
        *write_drives(tmp_path, 5, 1, change=weaker),
        *write_drives(tmp_path, 6, 1, change=stronger),
    ]
    for subset in calibrate(copy(planted.sound), unlike).subsets:
        assert (subset.new.temperature, subset.after.ece) == (
            subset.old.temperature,
            subset.before.ece,
        )
        assert subset.new.accuracy == pytest.approx(subset.before.accuracy)


def test_subsets_with_a_sensor_that_was_dead_keep_their_values(planted, field, copy):
    for drive in field:
        (drive / "all.csv").write_text(
            (drive / "all.csv").read_text().replace("time,a", "time,gone")
        )
    bundle = copy(planted.sound)
    with pytest.raises(InputError, match="to change its coverage"):
        calibrate(bundle, field, coverage=0.8)
    assert calibrate(bundle, field).kept == [list("abc"), list("ab"), list("ac"), ["a"]]
    for old, new in zip(
        *(load_bundle(each).calibration.subsets for each in (planted.sound, bundle)), strict=True
    ):
        assert (old == new) == ("a" in old.sensors)


def test_drives_that_cannot_give_an_honest_fit_are_refused(planted, field, copy, tmp_path):
    before = contents(bundle := copy(planted.sound))
    for drive in field[1:3]:
        (drive / "labels.csv").write_text("start,end,label\n0,60,up\n60,60.5,down")
    (field[3] / "labels.csv").write_text("start,end,label\n5,10,down")
    for drives, message in (
        (field[2:4], "too few groups for their classes"),
        (field[:1], "too few groups"),
        (field[1:3], "too few classes"),
        ([*field, planted.training[0]], "was trained on drive-0-0"),
        (
            [*field, shutil.copytree(planted.training[1], tmp_path / "new")],
            "trained on, as drive-0-1",
        ),
    ):
        with pytest.raises(InputError, match=message):
            calibrate(bundle, drives)
    assert contents(bundle) == before


def test_a_subset_that_is_expected_below_the_rigs_floor_gives_no_answer(planted, tmp_path):
    # One sensor is 80% right, and two are 88%.
    bundle = planted.export(Bayes(), "floored", write_rig(tmp_path, accuracy_floor=0.84))
    faults = ["a:drop@10-", "b:drop@20-", "c:drop@30-"]
    ticks = [tick for tick in replay(bundle, planted.drives[0], faults=faults) if tick.t > 1]
    assert {(len(tick.present), tick.no_answer, tick.label is None) for tick in ticks} == {
        (3, None, False),
        (2, None, False),
        (1, "below_floor", True),
        (0, "no_sensors", True),
    }
    found = audit(bundle, planted.drives[:1], faults=faults, sweep_windows=0)
    assert found.ticks - found.ticks_without_answer == 8 + np.sum(
        [tick.label is not None for tick in ticks]
    )
    assert found.ticks_below_floor == sum(tick.no_answer == "below_floor" for tick in ticks)
    silent = audit(bundle, planted.drives[:1], faults=["a:drop", "b:drop"], sweep_windows=0)
    assert "because of the rig's accuracy floor" in silent.answer["What it cost"]
    assert (silent.scored, silent.subsets[-1].agreement) == (True, 1)
    assert (found.checks[0].name, found.checks[0].limit, found.passed) == ("floor", 0.84, True)


def test_a_sensor_that_misleads_in_the_field_gets_the_shares(planted, copy, tmp_path, caplog):
    def reversed_c(values, sign, noise, _):
        values[:, 2] *= -1

    bundle = copy(planted.sound)
    field = write_drives(tmp_path, 7, 4, change=reversed_c)
    assert "shares" not in (bundle / "calibration.json").read_text()
    calibrate(bundle, field)
    assert "will answer with the classes' shares: a+c, b+c, c." in caplog.text
    last = list(replay(bundle, field[0], faults=["a:drop", "b:drop"]))[-1]
    assert last.probs == pytest.approx([0.5, 0.5], abs=0.01)
    assert sorted(last.label_set) == ["down", "up"]

    calibrate(bundle, planted.drives[:4])
    assert all(fit.plain for fit in load_bundle(bundle).calibration.subsets)
