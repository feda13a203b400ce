"""Exporting a checkpoint, or any PyTorch module."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import nn

from limphome.calibration.fit import (
    COVERAGE,
    calibration_windows,
    check_coverage,
    fit_calibration,
    require_windows,
)
from limphome.export.graphs.evidence import HeldOut
from limphome.export.graphs.from_trace import Trace, bundle_from_trace
from limphome.export.graphs.layouts import (
    LAYOUTS,
    checked_subsets,
    own_subsets,
)
from limphome.export.reference.checkpoint import Checkpoint, load_checkpoint
from limphome.export.torch_models import tracing
from limphome.export.torch_models.contract import (
    Framed,
    Guarded,
    check_contract,
    dataset_logits,
    evaluating_on_cpu,
    known_windows,
    logits_of,
)
from limphome.runtime.common.files import require_unused
from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.inference.bundle import (
    Bundle,
    KnownOutputs,
    Precision,
)
from limphome.runtime.inference.confidence import named
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig

log = logging.getLogger(__name__)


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
    bundle = _export(loaded, Path(out), own_subsets(loaded.rig, layout, subsets), precision)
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
    """Export any module that meets the contract, calibrated on groups that it never saw.

    `training_groups` is the dataset that it was trained on, or the names of those groups.
    """
    _check_request(out, layout, precision)
    check_coverage(coverage)
    rig = as_rig(rig)
    own = own_subsets(rig, layout, subsets)
    if isinstance(training_groups, Dataset):
        training = training_groups
        names = training_groups.groups_used()
    else:
        training = None
        names = sorted(
            {training_groups} if isinstance(training_groups, str) else set(training_groups)
        )
    drives = list(training.drives if training else ())
    checked = checked_subsets(rig, own)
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
            calibration, held_out, names, drives, (training or dataset).profiles, framed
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


def _export(
    checkpoint: Checkpoint, out: Path, own: list[int] | None, precision: Precision
) -> Bundle:
    rig = checkpoint.rig
    windows = known_windows(checkpoint.held_out.dataset)
    checked = checked_subsets(rig, own)
    graph = tracing.trace(Guarded(checkpoint.model, windows).eval(), rig, windows)
    # These come from the bare module on real windows, so they also check the guard.
    logits = np.stack([logits_of(checkpoint.model, windows, subset) for subset in checked])
    known = KnownOutputs(windows, np.array(checked), logits)
    baselines = None
    if checkpoint.baselines:
        baseline_logits = checkpoint.baselines(*map(torch.tensor, windows)).detach().numpy()
        baselines = tracing.trace_baselines(checkpoint.baselines, rig, windows), baseline_logits
    return bundle_from_trace(Trace(graph, known, baselines), checkpoint, out, own, precision)
