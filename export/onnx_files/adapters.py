"""Putting nodes around a file's graph, so that it takes and gives what all our graphs do."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from limphome.export.graphs.editing import NodeWriter, graphs_in, prune, replace_nodes
from limphome.export.graphs.mask_flow import MOVING
from limphome.export.onnx_files.ports import Input, Output, Shape
from limphome.runtime.inference.bundle import PRESENT_INPUT, input_name
from limphome.runtime.rig.feeds import Sensor

PREFIX = "model/"  # of all the file's tensors, so that none has one of our names

# The types that TensorRT computes in and bundles may have.
NATIVE_TYPES = frozenset(
    {TensorProto.BOOL, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64}
)


def adapt(
    model: ModelProto,
    windows: Sequence[tuple[Sensor, Input]],
    present: Input | None,
    outputs: Sequence[Output],
    *,
    zero_absent: bool,
    batch: int | str,
) -> None:
    graph = model.graph
    _prefix_tensors(graph)
    writer = NodeWriter(graph, "adapter")
    for index, (sensor, port) in enumerate(windows):
        source = input_name(sensor)
        if zero_absent:
            source = _write_zeroing(writer, source, index)
        if port.shape != sensor.shape:
            source = _write_reshape(writer, source, port.shape)
        _write_input(writer, graph, source, port)
    if present:
        _write_input(writer, graph, PRESENT_INPUT, present)
    writer.nodes += graph.node
    for output in outputs:
        source = _before_last_cast(graph, writer, PREFIX + output.name)
        floats = writer.add("Cast", source, to=TensorProto.FLOAT)
        _write_reshape(writer, floats, output.shape, output.new_name)
    replace_nodes(graph, writer.nodes)
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(_floats(input_name(sensor), batch, sensor.shape) for sensor, _ in windows)
    graph.input.append(_floats(PRESENT_INPUT, batch, (len(windows),)))
    graph.output.extend(_floats(output.new_name, batch, output.shape) for output in outputs)
    prune(graph)


def _floats(name: str, batch: int | str, shape: Shape) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *shape])


def _prefix_tensors(graph: GraphProto) -> None:
    """`onnx.compose` would do it, but reaches subgraphs only if it also renames the nodes."""
    for part in graphs_in(graph):
        for value in (*part.input, *part.output, *part.value_info):
            value.name = PREFIX + value.name
        for tensor in (*part.initializer, *(sparse.values for sparse in part.sparse_initializer)):
            tensor.name = PREFIX + tensor.name
        for node in part.node:
            node.input[:] = [name and PREFIX + name for name in node.input]
            node.output[:] = [name and PREFIX + name for name in node.output]


def _write_reshape(writer: NodeWriter, source: str, shape: Shape, output: str = "") -> str:
    return writer.add("Reshape", source, writer.constant([-1, *shape], np.int64), output=output)


def _write_zeroing(writer: NodeWriter, source: str, index: int) -> str:
    flag = writer.add("Gather", PRESENT_INPUT, writer.constant([[index]], np.int64), axis=1)
    here = writer.add("Greater", flag, writer.constant(0.5))
    return writer.add("Where", here, source, writer.constant(0))


def _write_input(writer: NodeWriter, graph: GraphProto, source: str, port: Input) -> None:
    name = PREFIX + port.name
    if port.rows_first:
        rows = len(port.shape)
        source = writer.add("Transpose", source, perm=[0, rows, *range(1, rows)])
    if not port.has_batch:
        source = writer.add("Squeeze", source, writer.constant([0], np.int64))
    if port.limits:
        source = writer.add("Clip", writer.add("Round", source), *map(writer.constant, port.limits))
    if port.element_type not in NATIVE_TYPES and _is_only_cast(graph, name):
        writer.add("Identity", source, output=name)  # float32 holds the same values
    else:
        writer.add("Cast", source, output=name, to=port.element_type)


def _is_only_cast(graph: GraphProto, name: str) -> bool:
    """Tell whether the graph does no more than move a tensor's values before it casts them."""
    moved = {name}
    for node in graph.node:
        if moved.isdisjoint(node.input) or node.op_type in ("Cast", "Shape", "Size"):
            continue
        if node.op_type not in MOVING or node.op_type.startswith(("Pad", "Scatter")):
            return False
        moved.update(node.output)
    return True


def _before_last_cast(graph: GraphProto, writer: NodeWriter, name: str) -> str:
    """Skip an output's cast to a type such as uint8 or float64, which TensorRT would refuse."""
    for node in graph.node:
        if node.op_type == "Cast" and name in node.output:
            (to,) = (field.i for field in node.attribute if field.name == "to")
            if to not in NATIVE_TYPES:
                wider = TensorProto.FLOAT if to == TensorProto.DOUBLE else TensorProto.INT64
                return writer.add("Cast", node.input[0], to=wider)
    return name
