import subprocess
import sys

import numpy as np
import pytest
import torch

from limphome.calibration import audit
from limphome.export import export_model, train
from limphome.runtime import Inlet, InputError, check_replay, inspect, load_rig, replay, run
from limphome.runtime.blocks import Packets
from limphome.runtime.decoders.push import packet_id
from limphome.runtime.drives.drive import Drive
from limphome.runtime.recording.array_budget import Budget
from support.commands import limphome
from support.pages import examples
from support.recordings import topics

RIG, SHAPE = examples("docs/push.md", "toml")[0], (3, 120, 160)
SOURCE = """
import time, numpy as np
def frames(device):
    for _ in range(20):
        yield "sonar", np.random.normal(device, 0.1, 2)
        time.sleep(0.05)
    raise OSError("unplugged")
"""


class Model(torch.nn.Module):
    def forward(self, camera, sonar, present):
        dark = (100 - camera[:, :, :60].mean(dim=(1, 2, 3))) / 50
        vote = (torch.stack([dark, 1.5 - sonar.mean(dim=(1, 2))], dim=1) * present).sum(dim=1)
        return torch.stack([-vote, vote], dim=1)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The example's rig, simulated drives for it, and a bundle."""
    folder, rng = tmp_path_factory.mktemp("push"), np.random.default_rng(0)
    (folder / "pushed.toml").write_text(RIG)
    for number, (label, brightest, distance) in enumerate(
        [("clear", 256, 2), ("blocked", 100, 1)] * 2
    ):
        (drive := folder / f"drive-{number}").mkdir()
        np.savez(
            drive / "camera.npz",
            time=np.arange(40) / 10,
            values=rng.integers(brightest, size=(40, *SHAPE), dtype="u1"),
        )
        sonar = np.column_stack([np.arange(80) / 20, rng.normal(distance, 0.1, (80, 2))])
        np.savetxt(drive / "sonar.csv", sonar, delimiter=",", header="time,left,right")
        (drive / "drive.toml").write_text(f"label = '{label}'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt_rtx", None)
        drives = [folder / "drive-0", folder / "drive-1"]
        export_model(
            Model(), folder / "pushed.toml", drives, folder / "pushed-bundle", training_groups=[]
        )
    return folder


def test_a_program_embeds_the_runtime_and_its_run_replays(home):
    example = examples("docs/push.md", "python")[0]
    lines = subprocess.run(
        [sys.executable, "-c", example],
        cwd=home,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=60,
    ).stdout
    answers = [(line.split()[0], line[line.index("{") :]) for line in lines.splitlines()]
    assert answers.count(("clear", "{}")) > 8
    assert answers.count(("clear", "{'camera': 'timeout'}")) > 8
    check = check_replay(home / "pushed-bundle", home / "pushed-drive")
    assert (check.passed, check.unrecorded, check.ticks) == (True, 0, len(answers))


def test_arrays_are_audited_and_take_faults(home):
    found = audit(home / "pushed-bundle", [home / "drive-2", home / "drive-3"], sweep_windows=8)
    assert [subset.accuracy for subset in found.subsets] == [1, 1, 1]
    assert len(found.sweeps.curves) == 13
    for fault, last in (
        ("occlude=0.9", ("blocked", {})),
        ("bias=-3sd", ("blocked", {})),
        ("drop", ("clear", {"camera": "timeout"})),
    ):
        *_, tick = replay(home / "pushed-bundle", home / "drive-2", faults=[f"camera:{fault}"])
        assert (tick.label, tick.absent) == last
    with pytest.raises(InputError, match="57,600 values in a row"):
        train(home / "pushed.toml", [home / "drive-0"], home / "checkpoint")


def test_past_its_budget_a_sensor_is_recorded_by_its_times_and_replay_says_what_it_cannot_redo(
    home, tmp_path, caplog
):
    (tmp_path / "rig.toml").write_text(
        RIG.replace('"uint8"', '"uint8"\nrecord_mb_per_minute = 0.3')
    )
    rig, rng, live = load_rig(tmp_path / "rig.toml"), np.random.default_rng(0), []
    inlet = Inlet(rig)

    def feed(prediction):
        live.append(prediction)
        if len(live) < 15:
            inlet.push("camera", rng.integers(256, size=SHAPE, dtype="u1"))
        inlet.push("sonar", [np.nan, 1])

    run(
        home / "pushed-bundle",
        tmp_path / "drive",
        rig=rig,
        inlet=inlet,
        on_prediction=feed,
        duration_s=2.2,
    )
    assert sum(map(len, topics(tmp_path / "drive")["/raw/app"])) < 0.3 * 2**20
    replayed = list(replay(home / "pushed-bundle", tmp_path / "drive"))
    states = [
        (then.absent.get("camera"), now.absent.get("camera"))
        for then, now in zip(live, replayed, strict=True)
    ]
    assert list(dict.fromkeys(states))[1:] == [
        (None, None),
        (None, "unrecorded"),
        ("timeout", "timeout"),
    ]
    assert live[-1].absent["sonar"] == "invalid"
    assert "its sensor is left out as `unrecorded`" in caplog.text
    said = limphome("replay", home / "pushed-bundle", tmp_path / "drive", "--check").stdout
    assert f"{states.count((None, 'unrecorded'))} more cannot be redone" in said
    assert [
        outage.reason for outage in inspect(rig, tmp_path / "drive").sensors["camera"].outages
    ] == ["timeout"]


def test_the_default_budget_keeps_the_start_of_every_minute(home):
    packets = Packets.of([(t * 10**9, packet_id("camera"), bytes(2 * 2**20)) for t in range(100)])
    kept = Budget(load_rig(home / "pushed.toml")).apply({"app": packets})["app"]
    assert kept.t_ns[kept.lengths > 0].tolist() == [t * 10**9 for t in (*range(30), *range(60, 90))]


@pytest.mark.parametrize(
    ("sensor", "values", "message"),
    [
        (
            "camera",
            np.zeros((120, 160, 3), "u1"),
            r"takes uint8 \[3, 120, 160\], not uint8 \[120, 160, 3\]",
        ),
        ("camera", np.zeros(SHAPE), "not float64"),
        ("sonr", [1, 2], "Did you mean 'sonar'"),
    ],
)
def test_a_wrong_array_is_refused(home, sensor, values, message):
    with pytest.raises(InputError, match=message):
        Inlet(load_rig(home / "pushed.toml")).push(sensor, values)


def test_a_source_plug_in_feeds_a_run_and_is_started_again_when_it_fails(
    home, tmp_path, monkeypatch
):
    (tmp_path / "rig.toml").write_text(
        RIG.replace('"push"\n', '"push"\n' + examples("docs/push.md", "toml")[1])
    )
    arguments = (
        "run",
        home / "pushed-bundle",
        "--rig",
        tmp_path / "rig.toml",
        "--out",
        tmp_path / "drive",
        "--duration=2.5",
    )
    assert "No installed package has 'my-camera'" in limphome(*arguments, status=2).stderr
    (tmp_path / "own_source.py").write_text(SOURCE)
    (info := tmp_path / "own-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[limphome.sources]\nmy-camera = own_source:frames\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log = limphome(*arguments).stderr
    assert (
        "link app is up"
        in log.partition("the source my-camera has failed: OSError('unplugged')")[2]
    )
    assert (
        sum(tick["label"] == "blocked" for tick in topics(tmp_path / "drive")["/predictions"]) > 12
    )


def array_from_bag(folder, kind, messages, sensor):
    """Write a ROS 1 bag of messages, each given by its fields after the header, and return the
    sensor's rows.
    """
    from rosbags.rosbag1 import Writer
    from rosbags.typesys import Stores, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC)
    (folder / "run.bag").unlink(missing_ok=True)
    with Writer(folder / "run.bag") as bag:
        connection = bag.add_connection("/it", f"sensor_msgs/msg/{kind}", typestore=store)
        for t, fields in enumerate(messages, 1):
            header = store.types["std_msgs/msg/Header"](
                t, store.types["builtin_interfaces/msg/Time"](0, 0), ""
            )
            message = store.types[connection.msgtype](header, *fields)
            bag.write(connection, t * 10**8, store.serialize_ros1(message, connection.msgtype))
    links = RIG.partition("[sensors")[0].replace('"push"', '"push"\ntopic = "/it"')
    (folder / "rig.toml").write_text(f"{links}[sensors.s]\nlink = 'app'\nrate_hz = 10\n{sensor}")
    (step,) = Drive(folder, load_rig(folder / "rig.toml")).steps()[1]
    return step.arrivals[0].rows


def from_bag(*arguments):
    return array_from_bag(*arguments).tolist()


@pytest.mark.parametrize(
    ("encoding", "stored"), [("mono8", "u1"), ("16UC1", ">u2"), ("32FC1", "<f4")]
)
def test_an_image_in_a_bag_keeps_its_type(tmp_path, encoding, stored):
    pixels = np.arange(248, 256).astype(stored)
    image = (2, 4, encoding, int(stored[0] == ">"), 4 * pixels.itemsize, pixels.view("u1"))
    rows = array_from_bag(tmp_path, "Image", [image], "shape = [2, 4]")
    assert rows.dtype == pixels.dtype.newbyteorder("=")
    assert rows.tolist() == [pixels.tolist()]


def test_images_are_read_from_a_bag_with_their_channels_first_or_last(tmp_path):
    colour, depth = np.arange(24, dtype="u1").reshape(2, 4, 3), np.arange(1000, 1008, dtype="u2")
    padded = [(2, 4, "rgb8", 0, 14, np.pad(colour.reshape(2, 12), ((0, 0), (0, 2))).ravel())]
    assert from_bag(tmp_path, "Image", padded, "shape = [2, 4, 3]") == [colour.ravel().tolist()]
    assert from_bag(tmp_path, "Image", padded, "shape = [3, 2, 4]") == [
        colour.transpose(2, 0, 1).ravel().tolist()
    ]
    assert from_bag(
        tmp_path, "Image", [(2, 4, "16UC1", 0, 8, depth.view("u1"))], "shape = [2, 4]"
    ) == [depth.tolist()]
    with pytest.raises(InputError, match=r"has images of \[2, 4, 3\]"):
        from_bag(tmp_path, "Image", padded, "shape = [4, 2, 3]")


def test_a_scans_empty_beams_are_filled_and_joints_are_taken_by_name(tmp_path):
    scan, none = np.array([1, np.inf, 3], "f4"), np.zeros(0)
    sensor = "shape = [3]\nfield = 'ranges'\nfill = 30"
    assert from_bag(tmp_path, "LaserScan", [(*[0.0] * 7, scan, scan)], sensor) == [[1, 30, 3]]
    joints = [
        (names, none, np.array([1.0, 2.0]), none)
        for names in (["l", "r"], ["pan", "tilt"], ["r", "l"])
    ]
    assert from_bag(tmp_path, "JointState", joints, "signals = ['velocity[l]']") == [[1], [2]]
    with pytest.raises(InputError, match=r"Name one, as in position\[l\]"):
        from_bag(tmp_path, "JointState", joints, "signals = ['velocity[0]']")


def test_a_camera_that_is_pushed_too_fast_costs_no_other_sensor_a_row(home, caplog):
    inlet, link = Inlet(rig := load_rig(home / "pushed.toml")), rig.links["app"]
    inlet.open(link)
    for _ in range(400):
        inlet.push("sonar", [1, 2])
        inlet.push("camera", np.zeros(SHAPE, "u1"))
    assert sum(number == packet_id("sonar") for _, number, _ in inlet.take(link)) == 400
    assert caplog.text.count("camera is pushed faster") == 1
