"""A real minute on a Toyota RAV4's CAN bus, against the values that its publishers decoded."""

import json

import numpy as np
import pytest

from support.commands import limphome
from support.data import RAV4, write_rav4_rig


@pytest.fixture
def rav4(data, tmp_path):
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/chassis.log.gz").symlink_to(RAV4 / "bus0.log.gz")
    return write_rav4_rig(tmp_path / "rig.toml"), tmp_path / "drive"


def table(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def test_wheel_speeds_and_steering_equal_the_expected_files(rav4, tmp_path):
    limphome("inspect", *rav4, "--csv", tmp_path / "rows")
    wheels, steering = table(tmp_path / "rows/wheels.csv"), table(tmp_path / "rows/steering.csv")
    exactly = {"rtol": 0, "atol": 1e-9}
    np.testing.assert_allclose(
        wheels / [1, 3.6, 3.6, 3.6, 3.6], table(RAV4 / "expected_wheel_speed.csv"), **exactly
    )
    angle = np.column_stack([steering[:, 0], steering[:, 1] + steering[:, 2]])
    np.testing.assert_allclose(angle, table(RAV4 / "expected_steering_angle.csv"), **exactly)


def test_the_healthy_drive_has_no_outage(rav4):
    sensors = json.loads(limphome("inspect", *rav4, "--json").stdout)["sensors"]
    assert [(sensor["outages"], sensor["rejected"]) for sensor in sensors.values()] == [([], 0)] * 3
    assert sensors["wheels"]["rows"] == 4974
    assert sensors["wheels"]["max_gap_s"] == pytest.approx(0.02646, abs=1e-5)


def test_a_dropped_sensor_times_out_40_ms_after_its_last_frame(rav4):
    found = json.loads(limphome("inspect", *rav4, "--json", "--fault", "wheels:drop@10-15").stdout)
    times = table(RAV4 / "expected_wheel_speed.csv")[:, 0] - 46408.584930
    expected = {
        "start_s": times[times < 10][-1] + 0.04,
        "end_s": times[times >= 15][82],
        "reason": "timeout",
    }
    assert found["sensors"]["wheels"]["outages"] == [pytest.approx(expected, abs=1e-7)]
    assert found["sensors"]["steering"]["outages"] == []
