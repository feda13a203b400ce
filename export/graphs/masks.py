"""Replacing the infinite constants of masks with finite ones, for the same results.

No finite number is infinite enough by itself: -1e4 loses to large scores, and any gives a row that
is wholly masked its weights back. So an infinity becomes a marker, which no real value comes near,
and the node at which the mask ends is made to treat the marker as it would have the infinity.
One that may get anywhere else is left as it is, for `check_graph` to refuse.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from limphome.export.graphs.editing import NodeWriter, prune, replace_nodes
from limphome.export.graphs.mask_flow import COMPARING, Flow, MaskTracer, Use
from limphome.export.graphs.node_checks import Tensors
from limphome.runtime.common.types import Floats

LARGEST = float(np.finfo(np.float32).max)

# A factor of a million apart, so that each stays on its side of the threshold when it is scaled by
# MAX_GAIN and summed with others. Masks are never lowered to FP16.
MARKER = 1e32
THRESHOLD = 1e26
FINITE_MASK = 1e20  # for `finfo.min` beside a marker, which it must not be taken for


@dataclass(frozen=True)
class _Mask:
    """One use of a constant that has huge values."""

    use: Use
    values: Floats
    flow: Flow
    reach: set[Use]


def make_masks_finite(graph: GraphProto) -> None:
    _expand_fills(graph)
    _rewrite_bounds(graph)
    for sign in (-1, 1):
        _mark_infinities(graph, sign)
    prune(graph)


def restore_attention_masks(graph: GraphProto) -> None:
    """Give the boolean masks in a fresh trace the meaning that they have in PyTorch.

    There, a query with no key to attend to gets zeros. The exporter writes `finfo.min` for the
    mask of `scaled_dot_product_attention`, with which that query attends to all the masked keys.
    """
    tensors = Tensors(graph)
    writer = NodeWriter(graph, "mask")
    for node in graph.node:
        origin = next((note.value for note in node.metadata_props if note.key == "namespace"), "")
        if node.op_type == "Where" and "aten.scaled_dot_product_attention" in origin:
            fill = tensors.constant_input(node, 2)
            if fill is not None and (fill == -LARGEST).all():
                node.input[2] = writer.constant(np.full_like(fill, -np.inf))


def _expand_fills(graph: GraphProto) -> None:
    """Turn the huge value of a ConstantOfShape into an input, as those of other nodes are."""
    writer = NodeWriter(graph, "mask")
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and node.attribute:
            fill = numpy_helper.to_array(node.attribute[0].t).reshape(())
            if fill.dtype == np.float32 and abs(fill) > FINITE_MASK:
                node.op_type = "Expand"
                node.input.insert(0, writer.constant(fill))
                del node.attribute[:]


def _rewrite_bounds(graph: GraphProto) -> None:
    """Spell `x == inf` and a clip with an infinite bound with the largest finite number."""
    writer = NodeWriter(graph, "mask")
    tensors = Tensors(graph)
    for node in graph.node:
        if node.op_type not in ("Clip", "Equal"):
            continue
        for position in range(len(node.input)):
            bound = tensors.constant_input(node, position)
            if bound is None or bound.dtype != np.float32 or bound.size != 1:
                continue
            if np.isinf(bound).all():
                largest = writer.constant(np.sign(bound) * LARGEST)
                if node.op_type == "Equal":
                    node.op_type = "Greater" if bound.item() > 0 else "Less"
                    node.input[:] = [node.input[1 - position], largest]
                    break
                if position == (2 if bound.item() > 0 else 1):
                    node.input[position] = largest


def _mark_infinities(graph: GraphProto, sign: int) -> None:
    writer = NodeWriter(graph, "mask")
    infinity = sign * np.inf
    masks = list(_masks(graph, sign))
    ambiguous = {use for mask in masks if _is_ambiguous(mask, graph, sign) for use in mask.reach}
    usable = [mask for mask in masks if not mask.flow.escapes and not mask.flow.ends & ambiguous]
    ends = {end for mask in usable if infinity in mask.values for end in mask.flow.ends}
    for mask in usable:
        if infinity in mask.values or mask.flow.ends & ends:
            values = mask.values.copy()
            values[mask.values == infinity] = sign * MARKER
            values[mask.values == sign * LARGEST] = sign * FINITE_MASK
            graph.node[mask.use.node].input[mask.use.position] = writer.constant(values)
    if ends:
        _rewrite_ends(graph, ends, sign)


def _masks(graph: GraphProto, sign: int) -> Iterator[_Mask]:
    tracer = MaskTracer(graph)
    for name, tensor in Tensors(graph).constants.items():
        if tensor.data_type != TensorProto.FLOAT:
            continue
        values = numpy_helper.to_array(tensor)
        if (sign * values > FINITE_MASK).any():
            for use in tracer.uses_of(name):
                yield _Mask(use, values, tracer.follow(use, sign), tracer.reach(use))


def _is_ambiguous(mask: _Mask, graph: GraphProto, sign: int) -> bool:
    """Tell whether it has finite values that could be taken for markers, and cannot be changed."""
    sizes = sign * mask.values
    huge = sizes[np.isfinite(sizes) & (sizes > FINITE_MASK)]
    endings = {graph.node[end.node].op_type for end in mask.flow.ends}
    changeable = (huge == LARGEST).all() and endings <= {"Softmax"} and not mask.flow.escapes
    return len(huge) > 0 and not changeable


def _rewrite_ends(graph: GraphProto, ends: set[Use], sign: int) -> None:
    writer = NodeWriter(graph, "mask")
    tested = _tested_for_nan(graph)
    for index, node in enumerate(graph.node):
        marked = [position for position in range(len(node.input)) if Use(index, position) in ends]
        if not marked:
            writer.nodes.append(node)
        elif node.op_type == "Softmax":
            _write_softmax(writer, node, keep_nan=node.output[0] in tested)
        elif node.op_type in COMPARING:
            for position in marked:
                node.input[position] = _write_infinities(writer, node.input[position], sign)
            writer.nodes.append(node)
        else:
            output = _divert(writer, node)
            _write_infinities(writer, node.output[0], sign, output)
    replace_nodes(graph, writer.nodes)


def _tested_for_nan(graph: GraphProto) -> set[str]:
    """Return the tensors that some IsNaN depends on."""
    tested: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "IsNaN" or tested.intersection(node.output):
            tested.update(node.input)
    return tested


def _divert(writer: NodeWriter, node: NodeProto) -> str:
    """Write the node with a new name for its output, and return the old one."""
    output: str = node.output[0]
    node.output[0] = writer.new_name()
    writer.nodes.append(node)
    return output


def _write_is_marker(writer: NodeWriter, name: str, sign: int) -> str:
    return writer.add("Greater" if sign > 0 else "Less", name, writer.constant(sign * THRESHOLD))


def _write_softmax(writer: NodeWriter, node: NodeProto, keep_nan: bool) -> None:
    """Give each masked score a weight of zero, even in a row that has no other.

    Such a row was NaN, and stays so only if the graph looks for that.
    """
    output = _divert(writer, node)
    masked = _write_is_marker(writer, node.input[0], -1)
    choice = (masked, writer.constant(0), node.output[0])
    if keep_nan:
        weights = writer.add("Where", *choice)
        axes = [field.i for field in node.attribute if field.name == "axis"] or [-1]
        total = writer.add("ReduceSum", weights, writer.constant(axes, np.int64))
        writer.add("Div", weights, total, output=output)
    else:
        writer.add("Where", *choice, output=output)


def _write_infinities(writer: NodeWriter, name: str, sign: int, output: str = "") -> str:
    """Divide the markers by zero, so that what no mask removed never passes for a number."""
    markers = _write_is_marker(writer, name, sign)
    divisor = writer.add("Where", markers, writer.constant(0), writer.constant(1))
    return writer.add("Div", name, divisor, output=output)
