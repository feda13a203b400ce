import shutil
import sys

import numpy as np
import onnx
import pytest
import tomli
import tomli_w
import torch
from onnx import numpy_helper
from torch import nn

from limphome.calibration import audit
from limphome.export import Recipe, export, export_model, train
from limphome.export.graphs import layouts, subgraphs
from limphome.runtime import CheckError, InputError, load_bundle, load_dataset, replay


@pytest.fixture(autouse=True)
def _no_engines(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)


def graph_of(bundle, sensors):
    (path,) = [path for path in bundle.manifest.paths if path.sensors == sensors]
    return onnx.load(bundle.folder / path.graph).graph


def test_a_subsets_graph_has_only_its_own_inputs_and_encoders(bundle):
    loaded = load_bundle(bundle)
    assert len(loaded.paths) == 7
    for path in loaded.manifest.paths:
        graph = graph_of(loaded, path.sensors)
        assert [value.name for value in graph.input] == [f"in_{name}" for name in path.sensors]
        assert sum(node.op_type == "Conv" for node in graph.node) == 2 * len(path.sensors)
        assert all(
            dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim
        )


def test_the_batched_graphs_encode_before_presence_matters(bundle):
    for name, convolutions in (("encoders", 6), ("head", 0)):
        graph = onnx.load(bundle / f"graphs/{name}.onnx").graph
        assert sum(node.op_type == "Conv" for node in graph.node) == convolutions


def test_listed_subsets_get_their_own_graph_and_the_masked_one_serves_the_rest(
    mixed_bundle, masked_bundle
):
    assert [path.sensors for path in load_bundle(mixed_bundle).manifest.paths] == [
        ["current", "odometry"],
        ["imu"],
        None,
    ]
    assert [path.sensors for path in load_bundle(masked_bundle).manifest.paths] == [None]


def test_large_graphs_make_the_default_masked(bare_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_PER_SUBSET_BYTES", 500_000)
    assert list(export(bare_checkpoint, tmp_path / "out").paths) == [None]


def test_a_bundle_holds_no_path_of_the_machine_that_made_it(bundle):
    for path in filter(lambda path: path.is_file(), bundle.rglob("*")):
        assert not any(
            part in path.read_bytes()
            for part in (b"site-packages", b"model.py", bytes(bundle.parent))
        )


def test_a_graph_that_differs_from_pytorch_leaves_no_bundle(bare_checkpoint, tmp_path, monkeypatch):
    fold = subgraphs.subset_graph

    def fold_wrongly(*arguments):
        model = fold(*arguments)
        weights = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
        weights.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weights), weights.name))
        return model

    monkeypatch.setattr(subgraphs, "subset_graph", fold_wrongly)
    with pytest.raises(CheckError, match="does not give the model's known outputs"):
        export(bare_checkpoint, tmp_path / "out", subsets=[["imu"]])
    assert list(tmp_path.iterdir()) == []


class Scaling(nn.Module):
    """Scales each window by itself and masks by multiplying: zeros or NaN in an absent input would
    poison it.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(signals, 4) for signals in (6, 2, 2))
        nn.utils.parametrizations.weight_norm(self.heads[0])

    def weights(self, present):
        return present

    def forward(self, imu, current, odometry, present):
        features = [
            x.mean(dim=2) / x.abs().mean(dim=(1, 2))[:, None] for x in (imu, current, odometry)
        ]
        logits = torch.stack([head(x) for head, x in zip(self.heads, features, strict=True)], dim=1)
        return (logits * self.weights(present)[:, :, None]).sum(dim=1)


class Ignoring(Scaling):
    def weights(self, present):
        return torch.ones_like(present)


class Leaking(Scaling):
    def weights(self, present):
        return present + torch.tensor([0, 0, 0.01])


class Attending(nn.Module):
    """Uses `present` at once, on the inputs, and again to mask attention."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.ModuleList(nn.Linear(size, 8) for size in (300, 10, 10))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, *inputs):
        *windows, present = inputs
        tokens = torch.stack(
            [self.tokens[i](x.flatten(1) * present[:, i, None]) for i, x in enumerate(windows)], 1
        )
        mixed, _ = self.attention(tokens, tokens, tokens, key_padding_mask=(present - 1) * 1e4)
        return self.head(self.norm(mixed.mean(dim=1)))


class Branching(Scaling):
    def weights(self, present):
        return present if present.sum() > 0 else present + 1


class Narrow(Scaling):
    def forward(self, *inputs):
        return super().forward(*inputs)[:, :3]


class Squeezing(Scaling):
    def forward(self, *inputs):
        return super().forward(*inputs).squeeze()


class Spectral(Scaling):
    def forward(self, imu, *others):
        return super().forward(torch.fft.rfft(imu).abs(), *others)


def own_export(model, material, out, groups=("elsewhere",)):
    return export_model(model, material.rig, material.held_out, out, training_groups=groups)


@pytest.mark.parametrize("kind", [Scaling, Attending])
def test_a_users_own_module_becomes_a_calibrated_bundle(material, tmp_path, kind):
    model = kind()
    bundle = own_export(model, material, tmp_path / "out")
    assert model.training
    assert bundle.calibration.groups == ["sim-06", "sim-07"]
    # it is untrained
    assert all(fit.windows > 300 and fit.accuracy < 0.6 for fit in bundle.calibration.subsets)
    answered = [
        each for each in replay(bundle, material.training[0], faults=["imu:drop"]) if each.present
    ]
    assert len(answered) > 300
    assert all(each.label for each in answered)
    accuracy = next(
        fit.accuracy for fit in bundle.calibration.subsets if fit.sensors == ["current", "odometry"]
    )
    assert np.mean([each.confidence for each in answered]) == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Ignoring, "ignores `present`"),
        (Leaking, "the input of odometry still moves its logits"),
        (Narrow, r"logits of shape \[4, 4\]"),
        (Squeezing, "For a batch of 1"),
        (Spectral, "the operator DFT"),
        (nn.ReLU, r"forward must take imu \['batch', 6, 50\]"),
        (Branching, "PyTorch cannot export the model"),
    ],
)
def test_a_model_that_breaks_the_contract_is_refused(material, tmp_path, model, message):
    with pytest.raises(CheckError, match=message):
        own_export(model(), material, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_calibrating_on_a_training_group_is_refused(material, tmp_path):
    with pytest.raises(InputError, match="was trained on sim-07"):
        own_export(Scaling(), material, tmp_path / "out", ["sim-07"])


def test_a_renamed_copy_of_a_training_drive_is_refused_for_calibration(material, tmp_path):
    trained = load_dataset(material.rig, material.training[:1])
    copied = shutil.copytree(material.training[0], tmp_path / "new-name")
    with pytest.raises(
        InputError, match="new-name holds data that the model was trained on, as sim-00"
    ):
        export_model(Scaling(), material.rig, [copied], tmp_path / "out", training_groups=trained)


@pytest.mark.long
def test_many_sensors_get_the_masked_graph_and_an_answer_for_any_subset(tmp_path):
    names, rng = [f"s{number}" for number in range(10)], np.random.default_rng(0)
    rig = {
        "task": {"classes": ["low", "high"], "window_s": 0.1, "tick_hz": 10},
        "links": {"all": {"type": "serial", "port": "unused", "fields": names}},
        "sensors": {name: {"link": "all", "rate_hz": 10, "signals": [name]} for name in names},
    }
    (tmp_path / "rig.toml").write_text(tomli_w.dumps(rig))
    drives = [tmp_path / f"drive-{number}" for number in range(4)]
    for number, drive in enumerate(drives):
        drive.mkdir()
        rows = np.column_stack([np.arange(100) / 10, rng.normal(3 * (number % 2), 1, (100, 10))])
        np.savetxt(drive / "all.csv", rows, delimiter=",", header=",".join(["time", *names]))
        (drive / "drive.toml").write_text(f"label = '{rig['task']['classes'][number % 2]}'")
    recipe = Recipe(absence="attention", without=["baselines"])
    assert (
        len(train(tmp_path / "rig.toml", drives, tmp_path / "checkpoint", recipe=recipe).subsets)
        < 100
    )
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle")
    assert list(bundle.paths) == [None]
    predictions = list(replay(bundle, drives[1], faults=["s1:drop", "s4:drop", "s7:drop"]))
    assert (
        sum(
            prediction.label == "high" and len(prediction.present) == 7
            for prediction in predictions
        )
        > 90
    )
    found = audit(bundle, [drives[1]], faults=["s1:drop@5-", "s4:drop@5-"], sweep_windows=0)
    assert sorted(len(subset.sensors) for subset in found.subsets if subset.ticks_in_use) == [8, 10]
    assert len(found.leave_one_out) == 10
    with pytest.raises(InputError, match="too many subsets"):
        export(tmp_path / "checkpoint", tmp_path / "other", layout="per-subset")


def test_a_rig_with_one_sensor_and_a_model_that_needs_no_mask(material, tmp_path):
    class Alone(nn.Linear):
        def forward(self, imu, present):
            return super().forward(imu.mean(dim=2))

    document = tomli.loads(material.rig.read_text())
    document["links"].pop("chassis")
    document.update(sensors={"imu": document["sensors"]["imu"]}, regimes={})
    (tmp_path / "rig.toml").write_text(tomli_w.dumps(document))
    bundle = export_model(
        Alone(6, 4), tmp_path / "rig.toml", material.held_out, tmp_path / "out", training_groups=[]
    )
    assert list(replay(bundle, material.training[0]))[-1].label


def test_a_precision_that_would_change_nothing_is_refused(material, tmp_path):
    with pytest.raises(CheckError, match="no layer that can be lowered"):
        export_model(
            Scaling(),
            material.rig,
            material.held_out,
            tmp_path / "out",
            training_groups=[],
            precision="int8",
        )
