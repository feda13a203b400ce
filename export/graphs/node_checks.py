"""The attributes, ranks and types that TensorRT refuses in operators that it otherwise supports.

They come from onnx-tensorrt's docs/operators.md and onnxOpCheckers.cpp, and from trying TensorRT
for RTX's compiler.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from limphome.export.graphs.editing import title_of

MAX_RANK = 8
MAX_TOP_K = 3840
MAX_LRN_SIZE = 15

INTEGERS = frozenset({TensorProto.INT32, TensorProto.INT64})
# Float64 is among these because the whole graph is refused for it, with one message.
COMPUTED_TYPES = INTEGERS | {
    TensorProto.BOOL,
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.BFLOAT16,
    TensorProto.DOUBLE,
}
STORED_TYPES = COMPUTED_TYPES | {TensorProto.INT8, TensorProto.UINT8}

REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
FLOATS_ONLY = ("Einsum", "Gemm", "MatMul", "PRelu", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
ONE_OUTPUT = ("LayerNormalization", "MaxPool")

# The lowest and highest rank of the first input.
RANKS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "LogSoftmax", "Softmax"), (2, MAX_RANK)),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), (3, 5)),
    "GridSample": (4, 4),
    "LpPool": (4, 5),
    "LRN": (4, MAX_RANK),
}

# The values that an attribute may have, or each of its entries if it is a list.
ATTRIBUTES: dict[str, dict[str, tuple[int | str, ...]]] = {
    "BatchNormalization": {"training_mode": (0,)},
    "LpNormalization": {"p": (1, 2)},
    "LpPool": {"dilations": (1,), "p": (1, 2)},
    "LRN": {"size": tuple(range(1, MAX_LRN_SIZE + 1, 2))},
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    "MaxPool": {"dilations": (1,)},
    "Resize": {
        "antialias": (0,),
        "coordinate_transformation_mode": (
            "half_pixel",
            "pytorch_half_pixel",
            "asymmetric",
            "align_corners",
        ),
        "keep_aspect_ratio_policy": ("stretch",),
    },
    "ScatterElements": {"reduction": ("none",)},
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}

# The inputs, by position, that decide a shape or an axis, and so must be known when the engine is
# built.
FIXED_INPUTS = {
    **{f"Reduce{kind}": (1,) for kind in REDUCTIONS},
    **dict.fromkeys(
        ("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"),
        (1,),
    ),
    "ConstantOfShape": (0,),
    "Dropout": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}

RESIZED_AXES = {"linear": 3, "cubic": 2}  # how many of the last axes each mode can resize


class Tensors:
    """What is known of a graph's tensors, by name, once shapes have been inferred."""

    def __init__(self, graph: GraphProto) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor_type = value.type.tensor_type
            if tensor_type.elem_type:
                self.types[value.name] = tensor_type.elem_type
            if tensor_type.HasField("shape"):
                self.shapes[value.name] = [dim.dim_value for dim in tensor_type.shape.dim]
        self.varying = {value.name for value in graph.input}  # from one tick to the next
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.constants[node.output[0]] = node.attribute[0].t
            if node.op_type not in ("Shape", "Size") and self.varying.intersection(node.input):
                self.varying.update(filter(None, node.output))

    def constant_input(self, node: NodeProto, position: int) -> NDArray[Any] | None:
        tensor = self.constants.get(_input(node, position))
        return None if tensor is None else numpy_helper.to_array(tensor)


Check = Callable[[NodeProto, Tensors], Iterator[str]]  # yields the reasons to refuse a node


def node_problems(graph: GraphProto) -> list[str]:
    """Name each node that TensorRT would refuse, and say why."""
    tensors = Tensors(graph)
    problems = []
    for node in graph.node:
        checks: list[Check] = [_types, _ranks, _attributes, _inputs_and_outputs]
        if node.op_type in OWN_CHECKS:
            checks.append(OWN_CHECKS[node.op_type])
        title = title_of(node)
        problems += [f"{title} {reason}" for check in checks for reason in check(node, tensors)]
    return problems


def _input(node: NodeProto, position: int) -> str:
    """Return an input's name, which is empty if it is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def _values(node: NodeProto, name: str) -> list[Any]:
    """Return an attribute as a list, which is empty if the node has its default."""
    for attribute in node.attribute:
        if attribute.name == name:
            value = helper.get_attribute_value(attribute)
            entries = value if isinstance(value, list) else [value]
            return [entry.decode() if isinstance(entry, bytes) else entry for entry in entries]
    return []


def _type_name(element_type: int) -> str:
    return str(TensorProto.DataType.Name(element_type)).lower()


def _types(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    stores = node.op_type in ("Constant", "QuantizeLinear")
    for name in (*node.input, *node.output):
        allowed = STORED_TYPES if stores or name in node.input else COMPUTED_TYPES
        element_type = tensors.types.get(name, TensorProto.FLOAT)
        if element_type not in allowed:
            yield f"computes in {_type_name(element_type)}, so use float32, int32 or int64"
    if node.op_type in FLOATS_ONLY and tensors.types.get(node.input[0]) in INTEGERS:
        yield "is given integers, so convert them to float32 first"


def _ranks(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    if any(len(tensors.shapes.get(name, ())) > MAX_RANK for name in (*node.input, *node.output)):
        yield f"has a tensor of more than {MAX_RANK} dimensions"
    if node.op_type in RANKS and node.input[0] in tensors.shapes:
        lowest, highest = RANKS[node.op_type]
        rank = len(tensors.shapes[node.input[0]])
        if not lowest <= rank <= highest:
            limit = f"at least {lowest}" if rank < lowest else f"at most {highest}"
            yield f"has an input of rank {rank}, which must be {limit}"


def _attributes(node: NodeProto, _: Tensors) -> Iterator[str]:
    for name, allowed in ATTRIBUTES.get(node.op_type, {}).items():
        for value in _values(node, name):
            if value not in allowed:
                yield f"has {name} = {value}, which must be {' or '.join(map(str, allowed))}"


def _inputs_and_outputs(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    if any(
        _input(node, position) in tensors.varying for position in FIXED_INPUTS.get(node.op_type, ())
    ):
        yield "takes a size or an axis from the data, and those must be fixed"
    if node.op_type in ONE_OUTPUT and any(node.output[1:]):
        yield "has further outputs, such as indices, and only the first is supported"


def _dropout(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    if tensors.constant_input(node, 2):
        yield "is in training mode"


def _einsum(node: NodeProto, _: Tensors) -> Iterator[str]:
    if any(letter.isupper() for letter in _values(node, "equation")[0]):
        yield "has capital letters in its equation"


def _modulo(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    if (
        _values(node, "fmod") != [1]
        and tensors.types.get(node.input[0], TensorProto.INT64) not in INTEGERS
    ):
        yield "takes a remainder of floats without fmod"


def _quantisation(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    quantised = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
    zero_point = tensors.constant_input(node, 2)
    if tensors.types.get(quantised) == TensorProto.UINT8 or (
        zero_point is not None and zero_point.any()
    ):
        yield "is not symmetric int8, with a zero point of 0"


def _recurrence(node: NodeProto, _: Tensors) -> Iterator[str]:
    if _values(node, "direction") == ["bidirectional"]:
        for name in ("activations", "activation_alpha", "activation_beta"):
            values = _values(node, name)
            if values[: len(values) // 2] != values[len(values) // 2 :]:
                yield f"has other {name} backwards than forwards"


def _relu(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    if tensors.types.get(node.input[0]) == TensorProto.INT32:
        yield "is given int32, so convert it to float32 first"


def _resize(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    (mode,) = _values(node, "mode") or ["nearest"]
    if mode in RESIZED_AXES:
        count = RESIZED_AXES[mode]
        before = tensors.shapes.get(node.input[0], [])[:-count]
        after = tensors.shapes.get(node.output[0], [])[:-count]
        if any(old and new and old != new for old, new in zip(before, after, strict=False)):
            yield f"is {mode}, and so can resize only the last {count} axes"


def _slice(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    starts = tensors.constant_input(node, 1)
    if (
        not _input(node, 3)
        and starts is not None
        and len(starts) < len(tensors.shapes.get(node.input[0], ()))
    ):
        yield "cuts only some axes, and does not name them"


def _top_k(node: NodeProto, tensors: Tensors) -> Iterator[str]:
    count = tensors.constant_input(node, 1)
    if count is not None and count.item() > MAX_TOP_K:
        yield (
            f"takes {count.item():,} values, as a sort of that many does, and the limit is "
            f"{MAX_TOP_K:,}"
        )


def _transposed_convolution(node: NodeProto, _: Tensors) -> Iterator[str]:
    if np.prod(_values(node, "strides")) > 1 and np.prod(_values(node, "dilations")) > 1:
        yield "has both a stride and a dilation"


OWN_CHECKS: dict[str, Check] = {
    "ConvTranspose": _transposed_convolution,
    "DequantizeLinear": _quantisation,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "GRU": _recurrence,
    "LSTM": _recurrence,
    "Mod": _modulo,
    "QuantizeLinear": _quantisation,
    "Relu": _relu,
    "Resize": _resize,
    "RNN": _recurrence,
    "Slice": _slice,
    "TopK": _top_k,
}
