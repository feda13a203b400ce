"""Limphome beside the glue that users write today, on the RAV4 log repeated to ten minutes: `make bench`.

The glue is python-can, cantools and ONNX Runtime. It skips unwanted IDs before decoding, keeps ring buffers
and calls the same masked graph once a tick. It has no health checks or calibration. The model is untrained,
since only its cost matters. Both sides must give the same values and labels.
"""

import gzip
import re
import sys
import tempfile
import time
from pathlib import Path

import can
import cantools
import numpy as np
import pynmea2

from limphome.export import export_model
from limphome.export.model import FusionModel
from limphome.runtime import load_rig, replay
from limphome.runtime.backends.onnx_runtime import onnxruntime
from limphome.runtime.blocks import Packets
from limphome.runtime.decoders import make_decoder
from limphome.runtime.drives import Drive
from support.data import DATA, RAV4, RAV4_DBC, RAV4_SIGNALS, write_rav4_rig
from support.rigs import make_rig

REPEATS = 3


def write_drive(folder, minutes):
    frames = [
        line[1:].split(")") for line in gzip.decompress((RAV4 / "bus0.log.gz").read_bytes()).decode().splitlines()
    ]
    first = float(frames[0][0])
    folder.mkdir()
    with (folder / "chassis.log").open("w") as log:
        for minute in range(minutes):
            log.writelines(f"({float(t) - first + 60 * minute:.6f}){rest}\n" for t, rest in frames)
    (folder / "labels.csv").write_text("start,end,label\n0,30,straight\n30,60,turning\n")
    return folder


def glue_rows(drive):
    database, wanted = cantools.database.load_file(RAV4_DBC), {}
    for sensor, signals in enumerate(RAV4_SIGNALS.values()):
        message = database.get_message_by_name(signals[0].partition(".")[0])
        wanted[message.frame_id] = sensor, message, [signal.partition(".")[2] for signal in signals]
    with can.CanutilsLogReader(drive / "chassis.log") as reader:
        for frame in reader:
            if found := wanted.get(frame.arbitration_id):
                values = found[1].decode(frame.data, decode_choices=False)
                yield frame.timestamp, found[0], [values[name] for name in found[2]]


def glue_replay(bundle, drive):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle.folder / "graphs/masked.onnx", options)
    sensors, labels, tick = bundle.rig.sensors, {}, 1
    length = sensors[0].window_rows
    rings, counts = [np.zeros((1, len(each.signals), 2 * length), np.float32) for each in sensors], [0] * len(sensors)
    inputs = {"present": np.ones((1, len(sensors)), np.float32)}
    for t, sensor, row in glue_rows(drive):
        while t > tick / bundle.rig.tick_hz:
            for each, ring, count in zip(sensors, rings, counts, strict=True):
                inputs[f"in_{each.name}"] = ring[:, :, count % length :][:, :, :length].copy()
            labels[tick] = bundle.rig.classes[session.run(None, inputs)[0].argmax()]
            tick += 1
        at = counts[sensor] % length
        rings[sensor][0, :, at] = rings[sensor][0, :, at + length] = row
        counts[sensor] += 1
    return labels


def race(work, glue, ours):
    """Print the best of a few turns each, and return both results."""
    best, results = [float("inf")] * 2, [None] * 2
    for _ in range(REPEATS):
        for side, function in enumerate((glue, ours)):
            began = time.perf_counter()
            results[side] = function()
            best[side] = min(best[side], time.perf_counter() - began)
    print(f"{work}: glue {best[0]:.2f} s, Limphome {best[1]:.2f} s, {best[0] / best[1]:.1f} times as fast")
    return results


def nmea():
    """A u-blox ZED-F9R's NMEA, UBX and RTCM, an epoch at a time as a live tick would get it."""
    signals = ["RMC.lat", "RMC.lon", "RMC.speed_knots", "GGA.altitude", "GGA.hdop"]
    stream = (DATA / "wire/gnss_ubx/ublox-zed-f9r.log").read_bytes()
    epochs = re.split(rb"(?=\$GNRMC)", stream)[1:] * 200
    ticks = [Packets.of([(number * 10**9, 0, epoch)]) for number, epoch in enumerate(epochs)]
    rig = make_rig({"gnss": {"link": "port", "rate_hz": 1, "signals": signals}}, port={"protocol": "nmea"})

    def glue():
        rows, rest = [], b""
        for epoch in epochs:
            *lines, rest = (rest + epoch).split(b"\n")
            for line in lines:
                if (line := line[line.rfind(b"$") :])[3:6] in (b"RMC", b"GGA"):
                    found = pynmea2.parse(line.decode("ascii"), check=True)
                    if line[3:6] == b"RMC" and found.status == "A":
                        rows += [found.latitude, found.longitude, found.spd_over_grnd]
                    elif found.is_valid:
                        rows += [found.altitude, float(found.horizontal_dil)]
        return rows

    theirs, ours = race("live NMEA", glue, lambda: list(map(make_decoder(rig, "port").decode, ticks)))
    np.testing.assert_allclose(np.concatenate([each.values.ravel() for tick in ours for each in tick]), theirs)


def main(folder):
    nmea()
    rig, drive = load_rig(write_rav4_rig(folder / "rig.toml")), write_drive(folder / "drive", 10)
    theirs, ours = race(
        "log to decoded rows",
        lambda: list(glue_rows(drive)),
        lambda: [step.arrivals for step in Drive(drive, rig).steps()[1]],
    )
    for sensor in range(len(rig.sensors)):
        expected = [row for _, which, row in theirs if which == sensor]
        np.testing.assert_allclose(np.concatenate([each[sensor].rows for each in ours]), expected, atol=1e-9)
    calibration = [write_drive(folder / "minute", 1)]
    bundle = export_model(FusionModel(rig), rig, calibration, folder / "bundle", training_groups=[], layout="masked")
    theirs, ours = race(
        "replay at 100 ticks a second",
        lambda: glue_replay(bundle, drive),
        lambda: [each.label for each in replay(bundle, drive, backend="onnxruntime")],
    )
    assert all(ours[tick - 1] == label for tick, label in theirs.items() if tick > 2 * rig.tick_hz)


if __name__ == "__main__":
    if not RAV4.is_dir():
        sys.exit(f"The benchmark needs the RAV4 log in {RAV4}. Set LIMPHOME_DATA.")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
