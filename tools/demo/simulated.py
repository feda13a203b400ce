"""Simulated drives of a ground vehicle whose sensors each tell part of the story.

The IMU tells rough ground from smooth, and motor current tells soft from hard. Odometry is weak:
wheels slip a little more on some ground. The vehicle's load, speed and mounting differ from drive
to drive.
"""

from pathlib import Path

import numpy as np
import tomli_w

from limphome.runtime.common.types import Doubles
from limphome.tools.demo.material import Material, write_rig

# Roughness, rolling resistance and slip.
GROUND = {
    "asphalt": (0.5, 1.0, 1.0),
    "gravel": (1.5, 1.12, 1.25),
    "sand": (0.62, 1.8, 1.5),
    "mud": (1.25, 2.0, 1.8),
}
IMU_HZ = 100
CHASSIS_HZ = 10
STRETCH_S = 10  # on one kind of ground
GRAVITY = 9.81


def simulate(
    folder: Path, drives: int = 24, held_out: int = 6, seconds: int = 80, seed: int = 0
) -> Material:
    rng = np.random.default_rng(seed)
    folders = [folder / "drives" / f"sim-{number:02}" for number in range(drives)]
    for drive in folders:
        _write_drive(drive, seconds, rng)
    description = f"{drives} simulated drives of {seconds} s"
    return Material(
        description,
        write_rig(folder, list(GROUND), CHASSIS_HZ),
        folders[:-held_out],
        folders[-held_out:],
    )


def _write_drive(folder: Path, seconds: int, rng: np.random.Generator) -> None:
    stretches = -(-seconds // STRETCH_S)
    names = np.resize(rng.permutation(list(GROUND)), stretches)
    traits = np.array([GROUND[name] for name in names]) * rng.lognormal(0, 0.12, (stretches, 3))
    t = np.arange(seconds * IMU_HZ) / IMU_HZ
    roughness, resistance, slip = traits[(t // STRETCH_S).astype(int)].T[..., None]

    def wander(width: int, every_s: float) -> Doubles:
        knots = np.arange(0, seconds + every_s, every_s)
        return np.stack(
            [np.interp(t, knots, rng.normal(size=len(knots))) for _ in range(width)], axis=1
        )

    speed = (rng.uniform(0.55, 0.85) + 0.1 * wander(1, 6)).clip(0.2)
    turn = 0.08 * wander(1, 4) * [-1, 1]
    shake = (
        roughness
        * np.sqrt(speed)
        * (wander(6, 0.04) + 0.4 * wander(6, 0.01))
        * [0.04, 0.04, 0.01, 0.3, 0.3, 0.6]
    )
    imu = (
        shake + rng.normal(0, 0.01, (len(t), 6)) + rng.normal(0, 0.02, 6) + [0, 0, 0, 0, 0, GRAVITY]
    )
    imu[:, 2] += np.diff(turn)[:, 0]
    current = (
        3 * rng.lognormal(0, 0.05) * resistance
        + 4 * turn
        + 0.3 * wander(1, 3)
        + 0.3 * wander(2, 0.1)
    )
    wheels = speed + turn + 0.012 * slip * wander(2, 0.1)

    folder.mkdir(parents=True)
    _write_table(folder / "imu.csv", "time,wx,wy,wz,ax,ay,az", np.column_stack([t, imu]))
    chassis = np.column_stack([t, current, wheels])[:: IMU_HZ // CHASSIS_HZ]
    _write_table(folder / "chassis.csv", "time,curL,curR,velL,velR", chassis)
    labels = [f"{at * STRETCH_S},{(at + 1) * STRETCH_S},{name}\n" for at, name in enumerate(names)]
    (folder / "labels.csv").write_text("start,end,label\n" + "".join(labels))
    (folder / "drive.toml").write_text(tomli_w.dumps({"tags": {"source": "simulated"}}))


def _write_table(path: Path, header: str, rows: Doubles) -> None:
    np.savetxt(path, rows, "%.4f", ",", header=header, comments="")
