"""Frozen sensors, by a limit in the rig and by what training has learned."""

import numpy as np
import pytest

from limphome.runtime import inspect, load_bundle, load_dataset, load_rig, replay
from limphome.runtime.core.health.frozen import FrozenLimitLearner
from limphome.runtime.core.input_stats import profile_of
from limphome.runtime.rig.feeds import FrozenLimit, Sensor
from limphome.runtime.rig.parse import stored_rig
from support.rigs import MS, changes_ms, run_core, serial_rig


@pytest.mark.parametrize(
    ("still", "at_zero", "caught"),
    [(b"7,7", False, True), (b"0,0", True, True), (b"0,7", False, False)],
)
def test_a_frozen_sensor_leaves_and_returns_only_with_a_window_of_new_rows(still, at_zero, caught):
    packets = [
        (n * 10 * MS, 0, (still if 50 <= n < 100 else b"%d,7" % (n + 100)) + b"\n")
        for n in range(150)
    ]
    steps = run_core(serial_rig(frozen_s=0.2, frozen_at_zero=at_zero), {"port": packets}, 1490 * MS)
    assert (
        changes_ms(steps)[1:] == [(690, "frozen"), (1000, "refilling"), (1090, "present")] * caught
    )


def reasons(bundle, drive, faults=()):
    return {
        tuple(tick.absent.items())
        for tick in replay(bundle, drive, faults=faults)
        if 11 < tick.t < 20
    }


def test_a_frozen_or_zeroed_imu_is_caught_by_default_also_with_another_rig(bundle, material):
    for fault in ("imu:freeze@10-20", "imu:occlude=1@10-20"):
        assert reasons(bundle, material.held_out[0], [fault]) == {(("imu", "frozen"),)}
    rig = load_bundle(bundle).rig_for_run(material.rig)
    (outage,) = (
        inspect(rig, material.held_out[0], faults=["imu:freeze@10-20"]).sensors["imu"].outages
    )
    assert (outage.start_s, outage.end_s, outage.reason) == (10.08, 20.49, "frozen")
    assert stored_rig(rig.files, "a recording").sensors[0].frozen_limit.seconds == 0.1


def test_a_parked_vehicle_raises_no_alarm_though_training_never_stopped(bundle, material):
    assert reasons(
        bundle, material.held_out[0], ["odometry:occlude=1@5-", "current:occlude=1@5-"]
    ) == {()}


@pytest.mark.parametrize(
    ("signals", "means", "expected"),
    [
        (["ax", "ay", "az"], [0, 0, 9.8], FrozenLimit(0.4, at_zero=True)),
        (["vx", "vy", "wz"], [1, 0, 0], FrozenLimit(0.4, at_zero=False)),
        (["RMC.lat", "RMC.lon", "GGA.altitude"], [48, 11, 500], None),
    ],
)
def test_a_hiccup_and_doubled_rows_leave_a_limit_and_only_gravity_makes_zeros_frozen(
    signals, means, expected
):
    rows = np.random.default_rng(0).normal(means, 0.1, (500, 3)).repeat(2, axis=0)
    rows[100:110] = rows[100]
    learner = FrozenLimitLearner(Sensor("s", "link", tuple(signals), (), 100, 50))
    learner.add(rows)
    assert learner.frozen_limit(profile_of(rows.reshape(-1, 50, 3).transpose(0, 2, 1))) == expected


def test_a_sensor_that_stood_still_in_training_gets_no_limit_and_the_rig_has_the_last_word(
    material, copy, tmp_path
):
    drive = copy(material.training[0])
    table = np.loadtxt(drive / "chassis.csv", delimiter=",", skiprows=1)
    table[100:130, 1:3] = 0.5
    np.savetxt(drive / "chassis.csv", table, delimiter=",", header="time,curL,curR,velL,velR")
    (tmp_path / "vehicle.dbc").write_bytes(material.rig.with_name("vehicle.dbc").read_bytes())
    (tmp_path / "rig.toml").write_text(
        material.rig.read_text().replace("rate_hz = 100", "rate_hz = 100\nfrozen_s = inf")
    )
    learned = load_dataset(load_rig(tmp_path / "rig.toml"), [drive]).rig
    assert [sensor.frozen_limit for sensor in learned.sensors] == [
        FrozenLimit(np.inf),
        None,
        FrozenLimit(1, at_zero=False),
    ]


def test_on_borealtc_the_imu_gets_a_limit_and_the_wheels_and_motors_none(data, tmp_path):
    from limphome.tools.demo.borealtc import copy_runs, find_runs

    made = copy_runs(find_runs(data / "borealtc"), tmp_path)
    learned = load_dataset(made.rig, made.training[::2]).rig
    assert [sensor.frozen_limit for sensor in learned.sensors] == [
        FrozenLimit(0.1, at_zero=True),
        None,
        None,
    ]
    outages = [
        o
        for drive in made.held_out
        for sensor in inspect(learned, drive).sensors.values()
        for o in sensor.outages
    ]
    assert "frozen" not in {outage.reason for outage in outages}
