"""A bundle: a folder with a rig, graphs, a calibration and known outputs, under a manifest."""

from collections.abc import Iterable, Mapping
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
from limphome.runtime.inference.confidence import Calibration
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.rig.parse import as_rig, stored_rig
from limphome.runtime.rig.spec import RIG_FILE, Rig, Sensor
from limphome.runtime.subsets import subset_of

T = TypeVar("T")

BUNDLE_VERSION = 2  # version 1 has no shares or biases in its calibrations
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
LOGITS_OUTPUT = "logits"

Precision = Literal["fp32", "fp16", "int8"]
FileName = Annotated[str, msgspec.Meta(pattern=r"^(graphs/)?[A-Za-z0-9][\w.-]*$")]


def input_name(sensor: Sensor) -> str:
    return f"in_{sensor.name}"


class ModelPath(msgspec.Struct, frozen=True):
    """A graph for one tick, and the subset that it serves.

    The masked path has none and serves any.
    """

    graph: FileName
    sensors: list[str] | None = None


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


def version_for(calibrations: Iterable[Calibration]) -> int:
    """Return the oldest format that holds these, so that older devices run what they can."""
    return 1 if all(calibration.plain for calibration in calibrations) else 2


def seen_file(calibration_file: str) -> str:
    return calibration_file.replace("calibration", "seen")


@dataclass(frozen=True)
class KnownOutputs:
    """Real windows, and their logits for some subsets.

    In FP32 the logits are PyTorch's, and in a lower precision those of the lowered graphs.
    """

    windows: list[Floats]  # for each sensor: [cases, signals, rows]
    subsets: Ints
    logits: Floats  # [subsets, cases, classes]

    def encode(self, rig: Rig) -> bytes:
        inputs = {
            input_name(sensor): window
            for sensor, window in zip(rig.sensors, self.windows, strict=True)
        }
        return safetensors.numpy.save(
            {**inputs, "subsets": self.subsets, LOGITS_OUTPUT: self.logits}
        )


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
        return (
            other
            if rig is None
            else other.with_frozen_limits(sensor.frozen_limit for sensor in self.rig.sensors)
        )

    def path_for(self, subset: int) -> ModelPath:
        return self.paths.get(subset) or self.paths[None]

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
            arrays[LOGITS_OUTPUT],
        )
        paths = {
            None if path.sensors is None else subset_of(path.sensors, rig.sensor_names): path
            for path in manifest.paths
        }
        fitted = {subset_of(fit.sensors, rig.sensor_names) for fit in calibration.subsets}
    except (msgspec.DecodeError, safetensors.SafetensorError, KeyError, InputError) as error:
        raise _damaged(folder, f"its files do not fit together ({error})") from error
    if None not in paths and len(paths.keys() - {0}) < 2 ** len(rig.sensors) - 1:
        raise _damaged(folder, "a subset has no path")
    if not fitted.issuperset(1 << index for index in range(len(rig.sensors))):
        raise _damaged(folder, "a sensor has no calibration")
    by_class = [
        values
        for fit in calibration.subsets
        for values in (fit.shares, fit.biases)
        if values is not None
    ]
    if any(len(values) != len(rig.classes) for values in by_class):
        raise _damaged(folder, "its calibration is for other classes")
    return Bundle(folder, manifest, rig, calibration, known, paths)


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
