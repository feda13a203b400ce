"""Exact changes to a graph, where TensorRT would refuse a node only for the way it is written."""

import string

from onnx import GraphProto, NodeProto

from limphome.export.graphs.node_checks import ONE_OUTPUT


def rewrite_for_tensorrt(graph: GraphProto) -> None:
    used = {name for node in graph.node for name in node.input} | {
        value.name for value in graph.output
    }
    for node in graph.node:
        if node.op_type in ONE_OUTPUT and used.isdisjoint(filter(None, node.output[1:])):
            del node.output[1:]
        _rewrite_attributes(node)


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
