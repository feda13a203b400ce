"""FP16 and INT8, written into the graph as types and Q/DQ nodes, as TensorRT 11 requires.

Only layers with weights are lowered, and not the last, nor any that sees a sensor's own values or
feeds a logarithm. So those values, spectra, normalisation and the outputs stay in FP32: that is
where digits are lost and sums overflow.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from limphome.runtime.common.types import Floats
from limphome.runtime.inference.backends.onnx_runtime import open_session
from limphome.runtime.inference.bundle import PRESENT_INPUT, Precision

WEIGHTED = ("Conv", "Gemm", "MatMul")
# Cannot overflow, so they stay in the type that they are given.
KEEP_FP16 = ("Relu", "LeakyRelu", "MaxPool")

FP16_LIMIT = float(np.finfo(np.float16).max) / 4  # with room for windows wilder than those seen
INT8_STEPS = 127
MIN_INT8_CHANNELS = 16  # a layer with fewer inputs is too cheap to gain from it
# A smaller product with one vector is too cheap too, and no pooling averages out its rounding.
MIN_INT8_GEMM = 2**16
SAMPLED_VALUES = 4096  # of each tensor, for each window


def lower(
    model: ModelProto, precision: Precision, feeds: Iterable[Mapping[str, Floats]]
) -> ModelProto:
    """Return a tick's graph in this precision.

    `feeds` are real inputs, from every subset that it serves.
    """
    rewrite = _Rewrite(model)
    layers = _inner_layers(model.graph, rewrite.constants)
    watched = {name for node in layers.values() for name in (node.input[0], node.output[0])}
    seen = _observe(model, watched, feeds)

    def suits_fp16(node: NodeProto) -> bool:
        if node.output[0] not in layers:
            return node.op_type in KEEP_FP16 and node.input[0] in rewrite.halves
        weights = [rewrite.constants[name] for name in node.input[1:]]
        values = [seen[node.input[0]], seen[node.output[0]], *weights]
        return all(np.abs(array).max() < FP16_LIMIT for array in values)

    for node in model.graph.node:
        if precision == "int8" and node.output[0] in layers:
            rewrite.in_int8(node, seen[node.input[0]])
        elif suits_fp16(node):
            rewrite.in_fp16(node)
        else:
            rewrite.keep(node)
    return rewrite.finish()


def _inner_layers(graph: GraphProto, constants: Mapping[str, Floats]) -> dict[str, NodeProto]:
    """Return, by output, the layers that are neither first after a sensor nor last."""
    nodes = graph.node
    layers = {
        node.output[0]: node
        for node in nodes
        if node.op_type in WEIGHTED and _has_weights(node, constants)
    }
    raw = {value.name for value in graph.input} - {PRESENT_INPUT}
    for node in nodes:
        if node.output[0] not in layers and raw.intersection(node.input):
            raw.update(node.output)
    before_one: set[str] = set()
    before_log: set[str] = set()
    for node in reversed(nodes):
        if node.output[0] in layers or before_one.intersection(node.output):
            before_one.update(node.input)
        if node.op_type == "Log" or (
            node.output[0] not in layers and before_log.intersection(node.output)
        ):
            before_log.update(node.input)
    inner = before_one - before_log
    return {
        name: node for name, node in layers.items() if node.input[0] not in raw and name in inner
    }


def count_lowered(model: ModelProto) -> int:
    """Return how many layers have their weights in FP16 or INT8."""
    return sum(
        node.op_type in WEIGHTED and node.input[1].endswith((".fp16", ".back"))
        for node in model.graph.node
    )


def _has_weights(node: NodeProto, constants: Mapping[str, Floats]) -> bool:
    return all(name in constants for name in node.input[1:]) and constants[node.input[1]].ndim > 1


def _observe(
    model: ModelProto, names: set[str], feeds: Iterable[Mapping[str, Floats]]
) -> dict[str, Floats]:
    """Return a sample of each tensor's magnitudes, with the largest always in it."""
    probe = ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    session = open_session(probe.SerializeToString(), threads=1)
    rng = np.random.default_rng(0)
    inputs = [value.name for value in model.graph.input]
    outputs = [value.name for value in probe.graph.output]
    samples: dict[str, list[Floats]] = {name: [] for name in outputs}
    for feed in feeds:
        results = session.run(outputs, {name: feed[name] for name in inputs})
        for name, values in zip(outputs, results, strict=True):
            sizes = np.abs(values).ravel()
            if len(sizes) > SAMPLED_VALUES:
                sizes = np.append(rng.choice(sizes, SAMPLED_VALUES), sizes.max())
            samples[name].append(sizes)
    return {name: np.concatenate(parts) for name, parts in samples.items()}


def _best_step(sizes: Floats) -> np.float32:
    """Return the step with the least squared error: a finer one rounds less, and clips more."""
    largest = max(float(sizes.max()), 1e-12)
    steps = (np.geomspace(1, 1 / 16, 17) * largest / INT8_STEPS).astype(np.float32)
    errors = [
        np.square(np.rint(sizes / step).clip(0, INT8_STEPS) * step - sizes).sum() for step in steps
    ]
    return np.float32(steps[np.argmin(errors)])


class _Rewrite:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self.halves: set[str] = set()  # the tensors that have an FP16 twin
        self._quantised: set[str] = set()
        self._nodes: list[NodeProto] = []

    def keep(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def _with(self, node: NodeProto, inputs: list[str], output: str) -> None:
        changed = helper.make_node(node.op_type, inputs, [output], node.name)
        changed.attribute.extend(node.attribute)
        self._nodes.append(changed)

    def _half(self, name: str) -> str:
        if name in self.constants:
            self.constants[f"{name}.fp16"] = self.constants[name].astype(np.float16)
        elif name not in self.halves:
            self._nodes.append(
                helper.make_node("Cast", [name], [f"{name}.fp16"], to=TensorProto.FLOAT16)
            )
            self.halves.add(name)
        return f"{name}.fp16"

    def in_fp16(self, node: NodeProto) -> None:
        output = node.output[0]
        self._with(node, list(map(self._half, node.input)), f"{output}.fp16")
        self._nodes.append(
            helper.make_node("Cast", [f"{output}.fp16"], [output], to=TensorProto.FLOAT)
        )
        self.halves.add(output)

    def _quantise(self, name: str, step: Floats, axis: int = 0) -> str:
        key = f"{name}.int8-{axis}"
        if key not in self._quantised:
            self._quantised.add(key)
            self.constants[f"{key}.step"] = step
            self.constants[f"{key}.zero"] = np.zeros(step.shape, np.int8)
            scaling = [f"{key}.step", f"{key}.zero"]
            self._nodes.append(
                helper.make_node("QuantizeLinear", [name, *scaling], [key], axis=axis)
            )
            self._nodes.append(
                helper.make_node("DequantizeLinear", [key, *scaling], [f"{key}.back"], axis=axis)
            )
        return f"{key}.back"

    def in_int8(self, node: NodeProto, input_sizes: Floats) -> None:
        """Quantise symmetrically, as TensorRT requires.

        The input has one step, and so have the weights of each output channel.
        """
        weights = self.constants[node.input[1]]
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        outputs_first = node.op_type == "Conv" or transposed
        out_axis = 0 if outputs_first else weights.ndim - 1
        in_axis = 1 if outputs_first else weights.ndim - 2
        small_product = node.op_type == "Gemm" and weights.size < MIN_INT8_GEMM
        if weights.shape[in_axis] < MIN_INT8_CHANNELS or small_product:
            self.keep(node)
            return
        by_channel = np.moveaxis(weights, out_axis, 0).reshape(weights.shape[out_axis], -1)
        weight_steps = np.abs(by_channel).max(axis=1).clip(1e-12) / INT8_STEPS
        inputs = [
            self._quantise(node.input[0], np.array(_best_step(input_sizes))),
            self._quantise(node.input[1], weight_steps.astype(np.float32), out_axis),
        ]
        self._with(node, [*inputs, *node.input[2:]], node.output[0])

    def finish(self) -> ModelProto:
        needed = {value.name for value in self._model.graph.output}
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        old = self._model.graph
        constants = [
            numpy_helper.from_array(values, name)
            for name, values in self.constants.items()
            if name in needed
        ]
        graph = helper.make_graph(nodes[::-1], old.name, old.input, old.output, constants)
        return helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )
