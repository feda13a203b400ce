"""The audit reports what a run really did: also where its data was not recorded, or was decoded
wrongly.
"""

import dataclasses
import json
import shutil

import numpy as np
import polars as pl
import pytest
import tomli
import tomli_w

from limphome.calibration import audit, report_html
from limphome.runtime import InputError, Storage, inspect, load_bundle, replay
from limphome.runtime.common.files import json_file
from limphome.runtime.recording import segment, storage
from limphome.runtime.recording.storage import segments_in
from support.planted import write_drives
from support.recordings import simulated_run, topics

SECONDS = 12


@pytest.fixture(scope="module")
def runs(masked_bundle, tmp_path_factory):
    """The same run twice: recorded whole, and with no raw data from 2 to 8 s, while its bus was
    down from 4 to 6.
    """
    folder = tmp_path_factory.mktemp("runs")
    free = {"mb": 1000}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "SEGMENT_NS", 10**9)
        patch.setattr(storage.FolderLock, "free_mb", lambda _: free["mb"])
        whole = simulated_run(masked_bundle, folder / "whole", SECONDS).folder
        short_of_room = Storage(folder / "partial", min_free_mb=100)
        partial = simulated_run(
            masked_bundle,
            short_of_room,
            SECONDS,
            lambda t_s: free.update(mb=150 if 2 <= t_s < 8 else 1000),
        ).folder
    for drive in (whole, partial):
        (drive / "labels.csv").write_text("start,end,label\n0,5,sand\n5,12,asphalt\n")
    return whole, partial


def test_ticks_without_raw_data_have_the_runs_own_failures_and_answers(
    masked_bundle, runs, tmp_path
):
    whole, partial = (
        audit(masked_bundle, [drive], sweep_windows=0, rows=tmp_path / f"{drive.name}.parquet")
        for drive in runs
    )
    assert [(o.sensor, o.start_s, o.end_s, o.reason) for o in partial.outages] == [
        (o.sensor, o.start_s, o.end_s, o.reason) for o in whole.outages
    ]
    assert {outage.sensor for outage in partial.outages} == {"current", "odometry"}
    assert vars(partial.driven) == pytest.approx(vars(whole.driven), abs=1e-5)
    assert (partial.seconds, partial.ticks, partial.ticks_unscored) == (SECONDS, 10 * SECONDS, 0)
    assert 55 <= partial.ticks_as_recorded <= 90
    assert f"{partial.ticks_as_recorded} of the 120 ticks cannot be redone" in report_html(partial)
    rows = [pl.read_parquet(tmp_path / f"{drive.name}.parquet") for drive in runs]
    assert (
        rows[1]
        .drop("drive", "confidence", "basis", "regime.speed")
        .equals(rows[0].drop("drive", "confidence", "basis", "regime.speed"))
    )
    assert (
        rows[1]
        .filter(pl.col("t").is_between(3, 7))["regime.speed"]
        .equals(rows[0].filter(pl.col("t").is_between(3, 7))["regime.speed"])
    )
    assert (rows[1]["basis"] == "recorded").sum() == partial.ticks_as_recorded


def test_sensors_are_compared_only_on_ticks_that_can_be_redone(masked_bundle, runs, tmp_path):
    found = audit(masked_bundle, [runs[1]], sweep_windows=0, rows=tmp_path / "rows.parquet")
    rows = pl.read_parquet(tmp_path / "rows.parquet")
    redone = rows.filter(pl.all_horizontal(pl.col("^sensor.*$") == "present"), basis="redone")
    assert found.fusion.fused.value == pytest.approx(redone["right"].mean())
    without_imu = {
        tick.t: tick.label for tick in replay(masked_bundle, runs[0], faults=["imu:drop"])
    }
    gains = [
        right - (without_imu[t] == truth)
        for t, right, truth in redone["t", "right", "truth"].drop_nulls().rows()
    ]
    assert found.leave_one_out[0].gain.value == pytest.approx(np.mean(gains))


@pytest.mark.parametrize("cause", ["another model", "a fault"])
def test_they_are_not_scored_for_another_model_or_under_a_fault(masked_bundle, bundle, runs, cause):
    as_it_ran = audit(masked_bundle, [runs[1]], sweep_windows=0)
    if cause == "a fault":
        found = audit(masked_bundle, [runs[1]], faults=["imu:noise=0.1"], sweep_windows=0)
    else:
        found = audit(bundle, [runs[1]], sweep_windows=0)
    figures = json.loads(json_file(found))
    assert (figures["ticks_as_recorded"], figures["ticks_unscored"]) == (
        0,
        as_it_ran.ticks_as_recorded,
    )
    assert found.driven.windows == as_it_ran.driven.windows - as_it_ran.ticks_as_recorded
    assert found.ticks_without_answer == as_it_ran.ticks_without_answer
    assert found.outages == as_it_ran.outages
    assert "They are not scored" in report_html(found)


def test_an_outage_that_outlasts_a_lost_part_of_the_recording_is_known_again_after_it(
    masked_bundle, runs, copy
):
    drive = copy(runs[1])
    last_ticks_s = []
    for path in segments_in(drive):
        alone = drive.with_name(path.stem)
        alone.mkdir()
        shutil.copy(path, alone)
        last_ticks_s.append(topics(alone)["/ticks"][-1]["t_ns"] / 1e9)
    # in which the bus timed out
    lost = next(number for number, t_s in enumerate(last_ticks_s) if t_s > 4.3)
    segments_in(drive)[lost].unlink()
    found = audit(masked_bundle, [drive], sweep_windows=0)
    ends_s = [outage.end_s for outage in audit(masked_bundle, [runs[0]], sweep_windows=0).outages]
    assert [(outage.start_s, outage.end_s) for outage in found.outages] == [
        (last_ticks_s[lost], end) for end in ends_s
    ]
    assert found.seconds == pytest.approx(SECONDS - (last_ticks_s[lost] - last_ticks_s[lost - 1]))


def test_a_real_outage_is_not_hidden_by_an_injected_one_that_it_overlaps(planted, tmp_path):
    (drive,) = write_drives(tmp_path, 6, count=1, seconds=80)
    table = pl.read_csv(drive / "all.csv")
    table.with_columns(a=pl.when(~pl.col("time").is_between(12, 58)).then("a")).write_csv(
        drive / "all.csv"
    )
    (real,) = audit(planted.sound, [drive], sweep_windows=0).outages
    for span in ("10-13", "8-11.2", "20-23", "55-65", "5-70"):
        faults = [f"a:drop@{span}"]
        found = audit(planted.sound, [drive], faults=faults, sweep_windows=0)
        assert [outage for outage in found.outages if not outage.injected] == [real]
        assert (
            "a was out once, for 46."
            in found.answer["What failed"].partition("By injected faults")[0]
        )
        out_s = sum(
            o.end_s - o.start_s
            for o in inspect(planted.rig, drive, faults=faults).sensors["a"].outages
        )
        assert sum(outage.end_s - outage.start_s for outage in found.outages) == pytest.approx(
            out_s
        )
        assert sum(
            use.seconds for use in found.uses if use.sensors == ["b", "c"] and not use.injected
        ) == (pytest.approx(real.end_s - real.start_s, abs=0.11))


def run_with_changed_rig(bundle, folder, change):
    """Return the drive of a simulated `run --rig`."""
    loaded = load_bundle(bundle)
    document = tomli.loads(loaded.rig.files["rig.toml"].decode())
    change(document)
    shutil.copy(bundle / "chassis.dbc", folder)
    (folder / "rig.toml").write_text(tomli_w.dumps(document))
    with pytest.MonkeyPatch.context() as patch:
        changed = dataclasses.replace(loaded, rig=loaded.rig_for_run(folder / "rig.toml"))
        patch.setattr("support.recordings.load_bundle", lambda _: changed)
        return simulated_run(bundle, folder / "drive", 8).folder


def test_a_played_fault_explains_an_outage_only_for_as_long_as_it_can_last(masked_bundle, tmp_path):
    def play_a_short_drop(document):
        document["played_faults"] = ["current:drop@0.5-1"]

    drive = run_with_changed_rig(masked_bundle, tmp_path, play_a_short_drop)
    (whole,) = inspect(load_bundle(masked_bundle).rig, drive).sensors["current"].outages
    injected, real = [
        o for o in audit(masked_bundle, [drive], sweep_windows=0).outages if o.sensor == "current"
    ]
    assert (injected.injected, real.injected) == (True, False)
    assert (injected.start_s, injected.end_s, real.end_s) == (
        whole.start_s,
        real.start_s,
        whole.end_s,
    )
    # its end, the player's lag, a timeout and a window
    assert real.start_s == pytest.approx(1 + 2 + 1 + 1.3 * 0.5)


def test_replay_and_audit_decode_with_the_rig_when_the_drive_says_so(masked_bundle, runs, tmp_path):
    def miswire(document):
        document["links"]["imu"]["fields"].reverse()
        document["sensors"]["current"]["timeout_s"] = 5

    drive = run_with_changed_rig(masked_bundle, tmp_path, miswire)
    expected = [tick.probs for tick in replay(masked_bundle, runs[0])][10:40]
    assert [tick.probs for tick in replay(masked_bundle, drive)][10:40] != expected
    (drive / "drive.toml").write_text('decode_with = "rig"')
    ticks = list(replay(masked_bundle, drive))
    assert np.allclose([tick.probs for tick in ticks[10:40]], expected, atol=1e-5)
    assert "current" in ticks[50].present  # the run's own timeout still holds
    found = audit(masked_bundle, [drive], sweep_windows=0)
    assert found.estimated_accuracy == pytest.approx(
        np.mean([tick.confidence for tick in ticks if tick.label])
    )


def test_no_key_of_drive_toml_is_ignored_in_silence(masked_bundle, material, runs, copy, caplog):
    recording, logs = copy(runs[0]), copy(material.held_out[0])
    (recording / "drive.toml").write_text(f"[files]\nimu = '{logs / 'imu.csv'}'")
    with pytest.raises(
        InputError, match=r"holds a recording, which cannot be mixed with the \[files\]"
    ):
        list(replay(masked_bundle, recording))
    (logs / "drive.toml").write_text('decode_with = "rig"')
    inspect(material.rig, logs)
    assert "its decode_with does nothing" in caplog.text
