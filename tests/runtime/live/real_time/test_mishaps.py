"""A run goes on through kills, stalls, floods and bad disks."""

import errno
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from limphome.runtime import (
    CheckError,
    InputError,
    check_replay,
    inspect,
    record,
    run,
    status,
    stream,
)
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.live import runner
from limphome.runtime.recording.reader import Recording
from support.commands import COMMAND, start
from support.live_runs import assert_ticks_went_on, await_status, command, stopped
from support.recordings import topics
from support.system import resident_mb
from support.vehicle import BUSES, RATES_HZ, SOAK, Vehicle, message, write_rig

pytestmark = pytest.mark.field


def test_kills_at_random_moments_lose_under_a_second_and_make_nothing_up(model, tmp_path):
    def trial(seed):
        out = tmp_path / f"out-{seed}"
        with (
            Vehicle(tmp_path / f"vehicle-{seed}") as vehicle,
            start(*command(model, vehicle, out)) as process,
        ):
            try:
                await_status(out, lambda found: found.t > 0.3)
                time.sleep(random.Random(seed).uniform(0.3, 1.8))
            finally:
                process.kill()
            sent = dict(vehicle.sent)
        blocks, losses = [block for block, _ in Recording(out).spans(10**12)], []
        for name, hz in RATES_HZ.items():
            packets = blocks[0].packets[name]
            pieces = [data for _, number, data in packets.each() if number == BUSES.get(name)]
            pieces = pieces or packets.data.splitlines(keepends=True)
            last = (
                int.from_bytes(pieces[-1][:4], "little")
                if name in BUSES
                else int(pieces[-1].split(b",")[0])
            )
            assert pieces == [message(name, count + 1) for count in range(last - len(pieces), last)]
            losses.append((sent[name] - last) / hz)
        return out, max(losses)

    with ThreadPoolExecutor(2) as pool:
        trials = list(pool.map(trial, range(200 if SOAK else 4)))
    assert all(check_replay(model, out, backend="onnxruntime").passed for out, _ in trials)
    assert max(loss for _, loss in trials) < 1
    print(f"\n{len(trials)} kills lost at most {max(loss for _, loss in trials):.2f} s")


def test_a_long_run_with_failing_sensors_accounts_for_everything(model, vehicle, out, tmp_path):
    seconds, memory = 1800 if SOAK else 8, []
    with (tmp_path / "log").open("w+") as log:
        process = subprocess.Popen([*COMMAND, *map(str, command(model, vehicle, out))], stderr=log)
        await_status(out)
        with ThreadPoolExecutor(1) as pool:
            spells = pool.submit(vehicle.misbehave, seconds, seed=0)
            while not spells.done():
                memory.append(resident_mb(process.pid))
                time.sleep(seconds / 60)
        await_status(out)
        process.terminate()
        assert process.wait() == 0
    ticks = [each for each in topics(out)["/ticks"] if each["tick"]]
    skipped = sum(tick["skipped"] for tick in ticks)
    assert (
        len(ticks) + skipped == ticks[-1]["tick"] == pytest.approx(ticks[-1]["t_ns"] / 1e7, abs=1)
    )
    found, zero_s = inspect(vehicle.rig, out), Recording(out).header.start_monotonic_ns / 1e9
    assert not found.gaps
    for name, kind, began, ended in spells.result():
        (outage,) = [
            outage
            for outage in found.sensors[name].outages
            if outage.start_s < ended - zero_s < outage.end_s
        ]
        assert outage.reason == kind
        assert 0 < outage.start_s - (began - zero_s) < 0.35
        assert outage.end_s - (ended - zero_s) < 1.5
    check = check_replay(model, out, backend="onnxruntime")
    assert (check.passed, check.ticks) == (True, len(ticks))
    growth = max(memory[10:]) - memory[10]
    assert growth < 5
    print(
        f"\n{found.duration_s:.0f} s: {len(ticks)} ticks and {skipped} skipped; "
        f"{len(spells.result())} faults and "
        f"{sum(len(sensor.outages) for sensor in found.sensors.values())} outages; "
        f"{memory[10]:.0f} MB, then {growth:+.1f}"
    )


def test_a_disk_that_stalls_for_five_seconds_costs_no_tick_and_no_data(
    model, vehicle, out, monkeypatch
):
    calls, fsync = itertools.count(), os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (time.sleep(5 * (next(calls) == 4)), fsync(descriptor))
    )
    behind = []
    summary = run(
        model,
        out,
        rig=vehicle.rig,
        duration_s=6,
        on_status=lambda now: behind.append(now.t - now.disk.synced_s),
    )
    assert max(behind) > 4.5
    assert_ticks_went_on([tick["t"] for tick in topics(out)["/predictions"]], 6)
    assert not inspect(vehicle.rig, out).gaps
    print(f"\nBehind a stalled disk: {summary.ticks} ticks, {summary.skipped} skipped")


@pytest.fixture
def small_disk(need, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "disk", disk], capture_output=True
    )
    need(mount.returncode == 0, "the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_real_disk_that_fills_costs_no_tick(model, vehicle, small_disk):
    with start(
        *command(model, vehicle, small_disk / "out", "--min-free=0", "--jsonl", "--duration=3")
    ) as process:
        lines = [process.stdout.readline() for _ in range(100)]
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**20))
        lines += process.stdout
        assert "is incomplete: No space left on device" in process.stderr.read()
    assert process.returncode == 1
    assert_ticks_went_on([json.loads(line)["t"] for line in lines], 3)
    assert check_replay(model, small_disk / "out").passed
    print(f"\nOn a full disk: {len(lines)} of 300 ticks")


def test_on_a_read_only_disk_a_run_answers_and_a_recorder_is_refused(
    model, vehicle, out, monkeypatch
):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", read_only)
    ticks = []
    with pytest.raises(CheckError, match="incomplete: Read-only"):
        run(model, out, rig=vehicle.rig, duration_s=1, on_prediction=ticks.append)
    assert ticks[-1].label
    with pytest.raises(InputError, match="Read-only"):
        record(vehicle.rig, out)


def test_a_stop_of_two_seconds_is_one_stall_and_no_sensors_fault(model, vehicle, out):
    process = start(*command(model, vehicle, out))
    began_s = await_status(out).t
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(CheckError, match="stopped or stuck"):
        status(out)  # which waits for two seconds
    process.send_signal(signal.SIGCONT)
    await_status(out, lambda found: found.t > began_s + 3.5)
    assert "ticks were skipped" in stopped(process)
    recorded = topics(out)
    events = [each for each in recorded["/events"] if each["t_ns"] > began_s * 1e9]
    (stall,) = [
        event
        for event in events
        if event["kind"] != "stall" or event["until_ns"] - event["t_ns"] > 1e8
    ]
    assert stall["until_ns"] - stall["t_ns"] == pytest.approx(2e9, abs=2e8)
    after = [tick for tick in recorded["/predictions"] if tick["t"] > began_s]
    assert not any(tick["absent"] for tick in after)
    assert sum(0 <= tick["t"] - stall["until_ns"] / 1e9 < 0.1 for tick in after) <= 11
    assert check_replay(model, out).passed


def test_a_slow_model_skips_ticks_and_blames_no_sensor(model, vehicle, out, monkeypatch):
    infer, beats = Fallback.infer, []
    monkeypatch.setattr(Fallback, "infer", lambda *given: (time.sleep(0.4), infer(*given))[1])
    summary = run(model, out, rig=vehicle.rig, duration_s=3, heartbeat=lambda: beats.append(1))
    assert (summary.ticks + summary.skipped, len(beats)) == (300, summary.ticks)
    assert summary.skipped > 200
    assert not any(sensor.outages for sensor in inspect(vehicle.rig, out).sensors.values())


def test_ticks_and_serial_links_take_no_time_from_the_wall_clock(model, vehicle, out, monkeypatch):
    """The timer, serial ports and slcan adapters must keep to the monotonic clock.

    Only SocketCAN converts wall-clock stamps, and test_socketcan.py steps a real clock under it.
    """
    jumps = itertools.cycle([3e9, 0, 1.7e9])
    monkeypatch.setattr(time, "time", lambda: next(jumps))
    monkeypatch.setattr(time, "time_ns", lambda: int(next(jumps) * 1e9))
    summary = run(model, out, rig=vehicle.rig, duration_s=1.5)
    assert summary.ticks + summary.skipped == 150
    assert not any(sensor.outages for sensor in inspect(vehicle.rig, out).sensors.values())


def test_floods_and_endless_lines_are_bounded_and_the_other_sensors_carry_on(model, vehicle, out):
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))}
    process = start(*command(model, vehicle, out), **capped)
    await_status(out)
    before, vehicle.silent = resident_mb(process.pid), {"imu", "sonar", "wheels"}
    floods = {"imu": b"x\n" * 200, "wheels": b"t3000\r" * 700, "sonar": b"7" * 400}
    for _ in range(2000):
        for name, data in floods.items():
            vehicle.write(name, data)
        time.sleep(0.001)
    (found,) = status(out)
    assert {name: sensor.state for name, sensor in found.sensors.items()} == {
        "imu": "link_down",
        "wheels": "link_down",
        "sonar": "invalid",
        "motor": "present",
    }
    assert resident_mb(process.pid) - before < 50
    said = stopped(process)
    assert "floods, with over 1,000,000 bytes or 40,000 lines a second" in said
    assert "floods, with over 40,000 frames a second" in said
    assert check_replay(model, out).passed


def test_a_service_waits_for_its_links_and_another_run_gives_up(model, tmp_path, out, monkeypatch):
    monkeypatch.setattr(runner, "NO_LINK_NS", 3 * 10**8)
    (tmp_path / "vehicle").mkdir()
    with pytest.raises(InputError, match="no such port"):
        run(model, out, rig=write_rig(tmp_path / "vehicle"))
    assert not out.exists()
    ticks = stream(
        model, runner.Storage(out, numbered=True), rig=tmp_path / "vehicle/rig.toml", duration_s=20
    )
    assert set(next(tick for tick in ticks if tick.t > 0.6).absent.values()) == {"link_down"}
    with Vehicle(tmp_path / "vehicle"):
        assert next(tick for tick in ticks if not tick.absent).t < 2.5
        ticks.close()
    assert 1 < inspect(tmp_path / "vehicle/rig.toml", out / "00001").duration_s < 4
