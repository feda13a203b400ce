import gzip
import json
import re

import pytest

from limphome.runtime import inspect
from limphome.tools.demo.borealtc import CLASSES, copy_runs, find_runs
from support.commands import limphome
from support.recordings import assert_no_tick_is_missing


@pytest.mark.long
def test_the_demo_tells_the_whole_story_on_borealtc(data, tmp_path):
    story = limphome("demo", "--borealtc", data / "borealtc", "--out", tmp_path).stdout
    assert "68 real runs" in story
    assert re.search(r"^\S+ s +timeout +timeout +timeout +asphalt +no answer$", story, re.MULTILINE)
    assert (
        len(
            re.findall(
                r"timed out at \S+ s, was left out from the tick at \S+ s, and was back", story
            )
        )
        == 4
    )
    assert_no_tick_is_missing(tmp_path / "trial", 260)
    assert "ticks agree with the recording" in story
    assert "has seen" not in story
    assert {"rig.toml", "drives", "bundle", "trial", "report.html"} <= {
        path.name for path in tmp_path.iterdir()
    }
    limphome("audit", tmp_path / "bundle", tmp_path / "trial", "--json", tmp_path / "audit.json")
    assert json.loads((tmp_path / "audit.json").read_text())["labelled_ticks"] > 240


def test_borealtc_is_read_as_upstream_ships_it(data, tmp_path):
    for name in [*CLASSES, "MIXED"]:
        (folder := tmp_path / "upstream/data/borealtc" / name).mkdir(parents=True)
        for file in ("imu_00.csv", "pro_00.csv"):
            (folder / file).write_bytes(
                gzip.decompress((data / "borealtc/ASPHALT" / f"{file}.gz").read_bytes())
            )
    plain = copy_runs(find_runs(tmp_path / "upstream"), tmp_path / "plain")
    zipped = copy_runs(find_runs(data / "borealtc"), tmp_path / "zipped")
    assert len(plain.held_out) == 5
    assert inspect(plain.rig, plain.held_out[0]) == inspect(zipped.rig, zipped.held_out[0])
