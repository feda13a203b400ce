"""Real data, which is kept outside the project."""

import os
from pathlib import Path

import tomli_w

DATA = Path(os.environ.get("LIMPHOME_DATA", Path(__file__).parents[3] / "shared/data")).resolve()
RAV4 = DATA / "wire/comma2k19_rav4"
RAV4_DBC = RAV4 / "toyota_new_mc_pt_generated.dbc"
RAV4_SIGNALS = {
    "wheels": [f"WHEEL_SPEEDS.WHEEL_SPEED_{wheel}" for wheel in ("FL", "FR", "RL", "RR")],
    "steering": ["STEER_ANGLE_SENSOR.STEER_ANGLE", "STEER_ANGLE_SENSOR.STEER_FRACTION"],
    "kinematics": ["KINEMATICS.YAW_RATE", "KINEMATICS.ACCEL_Y"],
}


def write_rav4_rig(path):
    sensors = {
        name: {"link": "chassis", "rate_hz": 83, "signals": signals}
        for name, signals in RAV4_SIGNALS.items()
    }
    rig = {
        "task": {"classes": ["straight", "turning"], "window_s": 1.0, "tick_hz": 100},
        "links": {"chassis": {"type": "can", "channel": "can0", "dbc": str(RAV4_DBC)}},
        "sensors": sensors,
    }
    path.write_text(tomli_w.dumps(rig))
    return path
