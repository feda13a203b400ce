"""A checkpoint: a safetensors file with the reference model and all that export needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import nn

from limphome.export.graphs.evidence import Evidence, HeldOut
from limphome.export.reference.features import Statistics
from limphome.export.reference.model import (
    FusionModel,
    by_target,
    fronts_of,
    rig_of_target,
    untrained_baselines,
)
from limphome.export.reference.recipe import Design
from limphome.runtime.common.files import write_whole
from limphome.runtime.common.types import PathLike
from limphome.runtime.common.versions import Versioned, decode_versioned, sha256
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import InputError
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.parse import stored_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import SHORT_NAME

# Version 2 has one class target, with `held_out.labels` for its truth. Version 1 also has no shares
# or biases in its calibration and baselines.
CHECKPOINT_VERSION = 3
METADATA_KEY = "limphome"
EXAMPLE_ARRAYS = ("present", "groups")


@dataclass(frozen=True)
class Checkpoint(Evidence):
    model: nn.Module
    baselines: nn.Module | None = None
    design: Design | None = None  # None for a user's own model
    version: int = CHECKPOINT_VERSION  # of the file that it was read from


class _Metadata(Versioned, frozen=True):
    rig_files: dict[str, bytes]
    design: Design
    calibration: Calibration
    training_groups: list[str]
    training_drives: list[DriveFingerprint]
    profiles: list[SensorProfile]
    group_names: list[str]
    subsets: list[int]
    arrays_hash: str


def _hash(arrays: Mapping[str, NDArray[Any]]) -> str:
    return sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    assert checkpoint.design is not None
    modules = nn.ModuleDict(
        {"model": checkpoint.model, "baselines": checkpoint.baselines or nn.Identity()}
    )
    arrays = {name: tensor.contiguous().numpy() for name, tensor in modules.state_dict().items()}
    held_out = checkpoint.held_out
    dataset = checkpoint.held_out.dataset
    arrays |= {f"held_out.{name}": getattr(dataset, name) for name in EXAMPLE_ARRAYS}
    arrays |= {f"held_out.truth.{name}": truth for name, truth in dataset.truth.items()}
    arrays |= {f"held_out.{name}": values for name, values in held_out.outputs.items()}
    for name, windows in zip(checkpoint.rig.sensor_names, dataset.windows, strict=True):
        compact = windows.compact()
        arrays |= {f"rows.{name}": compact.rows, f"starts.{name}": compact.starts}
    metadata = _Metadata(
        CHECKPOINT_VERSION,
        dict(checkpoint.rig.files),
        checkpoint.design,
        checkpoint.calibration,
        checkpoint.training_groups,
        checkpoint.training_drives,
        checkpoint.profiles,
        list(dataset.group_names),
        list(held_out.subsets),
        _hash(arrays),
    )
    write_whole(
        path, safetensors.numpy.save(arrays, {METADATA_KEY: msgspec.json.encode(metadata).decode()})
    )


def load_checkpoint(path: PathLike) -> Checkpoint:
    path = Path(path)
    if not path.is_file():
        raise InputError(
            f"{path} is not a checkpoint: there is no such file. `limphome train` makes one."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {})[METADATA_KEY]
        arrays = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(
            f"{path} is damaged, or is not a checkpoint from `limphome train`. "
            "A model of your own is exported as a .onnx file, or from Python with "
            "limphome.export.export_model."
        ) from error
    metadata = decode_versioned(text, _Metadata, str(path), CHECKPOINT_VERSION)
    if _hash(arrays) != metadata.arrays_hash:
        raise InputError(f"{path} is damaged: its weights have changed since it was written.")
    try:
        return _restore(stored_rig(metadata.rig_files, str(path)), metadata, arrays)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: its weights do not fit its rig.") from error


def _restore(rig: Rig, metadata: _Metadata, arrays: Mapping[str, NDArray[Any]]) -> Checkpoint:
    design = metadata.design
    statistics = list(map(Statistics, rig.sensors))
    rigs = [rig_of_target(rig, target) for target in rig.targets]
    models = [FusionModel(own, design, fronts_of(own, statistics)) for own in rigs]
    model = by_target(rig, models)
    baselines = None
    if any(name.startswith("baselines.") for name in arrays):
        baselines = by_target(rig, [untrained_baselines(own, design, statistics) for own in rigs])
        if metadata.version == 1:
            biases = np.zeros((len(rig.sensors), len(rig.classes)), np.float32)
            arrays = {**arrays, "baselines.biases": biases}
    modules = nn.ModuleDict({"model": model, "baselines": baselines or nn.Identity()}).eval()
    modules.load_state_dict({name: torch.tensor(arrays[name]) for name in modules.state_dict()})
    windows = [
        Windows(arrays[f"rows.{e.name}"], arrays[f"starts.{e.name}"], e.window_rows)
        for e in rig.sensors
    ]
    present, groups = (arrays[f"held_out.{name}"] for name in EXAMPLE_ARRAYS)
    if metadata.version < 3:
        arrays = {**arrays, f"held_out.truth.{SHORT_NAME}": arrays["held_out.labels"].astype(float)}
    truth = {target.name: arrays[f"held_out.truth.{target.name}"] for target in rig.targets}
    outputs = {target.output: arrays[f"held_out.{target.output}"] for target in rig.targets}
    dataset = Dataset(rig, windows, present, truth, groups, metadata.group_names)
    return Checkpoint(
        metadata.calibration,
        HeldOut(dataset, metadata.subsets, outputs),
        metadata.training_groups,
        metadata.training_drives,
        metadata.profiles,
        model,
        baselines,
        design,
        metadata.version,
    )
