"""What is timed: rigs on one CAN bus, each with a minute of its traffic and a reference model."""

import gzip
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w
import torch
from msgspec.structs import replace

from limphome.calibration.refit import install_calibration
from limphome.export import export_model
from limphome.export.reference.model import FusionModel
from limphome.runtime import Bundle, load_bundle, load_rig
from limphome.runtime.blocks import EXTENDED_FLAG
from limphome.runtime.common.types import Doubles
from limphome.runtime.recording.candump import frame_text
from limphome.tools.demo.borealtc import CHASSIS_HZ, find_runs

Frame = tuple[float, int, bytes]  # time, ID with its flags, payload
Sensors = Mapping[str, tuple[float, Sequence[str]]]  # each with its rate and signals

RAV4 = "wire/comma2k19_rav4"
RAV4_SENSORS: Sensors = {
    "wheels": (83, [f"WHEEL_SPEEDS.WHEEL_SPEED_{wheel}" for wheel in ("FL", "FR", "RL", "RR")]),
    "steering": (83, ["STEER_ANGLE_SENSOR.STEER_ANGLE", "STEER_ANGLE_SENSOR.STEER_FRACTION"]),
    "kinematics": (83, ["KINEMATICS.YAW_RATE", "KINEMATICS.ACCEL_Y"]),
    "speed": (41.5, ["SPEED.SPEED"]),
    "torque": (
        50,
        ["STEER_TORQUE_SENSOR.STEER_TORQUE_DRIVER", "STEER_TORQUE_SENSOR.STEER_TORQUE_EPS"],
    ),
}


@dataclass(frozen=True)
class Traffic:
    dbc: str
    sensors: Sensors
    minute: list[Frame]


def rav4(data: Path) -> Traffic:
    lines = [
        line[1:].split()
        for line in gzip.decompress((data / RAV4 / "bus0.log.gz").read_bytes())
        .decode()
        .splitlines()
    ]
    first = float(lines[0][0][:-1])
    minute = [
        (float(t[:-1]) - first, int(frame[:3], 16), bytes.fromhex(frame[4:]))
        for t, _, frame in lines
    ]
    return Traffic(
        (data / RAV4 / "toyota_new_mc_pt_generated.dbc").read_text(), RAV4_SENSORS, minute
    )


def borealtc(data: Path) -> Traffic:
    """The first minute of its longest run, as frames."""
    runs = [run for runs_of_terrain in find_runs(data).values() for run in runs_of_terrain.values()]
    imu, chassis = (pl.read_csv(path) for path in max(runs, key=lambda run: run[0].stat().st_size))
    tables = {
        "imu": (100, imu.select("wx", "wy", "wz", "ax", "ay", "az")),
        "current": (CHASSIS_HZ, chassis.select("curL", "curR")),
        "odometry": (CHASSIS_HZ, chassis.select("velL", "velR")),
    }
    return _encoded(
        {name: (hz, table.to_numpy()[: round(60 * hz)]) for name, (hz, table) in tables.items()},
        0x100,
        0,
    )


def simulated(sensors: int = 5) -> Traffic:
    """A machine with 29-bit IDs, rates far apart, and as much unwanted traffic as wanted."""
    rng = np.random.default_rng(0)
    shapes = [(200, 3), (100, 2), (50, 4), (20, 1), (10, 2)]
    walks = {
        f"s{at}": (float(hz), rng.normal(size=(60 * hz, width)).cumsum(axis=0) / hz)
        for at, (hz, width) in enumerate((shapes * sensors)[:sensors])
    }
    return _encoded(walks, 0x1A000000 | EXTENDED_FLAG, 1)


def _encoded(
    sensors: Mapping[str, tuple[float, Doubles]], first_id: int, bystanders: int
) -> Traffic:
    dbc = 'VERSION ""\n\nBU_: A\n'
    frames = []
    described = {}
    for number, (name, (hz, rows)) in enumerate(sensors.items(), first_id):
        width = rows.shape[1]
        dbc += f"\nBO_ {number} {name.upper()}: {4 * width} A\n"
        dbc += "".join(
            f' SG_ v{at} : {32 * at}|32@1- (0.00001,0) [0|0] "" A\n' for at in range(width)
        )
        described[name] = hz, [f"{name.upper()}.v{at}" for at in range(width)]
        for at, row in enumerate(np.rint(rows * 1e5).astype("<i4")):
            frames += [
                (round(at / hz, 6), number + 0x40 * other, row.tobytes())
                for other in range(1 + bystanders)
            ]
    return Traffic(dbc, described, sorted(frames))


def write_drive(folder: Path, traffic: Traffic, minutes: float) -> Path:
    """Repeat the minute, with labels that mean nothing."""
    folder.mkdir()
    frames = [(t, frame_text(number, payload)) for t, number, payload in traffic.minute]
    with (folder / "bus.log").open("w") as log:
        for start in range(0, math.ceil(60 * minutes), 60):
            log.writelines(
                f"({start + t:.6f}) can0 {text}\n" for t, text in frames if start + t < 60 * minutes
            )
    spans = (
        f"{start},{start + 5},{'ab'[start % 2]}\n" for start in range(0, math.ceil(60 * minutes), 5)
    )
    (folder / "labels.csv").write_text("start,end,label\n" + "".join(spans))
    return folder


@dataclass(frozen=True)
class Case:
    folder: Path
    traffic: Traffic
    model: FusionModel
    bundle: Bundle
    half: int  # the subset that is left when the first half of the sensors has gone


def make_case(folder: Path, traffic: Traffic) -> Case:
    """The model is untrained, since only its cost matters."""
    folder.mkdir()
    document = {
        "task": {"classes": ["a", "b"], "window_s": 2.0, "tick_hz": 10},
        "links": {"bus": {"type": "can", "channel": "can0", "dbc": "bus.dbc"}},
        "sensors": {
            name: {"link": "bus", "rate_hz": hz, "signals": signals, "frozen_s": math.inf}
            for name, (hz, signals) in traffic.sensors.items()
        },
    }
    (folder / "bus.dbc").write_text(traffic.dbc)
    (folder / "rig.toml").write_text(tomli_w.dumps(document))
    torch.manual_seed(0)
    rig = load_rig(folder / "rig.toml")
    model = FusionModel(rig).eval()
    names = list(traffic.sensors)
    left = names[(len(names) + 1) // 2 :]
    minute = write_drive(folder / "minute", traffic, 1)
    bundle = export_model(
        model, rig, [minute], folder / "bundle", training_groups=[], subsets=[names, left]
    )
    return Case(
        folder,
        traffic,
        model,
        _with_temperatures(bundle),
        sum(1 << names.index(name) for name in left),
    )


def _with_temperatures(bundle: Bundle) -> Bundle:
    """An untrained model is found to know nothing.

    Calibrate it as a trained one is, so that its logits count.
    """
    fits = [
        replace(fit, temperature=2.0, shares=None, biases=None)
        for fit in bundle.calibration.subsets
    ]
    install_calibration(bundle, replace(bundle.calibration, subsets=fits), bundle.seen)
    return load_bundle(bundle.folder)
