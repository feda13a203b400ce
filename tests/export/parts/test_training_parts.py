"""The parts that a user's own training loop can take, and the reference model's front end."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax

from limphome.export import (
    AbsentEmbeddings,
    MaskedAttention,
    Spoiler,
    SubsetSampler,
    distillation_loss,
    failure_rates,
)
from limphome.export.reference.model import FusionModel
from limphome.runtime import InputError, load_dataset, load_rig
from limphome.runtime.core.input_stats import profile_of
from limphome.runtime.subsets import subsets_of
from support.rigs import make_rig

ALL = np.ones((50_000, 3), bool)


@pytest.mark.parametrize("setting", [{}, {"drop_rate": 0.9}, {"subset_weights": {"imu": 1}}])
def test_dropout_never_drops_all_sensors_and_never_revives_one(material, setting):
    rng = np.random.default_rng(0)
    present = rng.random((5000, 3)) < 0.7
    kept = SubsetSampler(load_rig(material.rig), **setting).draw(present, rng)
    assert (kept.any(axis=1) == present.any(axis=1)).all()
    assert not (kept & ~present).any()


def test_each_sensor_is_dropped_at_its_rate(material):
    kept = SubsetSampler(load_rig(material.rig), {"imu": 0.5, "odometry": 0}).draw(
        ALL, np.random.default_rng(0)
    )
    assert kept.mean(axis=0) == pytest.approx([0.5, 0.75, 1], abs=0.01)


def test_subsets_are_drawn_by_their_weights(material):
    sampler = SubsetSampler(
        load_rig(material.rig), subset_weights={"imu + current": 3, "odometry": 1, "imu": 0}
    )
    shares = np.bincount(
        subsets_of(sampler.draw(ALL, np.random.default_rng(0))), minlength=8
    ) / len(ALL)
    assert shares == pytest.approx([0, 0, 0, 0.75, 0.25, 0, 0, 0], abs=0.01)


@pytest.mark.parametrize(
    "setting",
    [
        {"drop_rate": 1},
        {"drop_rate": float("nan")},
        {"subset_weights": {"imu": 0}},
        {"subset_weights": {"": 1}},
    ],
)
def test_a_distribution_that_cannot_be_drawn_is_refused(material, setting):
    with pytest.raises(InputError):
        SubsetSampler(load_rig(material.rig), **setting)


def test_failure_rates_are_measured_on_drives(material, copy):
    lines = (
        (drive := copy(material.training[0]))
        .joinpath("imu.csv")
        .read_text()
        .splitlines(keepends=True)
    )
    # 20 s, and half a second to refill
    (drive / "imu.csv").write_text("".join(lines[:1001] + lines[3001:]))
    rates = failure_rates(material.rig, [drive, material.training[1]])
    assert rates == pytest.approx({"imu": 20.5 / 80, "current": 0.05, "odometry": 0.05}, abs=0.003)


@pytest.mark.parametrize("kind", [AbsentEmbeddings, MaskedAttention])
def test_an_absent_token_has_no_effect_at_all_and_the_head_sees_the_mask(kind):
    fusion, tokens, present = kind(3, 8), torch.randn(5, 3, 8), torch.tensor([[1.0, 0, 1]] * 5)
    fused = fusion(tokens, present)
    assert fused.shape == (5, fusion.out_features)
    assert torch.equal(fused[:, -3:], present)
    assert torch.equal(fused, fusion(tokens.index_fill(1, torch.tensor(1), torch.nan), present))
    assert not torch.equal(fused, fusion(tokens.index_fill(1, torch.tensor(2), 0), present))


def test_attention_is_pytorchs_over_the_present_tokens_alone():
    fusion, tokens = MaskedAttention(3, 8), torch.randn(1, 3, 8)
    there = (tokens + fusion.identity)[:, [0, 2]]
    expected = torch.nn.functional.scaled_dot_product_attention(
        fusion.queries.weight[None], there, there, scale=1
    )
    torch.testing.assert_close(
        fusion(tokens, torch.tensor([[1.0, 0, 1]]))[:, :-3], expected.flatten(1)
    )


def test_distillation_is_the_divergence_of_softened_outputs_and_leaves_the_teacher_alone():
    student, teacher = (torch.randn(6, 4, requires_grad=True) for _ in range(2))
    (loss := distillation_loss(student, teacher)).backward()
    ours, theirs = (softmax(each.detach().numpy() / 2, axis=1) for each in (student, teacher))
    assert loss.item() == pytest.approx(4 * rel_entr(theirs, ours).sum() / 6, rel=1e-4)
    assert (student.grad is None, teacher.grad is None) == (False, True)


def test_some_windows_get_noise_and_some_a_bias_in_proportion_to_each_signal(material):
    dataset = load_dataset(material.rig, material.training)
    clean = dataset.inputs(slice(None))
    errors = (
        Spoiler(dataset).spoil(clean, np.random.default_rng(0))[0] - dataset.inputs(slice(None))[0]
    )
    errors = errors[errors.any(axis=(1, 2))] / clean[0].std(axis=(0, 2))[:, None]
    assert len(errors) / len(dataset) == pytest.approx(0.15, abs=0.03)
    assert (errors.std(axis=2).max(axis=1) < 1e-4).mean() == pytest.approx(1 / 3, abs=0.05)
    assert errors.std(axis=(0, 2)) == pytest.approx([2 / 5**0.5] * 6, rel=0.2)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 65, 257, 5000])
def test_the_reference_model_takes_windows_of_any_length_flat_or_wild(rows):
    rig = make_rig({"s": {"link": "port", "rate_hz": rows, "signals": ["x", "y"]}}, window_s=1)
    windows = np.random.default_rng(0).normal(size=(20, 2, rows)).astype(np.float32) * [[1], [0]]
    model = FusionModel(rig)
    model.fronts[0].fit(torch.tensor(windows).float(), profile_of(windows))
    windows[0], windows[1], windows[2, :, 0] = 0, 3e38, -3e38
    assert model(torch.tensor(windows).float(), torch.ones(20, 1)).abs().max() < 100
