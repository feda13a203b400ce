"""Starting, watching and stopping a real run beside the simulated vehicle."""

import time

import numpy as np

from limphome.runtime import status
from support.vehicle import SOAK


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
