"""What a run shows and records of itself and its host."""

import contextlib
import json
import os
import re
import subprocess

import pyte
import pytest

from limphome.runtime import (
    record,
)
from limphome.runtime.live import host
from support.commands import COMMAND, limphome
from support.live_runs import await_status, command
from support.recordings import topics

pytestmark = pytest.mark.field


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
