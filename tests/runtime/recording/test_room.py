"""`--delete-old` and the numbers of drives, with real files on a disk whose size is simulated."""

import os
import shutil
from types import SimpleNamespace

import pytest

from limphome.runtime import Storage, check_replay, inspect, load_bundle, replay
from limphome.runtime.recording import segment
from limphome.runtime.recording.reader import Gap, Recording
from limphome.runtime.recording.storage import FolderLock, numbered_in, segments_in
from support.recordings import gaps_in, simulated_run, topics

pytestmark = pytest.mark.field

MB = 2**20


class Disk:
    """Ten old drives, each of two segments of 1 MB. What is free follows the sizes of the files."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        for number in range(1, 11):
            (folder / f"{number:05}").mkdir(parents=True)
            for name in ("segment-0000.mcap", "segment-0001.mcap"):
                (folder / f"{number:05}" / name).write_bytes(bytes(MB))
        self.leave_free(10_000)
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(free=self.size - self.used())
        )

    def used(self):
        return sum(path.stat().st_blocks * 512 for path in self.folder.glob("*/*"))

    def leave_free(self, free_mb):
        self.size = self.used() + free_mb * MB

    def segments_left(self):
        """Of each old drive that is still there."""
        return {
            int(drive.name): len(segments_in(drive))
            for drive in numbered_in(self.folder)
            if int(drive.name) <= 10
        }

    def run(self, bundle, seconds, each_tick=lambda t_s: None, *, delete_old=True):
        return simulated_run(
            bundle, Storage(self.folder, numbered=True, delete_old=delete_old), seconds, each_tick
        )


ALL = dict.fromkeys(range(1, 11), 2)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path / "drives", monkeypatch)


@pytest.mark.parametrize("free_mb", [600, 400, 100])
def test_nothing_goes_if_there_is_room_or_if_all_of_it_would_not_help(disk, masked_bundle, free_mb):
    disk.leave_free(free_mb)
    disk.run(masked_bundle, 1)
    assert disk.segments_left() == ALL


def test_nothing_goes_unless_asked(disk, masked_bundle):
    disk.leave_free(510)
    assert (
        disk.run(masked_bundle, 1, delete_old=False).problem == "under 512 MB of the disk is free"
    )
    assert disk.segments_left() == ALL


@pytest.mark.parametrize(
    ("free_mb", "problem"), [(509.5, None), (253.5, "under 512 MB of the disk is free")]
)
def test_just_enough_of_the_oldest_goes_and_the_run_says_so(
    disk, masked_bundle, caplog, free_mb, problem
):
    disk.leave_free(free_mb)
    ran = disk.run(masked_bundle, 2)
    assert disk.segments_left() == {2: 1} | dict.fromkeys(range(3, 11), 2)
    assert (ran.problem, len(gaps_in(ran.folder)[1])) == (problem, 20)
    deleted = [
        ("drive", f"{disk.folder}/00001"),
        ("segment", f"{disk.folder}/00002/segment-0000.mcap"),
    ]
    events = topics(ran.folder)["/events"]
    assert [
        (event["detail"], event["name"]) for event in events if event["kind"] == "deleted"
    ] == deleted
    for kind, name in deleted:
        assert f"deleted the old {kind} {name}, to make room" in caplog.text


def test_drives_that_are_labelled_under_way_or_would_free_nothing_are_spared(
    disk, masked_bundle, tmp_path
):
    (disk.folder / "00001/labels.csv").touch()
    (disk.folder / "00002/drive.toml").touch()
    for path in segments_in(disk.folder / "00003"):
        os.link(path, tmp_path / path.name)
    shutil.move(disk.folder / "00004", tmp_path / "aside")
    other_run = FolderLock(Storage(disk.folder / "00004"))
    shutil.copytree(tmp_path / "aside", other_run.folder, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "aside", disk.folder / "mine")
    disk.leave_free(510.5)
    assert disk.run(masked_bundle, 1).problem is None
    other_run.release()
    assert disk.segments_left() == {number: 2 for number in ALL if number != 5}
    assert len(segments_in(disk.folder / "mine")) == 2


def test_nothing_is_fed_to_a_program_that_is_filling_the_disk(disk, masked_bundle):
    disk.leave_free(520)
    disk.run(masked_bundle, 4, lambda t_s: disk.leave_free(520 - 10 * t_s))
    assert disk.segments_left() == ALL


def test_room_is_made_once_that_program_has_stopped(disk, masked_bundle):
    ran = disk.run(masked_bundle, 3, lambda t_s: disk.leave_free(510.5) if t_s == 1 else None)
    assert disk.segments_left() == dict.fromkeys(range(2, 11), 2)
    (gap,), _ = gaps_in(ran.folder)
    assert gap.end_s - gap.start_s < 1


def test_deleting_pauses_when_it_frees_nothing(disk, masked_bundle, monkeypatch):
    monkeypatch.setattr(FolderLock, "free_mb", lambda _: 510.5)
    disk.run(masked_bundle, 3)
    assert disk.segments_left() == dict.fromkeys(range(2, 11), 2)


def test_a_long_run_frees_its_own_oldest_segments_and_the_rest_reads_right(
    disk, masked_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(segment, "SEGMENT_NS", 2 * 10**9)
    whole = simulated_run(masked_bundle, tmp_path / "whole", 20).folder
    for drive in numbered_in(disk.folder):
        (drive / "labels.csv").touch()
    disk.leave_free(512.4)
    ran = disk.run(masked_bundle, 20)
    assert (ran.problem, disk.segments_left()) == (None, ALL)
    names = [path.name for path in segments_in(ran.folder)]
    assert 2 < len(names) < 8
    assert names == [path.name for path in segments_in(whole)[-len(names) :]]
    start_s = topics(ran.folder)["/ticks"][0]["since_ns"] / 1e9
    found = inspect(load_bundle(masked_bundle).rig, ran.folder)
    assert found.gaps == [Gap(0, start_s, "its first segments have been deleted or moved away")]
    for name, sensor in inspect(load_bundle(masked_bundle).rig, whole).sensors.items():
        ends_s = [outage.end_s for outage in sensor.outages if outage.end_s > start_s]
        assert [outage.end_s for outage in found.sensors[name].outages] == ends_s
    assert check_replay(masked_bundle, ran.folder).passed
    *_, last = replay(masked_bundle, ran.folder)
    *_, expected = replay(masked_bundle, whole)
    assert (last.t, last.probs) == (20, pytest.approx(expected.probs, abs=1e-5))


def test_a_segment_that_goes_while_its_drive_is_being_read_is_a_gap(
    masked_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(segment, "SEGMENT_NS", 10**9)
    folder = simulated_run(masked_bundle, tmp_path / "drive", 2).folder
    recording = Recording(folder)
    segments_in(folder)[0].unlink()
    assert [block.gap for block, _ in recording.spans(10**10)] == [True, False]


def test_no_number_is_used_twice_in_a_folder(masked_bundle, tmp_path):
    storage = Storage(tmp_path / "drives", numbered=True)
    (tmp_path / "drives/00007").mkdir(parents=True)
    names = []
    for _ in range(3):
        names.append(simulated_run(masked_bundle, storage, 1).folder.name)
        for drive in numbered_in(storage.folder):
            shutil.move(drive, tmp_path)
    assert names == ["00008", "00009", "00010"]
    assert [path.name for path in storage.folder.iterdir()] == [".last-drive-00010"]


def test_a_run_that_is_refused_leaves_no_new_folder(tmp_path):
    FolderLock(Storage(tmp_path / "new/drives", numbered=True)).release(discard=True)
    assert not list(tmp_path.iterdir())
