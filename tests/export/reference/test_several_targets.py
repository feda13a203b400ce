"""Training the reference model on several targets at once."""

import numpy as np
import pytest
import torch

from limphome.calibration import audit
from limphome.export import Recipe, export, train
from limphome.export.reference import training
from limphome.export.reference.checkpoint import load_checkpoint, save_checkpoint
from limphome.runtime import InputError
from support.tank import write_drives, write_rig

QUICK = Recipe(without=["baselines"])
SIGN = {"kind": "class", "classes": ["below", "above"]}


def test_a_class_and_a_number_are_learned_from_drives_with_the_truth_of_only_one(tmp_path):
    rig = write_rig(tmp_path / "rig.toml", box=None)
    drives = write_drives(tmp_path, 1, count=4, seconds=40)
    for drive, lacking in zip(drives, ["labels.csv", "truth.csv"] * 2, strict=True):
        (drive / lacking).unlink()
    calibration = train(rig, drives, tmp_path / "checkpoint", recipe=QUICK)
    level = calibration.targets["level"].subsets
    side = calibration.targets["side"].subsets
    assert len(level) == len(side) == 7
    assert level[0].rmse < 0.3 < level[-1].rmse
    assert side[0].accuracy > 0.85
    assert max(level[0].windows, side[0].windows) < 800


def test_two_classes_and_their_baselines_come_back_from_a_checkpoint(dataset_of, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 800))
    targets = {"type": SIGN, "size": {"kind": "class", "classes": ["s", "m", "l"]}}
    dataset = dataset_of(targets, {"type": x > 0, "size": np.digitize(y, [-0.5, 0.5])}, x=x, y=y)
    save_checkpoint(training.fit(dataset, Recipe(), 0), tmp_path / "checkpoint")
    found = load_checkpoint(tmp_path / "checkpoint")
    windows = list(map(torch.tensor, dataset.take(slice(None))))
    fused = found.model(*windows, torch.ones(800, 2))
    singles = found.baselines(*windows)
    for sensor, name in enumerate(targets):
        for logits in (fused[name], singles[name][:, sensor]):
            assert (logits.argmax(dim=1).numpy() == dataset.truth[name]).mean() > 0.95


def test_a_sensor_that_never_meets_the_truth_of_one_target_is_refused(dataset_of):
    x = np.random.default_rng(0).normal(size=400)
    truth = {"sign": x > 0, "n": np.where(np.arange(400) < 200, x, np.nan)}
    dataset = dataset_of({"sign": SIGN, "n": {"kind": "number"}}, truth, 4, x=x, y=x)
    dataset.present[:200, 1] = False
    with pytest.raises(InputError, match=r"Too few groups have y .* windows of n"):
        training.fit(dataset, QUICK, 0)


def test_a_tensor_is_refused_before_any_drive_is_read(tmp_path):
    rig = write_rig(tmp_path / "rig.toml")
    with pytest.raises(InputError, match=r"box is a tensor.*export_model.*ONNX"):
        train(rig, [tmp_path / "no-such-drive"], tmp_path / "checkpoint")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_bundle_of_a_class_and_a_number_keeps_its_promises(tmp_path, precision):
    rig = write_rig(tmp_path / "rig.toml", box=None)
    drives = write_drives(tmp_path, 1, count=5, seconds=60)
    train(rig, drives[:3], tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "bundle", layout="masked", precision=precision)
    found = audit(tmp_path / "bundle", drives[3:], sweep_windows=0)
    assert found.has_baselines
    level = found.targets["level"].subsets
    assert level[0].rmse < 0.25
    assert all(0.85 < subset.coverage < 0.96 for subset in level)
    assert found.targets["side"].subsets[0].accuracy > 0.9
