import shutil
import time
from datetime import timedelta

import numpy as np
import pytest

from limphome.runtime import InputError, label, list_labels, load_dataset
from limphome.runtime.drives.drive import Drive
from limphome.runtime.recording.reader import Recording
from limphome.runtime.rig.targets import labels_of
from support.commands import contents, limphome, refusal, start
from support.recordings import topics
from support.rigs import MS, frame, make_rig, run_core

REFERENCE = """
[reference]
link = "chassis"
signal = "MOTORS.curL"
edges = [4.3]
names = ["asphalt", "sand"]
"""


@pytest.fixture(scope="module")
def live(material, bundle, tmp_path_factory):
    """A run in another time zone, with a reference signal, and labelled twice while it went on."""
    folder = tmp_path_factory.mktemp("labelled")
    shutil.copy(material.rig.with_name("vehicle.dbc"), folder)
    (folder / "rig.toml").write_text(material.rig.read_text() + REFERENCE)
    with (
        start("play", folder / "rig.toml", material.held_out[0]) as player,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TZ", "EST5")
        rig, said = player.stdout.readline().strip(), []
        with start(
            "run", bundle, "--under", folder / "drives", "--rig", rig, "--duration=4", "--jsonl"
        ) as run:
            for name in ("Mud", "gravel"):
                for _ in range(10):
                    run.stdout.readline()
                said.append(time.monotonic_ns())
                label(folder / "drives", name, tags={"driver": name.lower()})
            log = run.communicate()[1]
    return folder / "drives/00001", said, log


def test_a_label_given_during_the_drive_holds_from_that_moment(live):
    drive, said, _ = live
    first, second = list_labels(drive)
    expected = (np.array(said) - Recording(drive).header.start_monotonic_ns) / 1e9
    assert [first.start_s, second.start_s] == pytest.approx(expected, abs=0.5)
    assert (first.label, first.end_s, second.end_s, second.tags) == (
        "mud",
        second.start_s,
        None,
        {"driver": "gravel"},
    )
    assert "is not being recorded, so say from when" in refusal("label", drive, "mud")


def test_a_run_with_a_reference_logs_its_accuracy_by_subset_and_regime(live):
    drive, _, log = live
    ticks = [tick for tick in topics(drive)["/predictions"] if len(tick["present"]) == 3]
    right = np.mean([tick["label"] == tick["truth"] for tick in ticks])
    assert {tick["truth"] for tick in ticks} <= {"asphalt", "sand"}
    rows = [line.split() for line in log.partition("Accuracy so far:")[2].splitlines()]
    assert ["imu+current+odometry", "all", str(len(ticks)), f"{right:.1%}"] in rows
    assert any(row[1].startswith("speed=") for row in rows if row)


def test_what_a_person_says_goes_before_the_reference(live):
    drive = Drive(live[0], Recording(live[0]).rig)
    ((step, truth),) = drive.labelled(*drive.steps())
    labels = labels_of(truth["class"])
    early = step.block.ticks_ns < list_labels(live[0])[0].start_s * 1e9
    assert set(labels[early]) - {-1} in ({0}, {2}, {0, 2})
    assert set(labels[~early]) == {3, 1}


def test_later_labels_correct_earlier_ones_and_never_touch_the_other_files(live, copy):
    (drive := copy(live[0])).joinpath("labels.jsonl").unlink()
    (drive / "labels.csv").write_text("Trial 1\nStart;End;Label\n0;3;sand\n3,5;4;gravel\n")
    before = contents(drive)
    limphome("label", drive, "mud", "--from=1", "--to=2", "--tag", "weather=wet")
    label(drive, "asphalt", start=2.5)
    shown = limphome("label", drive, "--clear", "--from=0", "--to=0.5").stdout
    assert [(span.label, span.start_s, span.end_s) for span in list_labels(drive)] == [
        (None, 0, 0.5),
        ("sand", 0.5, 1),
        ("mud", 1, 2),
        ("sand", 2, 2.5),
        ("asphalt", 2.5, 3.5),
        ("gravel", 3.5, 4),
    ]
    assert shown == limphome("label", drive).stdout
    assert "weather=wet" in shown
    assert before.items() < contents(drive).items()


@pytest.mark.parametrize(
    "spelling",
    ["{:%Y-%m-%d %H:%M:%S.%f}", "{:%Y/%m/%d %H:%M:%S.%f}", "{:%Y-%m-%dT%H:%M:%S.%f%z}", "utc"],
)
def test_dates_are_on_the_recordings_wall_clock_and_in_its_zone_unless_they_say(
    live, copy, spelling
):
    (drive := copy(live[0])).joinpath("labels.jsonl").unlink()
    started = Drive(drive, Recording(drive).rig).zero
    assert started.utcoffset() == timedelta(hours=-5)
    dates = [
        started + timedelta(seconds=seconds + 5 * 3600 * (spelling == "utc"))
        for seconds in (1, 2, 3)
    ]
    texts = [
        ("{:%Y-%m-%dT%H:%M:%S.%f}Z" if spelling == "utc" else spelling).format(date)
        for date in dates
    ]
    (drive / "labels.csv").write_text(f"start,end,label\n{texts[0]},{texts[1]},sand\n")
    spans = label(drive, "mud", start=texts[2])
    assert [spans[0].start_s, spans[0].end_s, spans[1].start_s] == pytest.approx(
        [1, 2, 3], abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("snad", {"start": 1}, "Did you mean 'sand'"),
        ("sand", {"start": 2, "end": 1}, "must end after it starts"),
        ("sand", {"start": "noon"}, "in seconds, or like"),
        ("sand", {"start": 99}, "misses it"),
        ("sand", {"start": "nan"}, "is no time"),
    ],
)
def test_a_wrong_label_is_refused_and_leaves_no_trace(live, name, options, message):
    before = contents(live[0])
    with pytest.raises(InputError, match=message):
        label(live[0], name, **options)
    assert contents(live[0]) == before


def test_a_correction_keeps_the_tags_and_a_line_that_a_power_cut_tore_costs_only_itself(live, copy):
    with (drive := copy(live[0])).joinpath("labels.jsonl").open("a") as file:
        file.write('{"version":1,"start_s":1')
    assert list_labels(drive) == list_labels(live[0])
    assert vars(label(drive, "sand", start=3.9)[-1]) == {
        "start_s": 3.9,
        "end_s": None,
        "label": "sand",
        "tags": {"driver": "gravel"},
    }


def test_a_drive_of_logs_is_labelled_with_the_rigs_classes(material, copy):
    drive = copy(material.training[0])
    assert "name its classes with --rig" in refusal("label", drive, "mud", "--from=0")
    label(drive, "mud", start=0, end=40, rig=material.rig)
    assert set(load_dataset(material.rig, [drive]).labels) == {3}


def test_a_reference_gives_the_class_of_its_code_and_none_when_that_is_unknown_or_stale():
    reference = {
        "link": "bus",
        "signal": "GEAR.gear",
        "timeout_s": 0.15,
        "values": {"q": [1, 2], "p": 7},
    }
    rig = make_rig({"s": {"link": "port", "rate_hz": 100, "signals": ["x"]}}, reference=reference)
    frames = [frame(at * 100 * MS, 258, code) for at, code in enumerate([7, 1, 2, 3, 0, 7])]
    (step,) = run_core(rig, {"bus": frames}, 800 * MS, ticks_ns=range(0, 800 * MS, 100 * MS))
    assert labels_of(step.references["class"]).tolist() == [0, 1, 1, -1, -1, 0, 0, -1]


@pytest.mark.parametrize("values", [{"p": 1, "q": 1}, {"p": 0.5}, {"r": 1}])
def test_a_wrong_reference_is_refused(values):
    with pytest.raises(InputError, match=r"reference\.values"):
        make_rig(
            {"s": {"link": "port", "rate_hz": 1, "signals": ["x"]}},
            reference={"link": "port", "signal": "y", "values": values},
        )
