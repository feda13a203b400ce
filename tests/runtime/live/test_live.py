"""Real `run` and `record` processes, fed by the real player over pseudo-terminals."""

import json
import os
import resource
import select
import signal
import threading
import tty
from types import SimpleNamespace

import numpy as np
import pytest

from limphome.calibration import audit
from limphome.runtime import InputError, check_replay, inspect, load_rig, record, replay, run
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import Drive
from limphome.runtime.recording.records import decode_packets
from support.commands import contents, limphome, refusal, start
from support.recordings import assert_no_tick_is_missing, topics

FAULTS = ["imu:drop@1.5-2.5", "current:drop@3-5", "imu:drop@3.5-5", "odometry:drop@3.7-5.5"]


@pytest.fixture(scope="module")
def trial(material, bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live") / "trial"
    with start(
        "play", material.rig, material.held_out[0], *(f"--fault={fault}" for fault in FAULTS)
    ) as player:
        done = limphome(
            "run",
            bundle,
            "--out",
            folder,
            "--rig",
            player.stdout.readline().strip(),
            "--duration=7",
            "--jsonl",
        )
        assert player.wait(10) == 0
    return SimpleNamespace(
        folder=folder, ticks=list(map(json.loads, done.stdout.splitlines())), log=done.stderr
    )


def test_every_tick_is_printed_and_recorded(trial):
    recorded = topics(trial.folder)
    assert recorded["/predictions"] == trial.ticks
    assert_no_tick_is_missing(trial.folder, 70)
    assert "Back end: " in trial.log


def test_a_failed_sensor_is_left_out_from_the_first_tick_after_its_timeout_and_comes_back(trial):
    recorded = topics(trial.folder)
    imu, chassis = (decode_packets(recorded[f"/raw/{link}"]).each() for link in ("imu", "chassis"))
    arrivals = {
        "imu": ([t for t, _, data in imu if b"\n" in data], 0.04),
        "current": ([t for t, frame_id, _ in chassis if frame_id == 256], 0.3),
        "odometry": ([t for t, frame_id, _ in chassis if frame_id == 257], 0.3),
    }
    for sensor, (times_ns, timeout_s) in arrivals.items():
        ticks = [tick for tick in trial.ticks if tick["t"] > 1.2]
        silent = [
            round(tick["t"] * 1e9) - max(t for t in times_ns if t <= round(tick["t"] * 1e9))
            >= timeout_s * 1e9
            for tick in ticks
        ]
        assert [tick["absent"].get(sensor) == "timeout" for tick in ticks] == silent
        assert sum(silent) > 10
        assert any(sensor in tick["present"] for tick in trial.ticks[-5:])


def test_there_is_an_answer_exactly_when_a_sensor_is_present(trial):
    assert sum(tick["t"] > 4 and not tick["present"] for tick in trial.ticks) > 5
    for tick in trial.ticks:
        if tick["present"]:
            assert tick["confidence"] == max(tick["probs"])
            assert sum(tick["probs"]) == pytest.approx(1)
            assert tick["label_set"][0] == tick["label"]
        else:
            assert (tick["label"], tick["confidence"], tick["probs"], tick["no_answer"]) == (
                None,
                None,
                None,
                "no_sensors",
            )
    assert {
        tick["regimes"]["speed"]
        for tick in trial.ticks
        if tick["absent"].get("odometry") == "timeout"
    } == {"unknown"}


def test_the_rows_on_the_wire_are_the_rows_of_the_drive(trial, material):
    rig = load_rig(material.rig)
    (sent,) = Drive(material.held_out[0], rig).steps(parse_faults(FAULTS, rig))[1]
    (received,) = Drive(trial.folder, rig).steps()[1]
    for ours, theirs in zip(received.arrivals, sent.arrivals, strict=True):
        assert len(ours.rows) > 40
        np.testing.assert_allclose(ours.rows, theirs.rows[: len(ours.rows)], atol=1e-9)


def test_the_audit_of_a_bench_test_knows_its_outages_for_injected_and_its_timing(trial, bundle):
    found = audit(bundle, [trial.folder])
    assert {outage.sensor for outage in found.outages if outage.injected} == {
        "imu",
        "current",
        "odometry",
    }
    assert found.timing.ticks == len(trial.ticks)
    assert found.timing.missed_ticks == 70 - len(trial.ticks)
    latencies = [tick["latency_ms"] for tick in trial.ticks]
    expected = {
        "median": np.median(latencies),
        "p99": np.percentile(latencies, 99),
        "max": max(latencies),
    }
    assert found.timing.latency_ms == pytest.approx(expected, abs=1e-3)
    assert found.ticks_without_answer == sum(tick["label"] is None for tick in trial.ticks)


def test_a_replay_reproduces_the_run(trial, bundle):
    assert (
        f"All {len(trial.ticks)} ticks agree"
        in limphome("replay", bundle, trial.folder, "--check").stdout
    )
    replayed = list(
        map(json.loads, limphome("replay", bundle, trial.folder, "--jsonl").stdout.splitlines())
    )
    for ours, live in zip(replayed, trial.ticks, strict=True):
        assert ours == {
            **live,
            **{key: pytest.approx(live[key], abs=1e-5) for key in ("probs", "confidence")},
            "latency_ms": None,
        }


def test_the_check_passes_on_tensorrt_and_fails_when_the_answers_differ(
    trial, bundle, copy, use_double
):
    folder, gpu = copy(bundle), use_double(graphs=False)
    assert check_replay(folder, trial.folder, backend="tensorrt").passed
    gpu.executed.clear()
    # after the known outputs
    gpu.spoil = lambda logits: -logits if len(gpu.executed) == 40 else logits
    check = check_replay(folder, trial.folder, backend="tensorrt")
    assert check.disagreements == 1
    assert "a probability differs" in check.first_disagreement


def test_the_check_fails_when_the_decisions_differ(trial, bundle, monkeypatch):
    monkeypatch.setattr("limphome.runtime.rig.parse_links.TIMEOUT_PERIODS", 6)
    assert (
        "imu was timeout and is now present"
        in check_replay(bundle, trial.folder).first_disagreement
    )


def test_the_check_refuses_what_it_cannot_compare(trial, bundle, masked_bundle, material):
    assert "another model" in refusal("replay", masked_bundle, trial.folder, "--check")
    assert "no predictions" in refusal("replay", bundle, material.held_out[0], "--check")


def test_a_recording_can_be_played_again(trial, material, tmp_path):
    with start(
        "play", material.rig, trial.folder, "--fault=current:drop", "--fault=imu:drop@0.8-"
    ) as player:
        limphome(
            "record",
            player.stdout.readline().strip(),
            "--out",
            tmp_path / "again",
            "--duration=1.5",
            "--group=lake",
        )
    found = inspect(material.rig, tmp_path / "again").sensors
    assert (found["current"].rows, found["imu"].rejected) == (0, 0)
    assert 30 < found["imu"].rows < 80
    assert found["odometry"].rows > 5
    assert Drive(tmp_path / "again", load_rig(material.rig)).named_group == "lake"


def start_run(bundle, folder, rig, ticks):
    process = start("run", bundle, "--out", folder, "--rig", rig, "--jsonl")
    return process, [json.loads(process.stdout.readline()) for _ in range(ticks)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_cleanly(bench, bundle, tmp_path, number):
    process, ticks = start_run(bundle, tmp_path / "out", bench(), 10)
    process.send_signal(number)
    ticks += map(json.loads, process.stdout)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0
    assert topics(tmp_path / "out")["/predictions"] == ticks


def test_a_port_or_folder_in_use_is_refused_and_nothing_is_overwritten(
    bench, bundle, trial, tmp_path
):
    rig, before = bench(), contents(trial.folder)
    assert "already in use" in refusal("run", bundle, "--out", trial.folder, "--rig", rig)
    assert contents(trial.folder) == before
    process, _ = start_run(bundle, tmp_path / "first", rig, 1)
    assert "in use by another program" in refusal(
        "record", rig, "--out", tmp_path / "second", "--duration=0.3"
    )
    process.terminate()
    process.communicate()
    assert not (tmp_path / "second").exists()


def rig_on(material, folder, imu, chassis, extra=""):
    text = material.rig.read_text().replace("/dev/ttyUSB0", str(imu)).replace("can0", str(chassis))
    text = text.replace("socketcan", "slcan").replace(
        "vehicle.dbc", str(material.rig.with_name("vehicle.dbc"))
    )
    (folder / "rig.toml").write_text(text.replace("rate_hz = 100", f"rate_hz = 100\n{extra}"))
    return folder / "rig.toml"


def test_with_no_port_at_all_a_run_is_refused(material, bundle, tmp_path):
    rig = rig_on(material, tmp_path, tmp_path / "imu", tmp_path / "can")
    message = refusal("run", bundle, "--out", tmp_path / "out", "--rig", rig, "--duration=0.5")
    assert f"Link imu: cannot open {tmp_path}/imu: there is no such port" in message
    assert not (tmp_path / "out").exists()


def test_a_rig_that_the_model_does_not_fit_is_refused(material, bundle, tmp_path):
    rig = rig_on(material, tmp_path, "a", "b", "window_s = 1")
    assert "the window of imu is 100 rows" in refusal(
        "run", bundle, "--out", tmp_path / "out", "--rig", rig
    )


def plug_in(path):
    master, slave = os.openpty()
    tty.setraw(slave)
    path.unlink(missing_ok=True)
    path.symlink_to(os.ttyname(slave))
    return master, slave


def test_a_link_that_is_missing_or_unplugged_comes_back_by_itself(material, bundle, tmp_path):
    bus = plug_in(tmp_path / "can")
    rig = rig_on(material, tmp_path, tmp_path / "imu", tmp_path / "can", "timeout_s = 0.25")
    stop, port, seen = threading.Event(), [], []

    def at_each_tick(prediction):
        state = prediction.absent.get("imu", "present")
        if state in ("link_down", "present") and seen[-1:] != [state]:
            seen.append(state)
            for descriptor in port:
                os.close(descriptor)
            port[:] = plug_in(tmp_path / "imu") if state == "link_down" else ()
        if len(seen) == 4:
            stop.set()
        if port:
            os.write(
                port[0], b"".join(b"%d,%f,0,0,0,9.8\n" % (row, prediction.t) for row in range(10))
            )

    run(bundle, tmp_path / "out", rig=rig, duration_s=10, on_prediction=at_each_tick, stop=stop)
    assert seen == ["link_down", "present"] * 2
    # with the timeout that ran, not the bundle's
    assert check_replay(bundle, tmp_path / "out").passed
    assert [each.present for each in replay(bundle, tmp_path / "out")] == [
        each["present"] for each in topics(tmp_path / "out")["/predictions"]
    ]
    list(map(os.close, bus))


def all_sent_to(master):
    sent = b""
    while select.select([master], [], [], 0.5)[0]:
        # a pseudo-terminal passes bytes on a little later
        sent += os.read(master, 100)
    return sent


def test_nothing_is_sent_to_the_vehicle(material, tmp_path):
    imu, bus = plug_in(tmp_path / "imu"), plug_in(tmp_path / "can")
    noise = threading.Timer(0.3, os.write, (bus[0], b"\r\atXYZ\rt1\rt10080100000002000000\r"))
    noise.start()
    record(
        rig_on(material, tmp_path, tmp_path / "imu", tmp_path / "can"),
        tmp_path / "out",
        duration_s=1,
    )
    noise.join()
    assert all_sent_to(imu[0]) == b""
    # to the adapter: close, tell its version, listen, and close
    assert all_sent_to(bus[0]) == b"C\rV\rL\rC\r"
    assert inspect(material.rig, tmp_path / "out").sensors["current"].rows == 1
    list(map(os.close, imu + bus))


def test_a_full_disk_does_not_stop_the_answers(bench, bundle, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    arguments = (
        "run",
        bundle,
        "--out",
        tmp_path / "out",
        "--rig",
        bench(),
        "--duration=2",
        "--jsonl",
    )
    done = limphome(*arguments, status=1, preexec_fn=limit_files)
    assert "is incomplete: File too large" in done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["t"] >= 2


def test_a_rig_with_another_layout_than_the_recordings_is_not_guessed_at(
    trial, material, copy, tmp_path
):
    drive, rig = copy(trial.folder), rig_on(material, tmp_path, "a", "b")
    rig.write_text(rig.read_text().replace('fields = ["wx", "wy"', 'fields = ["wy", "wx"'))

    def first_row(rig):
        return next(Drive(drive, load_rig(rig)).steps()[1]).arrivals[0].rows[0, :2].tolist()

    as_recorded = first_row(material.rig)
    with pytest.raises(InputError, match="another layout of wx on link imu"):
        first_row(rig)
    for whose, expected in (("recording", as_recorded), ("rig", as_recorded[::-1])):
        (drive / "drive.toml").write_text(f"decode_with = '{whose}'")
        assert first_row(rig) == expected
