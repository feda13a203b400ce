import json
import subprocess

import pytest

from support.commands import COMMAND, contents, limphome, refusal


@pytest.mark.long
def test_train_export_and_replay_make_a_calibrated_bundle_that_answers(material, tmp_path):
    options = (
        "--seed=3",
        "--without=baselines",
        "--drop-rate=0.2",
        "--drop-rate=imu=0.3",
        "--coverage=0.8",
    )
    trained = limphome(
        "train", material.rig, *material.training[:3], "--out", tmp_path / "model", *options
    )
    assert "temperature" in trained.stdout
    exported = limphome(
        "export", tmp_path / "model", "--out", tmp_path / "bundle", "--subset", "imu+current"
    )
    assert "subset-110.onnx" in exported.stdout
    assert json.loads((tmp_path / "bundle/calibration.json").read_text())["coverage"] == 0.8
    arguments = "replay", tmp_path / "bundle", material.held_out[0], "--fault", "imu:drop@10-15"
    ticks = {
        tick["t"]: tick
        for tick in map(json.loads, limphome(*arguments, "--jsonl").stdout.splitlines())
    }
    assert list(ticks) == [number / 10 for number in range(1, 400)]
    assert [ticks[t]["absent"] for t in (10.0, 10.1, 15.4, 15.5)] == [
        {},
        {"imu": "timeout"},
        {"imu": "refilling"},
        {},
    ]
    assert ticks[12.0]["label"]
    assert "10.10 to    14.90 s  current+odometry: mostly" in limphome(*arguments).stdout


def test_a_wrong_rig_gets_one_message(material, tmp_path):
    (tmp_path / "rig.toml").write_text(material.rig.read_text().replace("tick_hz", "tickhz"))
    message = refusal("inspect", tmp_path / "rig.toml", material.training[0])
    assert (
        message
        == f"limphome: {tmp_path}/rig.toml: task.tickhz: unknown key. Did you mean 'tick_hz'?"
    )


@pytest.mark.parametrize("command", ["build", "run", "replay", "audit"])
def test_a_damaged_bundle_gets_one_message(bundle, material, copy, tmp_path, command):
    folder = copy(bundle)
    (folder / "graphs/subset-010.onnx").write_bytes(b"")
    more = {"build": [], "run": ["--out", tmp_path / "out"]}.get(command, [material.held_out[0]])
    assert "is damaged: graphs/subset-010.onnx has changed" in refusal(command, folder, *more)
    assert not (tmp_path / "out").exists()


def test_no_command_overwrites_what_is_there(material, checkpoint, tmp_path):
    (tmp_path / "precious").write_text("data")
    for arguments in (
        ["demo", "--out", tmp_path],
        ["record", material.rig, "--out", tmp_path],
        ["record", material.rig, "--out", tmp_path / "precious"],
        ["inspect", material.rig, material.training[0], "--csv", tmp_path],
        ["train", material.rig, *material.training, "--out", tmp_path / "precious"],
        ["export", checkpoint, "--out", tmp_path],
        ["play", material.rig, material.training[0], "--rig-out", tmp_path / "precious"],
    ):
        assert "nothing was overwritten" in refusal(*arguments)
    assert contents(tmp_path) == {tmp_path / "precious": b"data"}


def test_things_that_are_not_there_are_named(material, bundle, tmp_path):
    assert "No such file" in refusal("inspect", tmp_path / "rig.toml", tmp_path)
    assert "holds no data" in refusal("inspect", material.rig, tmp_path)
    assert "is not a drive" in refusal("replay", bundle, tmp_path / "drive")
    assert "is not a bundle" in refusal("replay", tmp_path, tmp_path)
    assert "is not the BorealTC data set" in refusal(
        "demo", "--borealtc", tmp_path, "--out", tmp_path / "out"
    )
    assert list(tmp_path.iterdir()) == []


def test_a_reader_that_leaves_early_causes_no_error(bundle, material):
    command = [*COMMAND, "replay", bundle, material.held_out[0], "--jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 0


def test_outputs_go_into_what_the_user_names_without_replacing_it(bundle, material, tmp_path):
    before = tmp_path.stat().st_ino
    limphome("inspect", material.rig, material.held_out[0], "--csv", ".", cwd=tmp_path)
    assert tmp_path.stat().st_ino == before
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "current.csv",
        "imu.csv",
        "odometry.csv",
    ]
    assert (
        '"subsets"'
        in limphome("audit", bundle, material.held_out[0], "--json", "/dev/stdout").stdout
    )
