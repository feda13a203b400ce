"""Other people's CAN logs, Parquet tables and ROS bags as drives, and the example rigs on real
ones.
"""

import datetime
import gzip
import json
import sys

import can
import numpy as np
import polars as pl
import pytest

from limphome.runtime import InputError, inspect, load_rig, offers
from limphome.runtime.blocks import ERROR_FLAG, frame_id_of
from limphome.runtime.drives.drive import Drive
from limphome.runtime.drives.formats import reading
from limphome.runtime.drives.formats.can_logs import mdf_blocks
from support.can_logs import frames_of
from support.commands import limphome, refusal
from support.pages import examples
from support.rigs import make_rig, serial_rig

CAN_RIG = make_rig({"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}})
EXAMPLES = dict(
    zip(
        ["rav4", "rav4 notes", "truck", "truck notes", "husky"],
        examples("docs/examples.md", "toml"),
        strict=True,
    )
)


def rows_of(folder, rig):
    steps = list(Drive(folder, rig).steps()[1])
    return {
        name: np.vstack(
            [np.column_stack([s.arrivals[at].row_ns / 1e9, s.arrivals[at].rows]) for s in steps]
        )
        for at, name in enumerate(rig.sensor_names)
    }


def same_frames(found, expected, *, times=True):
    assert [each[1:] for each in found] == [each[1:] for each in expected]
    elapsed = [
        np.array([each[0] for each in frames]) - frames[0][0] for frames in (found, expected)
    ]
    assert not times or np.abs(elapsed[0] - elapsed[1]).max() <= 1000


@pytest.mark.parametrize("suffix", ["asc", "csv", "trc"])
def test_one_capture_in_four_formats_gives_the_same_frames(data, suffix, monkeypatch, caplog):
    monkeypatch.setattr(reading, "PIECE_CHARS", 2000)
    found, expected = (
        frames_of(data / f"wire/can_formats/multiple_CAN.{each}") for each in (suffix, "log")
    )
    assert len(found) == 164
    same_frames(found, expected)
    assert not caplog.text


@pytest.mark.parametrize("suffix", ["asc", "trc"])
def test_buses_have_the_numbers_that_the_log_gives_them(data, suffix):
    path = data / f"wire/can_formats/multiple_CAN.{suffix}"
    assert {offer.detail.split(",")[0] for offer in offers(path)} == {"bus 1", "bus 2"}


@pytest.mark.parametrize(
    "name",
    [
        *(
            "multiple_CAN.log",
            "savvycan_candump.log",
            "issue_1256.asc",
            "logfile.asc",
            "test_CanErrorFrames.asc",
        ),
        *(
            "test_CanFdMessage.asc",
            "test_CanFdMessage64.asc",
            "test_CanFdMessage64.blf",
            "test_CanMessage.blf",
        ),
        *(
            "test_CanMessage_V1_1.trc",
            "test_CanMessage_V2_1.trc",
            "../can_j1939/truck_with_gnss.MF4",
        ),
    ],
)
def test_real_logs_give_the_frames_that_python_can_reads(data, name, caplog):
    path = data / "wire/can_formats" / name
    with can.LogReader(path) as reader:
        expected = [
            (round(each.timestamp * 1e9), frame_id_of(each), bytes(each.data)) for each in reader
        ]
    found = frames_of(path)
    same_frames(
        *(
            [(t, ERROR_FLAG, b"") if n & ERROR_FLAG else (t, n, d) for t, n, d in f]
            for f in (found, expected)
        )
    )
    assert "left out" not in caplog.text


def test_savvycans_table_and_a_log_with_comments(data):
    folder = data / "wire/can_formats"
    same_frames(
        frames_of(folder / "savvycan_gvret.csv"),
        frames_of(folder / "savvycan_candump.log"),
        times=False,
    )
    assert frames_of(folder / "savvycan_gvret.csv")[0][0] == 166_064_000_000
    assert len(frames_of(folder / "n2k_with_comments.log")) == (
        folder / "n2k_with_comments.log"
    ).read_text().count("\n(")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "bus.txt",
            " (1.5)  can0  100   [2]  07 01\n (1.51)  can0  RX - -  100  [02]  08 01   '..'\n "
            "(1.52) can0 100 [2] 09",
        ),
        (
            "bus.log",
            " (1970-01-01 00:00:01.500000)  can0  100   [2]  07 01\n"
            " (1970-01-01 00:00:01.510000)  can0  100 [2] 08 01\n?",
        ),
        (
            "Bus.ASC.gz",
            "base dec timestamps relative\n 1.0 Start\n 0.5 1 256 Rx d 2 7 1\n"
            " 0.01 1 256 Rx d 2 8 1\n 0.1 1 256 Rx d 2 9",
        ),
        (
            "bus.csv",
            "Time Stamp,ID,Extended,Dir,Bus,LEN,D1\n"
            "1500000,0x100,false,Rx,0,2,7,01\n\n1510000,100,false,Rx,0,2,08,01,00\n"
            "1520000,100,false,Rx,0,2,09,0",
        ),
        (
            "bus.trc",
            ";$FILEVERSION=1.1\n 1) 1500.0 Rx 0100 2 07 01\n 2) 1510.0 Rx 0100 2 08 01\n 3) "
            "1520.0 Rx 0100 2 09",
        ),
    ],
)
def test_other_spellings_of_a_log_are_read_and_a_cut_frame_is_never_passed_over_in_silence(
    tmp_path, caplog, name, content
):
    (tmp_path / name).write_bytes(
        gzip.compress(content.encode()) if name.endswith("gz") else content.encode()
    )
    assert rows_of(tmp_path, CAN_RIG)["s"].tolist() == [[1.5, 263], [1.51, 264]]
    doubtful = {"Bus.ASC.gz": "cut short inside line 5", "bus.csv": "cut short inside line 5"}
    assert doubtful.get(name, "1 lines that are not frames are left out") in caplog.text


def test_an_mf4_with_a_group_for_each_bus_is_merged_by_time(tmp_path, monkeypatch):
    from asammdf import MDF

    for bus in (0, 1):
        with can.MF4Writer(tmp_path / f"{bus}.mf4") as writer:
            for t in range(bus, 40, 2):
                writer(
                    can.Message(
                        timestamp=1e9 + t,
                        arbitration_id=t,
                        is_extended_id=False,
                        data=[t] * (t % 9),
                        channel=bus,
                    )
                )
    MDF.stack([tmp_path / "0.mf4", tmp_path / "1.mf4"]).save(tmp_path / "both.mf4")
    monkeypatch.setattr(mdf_blocks, "CHUNK_BYTES", 600)
    assert [each[1:] for each in frames_of(tmp_path / "both.mf4")] == [
        (t, bytes([t] * (t % 9))) for t in range(40)
    ]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("bus.txt", "can_j1939/marine_engine.candump.txt", "its frames have no times"),
        ("port.log", "gnss_nmea/neo-m8n.log", "it has no times"),
        ("port.ubx", "gnss_ubx/2023-4-17_82912_serial-COM3.ubx", "it has no times"),
        (
            "bus.log",
            "can_formats/savvycan_candump.log",
            "move in steps of 1 s, which is too coarse for s",
        ),
        *(
            (f"bus.{kind}", "serial_binary/novatel_bestpos.gps", f"bus.{kind}")
            for kind in ("asc", "blf", "trc", "mf4", "parquet")
        ),
    ],
)
def test_a_file_that_cannot_be_a_drive_is_refused_with_the_cause(
    data, tmp_path, name, source, message
):
    (tmp_path / name).symlink_to(data / "wire" / source)
    rig = make_rig(
        {"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}},
        dbc='BO_ 538 FAST: 8 A\n SG_ a : 0|8@1+ (1,0) [0|0] "" B\n',
    )
    with pytest.raises(InputError, match=message):
        inspect(serial_rig() if name.startswith("port") else rig, tmp_path)


@pytest.mark.parametrize("times", [[5] * 200, [0.001, 0.0009] * 100])
def test_times_that_do_not_move_on_are_refused(tmp_path, times):
    (tmp_path / "bus.log").write_text("".join(f"({t:.6f}) can0 100#0701\n" for t in times))
    with pytest.raises(InputError, match="200 rows of s lie within"):
        inspect(CAN_RIG, tmp_path)


def test_a_unit_that_starts_late_and_errors_on_another_bus_are_no_fault_of_the_log(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "PIECE_CHARS", 3000)
    lines = [
        f"({t / 100:.6f}) can0 {'100' if t >= 500 else '222'}#0701\n({t / 100:.6f}) can1 "
        "20000008#00\n"
        for t in range(600)
    ]
    (tmp_path / "bus.log").write_text("".join(lines))
    found = inspect(CAN_RIG, tmp_path)
    assert (
        found.sensors["s"].rows,
        found.sensors["s"].rejected,
        found.buses["bus"].error_frames,
    ) == (100, 0, 0)


def test_no_asc_or_trc_frame_is_lost_for_its_time_or_its_bytes(tmp_path):
    (tmp_path / "a.asc").write_text(
        "base hex\n-0.5 1 1 Rx d 1 EC\n\0\0 2 1 1 Rx d 1 EC\n1600000000,5 CAN 1 1 Rx d 1 EC\n"
    )
    (tmp_path / "a.trc").write_text(";\n 1) 5 0001 1 EC\n")
    assert [t / 1e9 for t, _, _ in frames_of(tmp_path / "a.asc")] == [-0.5, 2, 1600000000.5]
    assert frames_of(tmp_path / "a.trc") == [(5_000_000, 1, b"\xec")]


def test_a_format_whose_library_is_missing_names_the_extra(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "asammdf", None)
    with pytest.raises(InputError, match=r"its \[mf4\] extra"):
        offers(data / "wire/can_j1939/truck_with_gnss.MF4")


@pytest.mark.parametrize(
    ("times", "config"),
    [
        ([1.5, 1.51, 1.52], ""),
        (
            [
                datetime.datetime(1970, 1, 1, 0, 0, 1, 500_000 + 10_000 * n, datetime.timezone.utc)
                for n in range(3)
            ],
            "",
        ),
        ([datetime.timedelta(milliseconds=1500 + 10 * n) for n in range(3)], ""),
        (
            [500_000_000, 510_000_000, 520_000_000],
            "files.s = {file = 's.parquet', time_unit = 'ns', offset_s = 1}",
        ),
    ],
)
def test_a_parquet_table(tmp_path, times, config):
    table = {
        "Time": times,
        "X": pl.Series([0.1, None, 3], dtype=pl.Float32),
        "y": [True, True, False],
        "z": [[1]] * 3,
    }
    pl.DataFrame(table).write_parquet(tmp_path / "s.parquet")
    (tmp_path / "drive.toml").write_text(config)
    assert rows_of(tmp_path, serial_rig())["s"].tolist() == [
        [1.5, float(np.float32(0.1)), 1],
        [1.52, 3, 0],
    ]


def example(name, source, folder):
    """The source's files, with the example's rig and notes beside them."""
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    (folder / "rig.toml").write_text(EXAMPLES[name])
    (folder / "drive.toml").write_text(EXAMPLES[f"{name} notes"])
    return load_rig(folder / "rig.toml")


def assert_healthy(rig, folder):
    for name, report in inspect(rig, folder).sensors.items():
        assert (name, report.outages, report.rejected, report.suggested) == (name, [], 0, {})


def test_the_rav4_example(data, tmp_path):
    rig = example("rav4", data / "wire/comma2k19_rav4", tmp_path)
    found = rows_of(tmp_path, rig)
    assert_healthy(rig, tmp_path)
    radar = pl.read_csv(tmp_path / "radar.csv").filter(address=528)[:, :4].to_numpy()
    ours = found["radar"][np.abs(found["radar"][:, :1] - radar[:, 0]).argmin(axis=0)]
    assert len(radar) > 500
    np.testing.assert_allclose(
        ours[:, [0, 2, 3]], radar[:, [0, 2, 3]] * [1, -1, 1], rtol=0, atol=1e-9
    )
    np.testing.assert_allclose(ours[:, 1] + 2.685, radar[:, 1], atol=0.02)
    accel, gyro, speed = (
        pl.read_csv(tmp_path / f"{n}.csv").to_numpy()
        for n in ("imu_accel", "imu_gyro", "expected_speed")
    )
    np.testing.assert_allclose(found["imu"], np.hstack([accel, gyro[:, 1:]]), rtol=1e-12)
    np.testing.assert_allclose(found["wheels"][:, 1:].mean(axis=1) / 3.6, speed[:, 1])
    assert len(found["gnss"]) == 579


def test_the_truck_example(data, tmp_path):
    rig = example("truck", data / "wire/can_j1939", tmp_path)
    found, expected = rows_of(tmp_path, rig), pl.read_csv(tmp_path / "truck_with_gnss.expected.csv")
    with can.MF4Reader(tmp_path / "truck_with_gnss.MF4") as reader:
        imu = [each.timestamp for each in reader if each.arbitration_id == 9 and each.data[0] & 1]
    np.testing.assert_allclose(found["imu"][:, 0], imu, rtol=0, atol=2e-6)
    for name, signal in (("engine", "EngineSpeed"), ("speed", "WheelBasedVehicleSpeed")):
        theirs = expected.filter(signal=signal)["t_rel_s", "value"].to_numpy()
        np.testing.assert_allclose(found[name] - [1635188454, 0], theirs, rtol=0, atol=2e-6)


def test_the_husky_example_gives_the_same_rows_from_ros_1_and_ros_2(data, tmp_path):
    (tmp_path / "rig.toml").write_text(EXAMPLES["husky"])
    (tmp_path / "run.bag").symlink_to(data / "wire/ros/husky_ros1.bag")
    rig = load_rig(tmp_path / "rig.toml")
    one, two = rows_of(tmp_path, rig), rows_of(data / "wire/ros/husky", rig)
    assert {name: len(rows) for name, rows in one.items()} == {
        "imu": 11865,
        "odometry": 3952,
        "gnss": 989,
    }
    assert all(np.array_equal(one[name], two[name]) for name in one)
    assert_healthy(rig, tmp_path)
    # The wheels and the GNSS tell the same distance.
    north, east = np.diff(one["gnss"][::5, 1:3], axis=0).T * 111_200
    driven = np.abs(one["odometry"][1:, 1]) @ np.diff(one["odometry"][:, 0])
    assert np.hypot(north, east * np.cos(np.radians(one["gnss"][0, 1]))).sum() == pytest.approx(
        driven, rel=0.15
    )


@pytest.mark.parametrize(
    ("topic", "field", "message"),
    [
        ("fix", "latitude", None),
        ("fix", "lattitude", "has no number 'lattitude'. Did you mean 'latitude'"),
        ("fix", "position_covariance", "has 10 values, and the rig expects 2"),
        ("bestpos", "lat", "does not define novatel_oem7_msgs/msg/BESTPOS"),
    ],
)
def test_a_bare_sqlite_bag_feeds_a_serial_sensor_by_topic_and_field(
    data, tmp_path, topic, field, message
):
    (tmp_path / "a.db3").symlink_to(data / "wire/ros/novatel_bestpos.db3")
    entry = (
        f"file = 'a.db3', topic = '/novatel/oem7/{topic}', columns = {{x = '{field}', y = "
        f"'longitude'}}"
    )
    (tmp_path / "drive.toml").write_text(f"files.s = {{{entry}}}")
    if message:
        with pytest.raises(InputError, match=message):
            rows_of(tmp_path, serial_rig())
    else:
        assert rows_of(tmp_path, serial_rig())["s"][:, 1:] == pytest.approx(
            np.array([[51.15, -114.03]] * 11), abs=0.1
        )


def test_inspect_lists_what_a_file_offers(data, material):
    folder = data / "wire/can_j1939"
    dbc = folder / "CSS-Electronics-SAE-J1939-DEMO.dbc"
    listed = limphome("inspect", folder / "truck_with_gnss.MF4", "--dbc", dbc).stdout
    assert (
        "EEC1  bus 1, 0x0CF00400 (as J1939: PGN 61444 from 0), 8 bytes, 12719 times, 100 Hz\n    "
        "EEC1.EngineSpeed" in listed
    )
    assert [each["name"] for each in json.loads(limphome("inspect", dbc, "--json").stdout)] == [
        "EEC1",
        "CCVS1",
    ]
    fix = next(each for each in offers(data / "wire/ros/husky") if each.name == "/fix")
    assert (fix.count, round(fix.rate_hz, 1), "latitude" in fix.signals) == (989, 2.5, True)
    assert offers(material.training[0] / "imu.csv")[0].signals[:2] == ["time", "wx"]
    assert offers(material.rig)[1].signals == ["MOTORS.curL", "MOTORS.curR"]
    assert "is a folder" in refusal("inspect", material.training[0])


def test_inspect_suggests_a_rate_and_a_timeout_that_then_give_no_outage(tmp_path):
    times = np.arange(4000) // 10 / 10 + np.arange(4000) % 10 * 1e-4  # 100 Hz, in bursts of ten
    np.savetxt(tmp_path / "s.csv", np.column_stack([times] * 3), delimiter=",", header="time,x,y")
    report = inspect(serial_rig(rate_hz=50, window_s=1), tmp_path).sensors["s"]
    assert report.suggested == {"rate_hz": 100, "timeout_s": 0.2}
    assert report.outages
    assert_healthy(serial_rig(window_s=1, **report.suggested), tmp_path)
