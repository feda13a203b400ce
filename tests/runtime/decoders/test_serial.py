"""What every serial protocol must do, and real captures against what others decoded from them."""

import io
import json
import os
import re
import sys
import tty

import crccheck.crc
import fuzz
import numpy as np
import pynmea2
import pytest
import pyubx2
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

from limphome.runtime import InputError, record
from limphome.runtime.decoders.checksums import CHECKSUMS
from limphome.runtime.drives.formats.ros.bags import open_bag
from support.pages import examples
from support.rigs import MS, changes_ms, run_core
from support.serial import (
    PROTOCOLS,
    VECTORNAV,
    cut,
    damaged,
    decoded,
    frames_for,
    rig_for,
    through_a_terminal,
)

NMEA, UBX = {"protocol": "nmea"}, {"protocol": "ubx"}
EACH_PROTOCOL = pytest.mark.parametrize("name", PROTOCOLS)


@EACH_PROTOCOL
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_damage_costs_one_frame_or_two_however_the_bytes_are_split(name, seed):
    rng = np.random.default_rng(seed)
    rig, values, frames = frames_for(name, 12, rng)
    stream = b"".join([*frames[:5], damaged(frames[5], rng), *frames[6:]])
    (rows,) = decoded(rig, stream)
    np.testing.assert_allclose([rows[:5], rows[-5:]], [values[:5], values[-5:]], atol=0.04)
    for chunks in (cut(stream, rng, 9), [bytes([byte]) for byte in stream]):
        steps = run_core(
            rig,
            {"port": [(n, 0, chunk) for n, chunk in enumerate(chunks)]},
            MS,
            cuts_ns=range(0, 999, 7),
        )
        np.testing.assert_array_equal(
            np.concatenate([step.arrivals[0].rows for step in steps]), rows
        )


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_a_little_fuzzing(parser):
    assert fuzz.fuzz(parser, 60, most_turns=45).startswith(parser)


@EACH_PROTOCOL
def test_garbage_is_invalid_and_silence_is_a_timeout(name):
    rng = np.random.default_rng(0)
    rig, _, frames = frames_for(name, 50, rng)
    sound = [(n * 10 * MS, 0, frame) for n, frame in enumerate(frames)]
    nonsense = [
        (n * 10 * MS, 0, bytes(rng.choice([0, 0x80, 0xF8, 0xFE], 40).tolist()))
        for n in range(50, 99)
    ]
    for later, reason in ((nonsense, "invalid"), ([], "timeout")):
        assert changes_ms(run_core(rig, {"port": sound + later}, 990 * MS))[1:] == [(530, reason)]


def test_other_traffic_is_not_garbage():
    rig, _, frames = frames_for("ubx", 50, np.random.default_rng(0))
    packets = [
        (n * 10 * MS, 0, b"".join(frames[n : n + 1]) + b"$GPTXT,01,01,02,ANTSTATUS=OK*3B\r\n")
        for n in range(99)
    ]
    assert changes_ms(run_core(rig, {"port": packets}, 990 * MS))[1:] == [(530, "timeout")]


def test_a_damaged_length_holds_up_no_later_frame():
    rig, _, frames = frames_for("ubx-raw", 3, np.random.default_rng(0))
    frames[0] = frames[0][:4] + (2044).to_bytes(2, "little") + frames[0][6:]
    (step,) = run_core(
        rig, {"port": [(n * MS, 0, frame) for n, frame in enumerate(frames)]}, 9 * MS
    )
    assert step.arrivals[0].row_ns.tolist() == [MS, 2 * MS]


@pytest.mark.parametrize(
    ("link", "text"),
    [
        ({}, "MPU6050 ready, v1.2\n1.5;-2\n"),
        ({}, "1.5\t-2\n"),
        ({}, "  1.5   -2 \n"),
        ({}, "1.5, -2,\n"),
        ({}, "X: 1.5\ty=-2\n"),
        ({}, "y:9,x:9\nACC:9,9\n1.5|-2\n"),
        ({"separator": "/"}, "1.5/-2\n"),
        ({"prefix": "IMU"}, "BAT,9,9\nIMU=1.5,-2\n9,9\nIMU2,9\n"),
    ],
)
def test_lines_as_devices_write_them(link, text):
    assert decoded(rig_for({"fields": ["x", "y"], **link}, ["x", "y"]), text.encode())[
        0
    ].tolist() == [[1.5, -2]]


def reports(path, kind):
    lines = path.with_name(f"{path.name}.chk").read_bytes().splitlines()
    return [json.loads(line) for line in lines if line.startswith(b'{"class":"%s"' % kind.encode())]


GPSD = [
    "garmin38",
    "haicom-305N",
    "mt3339",
    "neo-m8n",
    "nmea-rtk",
    "tcp-test",
    "telit-he910",
    "ublox-8",
]
GPSD = [f"gnss_nmea/{name}" for name in (*GPSD, "ublox-zed-f9p-nmea", "unicore-um621")]
GPSD += [
    f"gnss_ubx/ublox-{name}" for name in ("f9p-rtcm", "neo-m8u", "zed-f9r", "zed-f9t-ubx_nmea_l5")
]


@pytest.mark.parametrize("name", GPSD)
def test_positions_are_gpsds_through_a_real_port(data, tmp_path, name):
    path = data / f"wire/{name}.log"
    link, messages = (UBX, ["NAV-PVT"]) if "ubx/" in name else (NMEA, ["RMC", "GGA", "GLL", "GNS"])
    sensors = [[f"{message}.lat", f"{message}.lon"] for message in messages]
    ours = np.concatenate(through_a_terminal(tmp_path / "drive", link, sensors, path.read_bytes()))
    np.testing.assert_array_equal(
        ours, np.concatenate(decoded(rig_for(link, *sensors), path.read_bytes()))
    )
    theirs = np.array(
        [
            (fix["lat"], fix["lon"])
            for fix in reports(path, "TPV")
            if "lat" in fix and fix["mode"] > 1
        ]
    )
    gaps = np.abs(ours[:, None] - theirs).max(axis=2)
    assert gaps.min(axis=0).max() < 2e-7
    # gpsd reports no position from some epochs, but none of ours is far off
    assert gaps.min(axis=1).max() < 1e-3


@pytest.mark.parametrize(
    "name", [*GPSD[:10], "gnss_ubx/ublox-zed-f9r", "gnss_nmea/pygpsdata-mixed"]
)
def test_sentences_are_pynmea2s(data, name):
    stream, rmc, gga = (data / f"wire/{name}.log").read_bytes(), [], []
    for text in re.findall(rb"\$G.(?:RMC|GGA),[ -#%-~]*\*\w\w", stream):
        if (
            found := pynmea2.parse(text.decode(), check=True)
        ).is_valid and found.sentence_type == "GGA":
            gga.append(
                [
                    found.latitude,
                    found.altitude,
                    float(found.num_sats),
                    float(found.horizontal_dil or "nan"),
                ]
            )
        # pynmea2 calls a fix void for the navigational status V, which u-blox always sends. gpsd
        # does not.
        elif (
            found.sentence_type == "RMC" and found.status == "A" and found.spd_over_grnd is not None
        ):
            rmc.append([found.longitude, found.spd_over_grnd * 1852 / 3600])
    sensors = ["RMC.lon", "RMC.speed"], ["GGA.lat", "GGA.altitude", "GGA.satellites", "GGA.hdop"]
    assert rmc + gga
    for ours, theirs in zip(decoded(rig_for(NMEA, *sensors), stream), (rmc, gga), strict=True):
        theirs = np.array(theirs, float).reshape(-1, ours.shape[1])
        np.testing.assert_allclose(ours, theirs[~np.isnan(theirs).any(axis=1)], atol=1e-9)


def test_no_fix_no_checksum_and_a_makers_own_sentence_are_no_sample(data):
    rig = rig_for(NMEA, ["RMC.lat"], ["GGA.lat"], ["GLL.lat"], ["VTG.speed"], ["GSA.pdop"])
    for name in ("gnss_nmea/pygpsdata-nmeastartup.log", "gnss_ubx/2023-4-17_82912_serial-COM3.ubx"):
        assert not any(map(len, decoded(rig, (data / "wire" / name).read_bytes())))
    body = ",120000,A,4807.038,N,01131.000,E,022.4,,230394,,"
    sound = [
        f"${head}{body}*{pynmea2.NMEASentence.checksum(head + body):02x}"
        for head in ("BDRMC", "PGRMC")
    ]
    stream = "\r\n".join([f"$GPRMC{body}", f"$GPRMC{body}*00", *sound]).encode()
    (step,) = run_core(rig_for(NMEA, ["RMC.lat"], ["RMC.course"]), {"port": [(0, 0, stream)]}, MS)
    assert [(len(each.rows), len(each.rejected_ns)) for each in step.arrivals] == [(1, 2), (0, 3)]


def test_a_declared_sentence_gives_gpsds_attitudes(data, tmp_path):
    path, names = data / "wire/gnss_nmea/tnt-revolution.log", ["heading", "pitch", "roll"]
    link, sensors = (
        tomli.loads(examples("docs/serial.md", "toml")[0]),
        [[f"PTNTHTM.{name}" for name in names]],
    )
    (rows,) = through_a_terminal(tmp_path / "drive", link, sensors, path.read_bytes())
    found = re.findall(r'PTNTHTM.*\s+.*\s+(.*"ATT".*)', path.with_suffix(".log.chk").read_text())
    assert (
        rows.tolist() == [[each[name] for name in names] for each in map(json.loads, found)] != []
    )


def test_a_receivers_imu_is_gpsds(data, tmp_path):
    path = data / "wire/gnss_ubx/ublox-neo-m8u.log"
    cases = [
        (message, *kind)
        for message in ("ESF-RAW", "ESF-MEAS")
        for kind in (("Accel", "acc"), ("AngRate", "gyro"))
    ]
    sensors = [[f"{message}.{axis}{kind}" for axis in "xyz"] for message, kind, _ in cases]
    found = through_a_terminal(tmp_path / "drive", UBX, sensors, path.read_bytes())
    for rows, (message, _, key) in zip(found, cases, strict=True):
        listed = [
            each
            for each in reports(path, "IMU")
            if each["msg"] == f"UBX-{message}" and f"{key}_x" in each
        ]
        # it repeats some
        theirs = {each["timeTag"]: [each[f"{key}_{axis}"] for axis in "xyz"] for each in listed}
        assert len(rows) > 25
        np.testing.assert_allclose(rows, list(theirs.values()), atol=1e-5)


def test_ubx_frames_are_pyubx2s(data):
    names = {
        "lon": 1,
        "hMSL": 1e-3,
        "velE": 1e-3,
        "gSpeed": 1e-3,
        "headMot": 1,
        "sAcc": 1e-3,
        "pDOP": 1,
        "numSV": 1,
    }
    stream = b"".join(
        (data / f"wire/gnss_ubx/pygpsdata-MIXED{end}.log").read_bytes() for end in ("", "-RTCM3")
    )
    stream += pyubx2.UBXMessage("NAV", "NAV-PVT", pyubx2.GET, fixType=0, lon=5.0).serialize()
    fixes = [
        m
        for _, m in pyubx2.UBXReader(io.BytesIO(stream), protfilter=2)
        if m.identity == "NAV-PVT" and 0 < m.fixType < 5
    ]
    (rows,) = decoded(rig_for(UBX, [f"NAV-PVT.{name}" for name in names]), stream)
    np.testing.assert_allclose(
        rows, [[getattr(fix, name) * unit for name, unit in names.items()] for fix in fixes]
    )
    assert len(rows) == 39  # one more has a time and no position
    for kind, signal in (
        ("NAV-ATT", "pitch"),
        ("HNR-ATT", "heading"),
        ("ESF-INS", "zAccel"),
        ("HNR-INS", "yAngRate"),
    ):
        flags = [{f"{signal}Valid": valid} for valid in (0, 1)] if "INS" in kind else [{}]
        frames = [
            pyubx2.UBXMessage(kind[:3], kind, pyubx2.GET, **{signal: -1.5}, **f).serialize()
            for f in flags
        ]
        assert decoded(rig_for(UBX, [f"{kind}.{signal}"]), *frames)[0] == pytest.approx(
            np.array([[-1.5]]), abs=1e-4
        )


def test_the_vectornav_example_gives_its_authors_values(data, tmp_path):
    folder, sensors = (
        data / "wire/serial_binary",
        [["VN.ax", "VN.ay", "VN.az", "VN.pressure", "VN.yaw"]],
    )
    (rows,) = through_a_terminal(
        tmp_path / "drive", VECTORNAV, sensors, (folder / "vn100_F00294.bin").read_bytes()
    )
    theirs = np.loadtxt(
        folder / "vn100_F00294.expected.csv", delimiter=",", skiprows=1, usecols=(3, 4, 5, 10, 11)
    )
    assert (len(rows), len(theirs)) == (99, 98)
    assert (
        np.abs(rows[:, None] / [1, 1, 1, 1000, 1] / theirs - 1).max(axis=2).min(axis=0).max() < 1e-6
    )


def test_novatels_frames_can_be_declared(data):
    fields = {"lat": {"at": 36, "type": "f64"}}
    frame = {
        "sync": "AA 44 12 1C 2A 00",
        "length": 104,
        "checksum": "crc32-novatel",
        "fields": fields,
    }
    rig = rig_for({"protocol": "binary", "frames": {"BESTPOS": frame}}, ["BESTPOS.lat"])
    (rows,) = decoded(rig, (data / "wire/serial_binary/novatel_bestpos.gps").read_bytes())
    with open_bag(data / "wire/ros/novatel_bestpos.db3") as bag:
        theirs = [raw for each, _, raw in bag.messages() if each.topic.endswith("/bestpos")]
    assert len(rows) == 5
    assert all(row.tobytes() in raw for row, raw in zip(rows, theirs, strict=True))


@pytest.mark.parametrize(
    ("preset", "signals", "frames", "expected"),
    [
        ("witmotion", "ACCEL.az ACCEL.ax", "5551F0FF1800FE073EFAEA", [9.797, -0.077]),
        (
            "witmotion",
            "ANGLE.roll ANGLE.yaw",
            "55520000000000003EFADF 55538300490073C13EFAE0",
            [0.720, -87.962],
        ),
        (
            "witmotion-ble",
            "MOTION.az MOTION.yaw",
            "5561 0000 0000 0008" + "0000" * 5 + "0040",
            [9.807, 90],
        ),
        (
            "tfmini",
            "RANGE.distance RANGE.temperature",
            "5959ec0002142809e4 59 5959cf000b23d00988",
            [2.07, 58],
        ),
        (
            "tfmini",
            "RANGE.distance RANGE.strength",
            "595900005000d009db 5959595959590000 16",
            [228.73, 22873],
        ),
    ],
)
def test_presets_give_the_values_worked_out_from_their_makers_documents(
    preset, signals, frames, expected
):
    (rows,) = decoded(
        rig_for({"protocol": "binary", "preset": preset}, signals.split()), bytes.fromhex(frames)
    )
    assert rows == pytest.approx(np.array([expected]), abs=1e-3)


@given(st.binary(max_size=40))
def test_each_crc_is_crcchecks(content):
    names = "Crc8Smbus Crc8SaeJ1850 Crc8Autosar Crc16Xmodem Crc16Ibm3740 Crc16Modbus Crc32"
    ours = [
        checksum.of(content)
        for name, checksum in CHECKSUMS.items()
        if re.fullmatch("crc(?!.*novatel).*", name)
    ]
    assert ours == [getattr(crccheck.crc, name).calc(content) for name in names.split()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sync": "FA 1"}, "sync: expected bytes in hexadecimal"),
        ({"checksum": "crc16"}, "checksum: there is no checksum"),
        ({"length": 40}, "fields.pressure.at: expected a whole number from 0 to 34"),
    ],
)
def test_a_wrong_frame_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        rig_for(
            {"protocol": "binary", "frames": {"VN": VECTORNAV["frames"]["VN"] | change}}, ["VN.ax"]
        )


def test_the_start_up_string_is_all_that_is_sent(tmp_path):
    master, slave = os.openpty()
    tty.setraw(slave)
    rig = rig_for(
        {**NMEA, "startup": "$PMTK220,100*2F\r\n", "startup_hex": "A5 5A"},
        ["RMC.lat"],
        port=os.ttyname(slave),
    )
    record(rig, tmp_path, duration_s=0.3)
    assert os.read(master, 999) == b"$PMTK220,100*2F\r\n\xa5\x5a"


def test_a_protocol_can_be_added_by_an_entry_point(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="there is no protocol 'bytewise'"):
        rig_for({"protocol": "bytewise"}, ["BYTE.level"])
    (tmp_path / "own_protocol.py").write_text(examples("docs/serial.md", "python")[0])
    (info := tmp_path / "own-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[limphome.protocols]\nbytewise = own_protocol:Bytewise\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert decoded(rig_for({"protocol": "bytewise", "gain": 2}, ["BYTE.level"]), b"\1", b"\2")[
        0
    ].tolist() == [[2], [4]]
