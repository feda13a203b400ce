"""Recordings against power cuts, damage and bad disks, on a simulated clock."""

import errno
import gc
import io
import json
import logging
import os
import random
import resource
import shutil
import struct
import threading
from pathlib import Path

import can
import jsonschema
import pytest
import zstandard
from mcap.reader import make_reader

from limphome.calibration import audit
from limphome.runtime import InputError, Storage, check_replay, inspect, load_bundle, replay
from limphome.runtime.recording import backlog, segment
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.records import decode_packets
from limphome.runtime.recording.storage import FolderLock, segments_in
from support.commands import limphome, refusal
from support.recordings import chunks_of, gaps_in, read, simulated_run, topics
from support.system import resident_mb
from support.vehicle import SOAK

pytestmark = pytest.mark.field


@pytest.fixture(scope="module")
def drive(masked_bundle, tmp_path_factory):
    """Three segments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "SEGMENT_NS", 5 * 10**9)
        return simulated_run(
            masked_bundle, tmp_path_factory.mktemp("recording") / "drive", 15
        ).folder


def test_closed_segments_pass_the_librarys_reader_and_each_replays_by_itself(
    drive, masked_bundle, tmp_path
):
    assert [tick["tick"] for tick in topics(drive)["/ticks"]] == list(range(1, 151))
    whole = {tick.t: tick for tick in replay(masked_bundle, drive)}
    assert (check_replay(masked_bundle, drive).ticks, len(segments_in(drive))) == (150, 3)
    for path in segments_in(drive)[1:]:
        (alone := tmp_path / path.stem).mkdir()
        shutil.copy(path, alone)
        check = check_replay(masked_bundle, alone)
        assert (check.passed, check.gaps, check.ticks + check.in_gaps) == (True, 1, 50)
        assert check.ticks > 25
        *_, last = replay(masked_bundle, alone)
        assert last.probs == pytest.approx(whole[last.t].probs, abs=1e-5)


def test_every_message_fits_its_schema_which_has_only_what_foxglove_reads(drive):
    def plain(schema):
        inner = {
            "object": lambda: schema["properties"].values(),
            "array": lambda: [schema["items"]],
        }
        return schema["type"] in ("number", "integer", "string", "boolean") or all(
            map(plain, inner[schema["type"]]())
        )

    def strict(schema):
        inner = {name: strict(each) for name, each in schema.get("properties", {}).items()}
        return schema | {"properties": inner, "additionalProperties": False}

    seen = set()
    with segments_in(drive)[0].open("rb") as file:
        for schema, channel, message in make_reader(file).iter_messages():
            if channel.message_encoding == "json":
                assert (schema.encoding, plain(json.loads(schema.data))) == ("jsonschema", True)
                jsonschema.Draft7Validator(strict(json.loads(schema.data))).validate(
                    json.loads(message.data)
                )
                seen.add(channel.topic)
    assert seen >= {"/ticks", "/events", "/predictions", "/health"}
    health = topics(drive)["/health"]
    assert {each["current"]["state"] for each in health} == {
        "starting",
        "present",
        "link_down",
        "refilling",
    }
    assert health[-1]["imu"] == {"present": True, "state": "present", "rate_hz": 100, "age_s": 0}


def test_a_segment_cut_at_any_byte_or_ending_in_zeros_gives_its_whole_chunks_and_no_more(
    masked_bundle, tmp_path
):
    logging.disable(logging.WARNING)
    (path,) = segments_in(simulated_run(masked_bundle, tmp_path / "drive", 2).folder)
    content, chunks, whole = path.read_bytes(), chunks_of(path), read(path.parent)
    edges = [end + off for _, end, _ in chunks for off in (-1, 0)]
    cuts, refused = range(len(content)) if SOAK else [*range(0, len(content), 211), *edges], set()
    for cut in cuts:
        for zeros in (0, 5000):
            path.write_bytes(left := content[:cut] + bytes(zeros))
            times = [t for _, end, own in chunks if left[:end] == content[:end] for t in own]
            try:
                assert read(path.parent) == [each for each in whole if each[0] in times]
            except InputError:
                refused.add(cut)
    logging.disable(logging.NOTSET)
    assert max(refused) < chunks[0][0]  # within the header, which is synced as the run starts
    print(f"\n{len(cuts)} cuts of {len(content)} bytes, each also with zeros after it")


def test_damage_costs_its_chunk_only_and_is_a_gap_and_no_outage(drive, masked_bundle, copy, caplog):
    folder, whole, rng = copy(drive), read(drive), random.Random(0)
    rig, outages = load_bundle(masked_bundle).rig, {"imu": set(), "current": {"link_down"}}
    settling_s = max(
        sensor.window_rows / sensor.rate_hz + sensor.frozen_limit.seconds for sensor in rig.sensors
    )
    for path in segments_in(folder)[:2]:
        content = path.read_bytes()
        for start, end, times in chunks_of(path)[:: 1 if SOAK else 3]:
            at = rng.choice([start + 3, start + 38, rng.randrange(start + 60, end - 8)])
            path.write_bytes(
                content[:at]
                + bytes(byte ^ 0x55 for byte in content[at : at + 4])
                + content[at + 4 :]
            )
            assert read(folder) == [each for each in whole if each[0] not in times]
            assert (
                f"has a gap from {times[0] / 1e9 - 0.1:.2f} to {times[-1] / 1e9:.2f} s: that part"
                in caplog.text
            )
            check, found = check_replay(masked_bundle, folder), inspect(rig, folder)
            assert (check.passed, check.gaps, check.ticks + check.in_gaps) == (
                True,
                1,
                150 - len(times),
            )
            assert check.in_gaps <= 10 * (settling_s + 2)  # the bus may be down for 2 s of it
            for name, allowed in outages.items():
                assert {outage.reason for outage in found.sensors[name].outages} <= allowed
            assert found.sensors["imu"].max_gap_s < 0.05
        path.write_bytes(content)


def test_the_check_tells_a_gap_from_a_disagreement(drive, masked_bundle, copy, monkeypatch):
    folder = copy(drive)
    segments_in(folder)[1].unlink()
    assert "Gaps: 1. " in limphome("replay", masked_bundle, folder, "--check").stdout
    assert "lack 5.0 s in gaps" in " ".join(
        audit(masked_bundle, [folder], sweep_windows=0).cautions
    )
    segments_in(folder)[0].unlink()
    monkeypatch.setattr(
        "limphome.runtime.inference.kinds.classes.softmax", lambda logits, _: logits * 0 + 0.25
    )
    assert "a probability differs" in check_replay(masked_bundle, folder).first_disagreement


def test_a_damaged_header_or_end_and_another_drives_data_are_not_believed(
    drive, masked_bundle, copy, tmp_path, caplog
):
    folder, whole = copy(drive), read(drive)
    first, _, last = segments_in(folder)
    first.write_bytes(first.read_bytes().replace(b"(0.0001,0)", b"(0.0002,0)"))
    assert Recording(folder).rig == Recording(drive).rig
    start, _, times = chunks_of(last)[-1]
    other = segments_in(simulated_run(masked_bundle, tmp_path / "other", 20).folder)[0].read_bytes()
    last.write_bytes(last.read_bytes()[: start + 50] + other)
    assert read(folder) == [each for each in whole if each[0] < times[0]]
    assert "is damaged or missing, so it is read up to its last whole tick" in caplog.text
    assert f"{last} holds blocks of another run" in caplog.text


def test_an_oversized_record_is_passed_over_under_a_memory_cap(drive, masked_bundle, copy):
    path = segments_in(copy(drive))[1]
    packer = zstandard.ZstdCompressor().compressobj(2**32)
    bomb = b"".join([*(packer.compress(bytes(2**26)) for _ in range(64)), packer.flush()])
    content, (start, end, _) = path.read_bytes(), chunks_of(path)[2]
    records = [
        struct.pack("<BQ16xQI8sQ", 6, 40 + packed, unpacked, 1, b"\4\0\0\0zstd", packed) + bomb
        for packed, unpacked in ((len(bomb), 2**32), (len(bomb), 1000), (2**40, 1000))
    ]
    path.write_bytes(content[:start] + b"".join(records) + content[end:])
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))}
    assert "Gaps: 1." in limphome("replay", masked_bundle, path.parent, "--check", **capped).stdout


class PowerCut:
    """A layer over the real files that knows which bytes and names have been synced, and can
    discard the rest.
    """

    def __init__(self, monkeypatch):
        self._sizes, self._names, self._lock = {}, set(), threading.Lock()
        monkeypatch.setattr(os, "fsync", self._fsync)

    def _fsync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        with self._lock:
            self._names |= set(path.iterdir()) if path.is_dir() else set()
            self._sizes[path] = path.stat().st_size

    def survivors(self, root, to, rng):
        """What was not synced is gone, or zeros."""
        with self._lock:
            for path in root.rglob("*.mcap"):
                if all(
                    each in self._names for each in (path, *path.parents) if root in each.parents
                ):
                    (left := to / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                    left.write_bytes(
                        path.read_bytes()[: self._sizes.get(path, 0)] + bytes(rng.choice([0, 4096]))
                    )


def test_a_power_cut_at_any_tick_loses_under_a_second(masked_bundle, tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    layer, rng, cuts = PowerCut(monkeypatch), random.Random(0), []
    monkeypatch.setattr(segment, "SEGMENT_NS", 2 * 10**9)

    def cut(t_s):
        if t_s >= 0.4:
            layer.survivors(disk, tmp_path / f"cut-{t_s}", rng)
            cuts.append(t_s)

    storage = Storage(disk / "new/drives", numbered=True)
    whole = read(simulated_run(masked_bundle, storage, 21 if SOAK else 5, cut).folder)
    losses = []
    for t_s in cuts:
        left = read(tmp_path / f"cut-{t_s}/new/drives/00001")
        assert left == whole[: len(left)]
        losses.append(t_s - len(left) / 10)
    assert 0 < max(losses) < 1
    assert check_replay(masked_bundle, tmp_path / "cut-4.3/new/drives/00001").passed
    print(f"\n{len(cuts)} power cuts lost at most {max(losses):.1f} s")


def test_behind_a_stuck_disk_raw_data_goes_first_and_then_the_rest(
    masked_bundle, tmp_path, monkeypatch
):
    moving = threading.Event()
    moving.set()
    monkeypatch.setattr(backlog, "MAX_BLOCKS", 40)
    monkeypatch.setattr(os, "fsync", lambda descriptor: moving.wait())
    stuck = lambda t_s: 2 <= t_s < 10  # noqa: E731
    ran = simulated_run(
        masked_bundle, tmp_path / "out", 14, lambda t: moving.clear() if stuck(t) else moving.set()
    )
    (gap,), answered = gaps_in(ran.folder)
    assert (gap.cause, ran.problem) == ("the disk is too slow",) * 2
    assert gap.start_s == pytest.approx(4.4, abs=0.3)
    assert 10 <= gap.end_s <= 10.6
    assert sum(gap.start_s < t < 9 for t in answered) == 20
    assert check_replay(masked_bundle, ran.folder).passed


def test_a_filling_disk_keeps_its_floor_and_recording_resumes(masked_bundle, tmp_path, monkeypatch):
    free, plan = [1000], {2: 400, 4: 200, 6: 1000, 9: 100}
    monkeypatch.setattr(FolderLock, "free_mb", lambda _: free[0])
    ran = simulated_run(
        masked_bundle, tmp_path / "out", 10, lambda t: free.insert(0, plan.get(t, free[0]))
    )
    gaps, answered = gaps_in(ran.folder)
    raw, everything = (f"under {limit} MB of the disk is free" for limit in (512, 256))
    assert [(gap.start_s, gap.end_s, gap.cause) for gap in gaps] == [
        (2, 4, raw),
        (4, 6, everything),
        (8.8, 10, everything),
    ]
    assert [t for t in answered if 2 < t <= 6] == [tick / 10 for tick in range(21, 41)]
    notices = [event["name"] for event in topics(ran.folder)["/events"] if event["kind"] == "disk"]
    assert (notices[0], notices[-1]) == ("no raw data", "everything")
    assert check_replay(masked_bundle, ran.folder).passed


def test_after_a_disk_error_a_new_segment_begins(masked_bundle, tmp_path, monkeypatch):
    broken, fsync = [], os.fsync

    def failing(descriptor):
        if broken[-1:] == [True]:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    monkeypatch.setattr(os, "unlink", lambda path, **_: failing(1))
    monkeypatch.setattr(Path, "unlink", os.unlink)
    ran = simulated_run(
        masked_bundle, tmp_path / "out", 16, lambda t_s: broken.append(2 <= t_s < 9)
    )
    (gap,), _ = gaps_in(ran.folder)
    assert (gap.cause, len(segments_in(ran.folder))) == ("Read-only file system", 3)
    assert (gap.start_s, gap.end_s) == pytest.approx((2.4, 12.6), abs=0.5)
    assert check_replay(masked_bundle, ran.folder).passed


def test_a_run_outlasts_a_change_of_directory_and_the_removal_of_its_drive(
    masked_bundle, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    steps = {1: lambda: os.chdir("/"), 2: lambda: shutil.rmtree(tmp_path / "out")}
    simulated_run(masked_bundle, "out", 10, lambda t_s: steps.get(t_s, int)())
    (gap,), answered = gaps_in(tmp_path / "out")
    assert (gap.end_s, answered[-1]) == (pytest.approx(7.6, abs=0.5), 10)


def test_a_sector_that_cannot_be_read_costs_its_chunk(drive, monkeypatch):
    path, whole, pread = segments_in(drive)[1], read(drive), os.pread
    start, end, times = chunks_of(path)[4]

    def failing(descriptor, size, at):
        if (
            os.fstat(descriptor).st_ino == path.stat().st_ino
            and at <= (start + end) // 2 < at + size
        ):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(descriptor, size, at)

    monkeypatch.setattr(os, "pread", failing)
    assert read(drive) == [each for each in whole if each[0] not in times]


def test_a_fault_in_the_recorder_is_told(masked_bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(segment.Segment, "write", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in simulated_run(masked_bundle, tmp_path / "out", 2).problem
    assert "recording nothing: the recorder has failed" in caplog.text


def test_two_runs_cannot_take_one_folder(tmp_path):
    storage = Storage(tmp_path / "drive")
    first = FolderLock(storage)
    with pytest.raises(InputError, match="in use by another run"):
        FolderLock(storage)
    first.release()
    assert [FolderLock(Storage(tmp_path, numbered=True)).folder.name for _ in range(2)] == [
        "00001",
        "00002",
    ]


def test_the_can_data_exports_as_a_log_that_python_can_reads(drive, material):
    text = limphome("candump", drive).stdout
    frames = [
        (round(m.timestamp * 1e9), m.arbitration_id, m.data)
        for m in can.CanutilsLogReader(io.StringIO(text))
    ]
    assert frames == decode_packets(topics(drive)["/raw/chassis"]).each()
    assert "Did you mean 'chassis'?" in refusal("candump", drive, "--link=chasis")
    assert "holds no recording" in refusal("candump", material.held_out[0])


@pytest.mark.long
def test_memory_stays_level_through_a_simulated_day(masked_bundle, tmp_path, monkeypatch):
    seconds, samples = 24 * 3600 if SOAK else 600, []
    monkeypatch.setattr(segment, "SEGMENT_NS", segment.SEGMENT_NS if SOAK else 60 * 10**9)
    # or pytest would keep every line
    monkeypatch.setattr(logging.getLogger("limphome"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("limphome"), "handlers", [logging.NullHandler()])

    def sample(t_s):
        if t_s % (seconds / 24) == 0:
            samples.append((resident_mb(), len(gc.get_objects())))

    ran = simulated_run(
        masked_bundle, tmp_path / "out", seconds, sample, patient=lambda t_s: t_s % 2 == 0
    )
    (memory, objects), later = samples[3], samples[4:]
    assert ran.problem is None
    assert max(each for each, _ in later) - memory < 5
    assert min(each for _, each in later[-4:]) - objects < 2000
    print(
        f"\nIn {seconds / 3600:.1f} simulated hours, memory grew by {max(later)[0] - memory:.1f} MB"
    )
