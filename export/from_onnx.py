"""Exporting an ONNX file, with no PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from limphome.calibration.fit import COVERAGE
from limphome.export.graphs.from_model import Request, bundle_from_model, gather_evidence
from limphome.export.onnx_files.model import OnnxModel, WantedOutput
from limphome.runtime.common.types import PathLike
from limphome.runtime.inference.bundle import Bundle, Precision
from limphome.runtime.rig.parse import as_rig
from limphome.runtime.rig.spec import Rig


def export_onnx(
    model: PathLike,
    rig: Rig | PathLike,
    calibration_drives: Iterable[PathLike],
    out: PathLike,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    absent: str | None = None,
    training_groups: Iterable[str] = (),
    coverage: float = COVERAGE,
    layout: str | None = None,
    subsets: Iterable[Sequence[str]] = (),
    precision: Precision = "fp32",
) -> Bundle:
    """Export an ONNX file, calibrated on drives that the model never saw.

    `inputs` and `outputs` give the sensor or target for each name in the file that differs.
    """
    request = Request(out, layout, list(subsets), precision)
    rig = as_rig(rig)
    own = OnnxModel(
        Path(model),
        rig.sensors,
        [WantedOutput(target.name, target.output, target.shapes) for target in rig.targets],
        input_names=inputs or {},
        output_names=outputs or {},
        absent=absent,
    )
    evidence = gather_evidence(own, rig, calibration_drives, training_groups, coverage, request)
    return bundle_from_model(own, evidence, request)
