"""What released versions wrote opens whole, and gives the results that it gave then."""

import json
import tarfile

import pytest
from msgspec.structs import replace

from limphome.calibration import audit, undo_calibration
from limphome.calibration.refit import install_calibration
from limphome.export import export
from limphome.runtime import check_replay, inspect, list_labels, load_bundle, load_rig, replay
from limphome.runtime.inference.bundle import SeenDrives

RELEASES = ["deab897"]
# Each archive's replays, as the bundle's folder and the drive.
REPLAYS = [("vehicle", "trial"), ("vehicle", "logs"), ("camera", "logs")]


@pytest.fixture(params=RELEASES)
def release(request, data, tmp_path):
    with tarfile.open(data / "released" / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_predictions(predictions, expected):
    """Every field that the release wrote has its value.

    Probabilities may differ by a processor's rounding.
    """
    found = [json.loads(prediction.to_json()) for prediction in predictions]
    assert len(found) == len(expected)
    for tick, expected_tick in zip(found, expected, strict=True):
        for field, value in expected_tick.items():
            rounded = field in ("confidence", "probs") and value is not None
            assert tick[field] == (pytest.approx(value, abs=1e-4) if rounded else value), (
                tick["t"],
                field,
            )


def test_every_archive_is_listed(data):
    assert sorted(path.name for path in (data / "released").glob("*.tar.xz")) == [
        f"{name}.tar.xz" for name in RELEASES
    ]


@pytest.mark.parametrize(("name", "drive"), REPLAYS)
def test_a_replay_gives_the_expected_predictions(release, name, drive):
    predictions = replay(release / name / "bundle", release / name / drive, backend="onnxruntime")
    assert_same_predictions(predictions, lines_of(release / name / f"{drive}.expected.jsonl"))


def test_the_recordings_pass_their_check(release):
    vehicle = check_replay(release / "vehicle/bundle", release / "vehicle/trial")
    assert (vehicle.passed, vehicle.ticks) == (True, 260)
    camera = check_replay(release / "camera/bundle", release / "camera/trial")
    assert camera.passed
    assert camera.ticks + camera.unrecorded == len(lines_of(release / "camera/trial.live.jsonl"))


@pytest.mark.parametrize("name", ["vehicle", "camera"])
def test_the_rig_fits_its_bundle_and_reads_both_drives(release, name):
    rig = load_rig(release / name / "rig.toml")
    assert load_bundle(release / name / "bundle").rig.model_difference(rig) is None
    for drive in ("trial", "logs"):
        assert all(sensor.rows for sensor in inspect(rig, release / name / drive).sensors.values())


@pytest.mark.parametrize("name", ["vehicle", "camera"])
def test_the_added_labels_hold(release, name):
    spans = list_labels(release / name / "trial")
    for edit in lines_of(release / name / "trial/labels.jsonl"):
        assert (edit["start_s"], edit["label"]) in [(span.start_s, span.label) for span in spans]


def test_the_audit_finds_the_injected_outages(release):
    found = audit(release / "vehicle/bundle", [release / "vehicle/trial"], sweep_windows=0)
    assert found.ticks == 260
    assert [outage.injected for outage in found.outages] == [True] * 4


def test_the_audit_finds_the_freeze_in_frames_that_were_not_recorded(release):
    live = lines_of(release / "camera/trial.live.jsonl")
    frozen = [tick["t"] for tick in live if tick["absent"] == {"camera": "frozen"}]
    right = [tick["label"] == "bright" for tick in live if tick["label"] and tick["t"] < 15]
    found = audit(release / "camera/bundle", [release / "camera/trial"], sweep_windows=0)
    (outage,) = found.outages
    assert (outage.sensor, outage.reason, outage.injected) == ("camera", "frozen", False)
    assert [tick["t"] for tick in live if outage.start_s <= tick["t"] < outage.end_s] == frozen
    assert found.driven.accuracy == pytest.approx(sum(right) / len(right))
    assert (found.ticks_as_recorded, found.ticks_unscored) == (117, 0)
    (inspected,) = (
        inspect(release / "camera/bundle/rig.toml", release / "camera/trial")
        .sensors["camera"]
        .outages
    )
    assert (inspected.start_s, inspected.end_s, inspected.reason) == (
        outage.start_s,
        outage.end_s,
        "frozen",
    )


def test_an_old_bundle_keeps_the_oldest_format_that_holds_its_calibrations(release):
    folder = release / "vehicle/bundle"
    plain = load_bundle(folder).calibration
    blind = replace(plain.subsets[-1], shares=[0.25] * 4)
    versions = []
    for calibration in (plain, replace(plain, subsets=[*plain.subsets[:-1], blind]), plain):
        install_calibration(load_bundle(folder), calibration, SeenDrives([], []))
        versions.append(load_bundle(folder).manifest.version)
    for _ in range(2):
        undo_calibration(folder)
        versions.append(load_bundle(folder).manifest.version)
    assert versions == [1, 2, 2, 2, 1]


def test_the_checkpoint_exports_the_model_that_undoing_the_refit_gives(release):
    vehicle = release / "vehicle"
    undo_calibration(vehicle / "bundle")
    export(vehicle / "checkpoint.safetensors", release / "anew", layout="masked")
    expected = [json.loads(tick.to_json()) for tick in replay(vehicle / "bundle", vehicle / "logs")]
    assert_same_predictions(replay(release / "anew", vehicle / "logs"), expected)
