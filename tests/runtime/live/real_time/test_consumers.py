"""Predictions reach callbacks, readers and the bus, and none of those holds up a tick."""

import re
import subprocess
import sys
import time

import cantools
import crccheck
import pytest

from limphome.runtime import CheckError, InputError, load_rig, run
from support.commands import limphome, refusal, start
from support.live_runs import assert_ticks_went_on, command
from support.recordings import topics
from support.vehicle import RATES_HZ, Vehicle, write_rig

pytestmark = pytest.mark.field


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
