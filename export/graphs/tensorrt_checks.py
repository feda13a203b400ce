"""What a graph must be for every TensorRT from 10.3 on to build it.

Checked before any build is tried.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper, shape_inference

from limphome.export.graphs.editing import subgraphs_of, title_of
from limphome.export.graphs.node_checks import Tensors, node_problems
from limphome.runtime.errors import CheckError

# Asked for an older one, PyTorch writes this anyway; newer ones have operators that 10.3 lacks.
OPSET = 18

MOST_PROBLEMS = 10  # in one message

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

# The operators whose output's shape depends on the data, with what to do instead.
DATA_DEPENDENT = {
    "NonMaxSuppression": (
        "export the model without NMS, or with a TopK that keeps a fixed number of boxes"
    ),
    **dict.fromkeys(
        ("Compress", "NonZero", "Unique"),
        "mask values with Where (torch.where) and do not select them, or keep a fixed number "
        "with TopK",
    ),
}

# What onnx-tensorrt's docs/operators.md lists as supported already in 9.2, and still in 10.15. Left
# out are operators whose output's shape depends on the data, and random ones: neither suits a
# static, repeatable tick.
# So is RoiAlign, which needs a plug-in.
OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace
    DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
    GridSample GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN
    LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization LpPool
    MatMul Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg Not OneHot Or PRelu Pad Pow
    QuantizeLinear RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)


def check_graph(model: ModelProto) -> None:
    # Shapes can be inferred only in a graph that is otherwise sound.
    refuse(
        _problems(model) or node_problems(shape_inference.infer_shapes(model, data_prop=True).graph)
    )


def refuse(found: Iterable[str]) -> None:
    """Raise one error for these problems, if there are any."""
    problems = list(dict.fromkeys(found))
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS:] = [f"and {len(problems) - MOST_PROBLEMS} more"]
    if problems:
        raise CheckError(
            f"TensorRT cannot be relied on to build this model: {'; '.join(problems)}."
        )


def data_dependent_shapes(graph: GraphProto) -> Iterator[str]:
    """Name each node whose output's shape would change from one tick to the next."""
    varying = Tensors(graph).varying
    for node in graph.node:
        suspects = [inner for subgraph in subgraphs_of(node) for inner in subgraph.node]
        if varying.intersection(node.input):
            suspects.append(node)
        for suspect in suspects:
            if suspect.op_type in DATA_DEPENDENT:
                yield (
                    f"{title_of(suspect)} has an output whose shape depends on the data, so "
                    f"{DATA_DEPENDENT[suspect.op_type]}"
                )


def _problems(model: ModelProto) -> list[str]:
    graph = model.graph
    problems = [
        f"it has opset {opset.version}, not {OPSET}"
        for opset in model.opset_import
        if not opset.domain and opset.version != OPSET
    ]
    # These come with their own advice, and explain whatever else is wrong with the operators.
    problems += list(data_dependent_shapes(graph)) or _unknown_operators(graph)
    for value in (*graph.input, *graph.output):
        if not all(dim.dim_value > 0 for dim in value.type.tensor_type.shape.dim):
            makers = [title_of(node) for node in graph.node if value.name in node.output]
            origin = f" (it comes from {makers[0]})" if makers else ""
            problems.append(f"the shape of {value.name} is not static{origin}")
    tensors = Tensors(graph)
    return [*problems, *_float64(graph, tensors), *_infinite_constants(graph, tensors)]


def _unknown_operators(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        if node.op_type in CONTROL_FLOW:
            yield (
                f"{title_of(node)} is control flow, so unroll each loop, and compute both sides "
                "of a branch and choose with Where (torch.where)"
            )
        elif node.domain or node.op_type not in OPERATORS:
            domain = f" of the domain {node.domain}" if node.domain else ""
            yield (
                f"{title_of(node)} has the operator {node.op_type}{domain}, which is not among "
                "those known to work in 10.3"
            )


def _constants_of(node: NodeProto, tensors: Tensors) -> list[TensorProto]:
    """Return the constants that a node is given, or holds."""
    given = [tensors.constants[name] for name in node.input if name in tensors.constants]
    return given + [attribute.t for attribute in node.attribute if attribute.HasField("t")]


def _float64(graph: GraphProto, tensors: Tensors) -> list[str]:
    """Name only the first node, since the rest follow from it."""
    for node in graph.node:
        types = {tensors.types.get(name) for name in (*node.input, *node.output)}
        types.update(constant.data_type for constant in _constants_of(node, tensors))
        if TensorProto.DOUBLE in types:
            return [
                f"{title_of(node)} computes in float64, which TensorRT silently narrows, so "
                "convert the model to float32"
            ]
    return []


def _infinite_constants(graph: GraphProto, tensors: Tensors) -> Iterator[str]:
    for node in graph.node:
        for constant in _constants_of(node, tensors):
            values = numpy_helper.to_array(constant)
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                yield (
                    f"{title_of(node)} has a {values.dtype} constant that is infinite or NaN, so "
                    "use a finite one (only a float32 mask that ends in a softmax, a maximum or a "
                    "minimum is made finite for you)"
                )
