"""The reference model on a number: a car's sideways velocity, in four folds of whole days.

It is a part of benchmark_accuracy.py, and `--only genesis` runs it alone.
"""

import csv
import shutil
import time

import numpy as np

from limphome.calibration import audit
from limphome.export import Recipe, export, train
from support.data import DATA

SOURCE = DATA / "genesis"
FOLDS = range(4)
NUMBER = """
[targets.lateral]
kind = "number"
unit = "m/s"
"""
CLASS = 'classes = ["early", "late"]\n'
RIG = """\
[task]
window_s = 1.0
tick_hz = 10
{target}
[links]
imu = {{ type = "serial", port = "/dev/ttyUSB0", fields = ["ax", "ay", "yaw_rate"] }}
steering = {{ type = "serial", port = "/dev/ttyUSB1", fields = ["angle"] }}
speed = {{ type = "serial", port = "/dev/ttyUSB2", fields = ["speed"] }}

[sensors]
imu = {{ link = "imu", rate_hz = 50, signals = ["ax", "ay", "yaw_rate"] }}
steering = {{ link = "steering", rate_hz = 50, signals = ["angle"] }}
speed = {{ link = "speed", rate_hz = 50, signals = ["speed"] }}
"""
# Each subset's least RMSE of boosted trees, a ridge regression and a small MLP, trained for that
# subset alone on the same folds.
SPECIALISTS = {
    "imu+steering+speed": 0.0347,
    "imu+steering": 0.0414,
    "imu+speed": 0.0348,
    "steering+speed": 0.0368,
    "imu": 0.0455,
    "steering": 0.0636,
    "speed": 0.1547,
}
FULL = next(iter(SPECIALISTS))
HEADER = [
    "sensors",
    "RMSE",
    "best specialist",
    "MAE",
    "coverage, %",
    "width",
    "RMSE, fold 0",
    "coverage, fold 0",
]


def drives_by_fold():
    listed = csv.DictReader((SOURCE / "folds.csv").read_text().splitlines())
    return {SOURCE / row["drive"]: int(row["fold"]) for row in listed}


def build(folder, target, drives, recipe=None):
    if not (folder / "checkpoint").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "rig.toml").write_text(RIG.format(target=target))
        start = time.monotonic()
        train(folder / "rig.toml", drives, folder / "checkpoint", recipe=recipe)
        (folder / "seconds").write_text(f"{time.monotonic() - start:.1f}")
    if not (folder / "bundle").exists():
        export(folder / "checkpoint", folder / "bundle")
    return folder / "bundle"


def audit_fold(work, fold):
    """Return each subset's scores on a fold, from a model trained on the others."""
    folds = drives_by_fold()
    bundle = build(work / str(fold), NUMBER, [drive for drive in folds if folds[drive] != fold])
    found = audit(bundle, [drive for drive in folds if folds[drive] == fold], sweep_windows=0)
    return {"+".join(subset.sensors): subset for subset in found.targets["lateral"].subsets}


def class_bundle(work):
    """Return a class model of the same sensors. Only its cost matters, so its labels are idle."""
    drives = []
    for source in list(drives_by_fold())[::7]:
        drive = work / "class" / source.name
        drive.mkdir(parents=True, exist_ok=True)
        for name in ("imu.csv.gz", "steering.csv.gz", "speed.csv.gz"):
            shutil.copyfile(source / name, drive / name)
        (drive / "labels.csv").write_text("start,end,label\n0,15,early\n15,30,late\n")
        drives.append(drive)
    return build(work / "class", CLASS, drives, Recipe(without=["baselines"]))


def pooled(audits, subset):
    """Return RMSE, MAE, coverage and width."""
    scores = [found[subset] for found in audits]
    figures = [[score.rmse**2, score.mae, score.coverage, score.width] for score in scores]
    squares, *others = np.average(figures, axis=0, weights=[score.windows for score in scores])
    return squares**0.5, *others


def mean_rmse(audits):
    return np.mean([pooled(audits, subset)[0] for subset in SPECIALISTS])


def score_rows(audits):
    rows = []
    for subset, specialist in SPECIALISTS.items():
        rmse, mae, coverage, width = pooled(audits, subset)
        first = audits[0][subset]
        errors = [f"{error:.4f}" for error in (rmse, specialist, mae)]
        apart = [f"{first.rmse:.4f}", f"{100 * first.coverage:.1f}"]
        rows.append([subset, *errors, f"{100 * coverage:.1f}", f"{width:.3f}", *apart])
    means = [f"{mean_rmse(audits):.4f}", f"{np.mean([*SPECIALISTS.values()]):.4f}"]
    return [*rows, ["mean", *means, "-", "-", "-", f"{mean_rmse(audits[:1]):.4f}", "-"]]


def targets(audits):
    coverages = [pooled(audits, subset)[2] for subset in SPECIALISTS]
    return {
        "RMSE with all sensors at most 0.033": pooled(audits, FULL)[0] <= 0.033,
        "mean RMSE at most 0.058": mean_rmse(audits) <= 0.058,
        "every coverage from 87 to 94%": all(0.87 <= share <= 0.94 for share in coverages),
    }
