"""CAN logs as a power cut or a faulty card leaves them."""

import gzip
import random
import re

import pytest

from limphome.runtime import InputError, inspect
from limphome.runtime.blocks import EXTENDED_FLAG
from limphome.runtime.drives.formats import reading
from support import can_logs
from support.can_logs import by_python_can, frames_of, traffic
from support.rigs import make_rig

FRAMES = traffic(42)
DATA_FRAMES = traffic(42, remote=False)
CLASSIC = [frame for frame in FRAMES if len(frame[2]) <= 8]
SHORT = [
    frame
    for frame in traffic(120, remote=False)
    if len(frame[2]) <= 8 and not frame[1] & EXTENDED_FLAG
]

# By name: the frames, and what writes them, given a path that it may use.
LOGS = {
    "candump.log": (FRAMES, lambda _, frames: can_logs.candump(frames)),
    "screen.txt": (FRAMES, lambda _, frames: can_logs.screen(frames)),
    "hex.asc": (FRAMES, lambda _, frames: can_logs.asc(frames)),
    "dec.asc": (FRAMES, lambda _, frames: can_logs.asc(frames, "dec")),
    "python-can.asc": (FRAMES, by_python_can),
    "v1.trc": (CLASSIC, lambda _, frames: can_logs.trc(frames, "1.1")),
    "v2.trc": (FRAMES, lambda _, frames: can_logs.trc(frames)),
    "savvycan.csv": (DATA_FRAMES, lambda _, frames: can_logs.savvycan(frames)),
    "canedge.csv": (FRAMES, lambda _, frames: can_logs.canedge_csv(frames)),
    "plain.blf": (
        FRAMES,
        lambda path, frames: by_python_can(
            path, frames, compression_level=0, max_container_size=500
        ),
    ),
    "packed.blf": (
        FRAMES,
        lambda path, frames: by_python_can(path, frames, max_container_size=500),
    ),
    "canedge.mf4": (DATA_FRAMES, lambda _, frames: can_logs.canedge_mf4(frames)),
    "plain.mf4": (SHORT, lambda _, frames: can_logs.sorted_mf4(frames, "plain")),
    "packed.mf4": (SHORT, lambda _, frames: can_logs.sorted_mf4(frames, "deflate")),
    "transposed.mf4": (SHORT, lambda _, frames: can_logs.sorted_mf4(frames, "transposed")),
    "unlisted.mf4": (
        SHORT,
        lambda _, frames: can_logs.sorted_mf4(frames, "deflate", unfinished_list=True),
    ),
    "python-can.mf4": (DATA_FRAMES, by_python_can),
}
TEXT_LOGS = [name for name in LOGS if not name.endswith(("blf", "mf4"))]
CAUSES = "cut short|no line 'base hex'"
RIG = make_rig({"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}})


def content_of(name, folder):
    frames, write = LOGS[name]
    return write(folder / name, frames)


def read(path, content):
    path.write_bytes(content)
    return frames_of(path)


def frames_or_refusal(path):
    try:
        return frames_of(path), None
    except InputError as error:
        return None, str(error)


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", LOGS)
def test_a_log_cut_at_any_byte_gives_its_first_frames_or_says_why_not(
    tmp_path, caplog, name, gzipped
):
    content = content_of(name, tmp_path)
    content = gzip.compress(content, mtime=0) if gzipped else content
    path = tmp_path / f"{name}{'.gz' * gzipped}"
    whole = read(path, content)
    assert [frame[1:] for frame in whole] == [frame[1:] for frame in LOGS[name][0]]
    assert not caplog.text

    counts = []
    for size in sorted(random.Random(name).sample(range(1, len(content)), 4 if gzipped else 16)):
        caplog.clear()
        path.write_bytes(content[:size])
        if name.endswith("csv") and not can_logs.reader_for(path):
            # too little of its header is left
            assert not counts
            continue
        found, refusal = frames_or_refusal(path)
        if refusal:
            assert re.search(CAUSES, refusal), size
            assert not any(counts), size
            continue
        assert found == whole[: len(found)], size
        assert caplog.text or not (gzipped or name.startswith(("plain", "packed", "transposed"))), (
            size
        )
        counts.append(len(found))
    assert counts == sorted(counts)
    if name != "python-can.mf4":  # it describes its records only after the last of them
        assert len(read(path, content[:-20])) >= len(whole) * 3 // 4


@pytest.mark.parametrize("name", [name for name in TEXT_LOGS if name != "python-can.asc"])
def test_a_line_cut_in_its_last_fields_is_never_taken_for_another_frame(tmp_path, caplog, name):
    frames, write = LOGS[name]
    path = tmp_path / name
    whole = read(path, write(path, frames))
    for count in range(8, 15):  # every kind of frame, each with one like it before
        content = write(path, frames[:count])
        for lost in (2, 3, 9 if "candump" in name else 13):
            caplog.clear()
            # what was not written may read as zeros
            found = read(path, content[:-lost] + bytes(lost % 2 * 100))
            assert found == whole[:count] or (
                found == whole[: count - 1] and "left out" in caplog.text
            ), content[:-lost]


@pytest.mark.parametrize("name", TEXT_LOGS)
def test_a_whole_log_without_its_final_newline_keeps_its_last_frame(
    tmp_path, caplog, monkeypatch, name
):
    frames, write = LOGS[name]
    frames = [*frames[:14], (frames[14][0], 0x0AA, b"\x1a\x6f\x1a\x6f")]
    path = tmp_path / name
    content = write(path, frames).rstrip()
    monkeypatch.setattr(
        reading, "PIECE_CHARS", content.rfind(b"\n") - 30 * (name == "python-can.asc")
    )
    assert [frame[1:] for frame in read(path, content)] == [frame[1:] for frame in frames]
    assert not caplog.text


@pytest.mark.parametrize(
    ("earlier", "last", "whole"),
    [
        (["can0 0AA#1A6F1A6F"], "0AA#1A6F", False),
        (["can0 0AA#1A6F1A6F"], "0AA#", False),
        (["can0 0AA#1A6F1A6F", "can0 0AA#1A6F"], "0AA#1A6F", False),
        (["can1 0AA#1A6F", "can0 123450AA#1A6F"], "0AA#1A6F", False),
        (["can0 0AA##1" + "00" * 12], "0AA##1" + "00" * 8, False),
        (["can0 0AA#R", "can0 0AA#1A6F", "can1 0AA#1A"], "0AA#1A6F", True),
        (["can0 0BB#00"], "0AA#" + "00" * 8, True),
        (["can0 0BB#00"], "0AA#1A6F R", True),
    ],
)
def test_candumps_last_frame_is_judged_by_the_length_that_its_id_has_had(
    tmp_path, caplog, earlier, last, whole
):
    content = "\n".join(f"(1.0) {line}" for line in [*earlier, f"can0 {last}"])
    assert len(read(tmp_path / "bus.log", content.encode())) == len(earlier) + whole
    assert ("cut short" in caplog.text) != whole


@pytest.mark.parametrize(("length", "frames"), [("1", 2), ("01", 1)])
def test_a_trc_that_ends_in_a_length_of_0_is_whole_only_if_its_lengths_are_not_padded(
    tmp_path, length, frames
):
    content = (
        f";$FILEVERSION=2.1\n;$COLUMNS=N,O,T,B,I,d,L,D\n1 1.0 DT 1 0100 Rx {length} 07\n2 2.0 DT "
        "1 0100 Rx 0"
    )
    assert len(read(tmp_path / "bus.trc", content.encode())) == frames


@pytest.mark.parametrize("zeros", [0, 4096])
def test_a_canedges_mf4_loses_only_the_frame_that_was_being_written(tmp_path, caplog, zeros):
    # the last one's bytes have a record of their own
    whole = can_logs.canedge_mf4(DATA_FRAMES[:12])
    start = len(can_logs.canedge_mf4(DATA_FRAMES[:11]))
    for size in range(start + 1, len(whole), 3):
        caplog.clear()
        assert read(tmp_path / "bus.mf4", whole[:size] + bytes(zeros)) == DATA_FRAMES[:11], size
        assert "cut short" in caplog.text


def test_a_blf_that_was_never_closed_or_ends_in_zeros_is_read_with_a_warning(tmp_path, caplog):
    content = content_of("plain.blf", tmp_path)
    path = tmp_path / "bus.blf"
    whole = read(path, content)
    unclosed = content[:16] + (144).to_bytes(8, "little") + content[24:]
    assert read(path, unclosed) == whole
    assert "never closed" in caplog.text
    end = content.index(FRAMES[29][2]) + 4
    assert read(path, content[:end].ljust(len(content), b"\0")) == whole[:29]
    assert "cut short" in caplog.text


STEADY = [
    (1_700_000_001 * 10**9 + number * 10**7, 0x100, bytes([number, 0, 0, 0]))
    for number in range(40)
]


@pytest.mark.parametrize("name", [name for name in TEXT_LOGS if name != "python-can.asc"])
@pytest.mark.parametrize("place", [0, 1, 39])
def test_one_garbled_line_costs_that_line(tmp_path, caplog, name, place):
    path = tmp_path / f"bus.{name.partition('.')[2]}"
    lines = LOGS[name][1](path, STEADY).splitlines(keepends=True)
    at = len(lines) - len(STEADY) + place
    t_ns = STEADY[place][0] + (-(10**9) if place else 10**15)
    wrong_time = LOGS[name][1](path, [(t_ns, *STEADY[place][1:])]).splitlines(keepends=True)[-1]
    noise = [b"\xff\0?\n", b'"\n'] if place == 1 else [b"\xff?\n"]
    for garbled in [wrong_time, *(lines[at][:-6] + end for end in noise)]:
        caplog.clear()
        path.write_bytes(b"".join([*lines[:at], garbled, *lines[at + 1 :]]))
        assert inspect(RIG, tmp_path).sensors["s"].rows == 39, garbled
        assert f"on line {at + 1}." in caplog.text


@pytest.mark.parametrize("name", [name for name in TEXT_LOGS if name != "python-can.asc"])
def test_a_cut_line_that_the_next_one_runs_into_gives_no_false_frame(tmp_path, caplog, name):
    path = tmp_path / name
    lines = LOGS[name][1](path, STEADY).splitlines(keepends=True)
    whole = read(path, b"".join(lines))
    for lost in (2, 3, 4):
        found = read(path, b"".join([*lines[:-9], lines[-9][:-lost], *lines[-8:]]))
        assert found == whole[:-9] + whole[-7:], lost
    assert "left out" in caplog.text


def test_a_garbled_bus_name_costs_its_line_but_a_second_bus_or_clock_is_still_refused(
    tmp_path, caplog
):
    content = can_logs.candump(STEADY)
    (tmp_path / "bus.log").write_bytes(content.replace(b"can0", b"cqn0", 1))
    assert inspect(RIG, tmp_path).sensors["s"].rows == 39
    assert "alone on their bus" in caplog.text
    (tmp_path / "bus.log").write_bytes(content.replace(b"can0", b"can1", 2))
    with pytest.raises(InputError, match="several buses"):
        inspect(RIG, tmp_path)
    (tmp_path / "bus.log").write_bytes(content + content.replace(b"(17", b"(16"))
    with pytest.raises(InputError, match="line 41: time jumps"):
        inspect(RIG, tmp_path)
