"""The contract that every back end meets.

TensorRT runs over the test double, and on a GPU if there is one.
"""

import numpy as np
import pytest

from limphome.export.graphs.contract import outputs_of
from limphome.export.reference.checkpoint import load_checkpoint
from limphome.export.torch_models.model import TorchModel
from limphome.runtime import CheckError, load_bundle
from limphome.runtime.core.windows import Windows
from limphome.runtime.inference.backends.base import TOLERANCES, hide_absent, output_error, stacked
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.backends.tensorrt.engines import Engines

SUBSETS = range(1, 8)


@pytest.fixture(params=["bundle", "masked_bundle", "mixed_bundle"])
def any_bundle(request, copy):
    return load_bundle(copy(request.getfixturevalue(request.param)))


DOUBLES = {
    "double 10.3": {"graphs": False},
    "double 11.4 with graphs": {"version": "11.4.0"},
    "double, mapped": {},
}


@pytest.fixture(params=["onnxruntime", *DOUBLES, pytest.param("tensorrt", marks=pytest.mark.gpu)])
def name(request, use_double, monkeypatch):
    if request.param not in DOUBLES:
        return request.param
    use_double(**DOUBLES[request.param])
    monkeypatch.setattr(Engines, "prefers_mapped", "mapped" in request.param)
    return "tensorrt"


@pytest.fixture
def backend(any_bundle, name):
    with open_backend(any_bundle, name) as opened:
        yield opened


def errors_against_pytorch(backend, checkpoint, windows):
    model = TorchModel(load_checkpoint(checkpoint).model, backend.bundle.rig)
    for subset in SUBSETS:
        cases = zip(*hide_absent(windows, subset), strict=True)
        found = stacked([backend.infer(subset, case) for case in cases])
        yield output_error(backend.bundle, found, outputs_of(model, windows, subset))


def test_every_subset_gives_what_pytorch_does_whatever_the_absent_buffers_hold(
    backend, checkpoint, windows
):
    assert max(errors_against_pytorch(backend, checkpoint, windows)) < 1e-4


def test_a_switch_leaves_nothing_behind(backend, windows):
    first, other = [window[0] for window in windows], [window[1] * np.nan for window in windows]
    expected = {subset: backend.infer(subset, first)["logits"].tolist() for subset in SUBSETS}
    for before in SUBSETS:
        for subset in SUBSETS:
            backend.infer(before, other)
            assert backend.infer(subset, first)["logits"].tolist() == expected[subset]


def test_many_ticks_at_once_give_what_each_does(backend, windows):
    ticks = np.arange(700) % len(windows[0])
    arguments = (
        np.random.default_rng(0).integers(8, size=(2, 700)),
        [Windows.of(window[ticks]) for window in windows],
    )
    np.testing.assert_allclose(
        backend.infer_many(*arguments)["logits"],
        backend.infer_each(*arguments)["logits"],
        atol=1e-5,
    )


def test_wrong_outputs_are_caught_before_the_first_tick(any_bundle, name):
    any_bundle.known.outputs["logits"][-1, 0, 0] += 0.1
    with pytest.raises(
        CheckError, match="the path for odometry does not give the model's known outputs"
    ):
        open_backend(any_bundle, name)


def test_the_back_end_in_use_is_stated(any_bundle, name, caplog):
    caplog.set_level("INFO")
    with open_backend(any_bundle, name) as backend:
        assert backend.name == name
    assert f"Back end: {backend.description}" in caplog.text


def test_fp16_stays_within_its_tolerance_of_pytorch(fp16_bundle, copy, name, checkpoint, windows):
    with open_backend(load_bundle(copy(fp16_bundle)), name) as backend:
        for error in errors_against_pytorch(backend, checkpoint, windows):
            assert 0 < error < TOLERANCES["fp16"]
