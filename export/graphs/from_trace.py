"""From a traced model to a bundle, which appears only once it has passed every check."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from limphome.export.graphs import subgraphs
from limphome.export.graphs.evidence import Evidence
from limphome.export.graphs.layouts import tick_graphs
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.graphs.write_bundle import (
    BundleDraft,
    lowered,
    verify_baselines,
    verify_known_outputs,
)
from limphome.runtime.common.files import new_folder
from limphome.runtime.common.types import Floats
from limphome.runtime.inference.backends.onnx_runtime import OnnxRuntimeBackend
from limphome.runtime.inference.backends.selection import build_engines
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.bundle import (
    BASELINES_GRAPH,
    ENCODERS_GRAPH,
    HEAD_GRAPH,
    Bundle,
    KnownOutputs,
    Precision,
    load_bundle,
)
from limphome.runtime.inference.confidence import warn_of_weak_subsets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    """A model as ONNX, with what its own framework computed for some real windows."""

    graph: ModelProto  # for any batch size, with the inputs `available` and `present`
    known: KnownOutputs
    baselines: tuple[ModelProto, Floats] | None = None  # their graph, and their logits


def bundle_from_trace(
    trace: Trace, evidence: Evidence, out: Path, own: list[int] | None, precision: Precision
) -> Bundle:
    """`own` lists the subsets that get a graph of their own, or is None to decide by size."""
    masked = subgraphs.masked_graph(trace.graph)
    check_graph(masked)
    encoders, head = subgraphs.split_at_presence(trace.graph)
    batched = {ENCODERS_GRAPH: encoders, HEAD_GRAPH: head}
    if trace.baselines:
        batched[BASELINES_GRAPH] = trace.baselines[0]
    draft = BundleDraft(evidence, trace.known, tick_graphs(masked, evidence.rig, own), batched)
    with tempfile.TemporaryDirectory() as scratch:
        exact = draft.write(Path(scratch, "exact"))
        verify_known_outputs(exact)
        if trace.baselines:
            verify_baselines(exact, trace.baselines[1])
        if precision != "fp32":
            draft = lowered(draft, exact, precision, Path(scratch, "lowered"))
    with new_folder(out) as folder:
        OnnxRuntimeBackend(draft.write(folder)).checked().close()
        try:
            build_engines(folder)
        except discovery.UnavailableError as reason:
            log.info(
                "No engines were built: %s. `limphome build` makes them on the device.", reason
            )
    warn_of_weak_subsets(draft.evidence.calibration, evidence.rig.accuracy_floor)
    return load_bundle(out)
