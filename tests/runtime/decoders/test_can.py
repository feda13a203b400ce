"""DBCs, J1939 and the checks that a rig can ask for."""

import os
import re
import tty

import numpy as np
import pytest
import tomli
import tomli_w

from limphome.runtime import InputError, inspect, load_rig, record
from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, Block, Samples
from limphome.runtime.decoders.can.dbc import parse_dbc
from limphome.runtime.drives.drive import Drive
from limphome.runtime.rig.parse import stored_rig
from limphome.tools.player.wire import Wire
from support.pages import examples
from support.rigs import DBC, MS, changes_ms, frame, make_rig, run_core

CHECKED = """\
BO_ 300 M: 4 A
 SG_ value : 0|8@1+ (1,0) [0|0] "" B
 SG_ OK : 8|1@1+ (1,0) [0|0] "" B
 SG_ COUNTER : 12|4@1+ (1,0) [0|0] "" B
 SG_ CHECKSUM : 24|8@1+ (1,0) [0|0] "" B
"""
CHECKS = {"M": {"counter": "COUNTER", "checksum": "xor8", "valid": {"OK": 1}}}
GROUPS = """\
BO_ 2566844926 CCVS: 8 A
 SG_ speed : 8|16@1+ (1,0) [0|0] "" B
 SG_ brake : 0|2@1+ (1,0) [0|0] "" B

BO_ 2348810494 TSC: 8 A
 SG_ torque : 0|8@1+ (1,0) [0|0] "" B
"""


def sensor(*signals, **more):
    return {"s": {"link": "bus", "rate_hz": 100, "signals": list(signals), **more}}


def rows(rig, frames):
    return run_core(rig, {"bus": frames}, 10**10, cuts_ns=[t for t, _, _ in frames[::2]])


def values(steps):
    return np.concatenate([step.arrivals[0].rows[:, 0] for step in steps]).tolist()


def test_every_dbc_loads_whole(data):
    paths = list(data.glob("wire/*/*.dbc"))
    assert len(paths) == 22
    for path in paths:
        assert len(parse_dbc(path.read_bytes())) == len(
            re.findall(rb"(?m)^\s*SG_ +\w", path.read_bytes())
        ), path.name
    unflagged = parse_dbc((data / "wire/dbc/gm_global_a_lowspeed.dbc").read_bytes())
    assert (
        unflagged["DriverDoorStatus.DriverDoorOpened"].message.frame_id
        == 0x10630000 | EXTENDED_FLAG
    )


@pytest.mark.parametrize(
    "flaw",
    [
        'BO_ 0x101 OTHER: 8 A\n SG_ a : 32|8@1+ (9,0) [0|0] "" B',
        'CM_ BO_ 257 "a comment with no end',
        'BA_DEF_ BO_ "Kind" ENUM "x";\nBA_ "Kind" BO_ 257 7;\nBA_ "GenMsgCycleTime" BO_ 257 '
        '"often";',
        "SIG_VALTYPE_ 256 b : 0;",
    ],
)
def test_a_flaw_elsewhere_in_a_dbc_changes_nothing(flaw):
    head, tail = (
        'BO_ 256 M: 8 A\n SG_ a : 0|32@1+ (1,0) [0|0] "" B\n SG_ b : 32|32@1+ (1,0) [0|0] "" B\n',
        "\nSIG_VALTYPE_ 256 a : 1;",
    )
    sound, flawed = (
        parse_dbc(f"{head}{tail}".encode()),
        f"\ufeff{head}{flaw}{tail}".replace(" ", "\t"),
    )
    assert parse_dbc(flawed.encode()) == sound
    assert [each.field.floating for each in sound.values()] == [True, False]


def test_a_multiplexed_signal_with_no_multiplexer_is_refused_only_if_used():
    dbc = DBC.replace("SG_ b :", "SG_ b m1 :")
    assert make_rig(sensor("FAST.a"), dbc=dbc)
    with pytest.raises(InputError, match="it has no multiplexer"):
        make_rig(sensor("FAST.b"), dbc=dbc)


def test_a_link_may_have_several_dbcs_which_need_agree_only_on_what_is_used(tmp_path):
    (tmp_path / "one.dbc").write_text(DBC)
    (tmp_path / "two.dbc").write_text(CHECKED + "\n" + DBC.replace("(0.5,0)", "(2,0)"))
    document = tomli.loads(make_rig(sensor("FAST.a")).files["rig.toml"].decode())
    document["links"]["bus"]["dbc"] = ["one.dbc", "two.dbc"]
    (tmp_path / "rig.toml").write_text(
        tomli_w.dumps(document | {"sensors": sensor("FAST.a", "M.value")})
    )
    rig = stored_rig(load_rig(tmp_path / "rig.toml").files, "stored")
    assert run_core(rig, {"bus": [frame(1, 300, 7), frame(2, 256, 5)]}, 9)[0].arrivals[
        0
    ].rows.tolist() == [[5, 7]]
    (tmp_path / "rig.toml").write_text(tomli_w.dumps(document | {"sensors": sensor("FAST.b")}))
    with pytest.raises(InputError, match=r"leaves FAST\.b in doubt: it is defined in two ways"):
        load_rig(tmp_path / "rig.toml")


def test_a_wrong_checksum_a_stuck_counter_a_flag_and_a_range_each_reject_a_frame():
    cases = [
        (1, 0x01, 0),
        (2, 0x11, 0),
        (3, 0x11, 0),
        (4, 0x41, 0),
        (5, 0x51, 1),
        (6, 0x51, 0),
        (7, 0x60, 0),
    ]
    cases += [(200, 0x71, 0), (9, 0x81, 0)]
    frames = [
        (t, 300, bytes([value, second, 0, value ^ second ^ error]))
        for t, (value, second, error) in enumerate(cases)
    ]
    rig = make_rig(sensor("M.value", ranges={"value": [0, 100]}), dbc=CHECKED, messages=CHECKS)
    assert values(rows(rig, frames)) == [1, 2, 4, 6, 9]


def test_the_player_makes_frames_that_pass_the_checks():
    rig, count = make_rig(sensor("M.value"), dbc=CHECKED, messages=CHECKS), np.arange(40)
    block = Block(40, samples={"s": [Samples(("M.value",), count, count, count[:, None] * 1.0)]})
    frames = [
        (t, 300, bytes.fromhex(line[5:].decode()))
        for t, line in Wire(rig, rig.links["bus"], [], 0).chunks(block)
    ]
    assert values(rows(rig, frames)) == count.tolist()


def test_hondas_checksum_makes_the_nibbles_of_the_id_and_the_frame_add_up_to_eight():
    dbc = CHECKED.replace("24|8@1", "24|4@1")
    frames = [(last, 300, bytes([last, 0x35, 0, 0x20 | last ^ 1])) for last in range(16)]
    frames += [(20 + last, 300, bytes([9, 0x35, 0, 0x20 | last])) for last in range(16)]
    sound = [
        data[0]
        for _, _, data in frames
        if (1 + 2 + 12 + sum(b // 16 + b % 16 for b in data)) % 16 == 8
    ]
    assert (
        values(
            rows(
                make_rig(sensor("M.value"), dbc=dbc, messages={"M": {"checksum": "honda"}}), frames
            )
        )
        == sound
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"counter": "COUNT"}, "Did you mean 'COUNTER'"),
        ({"checksum": "crc16-modbus"}, "needs a signal of 2 whole bytes"),
        ({"valid": {"OK": "yes"}}, "that mean valid"),
        ({"source": 0}, "is no J1939 message"),
    ],
)
def test_a_wrong_check_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        make_rig(sensor("M.value"), dbc=CHECKED, messages={"M": table})


def j1939(signal, frames, **options):
    rig = make_rig(sensor(signal), dbc=GROUPS, bus={"j1939": True}, **options)
    return values(
        rows(
            rig,
            [(t * MS, EXTENDED_FLAG | number, bytes.fromhex(data)) for t, number, data in frames],
        )
    )


def test_j1939_matches_by_group_and_knows_the_codes_for_not_available():
    frames = [
        (1, 0x0CFEF100, "01fffa"),
        (2, 0x18FEF100, "0200fb"),
        (3, 0x18FEF100, "ffffff"),
        (4, 0x18FEF200, "000100"),
    ]
    assert (j1939("CCVS.speed", frames), j1939("CCVS.brake", frames)) == ([0xFAFF], [1])
    assert j1939(
        "TSC.torque", [(1, 0x0C000003, "07"), (2, 0x0C002903, "08"), (3, 0x0C010003, "09")]
    ) == [7, 8]


@pytest.mark.parametrize(
    ("group", "layout", "numbers", "codes"),
    [
        (127257, "16@1-", [-32768, -3, -2, -1, 0, 0x7FFC], [0x7FFD, 0x7FFE, 0x7FFF]),
        (127251, "32@1-", [-(2**31), -1, 0x7FFF, 2**31 - 4], [2**31 - 3, 2**31 - 2, 2**31 - 1]),
        (127488, "8@1-", [-128, -1, 124], [125, 126, 127]),
        (129029, "64@1-", [-(2**63), -1, 2**62], [2**63 - 3, 2**63 - 1]),
        (130306, "16@1+", [0x7FFF, 0xFB00, 0xFFFC], [0xFFFD, 0xFFFE, 0xFFFF]),
        (127505, "4@1+", [13], [14, 15]),
        (127493, "2@1+", [0, 1, 2], [3]),  # a gear: forward, neutral and reverse
        (65280, "16@1-", [-32768, -1, 0x7FFD, 0x7FFF], []),  # a maker's own J1939 groups
        (130816, "16@1-", [-1, 0x7FFF], []),
        (130816, "16@1+", [0xFAFF], [0xFB00]),
    ],
)
def test_nmea_2000_has_its_own_codes_for_not_available(group, layout, numbers, codes):
    frame_id = EXTENDED_FLAG | 3 << 26 | group << 8
    dbc = f'BO_ {frame_id} M: 8 A\n SG_ value : 0|{layout} (1,0) [0|0] "" B\n'
    frames = [
        (t, frame_id, number.to_bytes(8, "little", signed=True))
        for t, number in enumerate(codes + numbers)
    ]
    steps = rows(make_rig(sensor("M.value"), dbc=dbc, bus={"j1939": True}), frames)
    assert values(steps) == numbers
    assert sum(len(step.arrivals[0].rejected_ns) for step in steps) == len(codes)


def test_j1939_senders_are_not_mixed():
    heard = [
        (0, 0x17, 1),
        (10, 0x05, 2),
        (20, 0x17, 3),
        (30, 0, 0xFFFF),
        (40, 0x05, 4),
        (2000, 0x17, 5),
        (4000, 0x17, 6),
    ]
    frames = [
        (t, 0x18FEF100 | source, "00" + value.to_bytes(2, "little").hex())
        for t, source, value in heard
    ]
    assert j1939("CCVS.speed", frames) == [1, 2, 4, 6]
    assert j1939("CCVS.speed", frames, messages={"CCVS": {"source": 0x17}}) == [1, 3, 5, 6]


def test_each_signal_of_a_j1939_group_may_come_from_another_sender():
    rig = make_rig(
        {**sensor("CCVS.speed"), "t": sensor("CCVS.brake")["s"]}, dbc=GROUPS, bus={"j1939": True}
    )
    frames = [
        (t, 0x98FEF100 | t % 2, bytes.fromhex("ff0700" if t % 2 else "01ffff")) for t in range(10)
    ]
    assert [len(each.rows) for each in run_core(rig, {"bus": frames}, 99)[0].arrivals] == [5, 5]


def test_the_marine_engines_speed_is_canboats(data):
    folder = data / "wire/can_j1939"
    lines = map(str.split, (folder / "marine_engine.candump.txt").read_text().splitlines())
    frames = [
        (t, int(line[1], 16) | EXTENDED_FLAG, bytes.fromhex("".join(line[3:])))
        for t, line in enumerate(lines)
    ]
    rig = make_rig(
        sensor("EEC1.EngineSpeed"), dbc=(folder / "CSS-Electronics-SAE-J1939-DEMO.dbc").read_bytes()
    )
    expected = re.findall(
        r"61444 .*Engine RPM = ([\d.]+) rpm", (folder / "marine_engine.expected.txt").read_text()
    )
    assert len(expected) == 495
    assert values(rows(rig, frames)) == pytest.approx(list(map(float, expected)), abs=0.051)


def test_obd_replies_agree_with_the_gnss_on_the_other_bus(data, tmp_path):
    folder, speeds = data / "wire/can_obd_gnss", []
    (tmp_path / "bus.MF4").symlink_to(folder / "car_obd_gnss_imu.MF4")
    for dbc, signal, bus in (
        ("OBD-v4.4", "OBD_RX.S01PID0D_VehicleSpeed", 1),
        ("canmod-gps", "gnss_speed.Speed", 2),
    ):
        rig = make_rig(
            sensor(signal, rate_hz=1),
            dbc=(folder / f"{dbc}.dbc").read_bytes(),
            bus={"log_channel": bus},
        )
        found = [step.arrivals[0] for step in Drive(tmp_path, rig).steps()[1]]
        speeds.append(
            [
                np.concatenate([each.row_ns for each in found]),
                np.vstack([each.rows for each in found])[:, 0],
            ]
        )
    assert len(speeds[0][0]) == 1203
    assert np.median(np.abs(np.interp(speeds[1][0], *speeds[0]) - 3.6 * speeds[1][1])) < 0.7


def test_error_frames_alone_make_a_sensor_invalid_and_amid_sound_ones_cost_nothing():
    frames = [frame(t * 10 * MS, 256, t, t) for t in range(50)] + [
        frame(t * 5 * MS, ERROR_FLAG | 8) for t in range(198)
    ]
    steps = run_core(make_rig(sensor("FAST.a")), {"bus": sorted(frames)}, 990 * MS)
    assert changes_ms(steps) == [(90, "present"), (530, "invalid")]
    assert steps[0].arrivals[0].rejected_ns.min() > 500 * MS


def test_requests_are_sent_at_their_rate_and_only_where_the_rig_allows(tmp_path):
    master, slave = os.openpty()
    tty.setraw(slave)
    link = tomli.loads(examples("docs/can.md", "toml")[1])["links"]["chassis"]
    link |= {"interface": "slcan", "channel": os.ttyname(slave)}
    with pytest.raises(InputError, match="Set listen_only = false"):
        make_rig(sensor("FAST.a"), bus=link)
    record(
        rig := make_rig(sensor("FAST.a"), bus=link | {"listen_only": False}),
        tmp_path,
        duration_s=0.9,
    )
    assert re.findall(rb"[tTrR]\w+", os.read(master, 9999)) == [b"t7DF802010D0000000000"] * 5
    assert inspect(rig, tmp_path).buses["bus"].error_frames == 0
