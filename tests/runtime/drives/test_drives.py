import dataclasses
import gzip

import numpy as np
import pytest

from limphome.runtime import InputError, inspect, load_dataset
from limphome.runtime.drives import drive
from limphome.runtime.drives.drive import Drive, open_drives
from limphome.runtime.drives.formats import reading
from limphome.runtime.drives.groups import groups_of
from limphome.runtime.rig.targets import labels_of
from support.rigs import MS, make_rig, serial_rig

CLEAN = "time,x,y\n0.5,1.25,-2\n0.51,1234.5,4\n0.52,5,6e-3\n"
ROWS = ([0, 10 * MS, 20 * MS], [[1.25, -2], [1234.5, 4], [5, 0.006]])
CAN_RIG = make_rig(
    {
        "fast": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a", "FAST.b"]},
        "slow": {"link": "bus", "rate_hz": 50, "signals": ["SLOW.c"]},
    },
    regimes={"r": {"link": "bus", "signal": "FAST.a", "edges": [2], "names": ["low", "high"]}},
)


@pytest.fixture
def write(tmp_path):
    def write_files(**files):
        for name, content in files.items():
            (tmp_path / name.replace("__", ".")).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return tmp_path

    return write_files


def rows_of(folder, rig=None, sensor=0):
    start_ns, steps = Drive(folder, rig or serial_rig()).steps()
    arrivals = [step.arrivals[sensor] for step in steps]
    return (
        (np.concatenate([each.row_ns for each in arrivals]) - start_ns).tolist(),
        np.concatenate([each.rows for each in arrivals]).tolist(),
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("6e-3\n", '"6e-3"'),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Trial 3, by the lake\n\n" + CLEAN.upper(),
        "# " + CLEAN,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n0.51", "\n\n,,\n0.51") + "\n\n",
        CLEAN.replace("y\n", "y\ns,m,m\n") + "Total,1,2\n",
        '"Y [m]","note","Time (ms)","X"\n"-2","a, b","500","1.25"\n"4","","510","1234.5"\n'
        '"0.006","","520","5"\n',
        CLEAN.replace("\n0.", "\n2026-03-14T09:30:00.").replace("time", "timestamp"),
        CLEAN.replace("\n0.5,", "\n2026-03-14 10:30:00.5+01:00,").replace(
            "\n0.", "\n2026/03/14 09:30:00."
        ),
        CLEAN.replace("\n0.", "\n1773480600."),
        "Time,09:30\n" + CLEAN,
        CLEAN.replace("time", "t (s)"),
        CLEAN.replace("y\n", "y,note\n").replace("4\n", '4,"two\nlines"\n'),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_rows(write, content):
    assert rows_of(write(s__csv=content)) == ROWS


def test_a_table_may_be_gzipped_and_named_after_its_link_in_any_case(write):
    assert rows_of(write(Port__CSV__gz=gzip.compress(CLEAN.encode()))) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header with a column 'time'"),
        ("time,x,y\n", "holds no data"),
        (CLEAN.replace("time", "tiem"), "Did you mean 'tiem'"),
        (CLEAN.replace("y", "yy"), "has no column 'y'. Did you mean 'yy'"),
        (CLEAN.replace("x,y", "x,y,x"), "more than one column 'x'"),
        (
            CLEAN.replace("1234.5", '"1,234.5"'),
            "line 3: '1,234.5' in column 'x' is not a plain number",
        ),
        (CLEAN.replace(",", ";").replace("1234.5", "1,234"), "line 3: '1,234'"),
        (CLEAN.replace(".", ","), "more cells than the header"),
        (CLEAN.replace("\n0.", "\n03/04/2026 09:30:00."), "line 2: write the time"),
        (CLEAN + "\n-7,1,1\n", "line 6: time jumps by -7.52 s"),
        (CLEAN + "1773480600,1,1\n", "line 5: time jumps"),
        ("time,x,y\n0,1,1\n10,1,1\n20,1,1\n", "rows are 10 s apart, and the rig expects 0.01 s"),
        ("time,x,y\n1773480600000,1,1\n", "Give the unit in the header"),
        (CLEAN.replace("time", "T"), "has no column 'time'"),
        (
            CLEAN.replace("y\n", "y,note\n").replace("2\n", '2,"\n').replace("3\n", '3,"\n'),
            "line 2: a stray quote",
        ),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "1" * 6_000_000, "a line longer than the limit"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_an_ambiguous_table_is_refused_with_the_cause(write, content, message):
    with pytest.raises(InputError, match=r"s\.csv") as caught:
        rows_of(write(s__csv=content))
    assert message in str(caught.value)


def test_garbled_rows_are_rejected_and_empty_ones_are_no_sample(write):
    folder = write(s__csv=CLEAN + "0.53,1,?!\n0.54,1,\n0.55,,\n0.56,1,20.57,3,4\n0.58,NaN,1\n")
    found = inspect(serial_rig(), folder).sensors["s"]
    assert (found.rows, found.rejected) == (3, 4)


def test_a_short_row_is_torn_even_if_it_reaches_the_signals(write):
    found = inspect(
        serial_rig(), write(s__csv="time,x,y,z\n0,1,2.5,3\n0.01,1,2\n0.02,1,2.5,3\n")
    ).sensors["s"]
    assert (found.rows, found.rejected) == (2, 1)


@pytest.mark.parametrize(
    ("signal", "header"), [("acc[1]", "time,acc[0]"), ("acc", "time,acc[0]"), ("T", "t,Temp")]
)
def test_a_column_that_only_looks_like_the_signal_is_not_taken(write, signal, header):
    rig = make_rig({"s": {"link": "port", "rate_hz": 100, "signals": [signal]}}, fields=[signal])
    with pytest.raises(InputError, match="has no column"):
        rows_of(write(s__csv=f"{header}\n0,1\n"), rig)


def test_labels_on_another_clock_are_refused(write):
    folder = write(
        s__csv=CLEAN, labels__csv="start,end,label\n1000,1080,p\n", drive__toml="label = 'q'"
    )
    with pytest.raises(
        InputError, match=r"labels run from 1000.0 to 1080.0 s, and the drive from 0.5 to 0.5 s"
    ):
        load_dataset(serial_rig(), [folder])


def test_one_table_may_hold_messages_of_different_rates(write):
    folder = write(bus__csv="time,FAST.a,b,c\n0,1,2,7\n0.01,3,4,\n0.01,5,6,8\n")
    assert rows_of(folder, CAN_RIG, 0) == ([0, 10 * MS, 10 * MS], [[1, 2], [3, 4], [5, 6]])
    assert rows_of(folder, CAN_RIG, 1) == ([0, 10 * MS], [[7], [8]])


def test_a_sensor_with_no_file_is_absent_and_a_regime_finds_its_signal_in_a_sensors_table(
    write, caplog
):
    (step,) = Drive(write(fast__csv="time,a,b\n0,1,0\n0.01,1,0\n0.02,3,0\n"), CAN_RIG).steps()[1]
    assert "no data for slow, which is absent throughout" in caplog.text
    assert step.bands[:, 0].tolist() == [0, 1]


def test_drive_toml_maps_files_and_columns_side_by_side_and_end_to_end(write):
    config = (
        '[files]\ns = ["a.csv", "b.csv", {file = "c.csv", time = "when", columns = {y = "other"}}]'
    )
    folder = write(
        drive__toml=config,
        a__csv="t,x\n0,1\n0.01,2\n",
        b__csv="t,x\n0.02,3\n",
        c__csv="when,other\n0,7\n0.015,8\n",
    )
    assert rows_of(folder) == ([0, 10 * MS, 20 * MS], [[1, 7], [2, 7], [3, 8]])


def test_files_on_different_clocks_are_refused(write):
    with pytest.raises(InputError, match="must be on one clock"):
        rows_of(write(fast__csv="time,a,b\n0,1,0\n", slow__csv="time,c\n1773480600,1\n"), CAN_RIG)


def test_the_size_of_pieces_and_blocks_changes_nothing(material, monkeypatch):
    expected = inspect(material.rig, material.training[0], faults=["imu:drop@3-5"])
    monkeypatch.setattr(reading, "PIECE_CHARS", 3000)
    monkeypatch.setattr(drive, "BLOCK_NS", 777 * MS)
    assert inspect(material.rig, material.training[0], faults=["imu:drop@3-5"]) == expected
    assert expected.sensors["imu"].rows == 3800
    assert expected.sensors["imu"].rate_hz == pytest.approx(100)


LOG = """\
# a comment
(100.000000) can0 7FF#
(100.000100) can0 100#01000200
(100.010100)  can0 100#03000400 R

(100.015000) can0 00000100#09000900
(100.016000) can0 100#R
(100.020100) can0 100##105000600000000000000000000
(100.03
"""


def test_a_candump_log_gives_its_data_frames(write, caplog):
    assert rows_of(write(bus__log=LOG), CAN_RIG) == (
        [100_000, 10_100_000, 20_100_000],
        [[1, 1], [3, 2], [5, 3]],
    )
    assert "1 lines that are not frames are left out, the first on line 9" in caplog.text


def test_a_bus_is_never_guessed(write):
    folder = write(bus__log=LOG.replace(" can0 100#03", " can1 100#03"))
    with pytest.raises(InputError, match=r"several buses \(can0, can1\).*links.bus.log_channel"):
        rows_of(folder, CAN_RIG)
    for channel in ("1", "can1"):
        rig = dataclasses.replace(
            CAN_RIG,
            links={
                **CAN_RIG.links,
                "bus": dataclasses.replace(CAN_RIG.links["bus"], log_channel=channel),
            },
        )
        assert rows_of(folder, rig)[1] == [[3, 2]]


def labels_at(folder, seconds):
    t_ns = np.rint(np.array(seconds) * 1e9).astype(np.int64)
    return labels_of(Drive(folder, serial_rig()).labels.at("class", t_ns)).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "start,end,label\n1,2,p\n2,2.5,q\n",
        "Labels\n\nLabel;End;Start;weather\n Q ;2,5;2;wet\n;;;\nP;1,7;1;\np;2;1,5;\n",
    ],
)
def test_a_label_holds_from_its_start_up_to_its_end(write, content):
    assert labels_at(write(labels__csv=content), [0.9, 1, 1.9, 2, 2.5]) == [-1, 0, 0, 1, -1]
    assert labels_at(write(drive__toml='label = "q"'), [0.9, 1, 3]) == [1, 0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2,pp", "line 2: 'pp' is not one of the rig's classes. Did you mean 'p'"),
        ("1,3,p\n2,4,q", "lines 2 and 3 give two labels at 2 s"),
        ("1,2,p\n3,2,p", "line 3: expected a start, an end"),
        ("1,2,p\n3,,p", "line 3: expected a start, an end"),
    ],
)
def test_wrong_labels_are_refused(write, rows, message):
    with pytest.raises(InputError, match=message):
        labels_at(write(labels__csv=f"start,end,label\n{rows}\n"), [0])


def test_a_group_is_what_the_user_names_or_else_the_folder(tmp_path):
    folders = [tmp_path / name for name in ("a/run", "b/run", "c", "d", "e")]
    for folder in folders:
        folder.mkdir(parents=True)
    (tmp_path / "d/drive.toml").write_text("group = 2026-03-14")
    (tmp_path / "e/drive.toml").write_text("group = ' C'")
    opened = open_drives([*folders, tmp_path / "a/../c"], serial_rig())
    assert groups_of(opened) == ["a/run", "b/run", "c", "2026-03-14", "c"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("s", "not of the form"),
        ("t:drop", "no sensor 't'"),
        ("s:dorp", "Did you mean 'drop'"),
        ("s:drop@3-2", "does not end"),
    ],
)
def test_a_wrong_fault_is_refused(write, fault, message):
    with pytest.raises(InputError, match=message):
        inspect(serial_rig(), write(s__csv=CLEAN), faults=[fault])


def test_decoded_rows_are_a_drive_again_and_names_stay_text(write, tmp_path):
    rig = make_rig(
        {"s": {"link": "port", "rate_hz": 100, "signals": ["=x", "y"]}}, fields=["=x", "y"]
    )
    inspect(rig, write(s__csv=CLEAN.replace("x", "=x")), csv_folder=tmp_path / "rows")
    assert (tmp_path / "rows/s.csv").read_text().startswith("time,'=x,y\n0.5,1.25,-2")
    assert rows_of(tmp_path / "rows", rig) == ROWS
