"""A number, a class and a tensor, live over real links and on every back end."""

import json
import math
import struct
from types import SimpleNamespace

import cantools
import jsonschema
import numpy as np
import pytest
import torch
from crccheck.crc import Crc8SaeJ1850
from hypothesis import given
from hypothesis import strategies as st
from mcap.reader import make_reader

from limphome.calibration import audit
from limphome.runtime import (
    InputError,
    Prediction,
    check_replay,
    load_bundle,
    load_dataset,
    output_dbc,
    replay,
)
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.prediction import ClassAnswer, NumberAnswer, TensorAnswer
from limphome.runtime.live.sinks.can import encode_output
from limphome.runtime.recording.storage import segments_in
from limphome.tools.device.selftest import selftest
from support.commands import limphome, start
from support.recordings import topics
from support.rigs import make_rig
from support.tank import Tank, write_rig

BOX_BYTES = 24


@pytest.fixture(scope="module")
def trial(tank, tmp_path_factory):
    """A run of 5 s that loses its best gauge for a while, and has room for 20 boxes."""
    folder = tmp_path_factory.mktemp("trial")
    played = folder / "played"
    played.mkdir()
    for name in "abc":
        (played / f"{name}.csv").symlink_to(tank.drives[0] / f"{name}.csv")
    truth = (tank.drives[0] / "truth.csv").read_text()
    (played / "dip.csv").write_text(truth.replace("level", "dip"))
    rig = write_rig(folder / "rig.toml", box={"record_mb_per_minute": 20.5 * BOX_BYTES / 2**20})
    player = start("play", rig, played, "--fault=a:drop@1.5-3")
    options = f"--rig={player.stdout.readline().strip()}", "--duration=5", "--jsonl"
    done = limphome("run", tank.bundle, "--out", folder / "drive", *options)
    player.terminate()
    player.communicate()
    ticks = [json.loads(line) for line in done.stdout.splitlines()]
    return SimpleNamespace(folder=folder / "drive", ticks=ticks, log=done.stderr)


def levels(trial, present):
    return [tick["targets"]["level"] for tick in trial.ticks if tick["present"] == present]


def test_the_interval_widens_when_a_sensor_goes_and_narrows_when_it_returns(trial):
    with_all = {level["high"] - level["low"] for level in levels(trial, ["a", "b", "c"])}
    without = {level["high"] - level["low"] for level in levels(trial, ["b", "c"])}
    assert min(without) > 3 * max(with_all)
    assert trial.ticks[-1]["present"] == ["a", "b", "c"]
    assert trial.ticks[-1]["targets"]["box"] == {"kind": "tensor", "no_answer": None}


def test_the_log_has_the_running_error_by_subset_and_regime(trial):
    scored = [level for level in levels(trial, ["b", "c"]) if level["truth"] is not None]
    rmse = np.sqrt(np.mean([(level["value"] - level["truth"]) ** 2 for level in scored]))
    coverage = np.mean([level["low"] <= level["truth"] <= level["high"] for level in scored])
    rows = [line.split()[:5] for line in trial.log.partition("level so far:")[2].splitlines()]
    assert ["b+c", "all", str(len(scored)), f"{rmse:.3g}", f"{coverage:.1%}"] in rows
    assert ["a+b+c", "ground=smooth"] in [row[:2] for row in rows]


def test_tensors_are_recorded_within_their_budget_and_the_run_says_when_it_is_spent(tank, trial):
    replayed = {tick.t: tick.targets["box"].value for tick in replay(tank.bundle, trial.folder)}
    messages = topics(trial.folder)["/tensors/box"]
    assert len(messages) == 20
    for message in messages:
        t_ns, *values = struct.unpack("<q6f", message)
        assert values == replayed[t_ns / 1e9].ravel().tolist()
    assert "the record_mb_per_minute of box is spent" in trial.log


def test_the_check_compares_every_target_and_counts_the_tensors_that_it_cannot(
    tank, trial, monkeypatch
):
    check = check_replay(tank.bundle, trial.folder)
    answered = sum(bool(tick["present"]) for tick in trial.ticks)
    assert (check.passed, check.ticks) == (True, len(trial.ticks))
    assert check.unrecorded_tensors == answered - 20
    infer = Backend.infer_each
    for name, moved in (("level", [0.01, 0]), ("level", [0, 0.1]), ("side", [1, 0]), ("box", 0.1)):

        def spoilt(*arguments, name=name, moved=moved):
            outputs = infer(*arguments)
            outputs[f"out_{name}"] += moved
            return outputs

        monkeypatch.setattr(Backend, "infer_each", spoilt)
        assert f"{name} differs by" in check_replay(tank.bundle, trial.folder).first_disagreement


def test_the_recorded_predictions_fit_their_schema(trial):
    with segments_in(trial.folder)[0].open("rb") as file:
        for schema, _, message in make_reader(file).iter_messages(["/predictions"]):
            own = json.loads(schema.data)
            prediction = json.loads(message.data)
            jsonschema.validate(prediction, own)
            for name, answer in prediction["targets"].items():
                assert (
                    answer.keys()
                    <= own["properties"]["targets"]["properties"][name]["properties"].keys()
                )


def test_an_audit_takes_the_truth_from_the_reference_or_from_a_dated_table(tank, trial, copy):
    answers = [tick["targets"]["level"] for tick in trial.ticks if tick["present"]]
    errors = [own["value"] - own["truth"] for own in answers if own["truth"] is not None]
    found = audit(tank.bundle, [trial.folder], sweep_windows=0).targets["level"]
    assert found.driven.rmse == pytest.approx(np.sqrt(np.square(errors).mean()), rel=1e-4)
    drive = copy(trial.folder)
    zero = Drive(drive, load_bundle(tank.bundle).rig).zero.timestamp()
    (drive / "truth.csv").write_text("time,level\n" + "".join(f"{zero + t},0\n" for t in range(7)))
    found = audit(tank.bundle, [drive], sweep_windows=0).targets["level"]
    assert found.driven.mae == pytest.approx(np.mean([own["value"] for own in answers]), rel=1e-4)


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_each_back_end_gives_the_modules_own_outputs(tank, copy, use_double, backend, monkeypatch):
    use_double()
    bundle = copy(tank.bundle)
    dataset = load_dataset(tank.rig, tank.drives[:1])
    inputs = map(torch.tensor, dataset.inputs(slice(None)))
    expected = Tank()(*inputs, torch.tensor([[1.0, 0, 1]]).expand(len(dataset), -1))
    ticks = list(replay(bundle, tank.drives[0], faults=["b:drop"], backend=backend))[1:]
    found = [tick.targets["level"].value for tick in ticks]
    np.testing.assert_allclose(found, expected["level"][:, 0], rtol=1e-6)
    np.testing.assert_array_equal([tick.targets["box"].value for tick in ticks], expected["box"])
    monkeypatch.setattr("time.sleep", lambda _: None)
    assert selftest(bundle, backend=backend, duration_s=0.1).passed


CAN_RIG = make_rig(
    {"s": {"link": "port", "rate_hz": 10, "signals": ["x"]}},
    bus={"listen_only": False},
    output={"link": "bus", "id": 0x600},
    targets={
        "side-slip": {"kind": "number", "unit": "m/s"},
        "road": {"kind": "class", "classes": ["dry", "wet"]},
        "box": {"kind": "tensor", "shape": [4]},
    },
)
CAN_DBC = cantools.database.load_string(output_dbc(CAN_RIG), "dbc")


def decoded(number):
    targets = {"side-slip": number, "road": ClassAnswer("wet", 0.801), "box": TensorAnswer()}
    prediction = Prediction(0, ["s"], {}, "q", 0.5, targets=targets)
    payloads = encode_output(CAN_RIG, prediction, count=19)
    assert [Crc8SaeJ1850.calc(payload[:7]) for payload in payloads] == [own[7] for own in payloads]
    return [CAN_DBC.decode_message(*frame) for frame in enumerate(payloads, 0x600)]


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e12))
def test_the_can_frames_decode_to_an_interval_that_is_no_narrower(value, half_width):
    first, number, road, box = decoded(NumberAnswer(value, value - half_width, value + half_width))
    margin = number["MARGIN_DIGITS"] * 10.0 ** number["MARGIN_EXPONENT"]
    assert number["VALUE"] == np.float32(value)
    assert half_width * (1 - 1e-6) <= margin <= half_width * 1.011
    assert (first["CLASS"], first["PRESENT_s"], road["CLASS"], road["CONFIDENCE"]) == (
        "q",
        1,
        "wet",
        0.8,
    )
    assert {(str(own["STATUS"]), own["COUNTER"]) for own in (first, number, road, box)} == {
        ("answered", 3)
    }


def test_a_number_with_no_answer_is_sent_as_nan_with_its_reason():
    _, number, *_ = decoded(NumberAnswer(no_answer="below_floor"))
    assert math.isnan(number["VALUE"])
    assert number["STATUS"] == "below_floor"


@pytest.mark.parametrize(
    ("frame_id", "message"), [(0xFF, "take a target's 0x100"), (0x7FF, "lower")]
)
def test_the_ids_of_the_targets_frames_must_be_free(frame_id, message):
    with pytest.raises(InputError, match=message):
        make_rig(
            {"s": {"link": "port", "rate_hz": 10, "signals": ["x"]}},
            bus={"listen_only": False},
            output={"link": "bus", "id": frame_id},
            targets={"x": {"kind": "number"}},
        )
