"""The conversions and flags of each format of CAN log, and its keys in drive.toml."""

import can
import pytest

from limphome.runtime import InputError, inspect, offers
from limphome.runtime.blocks import EXTENDED_FLAG, REMOTE_FLAG, frame_id_of
from limphome.runtime.drives.formats.can_logs import mdf_blocks
from support import can_logs
from support.can_logs import by_python_can, frames_of, traffic
from support.rigs import make_rig

RIG = make_rig({"s": {"link": "bus", "rate_hz": 10, "signals": ["FAST.a"]}})
FRAMES = traffic(60, remote=False)


def python_cans_frames(path):
    with can.LogReader(path) as reader:
        return [
            (round(frame.timestamp * 1e6) * 1000, frame_id_of(frame), bytes(frame.data))
            for frame in reader
        ]


@pytest.mark.parametrize("chunk_bytes", [50, 2**20])
def test_a_canedges_virtual_channels_and_table_of_lengths_are_converted(
    tmp_path, monkeypatch, caplog, chunk_bytes
):
    monkeypatch.setattr(mdf_blocks, "CHUNK_BYTES", chunk_bytes)
    path = tmp_path / "bus.mf4"
    path.write_bytes(can_logs.canedge_mf4(FRAMES, bus=2))
    assert frames_of(path) == FRAMES
    assert [(offer.detail[:5], offer.count) for offer in offers(path)] == [("bus 2", 10)] * 6
    assert not caplog.text
    assert python_cans_frames(path) == FRAMES


def test_an_mf4_whose_logger_left_the_offsets_of_long_frames_unwritten(tmp_path):
    (tmp_path / "bus.mf4").write_bytes(can_logs.canedge_mf4(FRAMES, unfinished_offsets=True))
    assert frames_of(tmp_path / "bus.mf4") == FRAMES


@pytest.mark.parametrize(
    ("version", "compression"), [("4.11", 0), ("4.11", 1), ("4.20", 2), ("4.30", 4), ("4.30", 5)]
)
def test_an_mf4_gives_the_same_frames_however_asammdf_saves_it(
    tmp_path, caplog, version, compression
):
    from asammdf import MDF

    (tmp_path / "logged.mf4").write_bytes(can_logs.canedge_mf4(FRAMES))
    with MDF(tmp_path / "logged.mf4") as logged, logged.convert(version) as converted:
        converted.configure(write_fragment_size=200)
        converted.save(tmp_path / "saved.mf4", compression=compression)
    caplog.clear()
    assert frames_of(tmp_path / "saved.mf4") == FRAMES
    assert not caplog.text


def test_an_mf4_with_bare_length_codes_a_big_endian_id_and_invalid_records(tmp_path):
    import numpy as np
    from asammdf import MDF, Signal

    members = {"ID": ">u4", "DLC": "u1", "EDL": "u1", "DataBytes": "(12,)u1"}
    records = [
        (0x123, 9, 1, range(12)),
        (0x124, 9, 0, range(12)),
        (0x125, 1, 0, range(12)),
        (1 << 31 | 5, 0, 0, 0),
    ]
    samples = np.array(
        records, [(f"CAN_DataFrame.{name}", dtype) for name, dtype in members.items()]
    )
    invalid = np.array([False, False, True, False])
    with MDF(version="4.11") as mdf:
        mdf.append(Signal(samples, np.arange(4.0), name="CAN_DataFrame", invalidation_bits=invalid))
        mdf.save(tmp_path / "bus.mf4")
    expected = [(0x123, bytes(range(12))), (0x124, bytes(range(8))), (EXTENDED_FLAG | 5, b"")]
    assert [frame[1:] for frame in frames_of(tmp_path / "bus.mf4")] == expected


@pytest.mark.parametrize("suffix", ["log", "blf", "mf4"])
def test_what_python_can_writes_is_read_as_it_reads_it(tmp_path, suffix):
    path = tmp_path / f"bus.{suffix}"
    by_python_can(path, traffic(30, remote=suffix != "mf4"))
    found = frames_of(path)
    expected = python_cans_frames(path)
    assert [frame[1:] for frame in found] == [frame[1:] for frame in expected]
    assert [frame[0] for frame in found] == pytest.approx(
        [frame[0] for frame in expected], rel=0, abs=1000
    )


def test_remote_frames_in_a_canedges_table_are_neither_samples_nor_unread(tmp_path, caplog):
    (tmp_path / "bus.csv").write_bytes(can_logs.canedge_csv(traffic(30)))
    assert frames_of(tmp_path / "bus.csv") == traffic(30)
    assert not caplog.text


def test_an_empty_frame_on_an_asc_fd_line_is_remote_if_its_flags_say_so(tmp_path):
    lines = [
        f"1.0 CANFD 1 Rx 100 0 0 0 0 92000 49 {flags} 4b5 0 0 0 0"
        for flags in ("200010", "200000", "10", "1000")
    ]
    (tmp_path / "bus.asc").write_text(
        "\n".join(["base hex", *lines, "1.0 CANFD 1 Rx 100 0 0 0 0 92000 49 10"])
    )
    assert [frame[1] for frame in frames_of(tmp_path / "bus.asc")] == [
        REMOTE_FLAG | 0x100,
        0x100,
    ] * 2


def test_an_id_of_over_11_bits_is_extended_even_without_its_flag(tmp_path):
    frames = [(can_logs.START_S * 10**9, 0x18FEF100, b"\1")]
    for name, write in [("bus.csv", can_logs.savvycan), ("bus.asc", can_logs.asc)]:
        (tmp_path / name).write_bytes(write(frames))
        assert frames_of(tmp_path / name)[0][1] == EXTENDED_FLAG | 0x18FEF100


SAVVYCAN = "{},ID,Extended,Bus,LEN,D1,D2", "{},100,false,0,2,07,01"
CANEDGE = "{};BusChannel;ID;IDE;DataLength;DataBytes", "{};1;100;0;2;0701"


@pytest.mark.parametrize(
    ("form", "column", "step", "keys"),
    [
        (SAVVYCAN, "Time Stamp", 100_000, ""),
        (SAVVYCAN, "Time Stamp", 100, ", time_unit = 'ms'"),
        (SAVVYCAN, "Time Stamp (ms)", 100, ""),
        (SAVVYCAN, "Clock", 100_000, ", time = 'Clock'"),
        (CANEDGE, "TimestampEpoch", 10**8, ", time_unit = 'ns'"),
        (CANEDGE, "Clock", 100, ", time = 'Clock', time_unit = 'ms'"),
    ],
)
def test_a_table_of_frames_obeys_time_and_time_unit_in_every_file(
    tmp_path, form, column, step, keys
):
    header, row = form
    for name, numbers in [("a.csv", range(30)), ("b.csv", range(30, 60))]:
        lines = [header.format(column), *(row.format(number * step) for number in numbers)]
        (tmp_path / name).write_text("\n".join(lines))
    (tmp_path / "drive.toml").write_text(
        f"files.bus = [{{file = 'a.csv'{keys}}}, {{file = 'b.csv'{keys}}}]"
    )
    found = inspect(RIG, tmp_path)
    assert (found.sensors["s"].rows, found.duration_s) == (60, pytest.approx(5.9))


def test_a_unit_for_times_that_are_dates_is_refused(tmp_path):
    header, row = CANEDGE
    (tmp_path / "a.csv").write_text(
        f"{header.format('TimestampEpoch')}\n{row.format('2026-03-14 09:30:00.25')}\n"
    )
    (tmp_path / "drive.toml").write_text("files.bus = {file = 'a.csv', time_unit = 'ms'}")
    with pytest.raises(InputError, match="dates, to which `time_unit` does not apply"):
        inspect(RIG, tmp_path)


@pytest.mark.parametrize(
    ("suffix", "key"),
    [
        *((suffix, "time_unit = 'ms'") for suffix in ("log", "txt", "asc", "trc", "blf", "mf4")),
        ("log", "time = 'stamp'"),
        *(
            (suffix, key)
            for suffix in ("log", "csv")
            for key in ("topic = '/can'", "columns = {a = 'b'}")
        ),
    ],
)
def test_a_key_that_would_have_no_effect_on_a_log_is_refused(tmp_path, suffix, key):
    (tmp_path / "a.log").write_bytes(can_logs.candump(FRAMES))
    (tmp_path / f"b.{suffix}").write_bytes(can_logs.savvycan(FRAMES))
    (tmp_path / "drive.toml").write_text(f"files.bus = ['a.log', {{file = 'b.{suffix}', {key}}}]")
    with pytest.raises(
        InputError, match=rf"b\.{suffix} is .*, to which `{key.split()[0]}` does not apply"
    ):
        inspect(RIG, tmp_path)
