"""The BorealTC data set as drives: a Husky robot on five terrains.

Recorded and labelled by LaRocque, Guimont-Martin, Duclos, Giguere and Pomerleau (IROS 2024), and
published under CC0 at github.com/norlab-ulaval/BorealTC.
"""

import shutil
from pathlib import Path

import tomli_w

from limphome.runtime.errors import InputError
from limphome.tools.demo.material import Material, write_rig

CLASSES = {
    "ASPHALT": "asphalt",
    "FLOORING": "flooring",
    "ICE": "ice",
    "SANDY_LOAM": "loam",
    "SNOW": "snow",
}
CHASSIS_HZ = 6.5
HOLD_OUT_EVERY = 5  # within a class, by name

Run = tuple[Path, Path]  # the IMU's file and the chassis's


def find_runs(source: Path) -> dict[str, dict[str, Run]]:
    """Return each class's runs by their numbers.

    `source` is the data set's folder, or its repository.
    """
    root = next(
        (folder for folder in (source / "data/borealtc", source / "borealtc") if folder.is_dir()),
        source,
    )
    found: dict[str, dict[str, Run]] = {}
    for folder, label in CLASSES.items():
        found[label] = {}
        for imu in sorted(
            path
            for pattern in ("imu_*.csv", "imu_*.csv.gz")
            for path in (root / folder).glob(pattern)
        ):
            number = imu.name.partition(".")[0].removeprefix("imu_")
            chassis = next((root / folder).glob(f"pro_{number}.csv*"), None)
            if chassis is None:
                raise InputError(f"{imu} has no pro_{number}.csv beside it.")
            found[label][number] = imu, chassis
        if not found[label]:
            raise InputError(
                f"{source} is not the BorealTC data set: it has no {folder}/imu_NN.csv."
            )
    return found


def copy_runs(runs: dict[str, dict[str, Run]], folder: Path) -> Material:
    training: list[Path] = []
    held_out: list[Path] = []
    for label, numbered in runs.items():
        for index, (number, run) in enumerate(numbered.items()):
            drive = folder / "drives" / f"{label}-{number}"
            drive.mkdir(parents=True)
            for link, path in zip(("imu", "chassis"), run, strict=True):
                shutil.copyfile(path, drive / (link + "".join(path.suffixes)))
            (drive / "drive.toml").write_text(
                tomli_w.dumps({"label": label, "tags": {"source": "BorealTC"}})
            )
            (training if index % HOLD_OUT_EVERY else held_out).append(drive)
    description = f"{len(training) + len(held_out)} real runs from BorealTC"
    return Material(description, write_rig(folder, list(runs), CHASSIS_HZ), training, held_out)
