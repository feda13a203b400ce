"""Writing a bundle's files, and verifying them by running them."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from limphome.calibration.fit import fit_calibration
from limphome.export.graphs.evidence import Evidence
from limphome.export.graphs.precision import count_lowered, lower
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.runtime.common.files import json_file
from limphome.runtime.common.terminal import progress_bar, tabulate
from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import CheckError
from limphome.runtime.inference import bundle as formats
from limphome.runtime.inference.backends.base import Backend, hide_absent, logit_error
from limphome.runtime.inference.backends.onnx_runtime import BaselinesGraph, OnnxRuntimeBackend
from limphome.runtime.inference.bundle import (
    Bundle,
    KnownOutputs,
    Manifest,
    ModelPath,
    Precision,
    SeenDrives,
    load_bundle,
)
from limphome.runtime.inference.confidence import Confidence
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.subsets import mask_of, names_of, text_of

log = logging.getLogger(__name__)

EXPORT_TOLERANCE = 1e-4
MAX_ACCURACY_LOSS = 0.01
RANGE_WINDOWS = 512  # for each graph, to find the ranges of its layers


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
        for subset, graph in self.tick_graphs.items():
            check_graph(graph)
            if subset is None:
                paths.append(ModelPath("graphs/masked.onnx"))
            else:
                digits = f"{subset:0{len(rig.sensors)}b}"[::-1]
                paths.append(
                    ModelPath(f"graphs/subset-{digits}.onnx", names_of(subset, rig.sensor_names))
                )
            files[paths[-1].graph] = graph.SerializeToString()
        groups = evidence.training_groups
        calibrations = [formats.CALIBRATION_FILE]
        version = formats.version_for([evidence.calibration])
        manifest = Manifest(version, self.precision, paths, groups, calibrations, files={})
        formats.write_bundle_files(folder, manifest, files)
        return load_bundle(folder)


def _known_logits(backend: Backend, known: KnownOutputs) -> Floats:
    """Return each subset's logits for the known windows, with NaN in the absent inputs."""
    cases = len(known.windows[0])
    logits = []
    for subset in known.subsets.tolist():
        windows = list(map(Windows.of, hide_absent(known.windows, subset)))
        logits.append(backend.infer_many(np.full((1, cases), subset), windows))
    return np.concatenate(logits)


def verify_known_outputs(bundle: Bundle) -> None:
    """Compare every path of an FP32 bundle, and its batched graphs, with the known outputs."""
    known = bundle.known
    choices = np.repeat(known.subsets[:, None], len(known.windows[0]), axis=1)
    with OnnxRuntimeBackend(bundle) as backend:
        worst = backend.check_known(EXPORT_TOLERANCE)
        for logits in (
            _known_logits(backend, known),
            backend.infer_many(choices, list(map(Windows.of, known.windows))),
        ):
            worst = max(worst, logit_error(logits, known.logits))
    if worst > EXPORT_TOLERANCE:
        raise CheckError(f"The batched graphs differ from PyTorch by {worst:.2g}.")
    log.info(
        "All %d subsets match PyTorch within %.1e, with NaN in the absent inputs.",
        len(known.subsets),
        worst,
    )


def verify_baselines(bundle: Bundle, expected: Floats) -> None:
    windows = list(map(Windows.of, bundle.known.windows))
    found = BaselinesGraph(bundle).logits(windows, np.arange(len(expected)))
    error = logit_error(found, expected)
    if error > EXPORT_TOLERANCE:
        raise CheckError(f"The graph of the baselines differs from PyTorch by {error:.2g}.")


def lowered(
    contents: BundleDraft, exact: Bundle, precision: Precision, scratch: Path
) -> BundleDraft:
    """Return the draft in a lower precision, with a new calibration and new known outputs.

    Refuses a precision that costs a subset too much accuracy against the FP32 bundle `exact`.
    """
    held_out = contents.evidence.held_out
    dataset = held_out.dataset
    subsets = contents.known.subsets.tolist()
    graphs = {}
    for own, graph in progress_bar(precision, "graph", contents.tick_graphs.items()):
        graphs[own] = lower(graph, precision, _feeds(dataset, subsets if own is None else [own]))
    count = max(map(count_lowered, graphs.values()))
    if not count:
        raise CheckError(
            f"The model has no layer that can be lowered to {precision}. Export it in fp32."
        )
    log.info("Up to %d layers of a graph are in %s.", count, precision)
    baselines = {
        name: graph
        for name, graph in contents.batched_graphs.items()
        if name == formats.BASELINES_GRAPH
    }
    contents = dataclasses.replace(
        contents, tick_graphs=graphs, batched_graphs=baselines, precision=precision
    )
    confidence = Confidence(contents.evidence.calibration, dataset.rig.sensor_names)
    accuracies: dict[int, list[float]] = {}
    with OnnxRuntimeBackend(exact) as before, OnnxRuntimeBackend(contents.write(scratch)) as after:

        def logits_of(subset: int, examples: Ints) -> Floats:
            chosen = dataset.select(examples)
            old, new = (
                backend.infer_many(np.full((1, len(chosen)), subset), chosen.windows)[0]
                for backend in (before, after)
            )
            # The model may have been trained on these windows. So what rounding does to its logits
            # is carried over to the logits that confidence was fitted on, which come from a model
            # that was not.
            honest = held_out.logits_of(subset, examples)
            rounded: Floats = new + (honest - old)
            answers = [
                confidence.of(subset).probs(logits).argmax(axis=1) for logits in (honest, rounded)
            ]
            accuracies[subset] = [(labels == chosen.labels).mean() for labels in answers]
            return rounded

        calibration = fit_calibration(
            dataset, held_out.subsets, logits_of, contents.evidence.calibration.coverage
        )
        known = dataclasses.replace(contents.known, logits=_known_logits(after, contents.known))
    _judge(accuracies, precision, dataset.rig.sensor_names)
    evidence = dataclasses.replace(contents.evidence, calibration=calibration)
    return dataclasses.replace(contents, evidence=evidence, known=known)


def _feeds(dataset: Dataset, subsets: Sequence[int]) -> Iterator[dict[str, Floats]]:
    names = list(map(formats.input_name, dataset.rig.sensors))
    for subset in subsets:
        present = mask_of(subset, len(names))[None].astype(np.float32)
        examples = dataset.with_subset(subset)
        # Sensors that were never seen together.
        examples = examples if len(examples) else np.arange(len(dataset))
        for example in examples[:: math.ceil(len(examples) * len(subsets) / RANGE_WINDOWS)]:
            yield {
                **dict(zip(names, dataset.take(example[None]), strict=True)),
                formats.PRESENT_INPUT: present,
            }


def _judge(
    accuracies: Mapping[int, Sequence[float]], precision: Precision, sensors: Sequence[str]
) -> None:
    named = {text_of(names_of(subset, sensors)): pair for subset, pair in accuracies.items()}
    rows = [
        (name, f"{old:.2%}", f"{new:.2%}", f"{100 * (old - new):.2f}")
        for name, (old, new) in named.items()
    ]
    table = tabulate(("sensors", "fp32", precision, "points lost"), rows)
    log.info("Accuracy on the calibration windows, computed on the CPU:\n%s", table)
    costly = [name for name, (old, new) in named.items() if old - new > MAX_ACCURACY_LOSS]
    if costly:
        raise CheckError(
            f"{precision} costs more than {100 * MAX_ACCURACY_LOSS:g} point of accuracy with "
            f"{', '.join(costly)}. Choose a higher precision."
        )
