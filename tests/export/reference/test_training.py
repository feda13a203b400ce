import dataclasses

import numpy as np
import pytest
import torch

from limphome.calibration import audit
from limphome.export import Recipe, train
from limphome.export.graphs.contract import outputs_of
from limphome.export.reference import training
from limphome.export.reference.checkpoint import load_checkpoint
from limphome.export.reference.folds import NO_FOLD, deal_folds
from limphome.export.reference.kinds.classes import ClassObjective
from limphome.export.torch_models.model import TorchModel
from limphome.runtime import Dataset, InputError, load_dataset
from limphome.runtime.core.windows import Windows
from support.commands import refusal
from support.rigs import make_rig
from support.shapes import write_shapes

QUICK = Recipe(without=["baselines", "shapes"])


def drawn(make, groups=10, count=200, shares=(0.5, 0.5), seed=0):
    """A dataset of two one-signal sensors. `make(labels, groups, rng)` returns their levels."""
    rng, sensor = np.random.default_rng(seed), {"link": "port", "rate_hz": 10}
    rig = make_rig({name: {**sensor, "signals": [name]} for name in "xy"}, window_s=0.1)
    of_group = np.arange(groups).repeat(count)
    labels = rng.choice(2, len(of_group), p=shares) if shares else of_group % 2
    windows = [Windows.of(np.float32(each)[:, None, None]) for each in make(labels, of_group, rng)]
    return Dataset(
        rig,
        windows,
        np.ones((len(labels), 2), bool),
        {"class": labels.astype(float)},
        of_group,
        list(map(str, range(groups))),
    )


def answers(checkpoint, dataset, subset):
    model = TorchModel(checkpoint.model, dataset.rig)
    return outputs_of(model, dataset.take(slice(None)), subset)["logits"].argmax(axis=1)


def accuracy(checkpoint, dataset, subset):
    return (answers(checkpoint, dataset, subset) == dataset.labels).mean()


def test_a_sensor_that_only_tells_the_drives_apart_does_no_harm_and_is_not_believed():
    def make(labels, groups, rng):
        return rng.normal(2.0 * labels, 1), rng.normal(size=groups.max() + 1)[groups]

    seen, new = drawn(make, 12, shares=None), drawn(make, 200, 10, shares=None, seed=1)
    weighed, plain = (
        training.fit(seen, Recipe(without=[*QUICK.without, *more]), 0) for more in ([], ["votes"])
    )
    assert accuracy(weighed, new, 0b11) > accuracy(weighed, new, 0b01) - 0.02 > 0.78
    assert accuracy(plain, new, 0b11) < 0.76
    assert accuracy(weighed, seen, 0b10) > 0.7 > weighed.calibration.subsets[2].accuracy


@pytest.mark.parametrize("absence", ["embeddings", "attention"])
def test_a_class_that_only_both_sensors_together_can_tell_is_learned(absence):
    def make(labels, _, rng):
        first = rng.integers(2, size=len(labels))
        return rng.normal(first, 0.15), rng.normal(first ^ labels, 0.15)

    found = training.fit(drawn(make, 4), dataclasses.replace(QUICK, absence=absence), 0)
    assert accuracy(found, drawn(make, seed=1), 0b11) > 0.95
    assert [
        round(fit.accuracy, 0 if len(fit.sensors) == 2 else 1) for fit in found.calibration.subsets
    ] == [
        1,
        0.5,
        0.5,
    ]


def test_a_rare_class_is_still_found():
    def make(labels, _, rng):
        return rng.normal(4.0 * labels, 1), rng.normal(2.0 * labels, 1)

    new = drawn(make, shares=(0.9, 0.1), seed=1)
    found = answers(training.fit(drawn(make, 5, 600, (0.99, 0.01)), QUICK, 0), new, 0b11)
    assert found[new.labels == 1].mean() > 0.75
    assert found[new.labels == 0].mean() < 0.01


def test_a_class_that_lies_in_the_order_of_events_is_learned(tmp_path):
    rig, drives = write_shapes(tmp_path, drives=4)
    found = training.fit(load_dataset(rig, drives[:3]), Recipe(without=["baselines"]), 0)
    assert accuracy(found, load_dataset(rig, drives[3:]), 0b11) > 0.9


def test_the_seed_decides_the_checkpoint_and_the_callers_random_state_is_left_alone(tmp_path):
    (rig, drives), state = write_shapes(tmp_path, drives=2, seconds=4), torch.get_rng_state()
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        train(rig, drives, tmp_path / name, seed=seed, recipe=QUICK)
    assert (
        (tmp_path / "first").read_bytes()
        == (tmp_path / "again").read_bytes()
        != (tmp_path / "other").read_bytes()
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
def test_training_uses_the_gpu_and_repeats(material, checkpoint, tmp_path, caplog):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that is built for CUDA")
    caplog.set_level("INFO")
    train(material.rig, material.training, tmp_path / "again")
    assert "on cuda" in caplog.text
    assert (tmp_path / "again").read_bytes() == checkpoint.read_bytes()


def test_a_sensor_that_most_drives_lack_is_learned_from_those_that_have_it():
    def make(labels, groups, rng):
        return rng.normal(1.0 * labels, 1), rng.normal(
            5.0 * np.where(groups < 2, labels, 1 - labels), 1
        )

    dataset = drawn(make, 6)
    # what lies in its place there would teach the opposite
    dataset.present[dataset.groups >= 2, 1] = False
    found, new = training.fit(dataset, Recipe(without=["shapes"]), 0), drawn(make, 2, seed=1)
    assert accuracy(found, new, 0b10) > 0.95
    singles = found.baselines(*map(torch.tensor, new.take(slice(None)))).argmax(dim=2).numpy()
    assert (singles == new.labels[:, None]).mean(axis=0) == pytest.approx([0.69, 0.99], abs=0.06)


def test_sensors_never_seen_together_borrow_a_confidence_and_one_group_is_too_few(
    caplog,
):
    dataset = drawn(lambda labels, _, rng: rng.normal(3.0 * labels, 1, (2, len(labels))), 4)
    dataset.present[:] = dataset.groups[:, None] % 2 == [0, 1]
    found = training.fit(dataset, QUICK, 0)
    assert [fit.sensors for fit in found.calibration.subsets] == [["x"], ["y"]]
    assert "Too few drives have x+y together" in caplog.text
    assert accuracy(found, dataset, 0b11) > 0.93
    with pytest.raises(InputError, match="Too few groups have y"):
        training.fit(dataset.select(dataset.groups < 3), QUICK, 0)


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_whole_groups_and_each_has_every_class_when_a_group_has_only_one(material, seed):
    dataset = load_dataset(material.rig, material.training)
    groups = dataset.groups * 4 + dataset.labels
    dataset = dataclasses.replace(dataset, groups=groups, group_names=list(map(str, range(24))))
    folds = deal_folds(dataset, ClassObjective(dataset, QUICK).strata, np.random.default_rng(seed))
    assert len(set(zip(groups, folds, strict=True))) == 24
    assert len(set(zip(dataset.labels, folds, strict=True))) == 4 * 5


def test_the_only_group_with_a_class_is_never_held_out(material, caplog):
    dataset = load_dataset(material.rig, material.training)
    dataset = dataset.select((dataset.labels != 3) | (dataset.groups == 2))
    objective = ClassObjective(dataset, QUICK)
    folds = deal_folds(dataset, objective.strata, np.random.default_rng(0))
    objective.check_folds(folds != NO_FOLD)
    assert ((folds == NO_FOLD) == (dataset.groups == 2)).all()
    assert "No group with the class mud can be spared" in caplog.text


def test_one_group_is_too_few_and_a_copy_of_it_is_no_second(material, copy, tmp_path):
    copied = copy(material.training[0]).rename(tmp_path / "copied")
    with pytest.raises(InputError, match=r"Too few groups \(sim-00\)"):
        train(material.rig, [material.training[0], copied], tmp_path / "checkpoint")
    assert list(tmp_path.iterdir()) == [copied]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--drop-rate=imu=lots", "takes a name, = and a number"),
        ("--subset-weight=imu+curent=1", "Did you mean 'current'?"),
    ],
)
def test_a_wrong_setting_gets_one_message(material, tmp_path, option, message):
    assert message in refusal(
        "train", material.rig, *material.training, "--out", tmp_path / "out", option
    )


@pytest.mark.parametrize("setting", [{"coverage": 90}, {"absence": "zeros"}, {"without": ["vote"]}])
def test_a_wrong_recipe_is_refused(setting):
    with pytest.raises(InputError):
        Recipe(**setting)


def test_the_model_fuses_and_each_sensor_alone_beats_chance(bundle, material):
    found = audit(bundle, material.held_out, sweep_windows=0)
    assert found.has_baselines
    assert found.fusion.uplift.value > 0.15
    assert min(found.fusion.singles[name].value for name in ("imu", "current")) > 0.4


def test_the_model_discounts_a_noisy_sensor(bundle, material):
    found = audit(bundle, material.held_out, faults=["current:noise=1sd"], sweep_windows=0)
    accuracy = {"+".join(subset.sensors): subset.accuracy for subset in found.subsets}
    assert accuracy["imu+current+odometry"] > accuracy["imu+odometry"] - 0.03


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b"PK\3\4" * 9]
)
def test_a_damaged_checkpoint_is_refused(checkpoint, tmp_path, damage):
    (tmp_path / "damaged").write_bytes(damage(checkpoint.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        load_checkpoint(tmp_path / "damaged")
