"""What a graph must be for every TensorRT from 10.3 on to build it.

Checked before any build is tried.
"""

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper, shape_inference

from limphome.export.graphs.node_checks import node_problems
from limphome.runtime.errors import CheckError

# Asked for an older one, PyTorch writes this anyway; newer ones have operators that 10.3 lacks.
OPSET = 18

MOST_PROBLEMS = 10  # in one message

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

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
    found = _problems(model) or node_problems(
        shape_inference.infer_shapes(model, data_prop=True).graph
    )
    problems = list(dict.fromkeys(found))
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS:] = [f"and {len(problems) - MOST_PROBLEMS} more"]
    if problems:
        raise CheckError(
            f"TensorRT cannot be relied on to build this model: {'; '.join(problems)}."
        )


def _problems(model: ModelProto) -> list[str]:
    graph = model.graph
    problems = [
        f"it has opset {opset.version}, not {OPSET}"
        for opset in model.opset_import
        if not opset.domain and opset.version != OPSET
    ]
    for node in graph.node:
        if node.op_type in CONTROL_FLOW:
            problems.append(f"it has control flow ({node.op_type}), so choose with torch.where")
        elif node.domain or node.op_type not in OPERATORS:
            problems.append(
                f"it has the operator {node.op_type}, which is not among those known to work in "
                "10.3"
            )
    for value in (*graph.input, *graph.output):
        if not all(dim.dim_value > 0 for dim in value.type.tensor_type.shape.dim):
            problems.append(f"the shape of {value.name} is not static")
    constants = [
        *graph.initializer,
        *(
            attribute.t
            for node in graph.node
            for attribute in node.attribute
            if attribute.HasField("t")
        ),
    ]
    types = {
        value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.output, *graph.value_info)
    }
    if TensorProto.DOUBLE in types | {constant.data_type for constant in constants}:
        problems.append("it computes in float64, which TensorRT silently narrows")
    for constant in constants:
        values = numpy_helper.to_array(constant)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            problems.append(
                f"it has a {values.dtype} constant that is infinite or NaN "
                "(a boolean attention mask makes one: add -1e4 for absent sensors instead)"
            )
    return problems
