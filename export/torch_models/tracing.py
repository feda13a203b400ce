"""Tracing a module, once, into the ONNX graph that all others are derived from."""

from collections.abc import Sequence

import torch
from onnx import ModelProto

from limphome.export.graphs.tensorrt_checks import OPSET
from limphome.export.graphs.tidying import quiet, tidied
from limphome.export.torch_models.contract import Guarded, tensors
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import (
    AVAILABLE_INPUT,
    LOGITS_OUTPUT,
    PRESENT_INPUT,
    input_name,
)
from limphome.runtime.rig.spec import Rig


def trace(guarded: Guarded, rig: Rig, windows: Sequence[Floats]) -> ModelProto:
    """Return the whole graph, for any number of windows."""
    arguments = tensors(windows, (1 << len(windows)) - 1)
    names = [*map(input_name, rig.sensors), AVAILABLE_INPUT, PRESENT_INPUT]
    return _trace(guarded, (*arguments, arguments[-1].clone()), names)


def trace_baselines(baselines: torch.nn.Module, rig: Rig, windows: Sequence[Floats]) -> ModelProto:
    return _trace(baselines, tuple(map(torch.tensor, windows)), list(map(input_name, rig.sensors)))


class _TupleInput(torch.nn.Module):
    """The module, with its inputs in one tuple.

    PyTorch 2.9 cannot export a `forward` that takes `*inputs`.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        logits: torch.Tensor = self.module(*inputs)
        return logits


def _trace(
    module: torch.nn.Module, arguments: tuple[torch.Tensor, ...], names: list[str]
) -> ModelProto:
    try:
        with quiet():
            program = torch.onnx.export(
                _TupleInput(module).eval(),
                (arguments,),
                input_names=names,
                output_names=[LOGITS_OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in arguments),),
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckError(
            f"PyTorch cannot export the model: {cause} "
            "(it must take any batch size, and choose by `present` with torch.where, not `if`)."
        ) from error
    assert program is not None
    graph: ModelProto = program.model_proto
    return tidied(graph)
