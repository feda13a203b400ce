"""A run says so while a budget leaves a pushed sensor's arrays out."""

import json
import logging
import threading

import numpy as np
import pytest

from limphome.runtime import Inlet, Storage, load_rig, record
from limphome.runtime.blocks import Block, Packets
from limphome.runtime.common.ticks import Tick
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.live.session import Hooks, Session
from limphome.runtime.recording.records import RECORDING_VERSION, Header
from limphome.runtime.recording.storage import FolderLock
from limphome.runtime.recording.writer import Recorder
from support.commands import limphome
from support.recordings import topics

RIG = """
[task]
classes = ["clear", "blocked"]
window_s = 1
tick_hz = 10

[links.app]
type = "push"

[sensors.camera]
link = "app"
rate_hz = 10
shape = [1024]
dtype = "uint8"
record_mb_per_minute = {budget_mb}
"""
SOME = "all but some arrays"
SPENT = "the record_mb_per_minute of camera is spent"


def rig_that_keeps(frames, folder):
    (folder / "rig.toml").write_text(RIG.format(budget_mb=frames / 1024))
    return load_rig(folder / "rig.toml")


def simulate(rig, out, ticks):
    """Push a frame of 1 kB in each tick, on a simulated clock."""
    storage = Storage(out)
    header = Header(RECORDING_VERSION, "bench", "2027-01-04T10:00:00+00:00", 1, None, None)
    recorder = Recorder(storage, FolderLock(storage), rig, header)
    rng = np.random.default_rng(0)
    with Session(rig, recorder, None, Hooks()) as session:
        for number in range(1, ticks + 1):
            t_ns = number * 10**8
            packets = Packets.of([(t_ns - 1, packet_id("camera"), rng.bytes(1024))])
            session.add(
                Tick(number, 0, Block(t_ns, np.array([t_ns]), {"app": packets}), number == ticks)
            )
    recorder.close()
    session.result()  # which raises if the run counts as failed
    return [event for event in topics(out)["/events"] if event["kind"] == "disk"]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (600, []),
        (100, [(10.1, SOME), (60, "everything"), (70.1, SOME)]),
        (599, [(60, SOME), (60.2, "everything")]),  # one frame, between two reports
        (0, [(0.1, SOME)]),
    ],
)
def test_each_change_is_recorded_and_logged_once(tmp_path, caplog, frames, expected):
    caplog.set_level(logging.INFO, "limphome")
    events = simulate(rig_that_keeps(frames, tmp_path), tmp_path / "out", 720)
    assert [event["name"] for event in events] == [name for _, name in expected]
    assert [event["t_ns"] / 1e9 for event in events] == pytest.approx(
        [t_s for t_s, _ in expected], abs=0.31
    )
    assert all(event["detail"] == SPENT for event in events if event["name"] == SOME)
    lines = [line for line in caplog.records if " s  recording " in line.message]
    assert [line.levelname for line in lines] == ["WARNING", "INFO", "INFO"][: len(expected)]
    for line, (_, name) in zip(lines, expected, strict=True):
        assert (SPENT if name == SOME else "recording everything again") in line.message


def test_a_frame_left_out_in_the_last_tick_is_told(tmp_path, caplog):
    simulate(rig_that_keeps(9, tmp_path), tmp_path / "out", 10)
    assert SPENT in caplog.text


def test_status_names_the_sensor_and_the_key_and_the_run_is_no_failure(tmp_path):
    rig = rig_that_keeps(0, tmp_path)
    inlet = Inlet(rig)
    stop = threading.Event()
    shown = []

    def watch(status):
        inlet.push("camera", np.zeros(1024, np.uint8))
        if status.disk.keeps != "everything" and not stop.is_set():
            try:
                shown.extend(
                    limphome("status", tmp_path, *options).stdout for options in ([], ["--json"])
                )
            finally:
                stop.set()

    record(rig, tmp_path / "out", inlet=inlet, on_status=watch, stop=stop, duration_s=30)
    text, as_json = shown
    assert f"\ndisk     recording {SOME};" in text
    assert "\nbudget   camera is left out: raise its record_mb_per_minute" in text
    disk = json.loads(as_json)[0]["disk"]
    assert (disk["keeps"], disk["cause"], disk["over_budget"]) == (SOME, SPENT, ["camera"])
