"""Export's checks of a graph, held against the real compiler of TensorRT for RTX."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch.nn import functional

from limphome.export import export_model
from limphome.export.graphs.rewrites import rewrite_for_tensorrt
from limphome.export.graphs.tensorrt_checks import OPERATORS, check_graph
from limphome.runtime import CheckError
from limphome.runtime.inference.backends.onnx_runtime import open_session
from support.planted import Bayes, write_drives, write_rig

# What the cases below may use. `xN` has N dimensions, and `wN` is a convolution's weights for it.
INPUTS = {
    **{f"x{rank}": f"float[{','.join('4' * rank)}]" for rank in range(1, 7)},
    **{f"w{rank}": f"float[4,4{',1' * (rank - 2)}]" for rank in range(3, 7)},
    "x0": "float",
    "long": "float[1,5000]",
    "mask": "bool[4,4]",
    "i32": "int32[4,4]",
    "i64": "int64[4,4]",
    "rows": "int64[4,1]",
    "grid": "float[4,3,3,2]",
    "boxes": "float[1,4]",
    "lengths": "int64[4]",
    **{f"gates{gates}": f"float[1,{4 * gates},4]" for gates in (1, 3, 4)},
    "both_ways": "float[2,4,4]",
}
CONSTANTS = {
    "one": "int64 one = {1}",
    "nine": "int64 nine = {9}",
    "first": "int64[1] first = {0}",
    "second": "int64[1] second = {1}",
    "pair": "int64[2] pair = {4, 4}",
    "pads": "int64[4] pads = {0, 1, 0, 1}",
    "most": "int64[1] most = {3840}",
    "too_many": "int64[1] too_many = {3841}",
    "eight_axes": "int64[8] eight_axes = {1, 1, 1, 1, 1, 1, 1, 4}",
    "nine_axes": "int64[9] nine_axes = {1, 1, 1, 1, 1, 1, 1, 1, 4}",
    "smaller": "int64[4] smaller = {4, 4, 2, 2}",
    "fewer": "int64[4] fewer = {4, 2, 4, 4}",
    "scales": "float[4] scales = {1, 2, 1, 1}",
    "region": "float[8] region = {0, 0, 0, 0, 1, 1, 1, 1}",
    "gains": "float[4] gains = {1, 2, 3, 4}",
    "off_on": "float[2] off_on = {0, 1}",
    "half": "float half = {0.5}",
    "yes": "bool yes = {1}",
    "no": "bool no = {0}",
    "zero": "int8 zero = {0}",
    "three": "int8 three = {3}",
}

UNARY = """
    Abs Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Flatten
    Floor GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Log LogSoftmax LpNormalization Neg Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round
    Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu Transpose Trilu
""".split()  # noqa: SIM905
BINARY = """
    Add Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Mean Min Mul PRelu Pow Sub Sum
""".split()  # noqa: SIM905
INTEGER = [
    "Abs",
    "ArgMax",
    "Clip",
    "Neg",
    "ReduceL1",
    "ReduceMax",
    "ReduceMean",
    "ReduceProd",
    "ReduceSum",
    "Sign",
    "Trilu",
]

ACCEPTED = [
    *(f"y = {operator}(x4)" for operator in UNARY),
    *(f"y = {operator}(x2, x2)" for operator in BINARY),
    *(f"y = {operator}({data})" for operator in INTEGER for data in ("i32", "i64")),
    *(f"y = {operator}(mask, mask)" for operator in ("And", "Or", "Xor", "Equal")),
    *(
        f"y = {operator}(x{rank}, w{rank})"
        for operator in ("Conv", "ConvTranspose")
        for rank in (3, 4, 5)
    ),
    *(f'y = Resize<mode="{mode}">(x4, , , smaller)' for mode in ("nearest", "linear", "cubic")),
    *(f'y = Pad<mode="{mode}">(x2, pads)' for mode in ("constant", "reflect", "edge")),
    *(
        f'y = Einsum<equation="{equation}">(x2, x2)'
        for equation in ("ab,bc", "...b,bc->...c", "aa,ab->b")
    ),
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x4, , , smaller)',
    'y = Resize<mode="linear">(x4, , , fewer)',
    "y = AveragePool<kernel_shape=[2], ceil_mode=1>(x3)",
    "y = MaxPool<kernel_shape=[2,2], dilations=[1,1]>(x4)",
    "y = MaxPool<kernel_shape=[2,2,2]>(x5)",
    "y = LpPool<kernel_shape=[2,2], p=1>(x4)",
    "y = Conv<strides=[2], dilations=[2]>(x3, w3)",
    "y = ConvTranspose<strides=[2]>(x3, w3)",
    "y = ConvTranspose<dilations=[2]>(x3, w3)",
    "y = LRN<size=15>(x4)",
    "y = BatchNormalization(x3, gains, gains, gains, gains)",
    "y = GroupNormalization<num_groups=4>(x3, gains, gains)",
    "y = InstanceNormalization(x3, gains, gains)",
    "y = LayerNormalization(x3, gains)",
    "y = RNN<hidden_size=4>(x3, gates1, gates1)",
    "y = GRU<hidden_size=4, linear_before_reset=1>(x3, gates3, gates3)",
    "y = LSTM<hidden_size=4>(x3, gates4, gates4)",
    'y = RNN<hidden_size=4, direction="bidirectional", activations=["Relu", "Relu"]>(x3, '
    "both_ways, both_ways)",
    "y, where = TopK(long, most)",
    "y = Reshape(x1, eight_axes)",
    "size = Shape(x2)  y = Reshape(x2, size)",
    "a = QuantizeLinear(x2, half, zero)  y = DequantizeLinear(a, half, zero)",
    "y = Cast<to=7>(x2)",
    "y = Concat<axis=0>(mask, mask)",
    "y = Constant<value=float[1] {1}>()",
    "y = ConstantOfShape(pair)",
    "y = CumSum(i64, one)",
    "y = DepthToSpace<blocksize=2>(x4)",
    "y = Dropout(x2, half, no)",
    "y = Expand(x1, pair)",
    "y = EyeLike(x2)",
    "y = Gather(x2, rows)",
    "y = GatherElements(x2, i64)",
    "y = GatherND(x2, rows)",
    "y = Gemm(x2, x2)",
    "y = GridSample(x4, grid)",
    "y = MeanVarianceNormalization<axes=[1]>(x4)",
    "y = Mod(i64, i64)",
    "y = Mod<fmod=1>(x2, x2)",
    "y = Not(mask)",
    "y = OneHot(i64, nine, off_on)",
    "y = Range(one, nine, one)",
    "y = Relu(i64)",
    "y = ReverseSequence(x2, lengths)",
    "y = ScatterElements(x2, i64, x2)",
    "y = ScatterND(x2, rows, x2)",
    "y = Slice(x2, first, second, second)",
    "y = SpaceToDepth<blocksize=2>(x4)",
    "y, other = Split<num_outputs=2>(x2)",
    "y = Squeeze(long, first)",
    "y = Tile(x2, pair)",
    "y = Unsqueeze(x2, first)",
    "y = Where(mask, x2, x2)",
]

REFUSED = {
    "y = MaxPool<kernel_shape=[2], dilations=[2]>(x3)": (
        "its MaxPool node y has dilations = 2, which must be 1"
    ),
    "y = MaxPool<kernel_shape=[2,2], dilations=[1,2]>(x4)": "dilations = 2",
    "y = MaxPool<kernel_shape=[2,2,2,2]>(x6)": "rank 6, which must be at most 5",
    "a, y = MaxPool<kernel_shape=[2]>(x3)": "further outputs",
    "y = AveragePool<kernel_shape=[2,2,2,2]>(x6)": "rank 6",
    "y = LpPool<kernel_shape=[2]>(x3)": "rank 3, which must be at least 4",
    "y = LpPool<kernel_shape=[2,2], p=3>(x4)": "p = 3",
    "y = LpPool<kernel_shape=[2,2], dilations=[2,2]>(x4)": "dilations = 2",
    "y = LpNormalization<p=3>(x4)": "p = 3",
    "y = Conv(x6, w6)": "rank 6",
    "y = ConvTranspose(x6, w6)": "rank 6",
    "y = ConvTranspose<strides=[2], dilations=[2]>(x3, w3)": "both a stride and a dilation",
    "y = LRN<size=3>(x3)": "rank 3",
    "y = LRN<size=17>(x4)": "size = 17",
    "y, a, b = BatchNormalization<training_mode=1>(x3, gains, gains, gains, gains)": (
        "training_mode = 1"
    ),
    "a, y = LayerNormalization(x3, gains)": "further outputs",
    'y = Resize<mode="linear", antialias=1>(x4, , , smaller)': "antialias = 1",
    'y = Resize<keep_aspect_ratio_policy="not_larger">(x4, , , smaller)': "which must be stretch",
    'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x4, region, , smaller)': (
        "tf_crop_and_resize"
    ),
    'y = Resize<mode="cubic">(x4, , scales)': "only the last 2 axes",
    'y = Einsum<equation="Ab,bC->AC">(x2, x2)': "capital letters",
    "y, where = TopK(long, too_many)": "takes 3,841 values",
    "y = Reshape(x1, nine_axes)": "more than 8 dimensions",
    **{
        f"y = {operator}(x1)": "rank 1"
        for operator in ("ArgMax", "ArgMin", "LogSoftmax", "Softmax")
    },
    'y = ScatterND<reduction="add">(x2, rows, x2)': "reduction = add",
    'y = ScatterElements<reduction="max">(x2, i64, x2)': "reduction = max",
    "y = LSTM<hidden_size=4, input_forget=1>(x3, gates4, gates4)": "input_forget = 1",
    'y = RNN<hidden_size=4, direction="bidirectional", activations=["Relu", "Tanh"]>'
    "(x3, both_ways, both_ways)": "back",
    "y = Dropout(x2, half, yes)": "training mode",
    "y = Mod(x2, x2)": "without fmod",
    "y = Slice(x2, first, second)": "does not name them",
    "a = QuantizeLinear(x2, half, three)  y = DequantizeLinear(a, half, three)": "zero point of 0",
    "y = RoiAlign(x4, boxes, first)": "the operator RoiAlign",
    "a = Cast<to=2>(x2)  b = Add(a, a)  y = Cast<to=1>(b)": "computes in uint8",
    "a = Cast<to=5>(x2)  y = Cast<to=1>(a)": "computes in int16",
    "y = Relu(i32)": "is given int32",
    **{
        f"y = {operator}(i64, i64)": "given integers"
        for operator in ("MatMul", "PRelu", 'Einsum<equation="ab,bc">')
    },
    **{
        f"y = {operator}(i32)": "given integers"
        for operator in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
    },
    **{
        f"n = Cast<to=7>(x0)  ns = Unsqueeze(n, first)  {node}  "
        "y = ReduceMax<keepdims=0>(a)": "from the data"
        for node in (
            "a = ConstantOfShape(ns)",
            "a = CumSum(x2, n)",
            "a = Expand(x1, ns)",
            "a = OneHot(i64, n, off_on)",
            "a = Range(one, n, one)",
            "a = ReduceSum(x2, ns)",
            "a = Reshape(x2, ns)",
            "a = Slice(x2, first, ns, second)",
            "a = Tile(x1, ns)",
            "a, b = TopK(x2, ns)",
        )
    },
}


def model_of(*cases):
    """Return one graph with the nodes of all the cases. Each case's `y` is an output."""
    words = set(re.findall(r"\w+", " ".join(cases)))
    inputs = ", ".join(f"{kind} {name}" for name, kind in INPUTS.items() if name in words)
    constants = ", ".join(text for name, text in CONSTANTS.items() if name in words)
    suffixes = ["", *range(1, len(cases))]
    body = "\n".join(
        re.sub(r'(?<![",.>])\b(y|a|size|where|other)\b(?=[,) ])', rf"\g<1>{suffix}", case)
        for case, suffix in zip(cases, suffixes, strict=True)
    )
    outputs = ", ".join(f"y{suffix}" for suffix in suffixes)
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(
        f"{header} g ({inputs}) => ({outputs}) <{constants}> {{ {body} }}"
    )
    return onnx.shape_inference.infer_shapes(
        model, check_type=True, strict_mode=True, data_prop=True
    )


def test_every_listed_operator_passes_and_compiles(compiles):
    model = model_of(*ACCEPTED)
    assert {node.op_type for node in model.graph.node} == OPERATORS
    check_graph(model)
    assert compiles(model)


@pytest.mark.parametrize(("case", "reason"), REFUSED.items(), ids=range(len(REFUSED)))
def test_what_the_compiler_refuses_is_refused_with_the_reason(compiles, case, reason):
    model = model_of(case)
    with pytest.raises(CheckError, match=reason):
        check_graph(model)
    assert not compiles(model)


@pytest.mark.parametrize("equation", ["Ab,bC->CA", "aB,BA", "bA,Aa", "...B,Ba->a..."])
def test_an_einsum_with_capitals_is_rewritten_to_give_the_same_result(compiles, equation):
    model = model_of(f'a = Exp(x2)  y = Einsum<equation="{equation}">(x2, a)')
    rewrite_for_tensorrt(model.graph)
    check_graph(model)
    assert compiles(model)
    values = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    (found,) = open_session(model.SerializeToString(), 1).run(None, {"x2": values})
    np.testing.assert_allclose(found, np.einsum(equation, values, np.exp(values)), atol=1e-5)


@pytest.mark.parametrize(
    "case", ["y, a = MaxPool<kernel_shape=[2]>(x3)", "y, a = TopK<sorted=0>(x2, second)"]
)
def test_an_unused_output_is_dropped_and_an_unsorted_top_k_is_sorted(compiles, case):
    model = model_of(case)
    with pytest.raises(CheckError):
        check_graph(model)
    rewrite_for_tensorrt(model.graph)
    check_graph(model)
    assert compiles(model)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ("y = Det(x2)", "its Det node culprit has the operator Det"),
        ("y = NonZero(x2)", "its NonZero node culprit has an output whose shape depends on"),
        ("y = Cast<to=11>(x2)", "its Cast node culprit computes in float64"),
        ("y = Constant<value=float[1] {nan}>()", "its Constant node culprit has a float32 const"),
        (
            "y = If<then_branch = t () => (float[4] p) { p = Neg(x1) }, "
            "else_branch = e () => (float[4] q) { q = Abs(x1) }>(yes)",
            "its If node culprit is control flow",
        ),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_node(case, problem):
    with pytest.raises(CheckError, match=problem):
        check_graph(model_of(f"[culprit] {case}"))


class Pooling(Bayes):
    def forward(self, a, b, c, present):
        dilated = functional.max_pool1d(a, 2, dilation=2)
        resized = functional.interpolate(b[:, None], (1, 2), mode="bilinear", antialias=True)[:, 0]
        return super().forward(dilated, resized, c, present)


class Capitals(Bayes):
    def forward(self, a, b, c, present):
        return super().forward(torch.einsum("BSR,BSr->BRr", a, a.tanh()), b, c, present)


def test_a_model_is_refused_by_its_nodes_or_rewritten(compiles, tmp_path):
    rig = write_rig(tmp_path)
    drives = write_drives(tmp_path, 0, count=1, seconds=20)
    with pytest.raises(
        CheckError,
        match=r"its MaxPool node \w+ has dilations = 2.* its Resize node \w+ has antialias",
    ):
        export_model(Pooling(), rig, drives, tmp_path / "out", training_groups=[])
    bundle = export_model(
        Capitals(), rig, drives, tmp_path / "out", training_groups=[], layout="masked"
    )
    model = onnx.load(bundle.folder / "graphs/masked.onnx")
    assert "Einsum" in [node.op_type for node in model.graph.node]
    assert compiles(model)
