"""Exporting a checkpoint, or any PyTorch module."""

import logging
from collections.abc import Iterable, Sequence

from torch import nn

from limphome.calibration.fit import COVERAGE, fit_calibration
from limphome.export.graphs.from_model import Request, bundle_from_model, gather_evidence
from limphome.export.reference.checkpoint import Checkpoint, load_checkpoint
from limphome.export.torch_models.model import TorchBaselines, TorchModel, evaluating_on_cpu
from limphome.runtime.common.types import PathLike
from limphome.runtime.inference.bundle import Bundle, Precision
from limphome.runtime.inference.kinds.base import named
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
    request = Request(out, layout, list(subsets), precision)
    loaded = load_checkpoint(checkpoint)
    baselines = TorchBaselines(loaded.baselines, loaded.rig) if loaded.baselines else None
    bundle = bundle_from_model(TorchModel(loaded.model, loaded.rig), loaded, request, baselines)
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
    request = Request(out, layout, list(subsets), precision)
    rig = as_rig(rig)
    with evaluating_on_cpu(model):
        own = TorchModel(model, rig)
        evidence = gather_evidence(own, rig, calibration_drives, training_groups, coverage, request)
        return bundle_from_model(own, evidence, request)


def _warn_of_old_fits(checkpoint: Checkpoint) -> None:
    """A checkpoint of version 1 has only temperatures.

    They are exported as they are, even where they do not serve.
    """
    held_out = checkpoint.held_out
    anew = fit_calibration(
        held_out.dataset, held_out.subsets, held_out.outputs_of, checkpoint.calibration.coverage
    )
    ignorant = [fit for fit in anew.subsets if fit.knows_nothing]
    if ignorant:
        log.warning(
            "These subsets know nothing, but the checkpoint is from an older Limphome, and its "
            "confidence does not show that: %s. Train it again, or refit the bundle with "
            "`limphome calibrate`.",
            named(ignorant),
        )
