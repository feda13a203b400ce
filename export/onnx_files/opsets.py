"""Bringing a model to the one opset that bundles have."""

import bisect

from onnx import ModelProto, NodeProto, helper, inliner, shape_inference, version_converter

from limphome.export.graphs.editing import graphs_in, nodes_in, title_of
from limphome.export.graphs.tensorrt_checks import OPERATORS, OPSET
from limphome.export.onnx_files.loading import opset_of
from limphome.runtime.errors import CheckError, cause_of

# The converter passes over nodes of other domains, and has no rule for GridSample.
SET_ASIDE = "limphome.aside"
GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}

CONVERSION_ERRORS = (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError)


def in_our_opset(model: ModelProto) -> ModelProto:
    """Return the model with no functions, and with standard operators of OPSET alone."""
    opset = opset_of(model)
    model = expanded(model)
    if opset > OPSET:
        _set_grid_samples_aside(model)
    try:
        model = version_converter.convert_version(model, OPSET)
    except CONVERSION_ERRORS as error:
        reason = cause_of(error).rpartition("failed: ")[2]
        raise CheckError(
            f"The model cannot be converted from opset {opset} to {OPSET}, because of "
            f"{title_of(_first_unconvertible(model))}: {reason}. Export it with opset {OPSET}."
        ) from error
    _make_standard(model, OPSET)
    return model


def _make_standard(model: ModelProto, opset: int) -> None:
    for node in nodes_in(model.graph):
        node.domain = ""
    _declare_opsets(model, {"": opset})


def _declare_opsets(model: ModelProto, versions: dict[str, int]) -> None:
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in versions.items())


def expanded(model: ModelProto) -> ModelProto:
    """Replace the file's functions, and the operators that TensorRT lacks, with their definitions.

    A definition depends on its inputs' types, which may be known only once another is expanded.
    """
    opset = opset_of(model)
    model = inliner.inline_local_functions(model, convert_version=True)
    _make_standard(model, opset)
    while True:
        operators = {node.op_type for node in nodes_in(model.graph)}
        # GroupNormalization changed its meaning in opset 21, and ONNX withdrew the older one.
        lacking = operators - (OPERATORS - {"GroupNormalization"})
        if not lacking:
            return model
        model = _with_types(model)
        inlined = inliner.inline_selected_functions(
            model, [("", operator) for operator in lacking], inline_schema_functions=True
        )
        if inlined.graph.node == model.graph.node:
            return model
        model = inlined


def _with_types(model: ModelProto) -> ModelProto:
    """Inference notes no types for the weights, and the inliner looks nowhere else."""
    model = shape_inference.infer_shapes(model)
    for graph in graphs_in(model.graph):
        noted = {value.name for value in graph.value_info}
        graph.value_info.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in graph.initializer
            if tensor.name not in noted
        )
    return model


def _set_grid_samples_aside(model: ModelProto) -> None:
    _declare_opsets(model, {"": opset_of(model), SET_ASIDE: 1})
    for node in nodes_in(model.graph):
        if node.op_type == "GridSample":
            node.domain = SET_ASIDE
            for attribute in node.attribute:
                if attribute.name == "mode":
                    attribute.s = GRID_SAMPLE_MODES.get(attribute.s, attribute.s)


def _first_unconvertible(model: ModelProto) -> NodeProto:
    """Find it by bisection, since the converter's errors name no node."""

    def fails(last: int) -> bool:
        start = ModelProto()
        start.CopyFrom(model)
        del start.graph.node[last + 1 :]
        del start.graph.output[:]
        try:
            version_converter.convert_version(start, OPSET)
        except CONVERSION_ERRORS:
            return True
        return False

    nodes: list[NodeProto] = list(model.graph.node)
    return nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=fails)]
