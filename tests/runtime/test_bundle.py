import json

import pytest

from limphome.runtime import InputError, load_bundle
from limphome.runtime.confidence import Calibration, Confidence, SubsetFit


def test_a_change_to_any_file_or_its_loss_is_noticed(mixed_bundle, copy):
    folder = copy(mixed_bundle)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert len(paths) == 12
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
    ],
)
def test_a_wrong_manifest_is_refused(bundle, copy, change, message):
    path = copy(bundle) / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        load_bundle(path.parent)


def test_a_subset_with_no_fit_borrows_the_most_doubtful_of_its_relatives():
    fits = [("a", 2, 0.3), ("b", 1, 0.2), ("c", 9, 0.01), ("abc", 1.5, 0.1)]
    calibration = Calibration(
        0.9, [], [SubsetFit(list(names), t, threshold, 1 / t**2, 100) for names, t, threshold in fits]
    )
    confidence = Confidence(calibration, "abc")
    assert confidence.of(0b010) == calibration.subsets[1]
    assert confidence.of(0b011) == SubsetFit(["a", "b"], 2, 0.1, accuracy=1, windows=0)
