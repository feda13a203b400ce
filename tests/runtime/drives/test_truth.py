"""The truth of numbers from a table, and of several class targets from labels."""

import gzip

import numpy as np
import polars as pl
import pytest

from limphome.runtime import InputError, label, list_labels, load_dataset, load_rig
from limphome.runtime.drives.drive import Drive
from support.tank import save_table, write_drives, write_rig

MORE_TARGETS = """
[targets.flow]
kind = "number"

[targets.fill]
kind = "class"
classes = ["empty", "high"]
"""


@pytest.fixture
def rig(tmp_path):
    path = write_rig(tmp_path / "rig.toml")
    path.write_text(path.read_text() + MORE_TARGETS)
    return load_rig(path)


@pytest.fixture
def drive(tmp_path):
    (drive,) = write_drives(tmp_path, 0, count=1, seconds=10)
    return drive


def truth_at(drive, rig, seconds, references=None):
    t_ns = np.rint(np.array(seconds) * 1e9).astype(np.int64)
    return Drive(drive, rig).truth_at(t_ns, references or {})


def test_the_truth_is_what_numpy_interpolates(drive, rig):
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.uniform(0.05, 0.1, 100)).round(4)
    level = rng.normal(size=100).round(4)
    save_table(drive / "truth.csv", time=t, level=level)
    ticks = np.linspace(-1, 9, 501)
    found = truth_at(drive, rig, ticks)
    np.testing.assert_allclose(
        found["level"], np.interp(ticks, t, level, np.nan, np.nan), atol=1e-6
    )
    assert np.isnan(found["flow"]).all()


def test_an_empty_cell_and_a_gap_are_no_truth_and_the_reference_fills_them(drive, rig):
    rows = "0,0,5\n0.1,1,\n0.2,,7\n0.3,3,8\n0.4,4,n/a\n0.8,8,inf\n0.9,9,1\n"
    (drive / "truth.csv").write_text("time,level,flow\n" + rows)
    ticks = [0.05, 0.1, 0.15, 0.25, 0.35, 0.6, 0.85, 0.9]
    nan = np.nan
    found = truth_at(drive, rig, ticks)
    np.testing.assert_allclose(found["level"], [0.5, 1, nan, nan, 3.5, nan, 8.5, 9])
    np.testing.assert_allclose(found["flow"], [nan, nan, nan, 7.5, nan, nan, nan, 1])
    filled = truth_at(drive, rig, ticks, {"level": np.full(8, -1.0)})
    np.testing.assert_allclose(filled["level"], [0.5, 1, -1, -1, 3.5, -1, 8.5, 9])


@pytest.mark.parametrize(
    "rows",
    [
        [f"{n / 40},{'' if n % 4 else n / 40},1" for n in range(81)],
        [f"{t:.3f},{t:.3f},1" for n in range(21) for t in (n / 10, n / 10 + 0.001)],
    ],
    ids=["slower than its table", "in bursts"],
)
def test_a_column_has_a_period_of_its_own(drive, rig, rows):
    (drive / "truth.csv").write_text("\n".join(["time,level,flow", *rows, ""]))
    ticks = np.linspace(0, 2, 77)
    np.testing.assert_allclose(truth_at(drive, rig, ticks)["level"], ticks, atol=1e-6)


def test_a_link_named_truth_may_have_the_table_to_itself(drive, tmp_path):
    path = write_rig(tmp_path / "rig.toml")
    path.write_text(
        path.read_text()
        .replace("links.dip", "links.truth")
        .replace('link = "dip"', 'link = "truth"')
    )
    save_table(drive / "truth.csv", time=np.arange(100) / 10, dip=np.full(100, 7))
    assert set(load_dataset(path, [drive]).truth["level"]) == {7}


SPELLINGS = {
    "truth.csv": b"Level survey\r\n\r\nTime (ms);LEVEL [cm]\r\n0;1,5\r\n\r\n100;2,5\r\n200;3,5\r\n",
    "TRUTH.TSV": b"\xef\xbb\xbfnote\tlevel\ttime\nx\t1.5\t0\n\t2.5\t0.1\n\t3.5\t0.2\n",
    "truth.txt": b"time\tlevel\n0\t1.5\n0.1\t2.5\n0.2\t3.5\n",
    "truth.csv.gz": gzip.compress(b"time,level\n0,1.5\n0.1,2.5\n0.2,3.5\n"),
}


@pytest.mark.parametrize("name", [*SPELLINGS, "truth.parquet", "named in drive.toml"])
def test_a_table_as_people_save_it_gives_the_same_truth(drive, rig, name):
    (drive / "truth.csv").unlink()
    if name in SPELLINGS:
        (drive / name).write_bytes(SPELLINGS[name])
    elif name == "truth.parquet":
        pl.DataFrame({"time": [0.0, 0.1, 0.2], "level": [1.5, 2.5, 3.5]}).write_parquet(
            drive / name
        )
    else:
        (drive / "rtk.csv").write_text("time,h\n5,1.5\n5.1,2.5\n5.2,3.5\n")
        entry = '{ file = "rtk.csv", offset_s = -5, columns = { level = "h" } }'
        (drive / "drive.toml").write_text(f"[files]\ntruth = {entry}\n")
    np.testing.assert_allclose(truth_at(drive, rig, [0.05, 0.15])["level"], [2, 3])


@pytest.mark.parametrize(
    ("header", "times", "message"),
    [
        ("time,levle", np.arange(100) / 10, "has no column 'level'. Did you mean 'levle'"),
        ("time,level (m)", np.arange(100) / 10, "has level in m, and the rig has it in cm"),
        ("time,level", np.arange(100) * 100, "would fit as ms"),
        ("time,level", np.arange(100) / 10 + 500, "must be on the drive's own clock"),
    ],
)
def test_a_table_that_cannot_be_the_drives_is_refused(drive, rig, header, times, message):
    (drive / "truth.csv").write_text(header + "\n" + "".join(f"{t},1\n" for t in times))
    with pytest.raises(InputError, match=message):
        load_dataset(rig, [drive])


def test_a_dataset_keeps_the_ticks_that_have_the_truth_of_any_target(drive, rig):
    save_table(drive / "truth.csv", time=np.arange(51) / 10, level=np.arange(51))
    (drive / "labels.csv").write_text("start,end,label\n4,8,low\n")
    dataset = load_dataset(rig, [drive])
    assert len(dataset) == 78  # from 0.2 s, when the windows are full, to 7.9 s
    assert dataset.truth["level"][:49].tolist() == pytest.approx(range(2, 51))
    assert np.isnan(dataset.truth["level"][49:]).all()
    assert dataset.labels.tolist() == [-1] * 38 + [0] * 40


def classes_at(drive, rig, seconds):
    found = truth_at(drive, rig, seconds)
    return [np.nan_to_num(found[name], nan=-1).tolist() for name in ("side", "fill")]


def test_each_class_target_has_labels_of_its_own(drive, rig):
    rows = "0,2,low,,wet\n1,3,empty,,\n2,4,,HIGH,\n4,5,fill=high,,\n"
    (drive / "labels.csv").write_text("start,end,label,Side,weather\n" + rows)
    (drive / "drive.toml").write_text('label = ["side = high"]')
    label(drive, "fill=high", start=2.5, end=3.5, rig=rig)
    ticks = [0.5, 1.5, 2.2, 3.2, 3.7, 4.5]
    assert classes_at(drive, rig, ticks) == [[0, 0, 1, 1, 1, 1], [-1, 0, 0, 1, -1, 1]]
    first, second, *_ = list_labels(drive, rig=rig)
    assert (first.label, first.tags, second.label) == ("low", {"weather": "wet"}, "low, empty")
    label(drive, None, start=1, end=3, rig=rig)
    assert classes_at(drive, rig, ticks) == [[0, -1, -1, 1, 1, 1], [-1, -1, -1, 1, -1, 1]]


def test_a_class_of_two_targets_must_say_whose_it_is(drive, rig):
    (drive / "labels.csv").write_text("start,end,label\n0,2,high\n")
    with pytest.raises(InputError, match=r"line 2: .* Write side=high or fill=high"):
        classes_at(drive, rig, [1])


def test_a_rig_with_no_class_reads_labels_as_tags(drive, tmp_path):
    rig = load_rig(write_rig(tmp_path / "numbers.toml", side=None))
    (drive / "labels.csv").write_text("start,end,label,weather\n0,2,snow,wet\n2,4,,dry\n")
    (drive / "drive.toml").write_text('label = "ice"')
    spans = [(span.label, span.tags) for span in list_labels(drive, rig=rig)]
    assert spans == [(None, {"label": "snow", "weather": "wet"}), (None, {"weather": "dry"})]
