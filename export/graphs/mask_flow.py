"""Following a mask's huge values through a graph, to the nodes that use them up."""

import math
from collections import defaultdict
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto

from limphome.export.graphs.node_checks import Tensors

MAX_GAIN = 1e4  # how far a temperature may scale a mask, up or down

# These only move the values of their first input.
MOVING = frozenset(
    """
    Expand Flatten Gather GatherElements GatherND Identity Pad Reshape ScatterElements ScatterND
    Slice Split Squeeze Tile Transpose Trilu Unsqueeze
    """.split()  # noqa: SIM905
)
# These pass on a huge value from any input that can hold one.
PASSING = MOVING | {"Add", "Concat", "Sum", "Where"}

# Where a mask may end, by its sign.
VANISHING = {-1: {"Exp", "Relu", "Sigmoid"}, 1: set()}
POOLING = {-1: {"GlobalMaxPool", "MaxPool", "ReduceMax"}, 1: {"ReduceMin"}}
COMPARING = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "IsInf", "Less", "LessOrEqual", "Max", "Min"}
)

# Any of these may let a huge value through, depending on the data.
LEAKING = PASSING.union(*POOLING.values(), {"Cast", "Div", "Max", "Min", "Mul", "Neg", "Sub"})


@dataclass(frozen=True)
class Use:
    """One input of one node, both by position."""

    node: int
    position: int


@dataclass(frozen=True)
class Flow:
    ends: frozenset[Use]  # the softmaxes, poolings and comparisons that the values reach
    escapes: bool  # whether they also reach an output, or a node that may tell huge from infinite


class MaskTracer:
    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._tensors = Tensors(graph)
        self._outputs = {value.name for value in graph.output}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for index, node in enumerate(graph.node):
            for position, name in enumerate(node.input):
                self._uses[name].append(Use(index, position))

    def uses_of(self, name: str) -> list[Use]:
        return self._uses[name]

    def follow(self, start: Use, sign: int) -> Flow:
        """Follow huge values of this sign from one input of a node."""
        ends = set()
        escapes = False
        pending = [(start, 1.0)]
        seen = set(pending)
        while pending:
            use, gain = pending.pop()
            node = self._graph.node[use.node]
            if node.op_type in VANISHING[sign] or node.op_type in ("Shape", "Size"):
                continue
            if _is_end(node, sign):
                ends.add(use)
                continue
            gain *= self._gain(node, use.position)
            if not 1 / MAX_GAIN <= gain <= MAX_GAIN or self._outputs.intersection(node.output):
                escapes = True
                continue
            onward = {(later, gain) for name in node.output for later in self._uses[name]}
            pending += onward - seen
            seen |= onward
        return Flow(frozenset(ends), escapes)

    def reach(self, start: Use) -> set[Use]:
        """Return every input at which a huge value from this one might arrive."""
        reached = {start}
        pending = [start]
        while pending:
            node = self._graph.node[pending.pop().node]
            if node.op_type in LEAKING:
                onward = {later for name in node.output for later in self._uses[name]}
                pending += onward - reached
                reached |= onward
        return reached

    def _gain(self, node: NodeProto, position: int) -> float:
        """Return by how much a node scales the huge values of an input, or NaN if it is unknown."""
        operator = node.op_type
        if operator in PASSING or (operator == "Sub" and position == 0):
            # A scatter may multiply its updates in.
            reductions = {field.s for field in node.attribute if field.name == "reduction"}
            return math.nan if b"mul" in reductions else 1.0
        if operator == "Cast":
            (to,) = (field.i for field in node.attribute if field.name == "to")
            return 1.0 if to == TensorProto.FLOAT else math.nan
        if operator == "Mul" or (operator == "Div" and position == 0):
            factor = self._tensors.constant_input(node, 1 - position)
            if factor is not None and factor.size == 1 and factor.item() > 0:
                return float(factor.item() if operator == "Mul" else 1 / factor.item())
        return math.nan


def _is_end(node: NodeProto, sign: int) -> bool:
    if node.op_type == "Softmax":
        return sign < 0
    if node.op_type in POOLING[sign]:
        return len(node.output) == 1  # indices depend on how ties are broken
    return node.op_type in COMPARING
