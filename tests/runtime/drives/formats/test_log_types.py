"""The number types of bags, Parquet and .npz, and the keys of drive.toml that say how to read such
files.
"""

import datetime
import zipfile
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from limphome.runtime import InputError
from limphome.runtime.drives.drive import Drive
from limphome.runtime.drives.sources import SourceFinder
from support.logs import (
    RIG,
    TYPES,
    push_rig,
    random_rows,
    read_rows,
    table_text,
    vectors,
    write_bag,
)
from support.rigs import make_rig

ROWS = random_rows(4)


def write_image(folder, pixels, encoding, padding=0):
    height, width = pixels.shape[:2]
    data = np.pad(pixels.reshape(height, -1).view(np.uint8), ((0, 0), (0, padding)))
    header = TYPES.types["std_msgs/msg/Header"](
        TYPES.types["builtin_interfaces/msg/Time"](0, 0), ""
    )
    big_endian = int(pixels.dtype.byteorder == ">")
    image = TYPES.types["sensor_msgs/msg/Image"](
        header, height, width, encoding, big_endian, data.shape[1], data.ravel()
    )
    write_bag(folder / "run", [(1, image)])


@pytest.mark.parametrize(
    ("encoding", "dtype", "channels", "padding"),
    [
        ("mono8", "u1", 1, 4),
        ("rgb8", "u1", 3, 4),
        ("8SC1", "i1", 1, 0),
        ("16SC1", ">i2", 1, 0),
        ("rgb16", "<u2", 3, 0),
        ("bayer_rggb16", ">u2", 1, 1),
        ("32SC1", "<i4", 1, 0),
        ("32FC3", ">f4", 3, 0),
        ("64FC1", "<f8", 1, 0),
    ],
)
def test_an_image_has_the_numbers_of_its_encoding(tmp_path, encoding, dtype, channels, padding):
    pixels = (
        (np.arange(8 * channels) * 5 - 20 * ("u" not in dtype))
        .astype(dtype)
        .reshape(2, 4, channels)
    )
    write_image(tmp_path, pixels, encoding, padding)
    assert read_rows(tmp_path, push_rig(shape=[2, 4, channels])) == [[1, *pixels.ravel().tolist()]]


def test_a_planar_image_is_refused(tmp_path):
    write_image(tmp_path, np.zeros((2, 4), np.uint8), "nv21")
    with pytest.raises(InputError, match="encoding 'nv21'"):
        read_rows(tmp_path, push_rig(shape=[2, 4]))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("times", [np.array([1.5, 1.51], ">f8"), np.array([1500, 1510], ">m8[ms]")])
def test_an_npz_of_any_version_and_byte_order(tmp_path, version, times):
    with zipfile.ZipFile(tmp_path / "s.npz", "w") as archive:
        for name, array in {
            "time": times,
            "values": np.array([[1, -2], [300, 2**30 + 1]], ">i4"),
        }.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array, version)
    assert read_rows(tmp_path) == [[1.5, 1, -2], [1.51, 300, 2**30 + 1]]


@pytest.mark.parametrize(
    "times",
    [
        pl.Series([Decimal("1.50"), Decimal("1.51")]),
        pl.Series([1500, 1510]).cast(pl.Duration("ms")),
        pl.Series([1_500_000_000, 1_510_000_000]).cast(pl.Duration("ns")),
        pl.Series([1_500_000_000, 1_510_000_000])
        .cast(pl.Datetime("ns", "UTC"))
        .dt.convert_time_zone("Asia/Tokyo"),
    ],
)
def test_parquets_types_of_time_and_number(tmp_path, times):
    table = {
        "time": times,
        "x": [Decimal("-1.25"), Decimal("2.00")],
        "y": pl.Series([2**63, 1], dtype=pl.UInt64),
    }
    pl.DataFrame(table).write_parquet(tmp_path / "s.parquet")
    assert read_rows(tmp_path) == [[1.5, -1.25, 2**63], [1.51, 2, 1]]


@pytest.mark.parametrize("column", ["time", "x"])
@pytest.mark.parametrize("value", [datetime.date(2026, 3, 14), datetime.time(9, 30)])
def test_a_parquet_day_or_time_of_day_is_refused(tmp_path, column, value):
    table = {"time": [0, 0.01], "x": [1, 2], "y": [1, 2], column: [value, None]}
    pl.DataFrame(table, strict=False).write_parquet(tmp_path / "s.parquet")
    with pytest.raises(InputError, match=r"write the time|not a plain number"):
        read_rows(tmp_path)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.csv").write_text(table_text(ROWS))
    (tmp_path / "dates.csv").write_text("time,x,y\n2026-03-14 09:30:00,1,2\n")
    np.savez(tmp_path / "a.npz", stamp=[1500], values=[[1, 2]])
    np.savez(tmp_path / "dates.npz", time=np.array([1], "M8[s]"), values=[[1, 2]])
    write_bag(tmp_path / "a.bag", vectors(ROWS[:2]))
    write_bag(tmp_path / "b.bag", vectors(ROWS[2:]))
    return tmp_path


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("s = {file = 'a.csv', topic = '/v'}", "`topic` does not apply"),
        ("s = {file = 'a.csv', time = ''}", "files.s.time is empty"),
        ("s = {file = 'dates.csv', time_unit = 'ms'}", "dates.*`time_unit` does not apply"),
        ("s = {file = 'dates.npz', time_unit = 'ms'}", "`time_unit` does not apply"),
        ("s = {file = 'a.npz', columns = {x = 'y'}}", "`columns` does not apply"),
        ("s = ['a.bag', {file = 'b.bag', time = 'header.stamp'}]", "`time` does not apply"),
        ("s = {file = 'a.bag', time_unit = 'ms'}", "`time_unit` does not apply"),
        (
            "s = [{file = 'a.bag', columns = {x = 'x'}}, {file = 'b.bag', topic = '/w'}]",
            "must say which signals",
        ),
        (
            "s = [{file = 'a.bag', columns = {x = 'x'}}, {file = 'b.bag', topic = '/w', columns = "
            "{x = 'y'}}]",
            "more than one has x",
        ),
        ("s = ['a.csv', 'a.bag']", "must be of one kind"),
        ("s = ['a.bag', 'a.npz']", "must be of one kind"),
        ("s = 'a.csv'\napp = 'a.bag'", "nothing reads files.app"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(folder, entries, message):
    (folder / "drive.toml").write_text(f"[files]\n{entries}")
    with pytest.raises(InputError, match=message):
        read_rows(folder)


@pytest.mark.parametrize("file", ["'a.csv'", "'a.bag', topic = '/v'"])
def test_columns_for_another_sensor_are_refused(folder, file):
    rig = make_rig({name: {"link": "port", "rate_hz": 100, "signals": [name]} for name in "xy"})
    (folder / "drive.toml").write_text(f"files.x = {{file = {file}, columns = {{y = 'x'}}}}")
    with pytest.raises(InputError, match=r"`columns\.y` has no effect"):
        read_rows(folder, rig)


def test_a_later_bag_has_its_own_columns_and_otherwise_those_of_the_first(folder):
    entries = (
        "{file = 'a.bag', columns = {x = 'y', y = 'x'}}, {file = 'b.bag', columns = {y = 'z'}}"
    )
    (folder / "drive.toml").write_text(f"files.s = [{entries}]")
    assert read_rows(folder) == [[t, y, x] for t, x, y in ROWS[:2]] + [
        [t, y, 1] for t, _, y in ROWS[2:]
    ]
    (source,) = SourceFinder(folder, RIG, Drive(folder, RIG).config, False).sources()
    assert source.files == (folder / "a.bag", folder / "b.bag")


def test_the_times_of_an_npz_may_have_another_name_and_unit(folder):
    (folder / "drive.toml").write_text(
        "files.s = {file = 'a.npz', time = 'stamp', time_unit = 'ms', offset_s = 1}"
    )
    assert read_rows(folder) == [[2.5, 1, 2]]
