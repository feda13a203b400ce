import threading

import numpy as np
import pytest

from limphome.runtime import InputError, inspect, load_bundle, load_rig, record, replay
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import Drive
from limphome.tools.player.player import Player
from support.rigs import MS, make_rig, run_core

SENSOR = {"link": "port", "rate_hz": 100}
RIG = make_rig({"s": {**SENSOR, "signals": ["x"]}, "other": {**SENSOR, "signals": ["y"]}})
N = np.arange(3000)
T, WITHIN = N / 100, (N >= 1000) & (N < 2000)


def rows_under(fault, rig=RIG):
    """Both signals count the lines, which come at 100 Hz for 30 s."""
    (step,) = run_core(
        rig,
        {"port": [(n * 10 * MS, 0, b"%d,%d\n" % (n, n)) for n in N]},
        30_000 * MS,
        faults=[fault],
    )
    assert all((each.rows[:, 0] == N).all() for each in step.arrivals[1:])
    return step.arrivals[0].row_ns / 1e9, step.arrivals[0].rows.squeeze()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("freeze", 999), ("bias=-2.5", N - 2.5), ("drift=3", N + 3 * (T - 10))],
)
def test_a_fault_changes_its_sensors_values_for_its_time(fault, expected):
    t, values = rows_under(f"s:{fault}@10-20")
    np.testing.assert_allclose([t, values], [T, np.where(WITHIN, expected, N)])


def test_noise_has_the_deviation_asked_for():
    errors = rows_under("s:noise=0.5@10-20")[1] - N
    assert (errors[WITHIN].std(), errors[WITHIN].mean()) == pytest.approx((0.5, 0), abs=0.04)
    assert not errors[~WITHIN].any()


def test_a_share_of_samples_is_lost():
    kept = np.isin(N, rows_under("s:lose=0.3@10-20")[1])
    assert (kept[WITHIN].mean(), kept[~WITHIN].mean()) == (pytest.approx(0.7, abs=0.04), 1)


def test_delayed_samples_come_late_and_never_out_of_order():
    t, values = rows_under("s:delay=0.5@10-20")
    assert values.tolist() == [*range(1950), *range(2000, 3000)]
    np.testing.assert_allclose(t, values / 100 + 0.5 * WITHIN[values.astype(int)])


@pytest.mark.parametrize(("rows", "spans"), [(1, 250), (50, 20)])
def test_a_share_of_rows_is_occluded_in_spans_however_short_the_window(rows, spans):
    rig = make_rig({"s": {**SENSOR, "signals": ["x"]}}, window_s=rows / 100)
    hidden = rows_under("s:occlude=0.25@10-20", rig)[1] != N
    assert (hidden[WITHIN].mean(), hidden[~WITHIN].any()) == (pytest.approx(0.25, abs=0.01), False)
    assert np.diff(hidden).sum() / 2 == pytest.approx(spans, rel=0.3)


def test_a_camera_is_occluded_in_part_of_each_frame():
    rig = make_rig({"s": {**SENSOR, "signals": ["x", "y"], "shape": [2, 1]}})
    assert (rows_under("s:occlude=0.5", rig)[1] == np.column_stack([0 * N, N])).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("s:noise", "needs one"),
        ("s:freeze=1", "takes no amount"),
        ("s:lose=30", "from 0 to 1"),
        ("s:noise=-1", "from 0 up"),
        ("s:noise=nan", "is not of the form"),
        ("s:noise=1sd", "in a command that is given a bundle"),
        ("s:nois=1", "Did you mean 'noise'"),
    ],
)
def test_a_wrong_fault_is_refused(fault, message):
    with pytest.raises(InputError, match=message):
        parse_faults([fault], RIG)


def test_an_amount_in_sd_is_in_each_signals_deviation_in_training(bundle, material):
    loaded = load_bundle(bundle)
    faults = parse_faults(["imu:bias=2sd"], loaded.rig, loaded.profiles)
    clean, biased = (
        next(Drive(material.held_out[0], loaded.rig).steps(each)[1]).arrivals[0]
        for each in ((), faults)
    )
    rows = np.vstack(
        [
            np.loadtxt(drive / "imu.csv", delimiter=",", skiprows=1)[:, 1:]
            for drive in material.training
        ]
    )
    assert (biased.rows - clean.rows).mean(axis=0) == pytest.approx(2 * rows.std(axis=0), rel=0.03)
    answers = [
        [t.probs for t in replay(bundle, material.held_out[0], faults=each)]
        for each in ([], ["imu:bias=2sd"])
    ]
    assert answers[0] != answers[1]


def played(rig, drive, faults, out):
    with Player(rig, drive, faults=faults) as player:
        player.write_rig(out.with_suffix(".toml"))
        playing = threading.Thread(target=player.play)

        def play_once_recording(_status):
            # A recorder that is slow to open its ports would flush the first rows away.
            if playing.ident is None:
                playing.start()

        record(out.with_suffix(".toml"), out, duration_s=3, on_status=play_once_recording)
        playing.join()
    return out


def test_the_player_sends_what_a_replay_injects_from_tables_and_from_raw_data(material, tmp_path):
    rig = load_rig(material.rig)
    faults = [
        "imu:noise=0.5@0.2-",
        "imu:lose=0.1",
        "imu:occlude=0.2",
        "current:drift=1",
        "current:delay=0.3@1-",
    ]
    faults += ["odometry:freeze@1-", "odometry:bias=0.2"]
    source = material.held_out[0]
    for name in ("tables", "raw"):
        expected = next(Drive(source, rig).steps(parse_faults(faults, rig))[1])
        source = played(rig, source, faults, tmp_path / name)
        for ours, theirs in zip(
            next(Drive(source, rig).steps()[1]).arrivals, expected.arrivals, strict=True
        ):
            assert len(ours.rows) > 12
            np.testing.assert_allclose(ours.rows, theirs.rows[: len(ours.rows)], atol=1e-3)
        assert inspect(rig, source).sensors["current"].max_gap_s > 0.33
