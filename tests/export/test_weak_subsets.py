"""Models whose logits are of any size, and whose subsets may know nothing."""

import dataclasses
import sys

import numpy as np
import pytest
import torch

from limphome.calibration import audit
from limphome.export import Recipe, export, export_model, from_torch, train
from limphome.export.reference import checkpoint
from limphome.runtime import CheckError, load_dataset, replay
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.kinds.classes import SubsetFit
from support.planted import Bayes, write_drives, write_rig

UP_SHARE = 0.75


@pytest.fixture(autouse=True)
def _no_engines(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A rig and drives in which `c` reads only noise, and three windows of four are "up"."""

    def blind_c(values, sign, noise, _):
        values[:, 2] = noise[:, 2]

    folder = tmp_path_factory.mktemp("uneven")
    drives = write_drives(folder, 0, count=6, change=blind_c)
    for drive in drives:
        header, *spans = (drive / "labels.csv").read_text().splitlines()
        kept = [span for place, span in enumerate(spans) if ",up," in span or place % 6 == 0]
        (drive / "labels.csv").write_text("\n".join([header, *kept, ""]))
    return write_rig(folder), drives


class NeverDropped(torch.nn.Module):
    """Reads the class from `a`.

    Without `b` one logit is far off, and without `a` both are noise.
    """

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
        for layer in self.layers:
            layer.weight.data = torch.tensor([[1.0, 0.1], [0.1, 1.0]])

    def forward(self, a, b, c, present):
        vote = a.sum(dim=(1, 2)) * present[:, 0] + 1e3 * c.sum(dim=(1, 2)) * present[:, 2] * (
            1 - present[:, 0]
        )
        offset = 1e4 * (1 - present[:, 1:2]) * torch.tensor([1.0, 0.0])
        return self.scale * (self.layers(torch.stack([-vote, vote], dim=1)) + offset)


@pytest.mark.parametrize(("scale", "precision"), [(1e-6, "fp32"), (1e9, "fp16")])
def test_a_model_that_never_saw_dropout_is_honest_in_every_subset(
    uneven, tmp_path, caplog, scale, precision
):
    rig, drives = uneven
    options = {"training_groups": [], "layout": "masked", "precision": precision}
    bundle = export_model(NeverDropped(scale), rig, drives[:4], tmp_path / "out", **options)
    assert "know nothing, and will answer with the classes' shares: b+c, b, c." in caplog.text
    assert bundle.manifest.version == 3
    for subset in audit(bundle, drives[4:], sweep_windows=0).subsets:
        expected = 0.82 if "a" in subset.sensors else UP_SHARE
        assert subset.accuracy == pytest.approx(expected, abs=0.04)
        assert subset.expected_accuracy == pytest.approx(subset.accuracy, abs=0.04)
        assert subset.confidence == pytest.approx(subset.accuracy, abs=0.04)
        assert subset.coverage > 0.86
    last = list(replay(bundle, drives[5], faults=["a:drop"]))[-1]
    assert (last.label, last.label_set) == ("up", ["up", "down"])
    assert last.confidence == pytest.approx(UP_SHARE, abs=0.01)


def test_a_model_that_ignores_presence_is_refused_however_small_its_logits(uneven, tmp_path):
    class Ignoring(Bayes):
        def forward(self, a, b, c, present):
            return 1e-7 * super().forward(a, b, c, torch.ones_like(present))

    with pytest.raises(CheckError, match="ignores `present`"):
        export_model(Ignoring(), uneven[0], uneven[1][:2], tmp_path / "out", training_groups=[])


def test_training_says_which_sensor_knows_nothing_and_its_baseline_gives_the_shares(
    uneven, tmp_path, caplog
):
    rig, drives = uneven
    train(
        rig,
        drives[:3],
        tmp_path / "checkpoint",
        recipe=Recipe(without=["shapes", "votes", "distillation"]),
    )
    assert "will answer with the classes' shares: c." in caplog.text
    windows = load_dataset(rig, drives[5:]).inputs(np.arange(50))
    logits = checkpoint.load_checkpoint(tmp_path / "checkpoint").baselines(
        *map(torch.tensor, windows)
    )
    np.testing.assert_allclose(logits[:, 2].softmax(dim=1)[:, 1].detach(), UP_SHARE, atol=0.01)


def test_an_old_checkpoint_keeps_its_fits_and_export_says_which_are_wrong(
    bare_checkpoint, tmp_path, monkeypatch, caplog
):
    old = checkpoint.load_checkpoint(bare_checkpoint)
    old.held_out.outputs["logits"][old.held_out.subsets.index(0b100)] *= -1
    fits = [SubsetFit(fit.sensors, 200, 0.1, 0.5, fit.windows) for fit in old.calibration.subsets]
    old = dataclasses.replace(old, calibration=Calibration(0.9, [], fits))
    (labels,) = old.held_out.dataset.truth.values()
    old.held_out.outputs["labels"] = labels.astype(np.int64)  # stored as version 1 stores them
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "CHECKPOINT_VERSION", 1)
        checkpoint.save_checkpoint(old, tmp_path / "old")
    # The graphs play no part.
    monkeypatch.setattr(from_torch, "bundle_from_model", lambda _, loaded, *rest: loaded)
    assert export(tmp_path / "old", tmp_path / "out").calibration == old.calibration
    assert "does not show that: odometry. Train it again" in caplog.text
