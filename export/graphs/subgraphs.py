"""ONNX graphs: the module is traced once, and every graph for a tick is derived from that trace."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxslim
import torch
from onnx import ModelProto, numpy_helper

from limphome.export.graphs.contract import Guarded, tensors
from limphome.export.graphs.rewrites import rewrite_for_tensorrt
from limphome.export.graphs.tensorrt_checks import OPSET
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import (
    AVAILABLE_INPUT,
    LOGITS_OUTPUT,
    PRESENT_INPUT,
    input_name,
)
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import mask_of

IR_VERSION = 10  # the newest that the oldest supported ONNX Runtime loads


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter and its optimisers, which report their progress at length."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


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
        with _quiet():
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
    return _slim(graph)


def split_at_presence(traced: ModelProto) -> tuple[ModelProto, ModelProto]:
    """Return the encoders, which are all that does not depend on `present`, and the head, which is
    the rest.
    """
    inputs = [value.name for value in traced.graph.input if value.name != PRESENT_INPUT]
    encoded = set(inputs)
    mixed = {PRESENT_INPUT}
    crossing: dict[str, None] = {}
    for node in traced.graph.node:
        if mixed.intersection(node.input) or LOGITS_OUTPUT in node.output:
            mixed.update(node.output)
            crossing |= dict.fromkeys(name for name in node.input if name in encoded)
        elif encoded.intersection(node.input):
            encoded.update(node.output)
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(traced))
    return (
        extractor.extract_model(inputs, list(crossing)),
        extractor.extract_model([*crossing, PRESENT_INPUT], [LOGITS_OUTPUT]),
    )


def masked_graph(traced: ModelProto) -> ModelProto:
    """Return the masked graph for one tick, with static shapes and one mask for both guard and
    module.
    """
    model = _copy(traced)
    (available,) = (value for value in model.graph.input if value.name == AVAILABLE_INPUT)
    model.graph.input.remove(available)
    for node in model.graph.node:
        node.input[:] = [PRESENT_INPUT if name == AVAILABLE_INPUT else name for name in node.input]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return _slim(model)


def subset_graph(masked: ModelProto, rig: Rig, subset: int) -> ModelProto:
    """Make `present` and the absent inputs constants, and fold away all that follows from them
    alone.
    """
    present = mask_of(subset, len(rig.sensors))
    constants = {PRESENT_INPUT: present[None].astype(np.float32)}
    for sensor, here in zip(rig.sensors, present, strict=True):
        if not here:
            # the guard swaps it out
            constants[input_name(sensor)] = np.zeros((1, *sensor.shape), np.float32)
    model = _copy(masked)
    for value in list(model.graph.input):
        if value.name in constants:
            model.graph.input.remove(value)
            model.graph.initializer.append(
                numpy_helper.from_array(constants[value.name], value.name)
            )
    return _slim(model)


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    return copy


def _slim(model: ModelProto) -> ModelProto:
    with _quiet():
        slim: ModelProto = onnxslim.slim(model)
    rewrite_for_tensorrt(slim.graph)
    # The optimiser drops an input that nothing reads, such as `present` in a rig with one sensor.
    kept = {value.name for value in slim.graph.input}
    slim.graph.input.extend(value for value in model.graph.input if value.name not in kept)
    slim.ir_version = min(slim.ir_version, IR_VERSION)
    # The exporter notes source paths and stack traces, which have no place in a bundle that is
    # passed around.
    graph = slim.graph
    parts: list[Any] = [
        slim,
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ]
    for part in parts:
        del part.metadata_props[:]
        part.doc_string = ""
    onnx.checker.check_model(slim)
    return slim
