"""From any model to a bundle, which appears only once it has passed every check."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from limphome.calibration.fit import (
    calibration_windows,
    check_coverage,
    fit_calibration,
    require_windows,
)
from limphome.export.graphs import subgraphs
from limphome.export.graphs.contract import (
    Model,
    check_contract,
    dataset_outputs,
    known_windows,
    outputs_of,
)
from limphome.export.graphs.evidence import Evidence, HeldOut
from limphome.export.graphs.guard import guarded
from limphome.export.graphs.layouts import LAYOUTS, checked_subsets, own_subsets, tick_graphs
from limphome.export.graphs.lowering import lowered
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.graphs.tidying import tidied
from limphome.export.graphs.write_bundle import BundleDraft, verify_baselines, verify_known_outputs
from limphome.runtime.common.files import new_folder, require_unused
from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.inference.backends.base import stacked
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
from limphome.runtime.inference.calibration import warn_of_weak_subsets
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The bundle that the user asks for. A wrong request is refused before any work is done."""

    out: PathLike
    layout: str | None
    subsets: Sequence[Sequence[str]]  # those that get a graph of their own
    precision: Precision

    def __post_init__(self) -> None:
        require_unused(self.out)
        if self.layout is not None and self.layout not in LAYOUTS:
            raise InputError(f"There is no layout {self.layout!r}. {suggest(self.layout, LAYOUTS)}")
        precisions = get_args(Precision)
        if self.precision not in precisions:
            raise InputError(
                f"There is no precision {self.precision!r}. {suggest(self.precision, precisions)}"
            )

    def own_subsets(self, rig: Rig) -> list[int] | None:
        return own_subsets(rig, self.layout, self.subsets)


def gather_evidence(
    model: Model,
    rig: Rig,
    drives: Iterable[PathLike],
    training_groups: Dataset | Iterable[str],
    coverage: float,
    request: Request,
) -> Evidence:
    """Check a user's model against the contract, and calibrate it on drives that it never saw."""
    check_coverage(coverage)
    checked = checked_subsets(rig, request.own_subsets(rig))
    training = None
    if isinstance(training_groups, Dataset):
        training = training_groups
        names = training_groups.groups_used()
    else:
        names = sorted(
            {training_groups} if isinstance(training_groups, str) else {*training_groups}
        )
    trained_on = list(training.drives if training else ())
    dataset = calibration_windows(rig, drives, names, trained_on, checked)
    require_windows(dataset, checked)
    dataset = dataclasses.replace(dataset, rig=rig.with_limits((training or dataset).rig.limits))
    check_contract(model, rig, known_windows(dataset), checked)
    held_out = HeldOut(dataset, checked, dataset_outputs(model, dataset, checked))
    calibration = fit_calibration(dataset, checked, held_out.outputs_of, coverage)
    return Evidence(calibration, held_out, names, trained_on, (training or dataset).profiles)


def bundle_from_model(
    model: Model, evidence: Evidence, request: Request, baselines: Model | None = None
) -> Bundle:
    rig = evidence.rig
    own = request.own_subsets(rig)
    checked = checked_subsets(rig, own)
    windows = known_windows(evidence.held_out.dataset)
    # These come from the bare model on real windows, so they also check the guard.
    outputs = stacked([outputs_of(model, windows, subset) for subset in checked])
    known = KnownOutputs(windows, np.array(checked), outputs)
    whole = tidied(guarded(model.graph(), rig, [cases[0] for cases in windows]))
    masked = subgraphs.masked_graph(whole)
    check_graph(masked)
    encoders, head = subgraphs.split_at_presence(whole)
    batched = {ENCODERS_GRAPH: encoders, HEAD_GRAPH: head}
    if baselines:
        batched[BASELINES_GRAPH] = baselines.graph()
    draft = BundleDraft(evidence, known, tick_graphs(masked, rig, own), batched)
    with tempfile.TemporaryDirectory() as scratch:
        exact = draft.write(Path(scratch, "exact"))
        verify_known_outputs(exact)
        if baselines:
            verify_baselines(exact, outputs_of(baselines, windows, checked[0]))
        if request.precision != "fp32":
            draft = lowered(draft, exact, request.precision, Path(scratch, "lowered"))
    with new_folder(Path(request.out)) as folder:
        OnnxRuntimeBackend(draft.write(folder)).checked().close()
        try:
            build_engines(folder)
        except discovery.UnavailableError as reason:
            log.info(
                "No engines were built: %s. `limphome build` makes them on the device.", reason
            )
    warn_of_weak_subsets(draft.evidence.calibration, rig)
    return load_bundle(request.out)
