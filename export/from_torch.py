"""From a model to a bundle, which appears only once it has passed every check."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from limphome.calibration.fit import (
    COVERAGE,
    calibration_windows,
    check_coverage,
    fit_calibration,
    require_windows,
)
from limphome.export.graphs import subgraphs
from limphome.export.graphs.contract import (
    Framed,
    Guarded,
    check_contract,
    dataset_logits,
    evaluating_on_cpu,
    known_windows,
    logits_of,
)
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.graphs.write_bundle import (
    BundleDraft,
    lowered,
    verify_against_pytorch,
    verify_baselines,
)
from limphome.export.reference.checkpoint import Checkpoint, HeldOut, load_checkpoint
from limphome.runtime.common.files import new_folder, require_unused
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError, suggest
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
from limphome.runtime.inference.confidence import named, warn_of_weak_subsets
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import MAX_SENSORS_FOR_ALL_SUBSETS, key_subsets, ordered, subset_of

log = logging.getLogger(__name__)

LAYOUTS = ("per-subset", "masked")
MAX_SENSORS_PER_SUBSET = 4
MAX_PER_SUBSET_BYTES = 128 * 2**20


def export(
    checkpoint: PathLike,
    out: PathLike,
    *,
    layout: str | None = None,
    subsets: Iterable[Sequence[str]] = (),
    precision: Precision = "fp32",
) -> Bundle:
    """Export a checkpoint from `train` to the new folder `out`.

    `subsets` lists, by sensor names, those that get a graph of their own; the masked graph serves
    the rest.
    """
    _check_request(out, layout, precision)
    loaded = load_checkpoint(checkpoint)
    bundle = _export(loaded, Path(out), _own_subsets(loaded.rig, layout, subsets), precision)
    if loaded.version == 1 and precision == "fp32":  # a lower precision is fitted anew
        _warn_of_old_fits(loaded)
    return bundle


def export_model(
    model: nn.Module,
    rig: Rig | PathLike,
    calibration_drives: Iterable[PathLike],
    out: PathLike,
    *,
    training_groups: Dataset | Iterable[str],
    coverage: float = COVERAGE,
    layout: str | None = None,
    subsets: Iterable[Sequence[str]] = (),
    precision: Precision = "fp32",
) -> Bundle:
    """Export any module that meets the contract, and calibrate it on drives from groups that it
    never saw.

    `training_groups` is the dataset that it was trained on, or the names of those groups.
    """
    _check_request(out, layout, precision)
    check_coverage(coverage)
    rig = as_rig(rig)
    own = _own_subsets(rig, layout, subsets)
    if isinstance(training_groups, Dataset):
        training = training_groups
        names = training_groups.groups_used()
    else:
        training = None
        names = sorted(
            {training_groups} if isinstance(training_groups, str) else set(training_groups)
        )
    drives = list(training.drives if training else ())
    checked = _checked(rig, own)
    dataset = calibration_windows(rig, calibration_drives, names, drives, checked)
    require_windows(dataset, checked)
    limits = (sensor.frozen_limit for sensor in (training or dataset).rig.sensors)
    dataset = dataclasses.replace(dataset, rig=rig.with_frozen_limits(limits))
    with evaluating_on_cpu(model):
        framed = Framed(model, rig)
        check_contract(framed, rig, known_windows(dataset), checked)
        held_out = HeldOut(dataset, checked, dataset_logits(framed, dataset, checked))
        calibration = fit_calibration(dataset, checked, held_out.logits_of, coverage)
        checkpoint = Checkpoint(
            framed, calibration, held_out, names, drives, (training or dataset).profiles
        )
        return _export(checkpoint, Path(out), own, precision)


def _warn_of_old_fits(checkpoint: Checkpoint) -> None:
    """A checkpoint of version 1 has only temperatures.

    They are exported as they are, even where they do not serve.
    """
    held_out = checkpoint.held_out
    anew = fit_calibration(
        held_out.dataset, held_out.subsets, held_out.logits_of, checkpoint.calibration.coverage
    )
    ignorant = [fit for fit in anew.subsets if fit.knows_nothing]
    if ignorant:
        log.warning(
            "These subsets know nothing, but the checkpoint is from an older Limphome, and its "
            "confidence does not show that: %s. Train it again, or refit the bundle with "
            "`limphome calibrate`.",
            named(ignorant),
        )


def _check_request(out: PathLike, layout: str | None, precision: str) -> None:
    require_unused(out)
    if layout is not None and layout not in LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. {suggest(layout, LAYOUTS)}")
    if precision not in get_args(Precision):
        raise InputError(
            f"There is no precision {precision!r}. {suggest(precision, get_args(Precision))}"
        )


def _own_subsets(
    rig: Rig, layout: str | None, subsets: Iterable[Sequence[str]]
) -> list[int] | None:
    """Return the subsets that get their own graph, or None to decide by size."""
    listed = ordered(subset_of(names, rig.sensor_names) for names in subsets)
    if 0 in listed:
        raise InputError("A subset needs at least one sensor.")
    if listed or layout == "masked":
        return listed
    if layout is None:
        return None if len(rig.sensors) <= MAX_SENSORS_PER_SUBSET else []
    if len(rig.sensors) > MAX_SENSORS_FOR_ALL_SUBSETS:
        raise InputError(
            f"{len(rig.sensors)} sensors have too many subsets for a graph each; the limit is "
            f"{MAX_SENSORS_FOR_ALL_SUBSETS} sensors. List the subsets that should have their own."
        )
    return key_subsets(len(rig.sensors))


def _checked(rig: Rig, own: list[int] | None) -> list[int]:
    return ordered([*key_subsets(len(rig.sensors)), *(own or ())])


def _tick_graphs(
    masked: ModelProto, rig: Rig, own: list[int] | None
) -> dict[int | None, ModelProto]:
    """Return the graph of each path, with the masked one under None."""
    found: dict[int | None, ModelProto] = {}
    subsets = key_subsets(len(rig.sensors)) if own is None else own
    for subset in progress_bar("Folding", "graph", subsets):
        found[subset] = subgraphs.subset_graph(masked, rig, subset)
        if own is None and sum(graph.ByteSize() for graph in found.values()) > MAX_PER_SUBSET_BYTES:
            log.info(
                "A graph for each subset would take over %d MB, so the layout is masked.",
                MAX_PER_SUBSET_BYTES >> 20,
            )
            found = {}
            break
    if len(found) < 2 ** len(rig.sensors) - 1:
        found[None] = masked
    return found


def _export(
    checkpoint: Checkpoint, out: Path, own: list[int] | None, precision: Precision
) -> Bundle:
    rig = checkpoint.rig
    windows = known_windows(checkpoint.held_out.dataset)
    checked = _checked(checkpoint.rig, own)
    traced = subgraphs.trace(Guarded(checkpoint.model, windows).eval(), rig, windows)
    masked = subgraphs.masked_graph(traced)
    check_graph(masked)
    # The expected outputs come from the bare module on real windows, so they hold the guard to
    # account too.
    known = KnownOutputs(
        windows,
        np.array(checked),
        np.stack([logits_of(checkpoint.model, windows, subset) for subset in checked]),
    )
    batched = dict(
        zip((ENCODERS_GRAPH, HEAD_GRAPH), subgraphs.split_at_presence(traced), strict=True)
    )
    if checkpoint.baselines:
        batched[BASELINES_GRAPH] = subgraphs.trace_baselines(checkpoint.baselines, rig, windows)
    contents = BundleDraft(checkpoint, known, _tick_graphs(masked, rig, own), batched)
    with tempfile.TemporaryDirectory() as scratch:
        exact = contents.write(Path(scratch, "exact"))
        verify_against_pytorch(exact)
        if checkpoint.baselines:
            verify_baselines(
                exact, checkpoint.baselines(*map(torch.tensor, windows)).detach().numpy()
            )
        if precision != "fp32":
            contents = lowered(contents, exact, precision, Path(scratch, "lowered"))
    with new_folder(out) as draft:
        OnnxRuntimeBackend(contents.write(draft)).checked().close()
        try:
            build_engines(draft)
        except discovery.UnavailableError as reason:
            log.info(
                "No engines were built: %s. `limphome build` makes them on the device.", reason
            )
    warn_of_weak_subsets(contents.checkpoint.calibration, rig.accuracy_floor)
    return load_bundle(out)
