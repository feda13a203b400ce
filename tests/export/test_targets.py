"""Exporting numbers and tensors: their forms, their precisions, and ONNX files from the command."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

from limphome.export import export_model, export_onnx
from limphome.export.graphs import lowering
from limphome.runtime import CheckError, InputError, replay
from support.commands import limphome, refusal, without
from support.detector import write_detector, write_drive
from support.pages import examples
from support.tank import MEAN_LEVEL, Tank, write_rig


class Changed(Tank):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, a, b, c, present):
        return self.change(super().forward(a, b, c, present), b)


def export(tank, model, out, rig=None, **options):
    drives = tank.calibration[:2]
    return export_model(model, rig or tank.rig, drives, out, training_groups=[], **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda own, _: own["level"],
            "a dict with a tensor for level, side, box. It returns Tensor",
        ),
        (lambda own, _: {"level": own["level"]}, r"It returns \['level'\]"),
        (lambda own, _: own | {"level": own["box"][:, 0]}, r"for level of shape \[4\] or \[4, 1\]"),
        (lambda own, _: own | {"box": own["box"].double()}, "It returns float64"),
        (lambda own, b: own | {"box": own["box"] + b[:, :, :3]}, "input of b still moves box"),
    ],
)
def test_a_module_that_breaks_the_contract_for_one_target_is_refused(
    tank, tmp_path, change, message
):
    with pytest.raises(CheckError, match=message):
        export(tank, Changed(change), tmp_path / "out")


def test_a_lone_number_may_be_a_bare_vector(tank, tmp_path):
    rig = write_rig(tmp_path / "rig.toml", side=None, box=None)
    bundle = export(
        tank, Changed(lambda own, _: own["level"][:, 0]), tmp_path / "out", rig, layout="masked"
    )
    found, expected = (list(replay(own, tank.drives[0]))[1:] for own in (bundle, tank.bundle))
    values = [[tick.targets["level"].value for tick in ticks] for ticks in (found, expected)]
    np.testing.assert_allclose(*values, rtol=1e-6)
    widths = [tick.targets["level"].half_width for tick in found]
    assert max(widths) == pytest.approx(min(widths))


def test_calibration_drives_without_a_targets_truth_are_refused(tank, tmp_path, copy):
    drive = copy(tank.calibration[0])
    (drive / "truth.csv").unlink()
    with pytest.raises(InputError, match="hold no truth of level"):
        export_model(Tank(), tank.rig, [drive], tmp_path / "out", training_groups=[])


class Layered(Tank):
    """Passes the level through three layers that leave it as it is, so that one can be lowered."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        turn = nn.init.orthogonal_(torch.empty(256, 256))
        spread = torch.randn(256) / 16
        self.first, self.inner = nn.Parameter(spread[None]), nn.Parameter(turn)
        self.last = nn.Parameter((spread @ turn / spread.square().sum())[:, None].repeat(1, 2))

    def forward(self, a, b, c, present):
        own = super().forward(a, b, c, present)
        hidden = (
            (own["level"][:, :1] - MEAN_LEVEL).repeat(1, 2) @ self.first.repeat(2, 1) / 2
        ).clamp(-9, 9)
        level = (hidden @ self.inner).clamp(-9, 9) @ self.last
        return own | {"level": level[:, 0] + MEAN_LEVEL, "box": own["box"] * level[:, :, None]}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_is_judged_for_each_kind(tank, tmp_path, caplog, precision):
    caplog.set_level(logging.INFO)
    bundle = export(tank, Layered(), tmp_path / "out", layout="masked", precision=precision)
    for text in ("RMSE of level on", "Accuracy of side on", f"{precision} moves box by"):
        assert text in caplog.text
    found, expected = (list(replay(own, tank.drives[0]))[1:200] for own in (bundle, tank.bundle))
    values = [[tick.targets["level"].value for tick in ticks] for ticks in (found, expected)]
    assert 1e-5 < np.abs(np.subtract(*values)).max() < 0.05


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_LOSS", -1e-3, "costs more than .* in the RMSE of level with a"),
        ("TOLERANCES", {"fp16": 1e-7}, "fp16 moves box by .* and 1e-07 is allowed"),
    ],
)
def test_a_precision_that_costs_too_much_is_refused(
    tank, tmp_path, monkeypatch, limit, value, message
):
    monkeypatch.setattr(lowering, limit, value)
    with pytest.raises(CheckError, match=message):
        export(tank, Layered(), tmp_path / "out", layout="masked", precision="fp16")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def detector(tmp_path):
    (tmp_path / "rig.toml").write_text(examples("docs/onnx.md", "toml")[0])
    write_detector(tmp_path / "model.onnx")
    write_drive(tmp_path / "drive")
    return tmp_path / "model.onnx", tmp_path / "rig.toml", tmp_path / "drive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "An ONNX file needs --rig"),
        (["--input=images"], "--input takes a name, = and a value"),
        (["--absent=zeros"], "--input"),
        (["--input=images=camera"], "--absent zeros"),
        (
            [
                "--input=images=camera",
                "--absent=zeros",
                "--output=output0=boxes",
                "--trained-on=drive",
            ],
            "trained on drive",
        ),
    ],
)
def test_the_command_says_what_an_onnx_file_lacks(detector, tmp_path, options, message):
    model, rig, drive = detector
    given = ["--rig", rig, "--calibrate-on", drive, *options] if options else []
    assert message in refusal("export", model, *given, "--out", tmp_path / "out")


def test_the_command_names_the_extra_that_an_onnx_file_needs(detector, tmp_path):
    model, rig, drive = detector
    arguments = "export", model, "--rig", rig, "--calibrate-on", drive, "--out", tmp_path / "out"
    assert "[onnx] extra" in limphome(*arguments, status=2, command=without("onnx")).stderr


def test_an_onnx_file_with_a_mask_gives_the_bundle_that_its_module_gives(tank, tmp_path):
    inputs = (*(torch.ones(1, signals, 4) for signals in (2, 1, 1)), torch.ones(1, 3))
    names = {"input_names": ["a", "B", "x", "present"], "output_names": ["level", "y", "box"]}
    torch.onnx.export(Tank().eval(), inputs, tmp_path / "tank.onnx", verbose=False, **names)
    bundle = export_onnx(tmp_path / "tank.onnx", tank.rig, tank.calibration, tmp_path / "out")
    faults = ["a:drop@10-20", "c:drop@15-30"]
    found, expected = (replay(own, tank.drives[0], faults=faults) for own in (bundle, tank.bundle))
    for ours, theirs in list(zip(found, expected, strict=True))[1:]:
        assert ours.targets["level"].low == pytest.approx(theirs.targets["level"].low, abs=1e-4)
        assert ours.targets["side"].probs == pytest.approx(theirs.targets["side"].probs, abs=1e-4)
        np.testing.assert_array_equal(ours.targets["box"].value, theirs.targets["box"].value)
