"""What the demo works on: a rig, and drives split into those to learn from and those held out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template


@dataclass(frozen=True)
class Material:
    description: str
    rig: Path
    training: Sequence[Path]
    held_out: Sequence[Path]


def write_rig(folder: Path, classes: Sequence[str], chassis_hz: float) -> Path:
    """Write the rig of a ground vehicle: an IMU on serial, and current and odometry on CAN."""
    here = files("limphome.tools.demo")
    template = Template(here.joinpath("rig.template").read_text("utf-8"))
    (folder / "vehicle.dbc").write_bytes(here.joinpath("vehicle.dbc").read_bytes())
    (folder / "rig.toml").write_text(
        template.substitute(classes=json.dumps(list(classes)), chassis_hz=chassis_hz)
    )
    return folder / "rig.toml"
