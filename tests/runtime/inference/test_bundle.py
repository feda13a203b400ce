import json

import numpy as np
import pytest

from limphome.runtime import InputError, load_bundle
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.kinds.classes import ClassAnswerer, ClassFits, SubsetFit
from limphome.runtime.rig.targets import ClassTarget


def test_a_change_to_any_file_or_its_loss_is_noticed(mixed_bundle, copy):
    folder = copy(mixed_bundle)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert len(paths) == 13
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[:-5])
        with pytest.raises(InputError, match="damaged") as caught:
            load_bundle(folder)
        assert path.name in str(caught.value)
        path.unlink()
        with pytest.raises(InputError, match=path.name):
            load_bundle(folder)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=99), "Upgrade Limphome"),
        (lambda manifest: manifest["paths"].pop(), "a subset has no path"),
        (lambda manifest: manifest["files"].update({"../outside": ""}), "damaged"),
        (lambda manifest: manifest["paths"][0].update(sensors=["lidar"]), "do not fit together"),
        (lambda manifest: manifest["paths"][0]["inputs"].pop(), "do not fit its rig"),
        (lambda manifest: manifest["paths"][0]["outputs"][0].update(shape=[9]), "fit its rig"),
    ],
)
def test_a_wrong_manifest_is_refused(bundle, copy, change, message):
    path = copy(bundle) / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        load_bundle(path.parent)


def answerer_of(fits, sensors):
    target = ClassTarget(name="kind", classes=("x", "y", "z"), accuracy_floor=0.75)
    return ClassAnswerer(target, sensors, ClassFits(fits), 0.9)


def test_a_subset_with_no_fit_borrows_the_most_doubtful_of_its_relatives():
    fits = [("a", 2, 0.3), ("b", 1, 0.2), ("c", 9, 0.01), ("abc", 1.5, 0.1)]
    calibration = Calibration(
        0.9,
        [],
        [SubsetFit(list(names), t, threshold, 1 / t**2, 100) for names, t, threshold in fits],
    )
    confidence = answerer_of(calibration.subsets, "abc")
    assert confidence.of(0b010) == calibration.subsets[1]
    assert confidence.of(0b011) == SubsetFit(["a", "b"], 2, 0.1, accuracy=1, windows=0)


SHARES = [0.25, 0.7, 0.05]


def confidence_of(**kinds):
    """Return the confidence of four sensors, in which each named subset is plain, biased or
    ignorant.
    """
    extras = {
        "plain": {},
        "biased": {"shares": SHARES, "biases": [0, 0, 9]},
        "ignorant": {"shares": SHARES},
    }
    fits = [
        SubsetFit(list(names), len(names), 0.25, 0.8, 100, **extras[kind])
        for names, kind in kinds.items()
    ]
    return answerer_of(fits, "abcd")


@pytest.mark.parametrize(
    "kinds",
    [
        {"a": "ignorant", "b": "ignorant", "abcd": "plain"},
        {"a": "biased", "b": "ignorant", "abcd": "plain"},
        {"a": "plain", "b": "plain", "abc": "ignorant", "abcd": "plain"},
        {"a": "plain", "b": "plain", "abc": "biased", "abcd": "plain"},
    ],
)
def test_a_subset_whose_logits_nothing_vouches_for_borrows_the_classes_shares(kinds):
    confidence = confidence_of(**kinds)
    probs, in_set = confidence.estimate(np.array([0b0011]), np.array([[0, 0, 1e6]], np.float32))
    assert (probs.tolist(), in_set.tolist()) == ([SHARES], [[True, True, False]])
    assert confidence.of(0b0011).accuracy == 0.7


def test_a_sensor_that_knows_nothing_alone_does_not_silence_the_subsets_that_have_it():
    confidence = confidence_of(a="plain", b="ignorant", abcd="plain")
    assert confidence.of(0b0011) == SubsetFit(["a", "b"], 4, 0.25, accuracy=0.8, windows=0)


def test_ticks_of_many_subsets_get_the_answers_that_each_gets_alone():
    confidence = confidence_of(a="plain", b="ignorant", c="biased", abcd="plain")
    subsets = np.array([1, 2, 4, 15, 0, 2, 4, 6])
    logits = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    logits[4:7, 0] = np.nan, np.inf, np.nan
    probs, in_set = confidence.estimate(subsets, logits)
    assert np.isnan(probs).all(axis=1).tolist() == [False] * 4 + [True] * 3 + [False]
    for tick in range(8):
        alone = confidence.estimate(subsets[tick : tick + 1], logits[tick : tick + 1])
        np.testing.assert_array_equal(alone[0][0], probs[tick])
        np.testing.assert_array_equal(alone[1][0], in_set[tick])
    assert confidence.withheld(subsets).tolist() == [False] * 7 + [True]
