"""Times that cannot be when a log's rows came, and those that only look like it."""

import numpy as np
import polars as pl
import pytest

from limphome.runtime import InputError
from limphome.runtime.drives.formats import npz, parquet, reading
from limphome.runtime.drives.formats.clocks import LastSecond
from limphome.runtime.drives.formats.ros import bags
from support.logs import RIG, push_rig, read_rows, table_text, vectors, write_bag
from support.rigs import make_rig

CAN_RIG = make_rig({"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}})
KINDS = ["csv", "parquet", "npz", "bag", "log"]


@pytest.fixture(params=[False, True], ids=["whole", "in pieces"])
def piece_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(reading, "PIECE_CHARS", 1000)
        monkeypatch.setattr(parquet, "PIECE_ROWS", 50)
        monkeypatch.setattr(npz, "PIECE_VALUES", 14)
        monkeypatch.setattr(bags, "PIECE_VALUES", 140)


def times_read(folder, kind, times, rig=RIG):
    rows = [[t, 1.0, 2.0] for t in times.tolist()]
    if kind == "csv":
        (folder / "s.csv").write_text(table_text(rows))
    elif kind == "parquet":
        pl.DataFrame(rows, ["time", "x", "y"], orient="row").write_parquet(folder / "s.parquet")
    elif kind == "npz":
        np.savez(folder / "s.npz", time=times, values=np.ones((len(times), 2)))
    elif kind == "bag":
        write_bag(folder / "a.bag", vectors(rows))
    else:
        (folder / "bus.log").write_text("".join(f"({t:.6f}) can0 100#0701\n" for t in times))
    return [row[0] for row in read_rows(folder, CAN_RIG if kind == "log" else rig)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [0, 200, 400])
def test_a_clock_that_stands_still_is_refused_anywhere(tmp_path, piece_size, kind, first):
    times = np.arange(500) / 100
    times[first : first + 100] = times[first]
    with pytest.raises(InputError, match=f"stands still at {first / 100:.3f} s"):
        times_read(tmp_path, kind, times)


@pytest.mark.parametrize("kind", KINDS)
def test_a_burst_after_a_stall_and_a_small_step_back_are_accepted(tmp_path, piece_size, kind):
    times = np.arange(800) / 100
    times[200:300] = 3.98
    times[300:400] = 3.99
    times[600:] -= 0.45
    assert len(times_read(tmp_path, kind, times)) == 800


def test_a_rig_that_understates_the_rate_does_not_make_a_clock_stand_still(tmp_path):
    assert len(times_read(tmp_path, "csv", np.arange(500) // 10 / 10, push_rig(rate_hz=2))) == 500


def test_a_clock_that_only_creeps_is_refused(tmp_path):
    times = np.concatenate([np.arange(20_000) / 100, 200 + np.arange(11_000) / 1e6])
    with pytest.raises(InputError, match="lie within a second"):
        times_read(tmp_path, "npz", times)


def test_no_more_than_a_second_of_times_is_kept(tmp_path):
    recent = LastSecond(tmp_path)
    recent.add(np.arange(100_000) * 10**7)
    assert len(recent.t_ns) == 102


@pytest.mark.parametrize(("start_s", "count"), [(36_890, 200), (39_590, 200), (30, 1500)])
def test_times_packed_as_hhmmss_are_refused(tmp_path, piece_size, start_s, count):
    minutes, seconds = np.divmod(start_s + np.arange(count) / 10, 60)
    with pytest.raises(InputError, match="packed as HHMMSS"):
        times_read(
            tmp_path,
            "csv",
            minutes // 60 * 10_000 + minutes % 60 * 100 + seconds,
            push_rig(rate_hz=10),
        )


@pytest.mark.parametrize(
    ("spans", "config"),
    [
        ([(0, 60), (100, 130)], ""),
        ([(101_450, 101_460), (101_500, 101_570)], ""),
        ([(101_450, 101_455), (101_500, 101_510)], ""),
        ([(101_450, 101_460), (101_500, 101_510)], "files.s = {file = 's.csv', time_unit = 's'}"),
    ],
)
def test_seconds_with_an_outage_are_not_taken_for_packed_times(tmp_path, piece_size, spans, config):
    (tmp_path / "drive.toml").write_text(config)
    times = np.concatenate([np.arange(10 * start, 10 * end) / 10 for start, end in spans])
    assert times_read(tmp_path, "csv", times, push_rig(rate_hz=10)) == times.tolist()
