"""Masks come out finite, and give what they gave with their infinities."""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from limphome.export import export_model
from limphome.export.graphs.masks import restore_attention_masks
from limphome.export.graphs.tensorrt_checks import check_graph
from limphome.export.graphs.tidying import quiet, tidied
from limphome.runtime import CheckError
from limphome.runtime.inference.backends.onnx_runtime import open_session
from support.planted import write_drives, write_rig

SUBSETS = [np.float32([flags]) for flags in itertools.product((0, 1), repeat=3) if any(flags)]
LOWEST = np.finfo(np.float32).min

CONSTANTS = f"""
    float half = {{0.5}}, float zero = {{0}}, float minus_one = {{-1}}, float tiny = {{1e-30}},
    float low = {{-inf}}, float high = {{inf}}, float lowest = {{{LOWEST}}},
    float[3,3] causal = {{0, -inf, -inf, 0, 0, -inf, 0, 0, 0}},
    float[3,3] finite_causal = {{0, {LOWEST}, {LOWEST}, 0, 0, {LOWEST}, 0, 0, 0}},
    int64[1] last = {{-1}}
"""

# Each is given scores `x`, their copy `masked` with -inf for absent keys, and `bias` of 0 and -inf.
MADE_FINITE = [
    "y = Softmax(masked)",
    "a = Add(x, bias)  b = Div(a, half)  y = Softmax(b)",
    "a = Transpose<perm=[0,2,1]>(masked)  y = Softmax<axis=1>(a)",
    "a = Add(bias, bias)  b = Add(x, a)  y = Softmax(b)",
    "a = Add(masked, causal)  b = Softmax(a)  c = IsNaN(b)  y = Where(c, half, b)",
    "a = Add(masked, finite_causal)  y = Softmax(a)",
    "a = Where(here, x, lowest)  b = Add(a, finite_causal)  y = Softmax(b)",
    "a = ReduceMax(masked, last)  b = Sub(masked, a)  y = Exp(b)",
    "a = Add(masked, causal)  y = ReduceMax(a, last)",
    "a = Add(masked, causal)  b = ReduceMax(a, last)  c = Equal(b, low)  y = Where(c, zero, b)",
    "a = IsInf(masked)  y = Cast<to=1>(a)",
    "a = Where(here, x, high)  y = ReduceMin(a, last)",
    "y = Max(masked, lowest)",
    "y = Sigmoid(masked)",
    "y = Clip(x, zero, high)",
]
REFUSED = [
    "y = Identity(masked)",
    "y = LogSoftmax(masked)",
    "y = ReduceMin(masked, last)",
    "a = Mul(masked, x)  y = Softmax(a)",
    "a = Mul(masked, tiny)  y = Softmax(a)",
    "a = Mul(masked, minus_one)  y = Softmax(a)",
    "a = Sub(x, bias)  y = Softmax(a)",
    "a = Cast<to=10>(masked)  b = Softmax(a)  y = Cast<to=1>(b)",
    "a = Add(masked, finite_causal)  y = ReduceMax(a, last)",
    "a = Mul(present, lowest)  b = Add(a, masked)  y = Softmax(b)",
]


def model_of(body):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[1,3,3] x, float[1,3] present) => (y) <{CONSTANTS}> {{
            here = Greater(present, half)
            masked = Where(here, x, low)
            bias = Where(here, zero, low)
            {body}
        }}"""
    )
    return onnx.shape_inference.infer_shapes(model)


def runner(model):
    session = open_session(model.SerializeToString(), 1)
    names = [value.name for value in session.get_inputs()]
    return lambda **feeds: session.run(None, {name: feeds[name] for name in names})


def is_finite(model):
    return all(np.isfinite(numpy_helper.to_array(each)).all() for each in model.graph.initializer)


@pytest.mark.parametrize("body", MADE_FINITE, ids=range(len(MADE_FINITE)))
def test_a_mask_gives_the_same_result_however_large_the_scores(body):
    original = model_of(body)
    model = tidied(tidied(original))
    check_graph(model)
    before = runner(original)
    after = runner(model)
    for present, scale in itertools.product(SUBSETS, (1, 1e9)):
        x = np.float32(scale * np.random.default_rng(0).normal(size=(1, 3, 3)))
        (expected,) = before(x=x, present=present)
        (found,) = after(x=x, present=present)
        np.testing.assert_allclose(found, expected, rtol=1e-6)  # so a zero stays exactly zero


@pytest.mark.parametrize("body", REFUSED, ids=range(len(REFUSED)))
def test_an_infinity_that_no_finite_number_can_stand_for_is_refused(body):
    with pytest.raises(CheckError, match=r"Where node \w+ has a float32 constant that is infinite"):
        check_graph(tidied(model_of(body)))


def test_a_query_with_every_key_masked_attends_to_none():
    run = runner(tidied(model_of("a = Add(masked, causal)  y = Softmax(a)")))
    (weights,) = run(x=np.ones((1, 3, 3), np.float32), present=np.float32([[0, 1, 1]]))
    assert weights.tolist() == [[[0, 0, 0], [0, 1, 0], [0, 0.5, 0.5]]]


def test_a_mask_made_by_filling_a_shape_is_made_finite():
    model = model_of(
        "size = Shape(x)  a = ConstantOfShape<value=float[1] {-inf}>(size)  "
        "b = Trilu(a)  c = Add(x, b)  y = Softmax(c)"
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model = tidied(model)
    assert is_finite(model)
    assert "ConstantOfShape" not in [node.op_type for node in model.graph.node]


def test_two_finite_masks_whose_sum_is_folded_into_an_infinity():
    model = model_of(
        "a = Transpose(finite_causal)  b = Add(a, finite_causal)  c = Add(b, finite_causal)  "
        "d = Add(x, c)  y = Softmax(d)"
    )
    model = tidied(model)
    check_graph(model)
    (weights,) = runner(model)(x=np.ones((1, 3, 3), np.float32), present=SUBSETS[0])
    assert np.array_equal(weights[0], np.eye(3))


class Masking(nn.Module):
    """Masks absent sensors in each of PyTorch's ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(8, 2)

    def forward(self, a, b, c, present):
        absent = present < 0.5
        tokens = self.embed(torch.cat([a, b, c], dim=1))
        tokens, _ = self.attention(tokens, tokens, tokens, key_padding_mask=absent)
        heads = self.encoder(tokens, src_key_padding_mask=absent)[:, None]
        heads = functional.scaled_dot_product_attention(heads, heads, heads, ~absent[:, None, None])
        return self.head(heads[:, 0].masked_fill(absent[..., None], -torch.inf).amax(dim=1))


def test_pytorchs_own_attention_layers_export_with_boolean_masks(compiles, tmp_path):
    drives = write_drives(tmp_path, 0, count=1, seconds=20)
    bundle = export_model(
        Masking(),
        write_rig(tmp_path),
        drives,
        tmp_path / "out",
        training_groups=[],
        subsets=[["b"]],
    )
    models = [onnx.load(bundle.folder / path.graph) for path in bundle.paths.values()]
    assert len(models) == 2
    assert all(map(is_finite, models))
    assert compiles(onnx.load(bundle.folder / "graphs/masked.onnx"))


class Pairwise(nn.Module):
    def forward(self, x, present):
        pairs = present[:, None, :, None] * present[:, None, None] > 0.5
        return functional.scaled_dot_product_attention(x, x, x, pairs)


def test_a_traced_query_with_no_keys_gets_zeros_as_in_pytorch():
    x = torch.randn(1, 1, 3, 4, generator=torch.Generator().manual_seed(0))
    with quiet():
        program = torch.onnx.export(Pairwise().eval(), (x, torch.ones(1, 3)), opset_version=18)
    model = program.model_proto
    restore_attention_masks(model.graph)
    model = tidied(model)
    check_graph(model)
    run = runner(model)
    for present in SUBSETS:
        (found,) = run(x=x.numpy(), present=present)
        np.testing.assert_allclose(found, Pairwise()(x, torch.tensor(present)), atol=1e-6)
