"""Real runs at 100 ticks a second beside a simulated vehicle, through kills, stalls, floods and bad
disks.
"""

import contextlib
import errno
import itertools
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cantools
import crccheck
import numpy as np
import pyte
import pytest

from limphome.runtime import (
    CheckError,
    InputError,
    check_replay,
    inspect,
    load_rig,
    record,
    run,
    status,
    stream,
)
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.live import host, runner
from limphome.runtime.recording.reader import Recording
from support.commands import COMMAND, limphome, refusal, start
from support.recordings import topics
from support.system import resident_mb
from support.vehicle import BUSES, RATES_HZ, SOAK, Vehicle, export_bundle, message, write_rig

pytestmark = pytest.mark.field


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_bundle(tmp_path_factory.mktemp("vehicle"))


@pytest.fixture
def vehicle(tmp_path):
    with Vehicle(tmp_path / "vehicle") as made:
        yield made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def command(model, vehicle, out, *options):
    return (
        "run",
        model,
        "--rig",
        vehicle.rig,
        "--out",
        out,
        "--backend=onnxruntime",
        f"--duration={2000 if SOAK else 90}",
        *options,
    )


def await_status(
    out, wanted=lambda found: all(sensor.present for sensor in found.sensors.values())
):
    give_up = time.monotonic() + 60
    while not (found := [each for each in status(out) if wanted(each)]):
        assert time.monotonic() < give_up
        time.sleep(0.05)
    return found[0]


def stopped(process):
    process.terminate()
    said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (0, False), said
    return said


def assert_ticks_went_on(times_s, until_s):
    """A shared machine may hold up a few ticks, but not for a third of a second."""
    assert np.diff([0, *times_s, until_s]).max() < 0.3
    assert len(times_s) > 0.95 * 100 * until_s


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
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "disk", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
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


def test_jumps_of_the_wall_clock_change_nothing(model, vehicle, out, monkeypatch):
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


def test_a_program_that_fails_with_a_stream_open_ends_and_closes_its_recording(model, vehicle, out):
    script = (
        "import sys, limphome.runtime as r; s = r.stream(*sys.argv[1:3], rig=sys.argv[3]); "
        "next(s); 1 / 0"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, model, out, vehicle.rig], capture_output=True, timeout=60
    )
    assert done.stderr.endswith(b"ZeroDivisionError: division by zero\n")
    assert topics(out)["/ticks"][-1]["last"]


@pytest.mark.parametrize("consumer", ["asleep", "busy"])
def test_a_slow_callback_holds_up_no_tick(model, vehicle, out, monkeypatch, consumer):
    monkeypatch.setattr("limphome.runtime.live.session.CONSUMER_LAG_S", 0.5)
    seen = []

    def dawdle(prediction):
        seen.append(prediction.t)
        until = time.monotonic() + (prediction.t < 1.4)
        while time.monotonic() < until:
            time.sleep(0.1) if consumer == "asleep" else None

    summary = run(model, out, rig=vehicle.rig, duration_s=2, on_prediction=dawdle)
    assert_ticks_went_on([tick["t"] for tick in topics(out)["/predictions"]], 2)
    assert (len(seen) + summary.undelivered, seen[-1]) == (summary.ticks, pytest.approx(2, abs=0.1))
    assert summary.undelivered > 50


def test_a_failing_callback_is_told_at_once_and_at_the_end(model, vehicle, out, caplog):
    seen = []
    with pytest.raises(CheckError, match="on_prediction failed: AttributeError"):
        run(
            model,
            out,
            rig=vehicle.rig,
            duration_s=1,
            on_prediction=lambda tick: seen.append(tick.label.upper()),
        )
    assert seen
    assert "on_prediction has failed" in caplog.text


@pytest.mark.parametrize("reader", ["stuck", "gone"])
def test_a_reader_of_json_lines_that_sticks_or_leaves_holds_up_no_tick(model, vehicle, out, reader):
    with start(*command(model, vehicle, out, "--jsonl", "--duration=2"), pipesize=4096) as process:
        process.stdout.readline()
        process.stdout.close() if reader == "gone" else None
        assert process.wait(20) == 0
        assert (
            "has left" if reader == "gone" else "lost by a slow reader"
        ) in process.stderr.read()
    assert_ticks_went_on([tick["t"] for tick in topics(out)["/predictions"]], 2)


def test_predictions_go_onto_the_bus_as_the_generated_dbc_says(model, tmp_path, out):
    ticks, heard = [], []
    with Vehicle(tmp_path / "vehicle", output={"link": "motor", "id": 0x6A0}) as vehicle:
        vehicle.silent.add("sonar")
        run(model, out, rig=vehicle.rig, duration_s=1.2, on_prediction=ticks.append)
        time.sleep(0.1)
        heard, elsewhere = vehicle.heard("motor"), vehicle.heard("wheels")
    assert elsewhere == b"C\rV\rL\rC\r"
    dbc = cantools.database.load_string(limphome("dbc", vehicle.rig).stdout, "dbc")
    frames = [bytes.fromhex(each) for each in re.findall(r"t6A08(\w{16})\r", heard.decode())]
    assert ticks[-1].present == ["imu", "wheels", "motor"]
    for count, (tick, frame) in enumerate(zip(ticks, frames, strict=True)):
        found = dbc.decode_message(0x6A0, frame)
        assert (found["CLASS"], found["STATUS"]) == (
            tick.label or "no answer",
            tick.no_answer or "answered",
        )
        assert 0 <= (tick.confidence or 0) - found["CONFIDENCE"] < 0.004
        assert [name for name in RATES_HZ if found[f"PRESENT_{name}"]] == tick.present
        assert (found["COUNTER"], found["CHECKSUM"]) == (
            count % 16,
            crccheck.crc.Crc8SaeJ1850.calc(frame[:7]),
        )


def test_an_output_that_could_harm_the_vehicle_is_refused(tmp_path):
    assert "would take it for MOTOR" in refusal(
        "dbc", write_rig(tmp_path, output={"link": "motor", "id": 257})
    )
    rig = write_rig(tmp_path, output={"link": "motor", "id": 0x18FF0080})
    rig.write_text(rig.read_text().replace('"calm"', '"a\\" ;\\nBO_ 1 X: 8 Y"'))
    (sent,) = cantools.database.load_string(limphome("dbc", rig).stdout, "dbc").messages
    assert (sent.frame_id, sent.is_extended_frame) == (0x18FF0080, True)
    rig.write_text(rig.read_text().replace("listen_only = false", ""))
    with pytest.raises(InputError, match="listen_only = false"):
        load_rig(rig)


def test_a_jetsons_heat_and_power_mode_are_recorded(
    model, vehicle, out, tmp_path, monkeypatch, caplog
):
    files = {
        **{
            "sys/class/thermal/thermal_zone0/temp": "61500",
            "sys/class/thermal/thermal_zone0/type": "cpu-thermal",
        },
        **{
            "sys/class/thermal/thermal_zone1/temp": "99250",
            "sys/class/thermal/thermal_zone1/type": "gpu-thermal",
        },
        **{
            "sys/class/thermal/thermal_zone2/temp": "-256000",
            "sys/class/hwmon/hwmon3/oc3_event_cnt": "7",
        },
        **{
            "sys/class/thermal/cooling_device0/cur_state": "3",
            "sys/class/thermal/cooling_device0/type": "pwm-fan",
        },
        "sys/class/thermal/cooling_device1/cur_state": "2",
        "sys/class/thermal/cooling_device1/type": "devfreq-17000000.gpu",
        "var/lib/nvpmodel/status": "pmode:0000 fmode:quiet",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=7W >",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    record(vehicle.rig, out, duration_s=0.8)
    expected = {
        "temperature_c": 99.25,
        "zone": "gpu-thermal",
        "power_mode": "15W",
        "throttled": True,
    }
    assert topics(out)["/host"] == [expected | {"throttled_by": ["devfreq-17000000.gpu"]}]
    assert "host: 99 °C, throttled by devfreq-17000000.gpu, power mode 15W" in caplog.text
    watch = host.HostWatch()
    watch.look()
    (tmp_path / "sys/class/hwmon/hwmon3/oc3_event_cnt").write_text("8")
    watch.look()
    assert "over-current" in watch.state.throttled_by


def test_the_live_view_and_status_show_the_same_run(model, vehicle, out):
    master, slave = os.openpty()
    screen, arguments = pyte.Screen(80, 24), map(str, command(model, vehicle, out))
    feed = pyte.ByteStream(screen).feed
    process = subprocess.Popen(
        [*COMMAND, *arguments], stderr=slave, env={**os.environ, "TERM": "xterm"}
    )
    os.close(slave)
    await_status(out)
    vehicle.unplug("wheels")
    while not re.search(r"wheels +link_down.*disk ", shown := "\n".join(screen.display), re.DOTALL):
        feed(os.read(master, 2**16))
    for text in (shown, limphome("status", out).stdout):
        assert re.search(r"imu +present +\d+\.\d +0\.\d\d", text)
        assert re.search(r"answer +(calm|rough) \d+%", text)
        assert [
            text.count(start)
            for start in ("\nlatency ", "\ndisk     recording everything", "\nlink     wheels")
        ] == [1] * 3
    assert json.loads(limphome("status", out.parent, "--json").stdout)[0]["pid"] == process.pid
    process.terminate()
    with contextlib.suppress(OSError):
        # until it has gone: a terminal that is full would keep it waiting
        while os.read(master, 2**16):
            pass
    assert process.wait() == 0
    os.close(master)
    assert "Nothing is running" in limphome("status", out, status=1).stderr
