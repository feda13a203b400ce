"""The runtime on log time."""

import copy
from collections.abc import Iterable, Iterator

from limphome.runtime.common.types import PathLike
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import Bundle, as_bundle
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.inference.predictor import Predictor


def with_recorded_rig(drive: Drive) -> Drive:
    """Return the drive as read with the rig that ran, if the model fits that rig."""
    as_run = copy.copy(drive)
    as_run.rig = drive.rig_that_ran()
    return as_run


def replay(
    bundle: Bundle | PathLike, drive: PathLike, *, faults: Iterable[str] = (), backend: str = "auto"
) -> Iterator[Prediction]:
    """Yield the prediction for every tick of a drive, with `t` on the drive's own clock."""
    with open_backend(as_bundle(bundle), backend) as runner:
        for block in replay_on(runner, drive, faults):
            yield from block


def replay_on(
    runner: Backend, drive: PathLike, faults: Iterable[str]
) -> Iterator[list[Prediction]]:
    bundle = runner.bundle
    opened = with_recorded_rig(Drive(drive, bundle.rig))
    _, steps = opened.steps(parse_faults(faults, bundle.rig, bundle.profiles))
    return map(Predictor(opened.rig, runner, bundle.calibration, batched=True).predict, steps)
