"""Writing a bundle's files, and verifying them by running them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from limphome.export.graphs.evidence import Evidence
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.runtime.common.files import json_file
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import CheckError
from limphome.runtime.inference import bundle as formats
from limphome.runtime.inference.backends.base import Backend, hide_absent, output_error, stacked
from limphome.runtime.inference.backends.onnx_runtime import BaselinesGraph, OnnxRuntimeBackend
from limphome.runtime.inference.bundle import (
    Bundle,
    KnownOutputs,
    Manifest,
    ModelPath,
    Outputs,
    Precision,
    SeenDrives,
    TensorSpec,
    load_bundle,
)
from limphome.runtime.subsets import names_of

log = logging.getLogger(__name__)

EXPORT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class BundleDraft:
    evidence: Evidence
    known: KnownOutputs
    tick_graphs: Mapping[int | None, ModelProto]  # by subset, with the masked one under None
    batched_graphs: Mapping[str, ModelProto]  # by file
    precision: Precision = "fp32"

    def write(self, folder: Path) -> Bundle:
        evidence = self.evidence
        rig = self.evidence.rig
        paths = []
        seen = SeenDrives(evidence.training_drives, list(evidence.held_out.dataset.drives))
        files = {
            **rig.files,
            formats.CALIBRATION_FILE: json_file(evidence.calibration),
            formats.seen_file(formats.CALIBRATION_FILE): json_file(seen),
            formats.PROFILES_FILE: json_file(evidence.profiles),
            formats.KNOWN_FILE: self.known.encode(rig),
            **{name: graph.SerializeToString() for name, graph in self.batched_graphs.items()},
        }
        outputs = tuple(
            TensorSpec(name, values.shape[2:]) for name, values in self.known.outputs.items()
        )
        for subset, graph in self.tick_graphs.items():
            check_graph(graph)
            file = "graphs/masked.onnx"
            sensors = None
            if subset is not None:
                digits = f"{subset:0{len(rig.sensors)}b}"[::-1]
                file = f"graphs/subset-{digits}.onnx"
                sensors = names_of(subset, rig.sensor_names)
            paths.append(ModelPath(file, sensors, formats.inputs_of(rig, sensors), outputs))
            files[file] = graph.SerializeToString()
        manifest = Manifest(
            formats.BUNDLE_VERSION,
            self.precision,
            paths,
            evidence.training_groups,
            calibrations=[formats.CALIBRATION_FILE],
            files={},
        )
        formats.write_bundle_files(folder, manifest, files)
        return load_bundle(folder)


def known_outputs_of(backend: Backend, known: KnownOutputs) -> Outputs:
    """Return each subset's outputs for the known windows, with NaN in the absent inputs."""
    cases = len(known.windows[0])
    by_subset = []
    for subset in known.subsets.tolist():
        windows = list(map(Windows.of, hide_absent(known.windows, subset)))
        outputs = backend.infer_many(np.full((1, cases), subset), windows)
        by_subset.append({name: values[0] for name, values in outputs.items()})
    return stacked(by_subset)


def _error(bundle: Bundle, found: Outputs, expected: Outputs) -> float:
    """As `output_error`, for outputs with two axes of windows."""

    def flat(outputs: Outputs) -> Outputs:
        return {name: values.reshape(-1, *values.shape[2:]) for name, values in outputs.items()}

    return output_error(bundle, flat(found), flat(expected))


def verify_known_outputs(bundle: Bundle) -> None:
    """Compare every path of an FP32 bundle, and its batched graphs, with the known outputs."""
    known = bundle.known
    choices = np.repeat(known.subsets[:, None], len(known.windows[0]), axis=1)
    with OnnxRuntimeBackend(bundle) as backend:
        worst = backend.check_known(EXPORT_TOLERANCE)
        for outputs in (
            known_outputs_of(backend, known),
            backend.infer_many(choices, list(map(Windows.of, known.windows))),
        ):
            worst = max(worst, _error(bundle, outputs, known.outputs))
    if worst > EXPORT_TOLERANCE:
        raise CheckError(f"The batched graphs differ from the model by {worst:.2g}.")
    log.info(
        "All %d subsets match the model within %.1e, with NaN in the absent inputs.",
        len(known.subsets),
        worst,
    )


def verify_baselines(bundle: Bundle, expected: Outputs) -> None:
    windows = list(map(Windows.of, bundle.known.windows))
    found = BaselinesGraph(bundle).outputs(windows, np.arange(len(bundle.known.windows[0])))
    error = _error(bundle, found, expected)
    if error > EXPORT_TOLERANCE:
        raise CheckError(f"The graph of the baselines differs from PyTorch by {error:.2g}.")
