"""Reading an ONNX file with its weights, and refusing one that is damaged or out of range."""

import math
import os
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, TensorProto, external_data_helper, helper

from limphome.export.graphs.editing import graphs_in, nodes_in, title_of
from limphome.runtime.common.files import utf8_name
from limphome.runtime.errors import CheckError, InputError, cause_of

OLDEST_OPSET = 13
MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF
STANDARD_DOMAINS = ("", "ai.onnx")


def load_model(path: Path) -> ModelProto:
    """Return the model with its weights inside, and with only true inputs among its inputs."""
    model = _parse(path)
    opset = opset_of(model)
    if opset < OLDEST_OPSET:
        raise InputError(
            f"{path} has opset {opset}, and the oldest that Limphome reads is {OLDEST_OPSET}. "
            "Export the model again with opset 18."
        )
    _load_weights(model, path)
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in list(model.graph.input):
        if value.name in weights:
            model.graph.input.remove(value)
    # Before IR version 4, weights had to be listed among the inputs.
    model.ir_version = max(model.ir_version, 4)
    return model


def opset_of(model: ModelProto) -> int:
    """Return the version of the standard operators, or 0 if the model names none."""
    versions = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
    return max(versions, default=0)


def require_standard_operators(model: ModelProto, path: Path) -> None:
    """A call of one of the file's own functions is fine, if what it holds is."""
    functions = {(function.domain, function.name): function for function in model.functions}
    nodes = nodes_in(model.graph)
    called = set()
    while nodes:
        node = nodes.pop(0)
        key = (node.domain, node.op_type)
        if node.domain in STANDARD_DOMAINS or key in called:
            continue
        if key not in functions:
            raise CheckError(
                f"{path} cannot be used: {title_of(node)} is from the custom domain {node.domain}, "
                "which TensorRT does not know. Export the model with standard operators only, and "
                "do not optimise it for another runtime."
            )
        called.add(key)
        nodes += functions[key].node


def _parse(path: Path) -> ModelProto:
    try:
        _require_small(path.stat().st_size, path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {cause_of(error)}.") from error
    try:
        model = onnx.load_model_from_string(content)
    except Exception as error:  # protobuf's own
        raise InputError(f"{path} is not an ONNX model, or is cut short.") from error
    # Protobuf accepts an empty file, and one that is cut between two fields.
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise InputError(f"{path} is not an ONNX model, or is cut short.")
    if not _names_are_text(model.graph):
        raise InputError(f"{path} is damaged: it has a name that is not UTF-8.")
    return model


def _names_are_text(graph: GraphProto) -> bool:
    """Protobuf gives bytes for a string that it cannot decode."""
    names = [part.name for part in (*graph.input, *graph.output, *graph.initializer)]
    names += [entry.value for tensor in graph.initializer for entry in tensor.external_data]
    for node in nodes_in(graph):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    return all(isinstance(name, str) for name in names)


def _require_small(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} has {size / 2**30:.1f} GB with its weights, and the limit is 2 GB, since each "
            "graph of a bundle is one file. Use a smaller model."
        )


def _load_weights(model: ModelProto, path: Path) -> None:
    tensors = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
    nodes = nodes_in(model.graph) + [node for called in model.functions for node in called.node]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    external = list(filter(external_data_helper.uses_external_data, tensors))
    _require_small(path.stat().st_size + sum(map(_bytes_of, external)), path)
    for tensor in external:
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        start = f"{path} keeps its weights in {location}"
        if Path(os.path.normpath(location)).parts[:1] in (("..",), ("/",)):
            raise InputError(f"{start}, which is outside its folder. Save them beside the model.")
        if not os.path.isfile(path.parent / location):  # noqa: PTH113
            raise InputError(f"{start}, which is missing. Copy it to {path.parent}.")
        try:
            with utf8_name(path.parent) as folder:
                external_data_helper.load_external_data_for_tensor(tensor, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(
                f"{start}, which is cut short, or is a link or unreadable: {cause_of(error)}."
            ) from error
        if len(tensor.raw_data) < _bytes_of(tensor):
            raise InputError(f"{start}, which is cut short.")
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _bytes_of(tensor: TensorProto) -> int:
    """Return 0 for a type that NumPy lacks, since some of those pack two values in a byte."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        return 0
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return math.prod(tensor.dims) * dtype.itemsize if dtype.isbuiltin == 1 else 0
