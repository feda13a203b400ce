"""ONNX files as people have them, converted and held against what they give unconverted."""

import itertools
import os

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.graphs.tidying import tidied
from limphome.export.onnx_files.model import OnnxModel, WantedOutput
from limphome.runtime import CheckError, InputError
from limphome.runtime.inference.backends.onnx_runtime import open_session
from limphome.runtime.inference.bundle import input_name
from limphome.runtime.rig.feeds import Sensor


def sensor_of(name, signals, rows, row_shape=()):
    names = tuple(map(str, range(signals)))
    return Sensor(name, "link", names, {}, rate_hz=10, window_rows=rows, row_shape=row_shape)


SENSORS = (sensor_of("imu", 2, 4), sensor_of("wheel", 3, 4))
CAMERA = sensor_of("camera", 48, 1, (4, 4, 3))
CLASS = WantedOutput("ground", "logits", ((4,),))
NUMBER = WantedOutput("slip", "out_slip", ((), (1,), (2,)))

INPUTS = "float[N,2,4] imu, float[N,3,4] wheel, float[N,2] present"
JOIN = "x = Concat<axis=1>(imu, wheel)"
POOL = "y = ReduceSum<keepdims=0>(x, one)"
BODY = f"{JOIN}  {POOL}"
CONSTANTS = """
    int64[1] first = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[2] inner = {1, 2},
    int64 zero = {0}, float half = {0.5},
    float[4] gains = {1, 2, 3, 4}, float[5] five = {1, 2, 3, 4, 5},
    int64[5] owners = {0, 0, 1, 1, 1}, int64[3] single = {1, 5, 4}, int64[3] rows = {-1, 4, 12}
"""


def model_of(body=BODY, inputs=INPUTS, outputs="float[N,4] y", opset=18, ir=10, after=""):
    header = f'<ir_version: {ir}, opset_import: ["" : {opset}, "mine" : 1]>'
    return onnx.parser.parse_model(
        f"{header} g ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {body} }} {after}"
    )


def opened(path, sensors=SENSORS, wanted=(CLASS,), **options):
    options = {"input_names": {}, "output_names": {}, "absent": None, **options}
    return OnnxModel(path, sensors, wanted, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def load(path):
    def load(model, *arguments, **options):
        path.write_bytes(model.SerializeToString())
        return opened(path, *arguments, **options)

    return load


def inputs_for(sensors):
    """Return a window for each non-empty subset."""
    present = np.float32(list(itertools.product((0, 1), repeat=len(sensors)))[1:])
    present = np.tile(present, (3 if len(sensors) == 1 else 1, 1))
    rng = np.random.default_rng(0)
    windows = [rng.normal(2, 3, (len(present), *sensor.shape)) for sensor in sensors]
    return list(map(np.float32, windows)), present


def for_one_tick(graph):
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return tidied(model)


def verified(model, sensors=SENSORS, batch="batch"):
    """Check the converted graph's form and results, and return the latter."""
    graph = model.graph()
    names = [*map(input_name, sensors), "present"]
    assert [value.name for value in graph.graph.input] == names
    assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 18)]
    assert not graph.functions
    check_graph(for_one_tick(graph))
    windows, present = inputs_for(sensors)
    expected = model.outputs(windows, present)
    session = open_session(graph.SerializeToString(), 1)
    assert {value.name: value.shape for value in session.get_outputs()} == {
        name: [batch, *values.shape[1:]] for name, values in expected.items()
    }
    assert {value.shape[0] for value in session.get_inputs()} == {batch}
    for part in [slice(None)] if batch == "batch" else [[index] for index in range(len(present))]:
        feeds = {name: array[part] for name, array in zip(names, [*windows, present], strict=True)}
        for name, found in zip(expected, session.run(list(expected), feeds), strict=True):
            assert found.dtype == expected[name].dtype == np.float32
            np.testing.assert_allclose(found, expected[name][part], rtol=1e-4, atol=1e-5)
    return expected


def assert_sums_the_signals(results):
    windows, _ = inputs_for(SENSORS)
    expected = np.concatenate(windows, axis=1).sum(axis=1)
    np.testing.assert_allclose(results["logits"], expected, atol=1e-5)


ATTENTION = """
    here = Greater(present, half)  keys = Gather<axis=1>(here, owners)
    size = Constant<value_ints=[1, 1, 5, 1]>()  row = Unsqueeze(keys, inner)
    mask = Expand(row, size)  q = Unsqueeze(j, one)
    heads = Attention<is_causal=%d>(q, q, q, mask)  x = Squeeze(heads, one)
"""


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (13, "a = ReduceMean<axes=[2]>(j)  x = Sub(j, a)"),
        (17, "x = LayerNormalization(j, gains)"),
        (18, "x = Mish(j)"),
        (20, 'a = Gelu(j)  x = Gelu<approximate="tanh">(a)'),
        (21, "x = GroupNormalization<num_groups=1>(j, five, five)"),
        (
            22,
            "a = Unsqueeze(j, one)  b, c = Split<axis=3, num_outputs=2>(a)  d = Sin(b)  "
            'e = GridSample<mode="linear">(a, d)  f = ReduceMax<keepdims=0>(e, last)  '
            "g = Transpose<perm=[0,2,1]>(f)  x = Mul(j, g)",
        ),
        (23, "a = Gelu(j)  x = RMSNormalization(a, gains)"),
        (23, 'x = Attention<q_num_heads=2, kv_num_heads=2>(j, j, j, "")'),
        (23, ATTENTION % 0),
        (23, ATTENTION % 1),
        (23, ATTENTION.replace("q, mask", "q, row") % 0),
        (24, "x = Swish(j)"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_any_opset_is_brought_to_ours(load, opset, nodes):
    verified(load(model_of(f"j = Concat<axis=1>(imu, wheel)  {nodes}  {POOL}", opset=opset)))


def test_masked_attention_compiles_and_hides_an_absent_sensor(load, compiles):
    pool = "y = Gather<axis=1>(x, zero)"
    model = load(model_of(f"j = Concat<axis=1>(imu, wheel)  {ATTENTION % 0}  {pool}", opset=23))
    graph = for_one_tick(model.graph())
    assert compiles(graph)
    session = open_session(graph.SerializeToString(), 1)
    feeds = {"in_imu": np.ones((1, 2, 4), np.float32), "present": np.float32([[1, 0]])}
    (logits,) = session.run(None, {**feeds, "in_wheel": np.full((1, 3, 4), 1e9, np.float32)})
    assert logits.tolist() == [[1, 1, 1, 1]]


def test_a_node_that_our_opset_cannot_express_is_named(load):
    pads = "pads = Constant<value_ints=[0, 1, 0, 0, 0, 0]>()"
    body = f'j = Concat<axis=1>(imu, wheel)  {pads}  [ring] x = Pad<mode="wrap">(j, pads)  {POOL}'
    with pytest.raises(
        CheckError, match=r"from opset 19 to 18, because of its Pad node ring.*wrap"
    ):
        load(model_of(body, opset=19)).graph()


def test_the_files_own_functions_are_inlined(load):
    function = """<domain: "mine", opset_import: ["" : 20]>
        Join (a, b) => (c) { d = Concat<axis=1>(a, b)  c = Gelu(d) }"""
    verified(load(model_of(f"x = mine.Join(imu, wheel)  {POOL}", opset=20, after=function)))


@pytest.mark.parametrize(
    ("inputs", "body", "batch"),
    [
        (INPUTS, BODY, "batch"),
        (INPUTS.replace("N", "1"), BODY, "batch"),
        ("float[N,C,T] imu, float[N,3,T] wheel, bool[N,S] present", BODY, "batch"),
        (INPUTS, f"j = Concat<axis=1>(imu, wheel)  x = Reshape(j, single)  {POOL}", 1),
        (INPUTS, f"{JOIN}  a = ReduceSum<keepdims=0>(x, one)  y = CumSum(a, zero)", 1),
        (INPUTS, f"{JOIN}  a = ReduceSum(x, one)  y = Squeeze(a)", 1),
        (
            "float[2,4] imu, float[3,4] wheel, float[2] present",
            "x = Concat<axis=0>(imu, wheel)  y = ReduceSum<keepdims=0>(x, first)",
            1,
        ),
        (
            "float[N,T,2] imu, float[N,4,3] wheel, float[N,2] present",
            "x = Concat<axis=2>(imu, wheel)  y = ReduceSum<keepdims=0>(x, last)",
            "batch",
        ),
    ],
    ids=["dynamic", "one", "symbols", "reshaped", "mixing", "squeezed", "none", "rows first"],
)
def test_the_layout_and_the_batch_are_found(load, capfd, inputs, body, batch):
    assert_sums_the_signals(verified(load(model_of(body, inputs)), batch=batch))
    assert capfd.readouterr() == ("", "")


def test_names_match_loosely_and_never_clash_with_ours(load):
    model = load(
        model_of(
            'available = Concat<axis=1>(IN_IMU, speeds)  in_wheel = Neg(available)  "guard.a" = '
            'Neg(in_wheel)  logits = Abs(present)  Ground = ReduceSum<keepdims=0>("guard.a", one)',
            "float[N,3,4] speeds, float[N,2] present, float[N,2,4] IN_IMU",
            "float[N,5,4] in_wheel, float[N,4] Ground, float[N,2] logits",
        )
    )
    assert_sums_the_signals(verified(model))
    names = [name for node in model.graph().graph.node for name in node.output]
    assert not [name for name in names if name == "available" or name.startswith("guard.")]


ANONYMOUS = model_of(
    "x = Concat<axis=1>(a, b)  y = ReduceSum<keepdims=0>(x, one)  z = Neg(y)",
    "float[N,2,4] a, float[N,3,4] b, float[N,2] mask",
    "float[N,4] z, float[N,4] y",
)
NAMED = {"a": "imu", "mask": "present"}


def test_names_can_be_given(load):
    model = load(ANONYMOUS, input_names=NAMED, output_names={"y": "ground"})
    assert_sums_the_signals(verified(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"inputs are a \[N, 2, 4\], b \[N, 3, 4\], mask \[N, 2\].*--input NAME=imu"),
        ({"input_names": {"a": "imu", "b": "wheel"}}, "--input mask=present"),
        ({"input_names": {"c": "imu"}}, "has no input c"),
        ({"input_names": {"a": "emu"}}, "Did you mean 'imu'"),
        ({"input_names": {"a": "imu", "b": "imu"}}, "another input is also given for imu"),
        ({"input_names": {**NAMED, "a": "wheel"}}, r"b \[N, 3, 4\] .* imu, .* \[batch, 2, 4\]"),
        ({"input_names": NAMED}, r"outputs are z \[N, 4\], y \[N, 4\].*--output NAME=ground"),
        (
            {"input_names": NAMED, "output_names": {"y": "slip"}, "wanted": [NUMBER]},
            r"y is \[1, 4\] .* slip must be \[batch\] or \[batch, 1\] or \[batch, 2\]",
        ),
        ({"absent": "ones"}, "no --absent 'ones'"),
    ],
    ids=range(9),
)
def test_what_does_not_match_is_not_guessed(load, options, message):
    with pytest.raises(InputError, match=message):
        load(ANONYMOUS, **options)


def test_a_model_with_no_mask_needs_zeros_for_absent_sensors(load):
    maskless = model_of(inputs="float[N,2,4] imu, float[N,3,4] wheel")
    with pytest.raises(InputError, match="--absent zeros"):
        load(maskless)
    model = load(maskless, absent="zeros")
    verified(model)
    windows = [np.ones((1, 2, 4), np.float32), np.full((1, 3, 4), np.nan, np.float32)]
    present = np.float32([[1, 0]])
    session = open_session(model.graph().SerializeToString(), 1)
    feeds = {"in_imu": windows[0], "in_wheel": windows[1], "present": present}
    assert session.run(None, feeds)[0].tolist() == [[2, 2, 2, 2]]
    assert model.outputs(windows, present)["logits"].tolist() == [[2, 2, 2, 2]]


@pytest.mark.parametrize("kind", ["uint8", "int32", "float16", "double"])
def test_an_input_of_another_type_is_cast(load, kind):
    body = "a = Reshape(image, rows)  x = Cast<to=1>(a)  y = ReduceSum<keepdims=0>(x, last)"
    verified(load(model_of(body, f"{kind}[N,4,4,3] image"), [CAMERA]), [CAMERA])


@pytest.mark.parametrize("kind", ["bool", "uint8", "int64"])
def test_a_mask_of_another_type_is_cast(load, kind):
    inputs = INPUTS.replace("float[N,2] p", f"{kind}[N,2] p")
    model = load(model_of("y = Cast<to=1>(present)", inputs, "float[N,2] y"), wanted=[NUMBER])
    assert np.array_equal(verified(model)["out_slip"], inputs_for(SENSORS)[1])


DETECTOR = """
    pixels = Cast<to=1>(image)  cells = Reshape(pixels, rows)
    anchors = Transpose<perm=[0,2,1]>(cells)  scores = ReduceMean<keepdims=0>(anchors, last)
    five_best = Constant<value_ints=[5]>()  top, places = TopK(scores, five_best)
    column = Unsqueeze(places, last)  size = Constant<value_ints=[1, 5, 4]>()
    indices = Expand(column, size)  boxes = GatherElements<axis=1>(anchors, indices)
    labels = ArgMax<axis=2, keepdims=0>(boxes)  seen = Greater(top, half)
    flags = Cast<to=2>(seen)  slip = ReduceMax<keepdims=0>(top, last)
    by_class = Unsqueeze(scores, one)  [nms] kept = NonMaxSuppression(anchors, by_class, one)
"""
DETECTIONS = """float[N,5,4] boxes, int64[N,5] labels, bool[N,5] seen, uint8[N,5] flags,
    float[N] slip, int64[K,3] kept"""


def test_a_detector_compiles_if_its_nms_is_not_wanted(load, compiles):
    shapes = {"boxes": (5, 4), "labels": (5,), "seen": (5,), "flags": (5,)}
    wanted = [WantedOutput(name, f"out_{name}", (shape,)) for name, shape in shapes.items()]
    detector = model_of(DETECTOR, "uint8[N,4,4,3] image", DETECTIONS)
    model = load(detector, [CAMERA], [*wanted, NUMBER])
    assert verified(model, [CAMERA])["out_slip"].shape == (3,)
    assert compiles(for_one_tick(model.graph()))
    with pytest.raises(CheckError, match=r"NonMaxSuppression node nms .* without NMS, or .* TopK"):
        load(detector, [CAMERA], [WantedOutput("kept", "out_kept", ((5, 3),))])


def test_a_branch_is_converted_so_that_the_check_can_name_it(load):
    branches = ", ".join(
        f"{side}_branch = {side}s () => (float[N,5,4] {side}d) {{ {side}d = {operator}(j) }}"
        for side, operator in (("then", "Neg"), ("else", "Abs"))
    )
    body = f"""j = Concat<axis=1>(imu, wheel)  a = ReduceMin<keepdims=0>(present)
        b = Greater(a, half)  [choice] x = If<{branches}>(b)  {POOL}"""
    with pytest.raises(CheckError, match="its If node choice is control flow"):
        check_graph(for_one_tick(load(model_of(body)).graph()))


def weighted():
    model = model_of(f"j = Concat<axis=1>(imu, wheel)  x = MatMul(j, w)  {POOL}", opset=13)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype=np.float32), "w"))
    return model


def test_weights_that_are_listed_as_inputs_are_not_inputs(load):
    model = weighted()
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [4, 4]))
    assert_sums_the_signals(verified(load(model)))


def save_apart(path):
    onnx.save(weighted(), path, save_as_external_data=True, location="w.bin", size_threshold=64)


def test_external_weights_are_brought_inside_from_any_folder(tmp_path):
    (tmp_path / "plain").mkdir()
    save_apart(tmp_path / "plain/model.onnx")
    folder = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    model = opened(folder / "model.onnx")
    (folder / "w.bin").unlink()
    assert_sums_the_signals(verified(model))


def with_entries(path, dims=(4, 4), **entries):
    model = onnx.load(path, load_external_data=False)
    weights = model.graph.initializer[-1]
    weights.dims[:] = dims
    del weights.external_data[:]
    for key, value in entries.items():
        weights.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def with_model(model):
    return lambda path: path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "Cannot read .*: No such file"),
        (lambda path: path.write_bytes(b""), "not an ONNX model"),
        (lambda path: path.write_text("version https://git-lfs"), "not an ONNX model"),
        (lambda path: os.truncate(path, 200), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"imu", b"im\xff")), "damaged"),
        (lambda path: os.truncate(path, 2**31), "the limit is 2 GB"),
        (lambda path: path.with_name("w.bin").unlink(), "w.bin, which is missing"),
        (lambda path: os.truncate(path.with_name("w.bin"), 10), "w.bin, which is cut short"),
        (lambda path: with_entries(path, (4, 5), location="w.bin"), "w.bin, which is cut short"),
        (lambda path: with_entries(path, location="../w.bin"), "outside its folder"),
        (lambda path: with_entries(path, location=str(path)), "outside its folder"),
        (lambda path: with_entries(path, (2**15, 2**15), location="w.bin"), "has 4.0 GB"),
        (with_model(model_of(opset=12)), "has opset 12"),
        (with_model(model_of(ir=99)), "cannot load .*onnx: Unsupported model IR version: 99"),
        (with_model(model_of(opset=99)), "cannot load .*pset 99"),
        (with_model(model_of("y = Neg(nothing)")), "cannot load .*nothing"),
        (with_model(model_of(outputs="string[N,4] y")), "y is not a tensor of"),
        (with_model(model_of(inputs=INPUTS.replace("N", "8"))), r"imu \[8, 2, 4\] .* dynamic or 1"),
    ],
    ids=range(18),
)
def test_a_bad_file_is_refused_with_the_reason(path, damage, message):
    save_apart(path)
    damage(path)
    with pytest.raises(InputError, match=message):
        opened(path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[own] y = mine.Fuse(imu, wheel)", "its Fuse node own is from the custom domain mine"),
        ("a = Cast<to=7>(present)  [pick] y = NonZero(a)", "its NonZero node pick .* the data"),
        ("[fold] y = Reshape(imu, single)", r"fails on imu \[1, 2, 4\].* Reshape node.*fold"),
    ],
    ids=range(3),
)
def test_a_model_that_cannot_be_used_is_refused_by_its_node(load, body, message):
    with pytest.raises(CheckError, match=message):
        load(model_of(body))
