"""Exact changes to a graph, where TensorRT would refuse a node only for the way it is written."""

import string

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from limphome.export.graphs.editing import nodes_in
from limphome.export.graphs.node_checks import ONE_OUTPUT


def rewrite_for_tensorrt(graph: GraphProto) -> None:
    used = {name for node in graph.node for name in node.input} | {
        value.name for value in graph.output
    }
    for node in graph.node:
        if node.op_type in ONE_OUTPUT and used.isdisjoint(filter(None, node.output[1:])):
            del node.output[1:]
        _rewrite_attributes(node)


def spell_constants_as_tensors(graph: GraphProto) -> None:
    """The optimiser would read `value_float` and `value_floats` as float64."""
    for node in nodes_in(graph):
        if node.op_type == "Constant" and node.attribute[0].name.startswith("value_float"):
            values = np.array(helper.get_attribute_value(node.attribute[0]), np.float32)
            node.attribute[0].CopyFrom(
                helper.make_attribute("value", numpy_helper.from_array(values))
            )


def _rewrite_attributes(node: NodeProto) -> None:
    for attribute in node.attribute:
        if (node.op_type, attribute.name) == ("Einsum", "equation"):
            attribute.s = _in_small_letters(attribute.s.decode()).encode()
        elif (node.op_type, attribute.name) == ("TopK", "sorted"):
            attribute.i = 1  # unsorted means in any order


def _in_small_letters(equation: str) -> str:
    """Rename an equation's axes.

    Their order is kept, since without `->` it decides that of the output's axes.
    """
    letters = sorted(set(filter(str.isalpha, equation)))
    if equation.islower() or len(letters) > len(string.ascii_lowercase):
        return equation
    return equation.translate(
        str.maketrans("".join(letters), string.ascii_lowercase[: len(letters)])
    )
