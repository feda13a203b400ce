import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, numpy_helper

from limphome.calibration import audit
from limphome.export import export, export_model
from limphome.export.graphs import precision
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.reference.checkpoint import load_checkpoint
from limphome.runtime import CheckError, load_bundle
from limphome.runtime.inference.backends.onnx_runtime import open_session
from limphome.tools.demo.simulated import simulate


@pytest.fixture(autouse=True)
def _no_engines(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)


def test_fp16_lowers_the_layers_and_keeps_inputs_and_logits(fp16_bundle):
    graph = onnx.load(fp16_bundle / "graphs/subset-111.onnx").graph
    types = {each.name: each.data_type for each in graph.initializer}
    lowered = [
        types[node.input[1]] == TensorProto.FLOAT16
        for node in graph.node
        if node.op_type in ("Conv", "Gemm")
    ]
    assert sum(lowered) == 4  # each sensor's second convolution, and the head's first layer
    assert all(
        types.get(node.input[1]) != TensorProto.FLOAT16
        for node in graph.node
        if node.op_type == "MatMul"
    )
    assert (lowered[0], lowered[-1]) == (False, False)
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {
        TensorProto.FLOAT
    }


@pytest.mark.long
def test_int8_is_symmetric_and_its_confidence_is_fitted_to_the_graphs_that_ship(
    checkpoint, material, tmp_path, caplog
):
    caplog.set_level("INFO")
    drives = simulate(tmp_path, drives=5, held_out=1, seconds=40, seed=1).training
    model = load_checkpoint(checkpoint).model
    exact, bundle = (
        export_model(
            model,
            material.rig,
            drives,
            tmp_path / each,
            training_groups=[],
            layout="masked",
            precision=each,
        )
        for each in ("fp32", "int8")
    )
    assert "points lost" in caplog.text
    graph = onnx.load(bundle.folder / "graphs/masked.onnx").graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(zeros) == 2 * 3  # input and weights of each sensor's second convolution
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    fits = bundle.calibration.subsets, exact.calibration.subsets
    for fit, before, scored in zip(
        *fits, audit(bundle, drives, sweep_windows=0).subsets, strict=True
    ):
        assert fit.accuracy == scored.accuracy
        if fit.sensors == ["odometry"]:
            # at chance in half a second of these drives, so rounding cannot move it
            assert fit.knows_nothing
        else:
            assert (fit.temperature, fit.threshold) != (before.temperature, before.threshold)


def test_a_precision_that_costs_accuracy_is_refused(bare_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "MIN_INT8_GEMM", 0)
    monkeypatch.setattr(precision, "_best_step", lambda sizes: np.float32(sizes.max()))
    with pytest.raises(CheckError, match=r"int8 costs more than 1 point of accuracy with \w+"):
        export(bare_checkpoint, tmp_path / "out", layout="masked", precision="int8")
    assert list(tmp_path.iterdir()) == []


def test_a_bundle_in_fp16_replays_through_its_own_paths(fp16_bundle, bundle, material):
    assert load_bundle(fp16_bundle).manifest.precision == "fp16"
    for low, exact in zip(
        *(
            audit(each, material.held_out[:1], sweep_windows=0).subsets
            for each in (fp16_bundle, bundle)
        ),
        strict=True,
    ):
        difference = abs(low.confidence - exact.confidence)
        assert difference < 1e-3
        # which answers with the classes' shares
        assert difference > 0 or low.sensors == ["odometry"]


def model_of(body, *, opset=18, shape="1,2"):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g (float[{shape}] x) => (float[1,2] logits) {body}")


@pytest.mark.parametrize(
    ("weight", "value", "lowered"),
    [(2, 3, True), (1e5, 1e-3, False), (2, 1e5, False), (300, 300, False)],
)
def test_a_layer_that_would_overflow_stays_in_fp32(weight, value, lowered):
    constants = f"<float[2,2] same = {{1, 0, 0, 1}}, float[2,2] w = {{{weight:f}, 0, 0, 1}}>"
    model = model_of(
        constants
        + "{ a = MatMul(x, same)  b = MatMul(a, w)  c = MatMul(b, same)  logits = Relu(c) }"
    )
    feed = {"x": np.array([[value, 1]], np.float32)}
    result = precision.lower(model, "fp16", [feed])
    assert precision.count_lowered(result) == lowered
    np.testing.assert_allclose(
        open_session(result.SerializeToString(), 1).run(None, feed)[0], [[weight * value, 1]], 1e-3
    )


@pytest.mark.parametrize(
    ("layer", "transposed"), [("Gemm<transB=1>", True), ("Gemm", False), ("MatMul", False)]
)
def test_int8_gives_each_output_of_a_large_linear_layer_its_own_step(layer, transposed):
    rng, sizes = np.random.default_rng(0), np.geomspace(1e-3, 1e3, 256)
    middle = rng.normal(size=(300, 256)) * sizes
    weights = {
        "u": rng.normal(size=(2, 300)),
        "w": middle.T if transposed else middle,
        "v": np.eye(256, 2) / sizes[0],
    }
    model = model_of(f"{{ a = MatMul(x, u)  b = {layer}(a, w)  logits = MatMul(b, v) }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(weight.astype("f4"), name) for name, weight in weights.items()
    )
    feeds = [{"x": x} for x in rng.normal(size=(50, 1, 2)).astype("f4")]
    session = open_session(precision.lower(model, "int8", feeds).SerializeToString(), 1)
    found = np.array([session.run(None, feed)[0] for feed in feeds])
    expected = np.array([feed["x"] @ weights["u"] @ middle @ weights["v"] for feed in feeds])
    assert 1e-4 < (found - expected).std() / expected.std() < 0.05


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (model_of("{ logits = Relu(x) }", opset=23), "opset 23"),
        (model_of("{ logits = Det(x) }"), "the operator Det"),
        (model_of("{ logits = mine.Relu(x) }"), "the operator Relu"),
        (model_of("{ logits = Relu(x) }", shape="N,2"), "the shape of x is not static"),
        (model_of("{ logits = If(x) }"), "control flow"),
        (model_of("<double[1] c = {1}> { logits = Add(x, c) }"), "float64"),
        (
            model_of("<float[1] c = {-inf}> { logits = Add(x, c) }"),
            "float32 constant that is infinite",
        ),
        (
            model_of("<float16[1] c = {31744}> { logits = Add(x, c) }"),
            "float16 constant that is infinite",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_tensorrt_may_not_build_is_refused(model, problem):
    with pytest.raises(CheckError, match=problem):
        check_graph(model)
