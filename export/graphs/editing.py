"""Walking a graph, and adding nodes to one."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, helper, numpy_helper


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the branches or the body of a node, and all graphs within them."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph itself, and all graphs within it."""
    yield graph
    for node in graph.node:
        yield from subgraphs_of(node)


def nodes_in(graph: GraphProto) -> list[NodeProto]:
    return [node for part in graphs_in(graph) for node in part.node]


def title_of(node: NodeProto) -> str:
    """Return the words with which a message about a model names one of its nodes."""
    return f"its {node.op_type} node {node.name or next(filter(None, node.output), '')}"


def replace_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """`nodes` may include the graph's own."""
    holder = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(holder.node)


def prune(graph: GraphProto) -> None:
    """Drop the nodes and weights that no output depends on."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[index]
            continue
        needed.update(node.input)
        for subgraph in subgraphs_of(node):
            needed.update(name for inner in subgraph.node for name in inner.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


class NodeWriter:
    """Collects nodes in order, and names new tensors so that none clashes with the graph's."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph = graph
        taken = {name for node in graph.node for name in node.output}
        taken.update(value.name for value in graph.input)
        taken.update(tensor.name for tensor in graph.initializer)
        names = (f"{prefix}.{number}" for number in itertools.count())
        self._free_names = (name for name in names if name not in taken)
        self.nodes: list[NodeProto] = []

    def new_name(self) -> str:
        return next(self._free_names)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self.new_name()
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = output or self.new_name()
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output
