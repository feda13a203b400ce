"""A bundle: a folder with a rig, graphs, a calibration and known outputs, under a manifest."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import safetensors.numpy

from limphome.runtime.common.files import json_file, printable, read_bounded, write_whole
from limphome.runtime.common.types import Floats, Ints, PathLike
from limphome.runtime.common.versions import Versioned, decode_versioned, sha256
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.errors import InputError
from limphome.runtime.inference.calibration import AnyAnswerer, Calibration
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.parse import as_rig, stored_rig
from limphome.runtime.rig.spec import RIG_FILE, Rig
from limphome.runtime.subsets import subset_of

T = TypeVar("T")

# Version 2 has one class target, no tensors in its paths, and its limits in the rig's file. Version
# 1 also has no shares or biases in its calibrations.
BUNDLE_VERSION = 3
MANIFEST_FILE = "manifest.json"
CALIBRATION_FILE = "calibration.json"
PROFILES_FILE = "profiles.json"
KNOWN_FILE = "known.safetensors"
ENCODERS_GRAPH = "graphs/encoders.onnx"
HEAD_GRAPH = "graphs/head.onnx"
BASELINES_GRAPH = "graphs/baselines.onnx"
MAX_MANIFEST_MB = 4
MAX_FILE_MB = 2048  # the most that one ONNX file can hold

PRESENT_INPUT = "present"
AVAILABLE_INPUT = "available"  # of the encoders: which inputs hold real windows

Outputs = dict[str, Floats]  # by the names of the graph's outputs
Precision = Literal["fp32", "fp16", "int8"]
FileName = Annotated[str, msgspec.Meta(pattern=r"^(graphs/)?[A-Za-z0-9][\w.-]*$")]


def input_name(sensor: Sensor) -> str:
    return f"in_{sensor.name}"


class TensorSpec(msgspec.Struct, frozen=True):
    """An input or output of a graph."""

    name: str
    shape: tuple[Annotated[int, msgspec.Meta(gt=0)], ...]  # for one window, so without the batch
    dtype: Literal["float32"] = "float32"


class ModelPath(msgspec.Struct, frozen=True):
    """A graph for one tick, and the subset that it serves.

    The masked path has none and serves any.
    """

    graph: FileName
    sensors: list[str] | None = None
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()


class Manifest(Versioned, frozen=True):
    precision: Precision
    paths: list[ModelPath]
    training_groups: list[str]
    # Oldest first; the last is in use.
    calibrations: Annotated[list[FileName], msgspec.Meta(min_length=1)]
    files: dict[FileName, str]  # SHA-256


class SeenDrives(msgspec.Struct, frozen=True):
    """The drives behind one calibration, by which an audit knows them again."""

    trained_on: list[DriveFingerprint]
    calibrated_on: list[DriveFingerprint]


def version_for(manifest: Manifest, calibrations: Iterable[Calibration]) -> int:
    """Return the oldest format that holds a bundle with these calibrations.

    So an old bundle that is calibrated again still runs on an old device, if it can.
    """
    if manifest.version > 2:
        return manifest.version
    fits = (fit for calibration in calibrations for fit in calibration.subsets)
    return 1 if all(fit.plain for fit in fits) else 2


def seen_file(calibration_file: str) -> str:
    return calibration_file.replace("calibration", "seen")


@dataclass(frozen=True)
class KnownOutputs:
    """Real windows, and their outputs for some subsets.

    In FP32 the outputs are the original model's, and otherwise those of the lowered graphs.
    """

    windows: list[Floats]  # for each sensor: [cases, signals, rows]
    subsets: Ints
    outputs: Outputs  # each [subsets, cases, ...]

    def of_subset(self, place: int) -> Outputs:
        return {name: values[place] for name, values in self.outputs.items()}

    def encode(self, rig: Rig) -> bytes:
        inputs = {
            input_name(sensor): window
            for sensor, window in zip(rig.sensors, self.windows, strict=True)
        }
        return safetensors.numpy.save({**inputs, "subsets": self.subsets, **self.outputs})


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    rig: Rig
    calibration: Calibration
    known: KnownOutputs
    paths: Mapping[int | None, ModelPath]  # by subset, with the masked path under None

    @property
    def name(self) -> str:
        return printable(self.folder.resolve().name)

    @property
    def graphs_hash(self) -> str:
        hashes = sorted(
            digest for name, digest in self.manifest.files.items() if name.endswith(".onnx")
        )
        return sha256("".join(hashes).encode())

    def rig_for_run(self, rig: Rig | PathLike | None) -> Rig:
        """Return the rig to run with: the bundle's own, or another that the model fits."""
        other = self.rig if rig is None else as_rig(rig)
        difference = self.rig.model_difference(other)
        if difference:
            raise InputError(f"The rig does not fit the bundle {self.folder}: {difference}.")
        return other if rig is None else other.with_limits(self.rig.limits)

    def path_for(self, subset: int) -> ModelPath:
        return self.paths.get(subset) or self.paths[None]

    @cached_property
    def answerers(self) -> list[AnyAnswerer]:
        return self.calibration.answerers(self.rig)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """What every path gives: one tensor for each target."""
        return next(iter(self.paths.values())).outputs

    def read(self, name: str, kind: type[T]) -> T:
        """Return one of the JSON files that a run has no need of."""
        try:
            return msgspec.json.decode(_read_checked(self.folder, name, self.manifest), type=kind)
        except msgspec.DecodeError as error:
            raise _damaged(self.folder, f"{name} cannot be read ({error})") from error

    @cached_property
    def profiles(self) -> list[SensorProfile]:
        return self.read(PROFILES_FILE, list[SensorProfile])

    @cached_property
    def seen(self) -> SeenDrives:
        parts = [self.read(seen_file(name), SeenDrives) for name in self.manifest.calibrations]
        return SeenDrives(
            parts[0].trained_on, [drive for part in parts for drive in part.calibrated_on]
        )


def load_bundle(folder: PathLike) -> Bundle:
    """Open a bundle, and check every file in it against the manifest."""
    folder = Path(folder)
    if not (folder / MANIFEST_FILE).is_file():
        lack = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a bundle: {lack}. `limphome export` makes one.")
    content = read_bounded(folder / MANIFEST_FILE, MAX_MANIFEST_MB)
    manifest = decode_versioned(content, Manifest, str(folder / MANIFEST_FILE), BUNDLE_VERSION)
    files = {}
    needed = [RIG_FILE, *manifest.calibrations, KNOWN_FILE]
    if manifest.precision == "fp32":
        needed += [ENCODERS_GRAPH, HEAD_GRAPH]
    for name in dict.fromkeys([*manifest.files, *needed, *(path.graph for path in manifest.paths)]):
        content = _read_checked(folder, name, manifest)
        if not name.endswith(".onnx"):
            files[name] = content
    rig = stored_rig(files, str(folder))
    try:
        calibration = msgspec.json.decode(files[manifest.calibrations[-1]], type=Calibration)
        arrays = safetensors.numpy.load(files[KNOWN_FILE])
        known = KnownOutputs(
            [arrays[input_name(sensor)] for sensor in rig.sensors],
            arrays["subsets"],
            {target.output: arrays[target.output] for target in rig.targets},
        )
        paths = {
            None if path.sensors is None else subset_of(path.sensors, rig.sensor_names): (
                path if path.outputs else _with_tensors(path, rig)
            )
            for path in manifest.paths
        }
        bundle = Bundle(folder, manifest, rig, calibration, known, paths)
        problems = [answerer.problem() for answerer in bundle.answerers]
    except (msgspec.DecodeError, safetensors.SafetensorError, KeyError, InputError) as error:
        raise _damaged(folder, f"its files do not fit together ({error})") from error
    if None not in paths and len(paths.keys() - {0}) < 2 ** len(rig.sensors) - 1:
        problems.append("a subset has no path")
    if not all(_fits_rig(path, rig) for path in paths.values()):
        problems.append("the inputs or outputs of a path do not fit its rig")
    problem = next(filter(None, problems), None)
    if problem:
        raise _damaged(folder, problem)
    return bundle


def inputs_of(rig: Rig, sensors: Collection[str] | None) -> tuple[TensorSpec, ...]:
    """Return the inputs of the graph for these sensors, or for None those of the masked graph."""
    windows = tuple(
        TensorSpec(input_name(sensor), sensor.shape)
        for sensor in rig.sensors
        if sensors is None or sensor.name in sensors
    )
    return windows if sensors else (*windows, TensorSpec(PRESENT_INPUT, (len(rig.sensors),)))


def _with_tensors(path: ModelPath, rig: Rig) -> ModelPath:
    """Before version 3, a path's inputs and outputs follow from the rig."""
    outputs = tuple(TensorSpec(target.output, target.shapes[0]) for target in rig.targets)
    return ModelPath(path.graph, path.sensors, inputs_of(rig, path.sensors), outputs)


def _fits_rig(path: ModelPath, rig: Rig) -> bool:
    shapes = {tensor.name: tensor.shape for tensor in path.outputs}
    answers_all = all(shapes.get(target.output) in target.shapes for target in rig.targets)
    return answers_all and set(path.inputs) == set(inputs_of(rig, path.sensors))


def write_bundle_files(folder: Path, manifest: Manifest, new_files: Mapping[str, bytes]) -> None:
    """Write these files, and then the manifest with their hashes added.

    The manifest comes last, so a crash leaves a bundle as it was or as it is meant to be.
    """
    for name, content in new_files.items():
        write_whole(folder / name, content)
    hashes = manifest.files | {name: sha256(content) for name, content in new_files.items()}
    write_whole(folder / MANIFEST_FILE, json_file(msgspec.structs.replace(manifest, files=hashes)))


def as_bundle(bundle: Bundle | PathLike) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else load_bundle(bundle)


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    if not (folder / name).is_file():
        raise _damaged(folder, f"{name} is missing")
    content = read_bounded(folder / name, MAX_FILE_MB)
    if sha256(content) != manifest.files.get(name):
        hint = (
            " (to change ports or timeouts, pass an edited copy to `run --rig`)"
            if name == RIG_FILE
            else ""
        )
        raise _damaged(folder, f"{name} has changed since it was exported{hint}")
    return content


def _damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"The bundle {folder} is damaged: {problem}. Copy or export it again.")
