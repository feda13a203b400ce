"""Damage where a segment keeps its header and rig, and folders that mix runs."""

import logging
import random
import shutil
import tarfile

import pytest
from mcap.reader import make_reader
from mcap.writer import Writer

from limphome.runtime import InputError, check_replay
from limphome.runtime.recording import segment
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.storage import segments_in
from support.commands import refusal
from support.recordings import chunks_of, read, simulated_run
from support.vehicle import SOAK

pytestmark = pytest.mark.field

START_BYTES = 3072
SAMPLED_BITS = 150


@pytest.fixture(scope="module")
def drive(masked_bundle, tmp_path_factory):
    """One segment."""
    return simulated_run(masked_bundle, tmp_path_factory.mktemp("start") / "drive", 3).folder


@pytest.fixture(scope="module")
def other(masked_bundle, tmp_path_factory):
    """Three segments of another run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "SEGMENT_NS", 2 * 10**9)
        return simulated_run(masked_bundle, tmp_path_factory.mktemp("start") / "other", 6).folder


@pytest.fixture(scope="module")
def release(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(data / "released/deab897.tar.xz") as archive:
        archive.extractall(
            folder, [member for member in archive if "/trial/" in member.name], filter="data"
        )
    return folder


@pytest.fixture
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def attachment_places(path):
    """Return where each attachment begins and ends, by the mcap library's own index."""
    with path.open("rb") as file:
        indexes = make_reader(file).get_summary().attachment_indexes
    return [(index.offset, index.offset + index.length) for index in indexes]


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def bits_to_flip(path):
    """A sample, and one bit in each byte of the magic, the MCAP header, and each attachment's frame
    and CRC.
    """
    if SOAK:
        return range(8 * START_BYTES)
    rng = random.Random(0)
    framing = list(range(33))
    for start, end in attachment_places(path):
        framing += [*range(start, start + 80), *range(end - 4, end)]
    chosen = [8 * at + rng.randrange(8) for at in framing if at < START_BYTES]
    return chosen + rng.sample(range(8 * START_BYTES), SAMPLED_BITS)


def assert_a_flip_costs_only_its_chunk(folder):
    (path,) = segments_in(folder)
    bits = bits_to_flip(path)
    chunks = chunks_of(path)[:4]
    content = path.read_bytes()[: chunks[-1][1]]  # which makes each reading quick
    path.write_bytes(content)
    sound = Recording(folder)
    whole = read(folder)
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        found = Recording(folder)
        assert (found.header, found.rig.files) == (sound.header, sound.rig.files), bit
        touched = [
            t_ns for start, end, times in chunks if start <= bit // 8 < end for t_ns in times
        ]
        if touched or bit % 16 == 0:
            assert read(folder) in (whole, [tick for tick in whole if tick[0] not in touched]), bit


def test_a_flipped_bit_at_the_start_of_a_lone_segment_costs_no_more_than_a_chunk(
    drive, copy, quiet
):
    assert_a_flip_costs_only_its_chunk(copy(drive))


@pytest.mark.parametrize("name", ["vehicle", "camera"])
def test_the_same_holds_for_released_recordings_which_have_no_second_copy(
    release, name, copy, quiet
):
    folder = copy(release / name / "trial")
    assert Recording(folder).header.version == 1
    assert_a_flip_costs_only_its_chunk(folder)


@pytest.mark.parametrize("size", [512, 4096])
@pytest.mark.parametrize("filling", [bytes, random.Random(0).randbytes], ids=["zeros", "noise"])
def test_a_lost_first_sector_costs_only_its_chunks(
    drive, masked_bundle, copy, caplog, size, filling
):
    (path,) = segments_in(copy(drive))
    lost = [t_ns for start, _, times in chunks_of(path) if start < size for t_ns in times]
    path.write_bytes(filling(size) + path.read_bytes()[size:-100])  # and it was not closed
    assert Recording(path.parent).header == Recording(drive).header
    assert read(path.parent) == [tick for tick in read(drive) if tick[0] not in lost]
    assert (
        f"{path} is damaged at its start. The header and rig are read from a sound copy"
        in caplog.text
    )
    assert check_replay(masked_bundle, path.parent).passed


def test_a_released_recording_that_lost_its_header_is_read_and_takes_no_other_runs(
    release, drive, copy, caplog
):
    sound = release / "vehicle/trial"
    (path,) = segments_in(copy(sound))
    stale = segments_in(drive)[0].read_bytes()
    path.write_bytes(bytes(512) + path.read_bytes()[512:] + stale)
    header = Recording(path.parent).header
    assert (header.device, header.model) == ("unknown", None)
    assert read(path.parent) == read(sound)
    assert "the run's device, date, group and model are lost" in caplog.text


def test_a_rig_that_cannot_be_put_right_is_never_guessed(release, drive, copy):
    (path,) = segments_in(copy(release / "vehicle/trial"))
    _, end = attachment_places(path)[-1]
    content = flipped(flipped(path.read_bytes(), 8 * (end - 20)), 8 * (end - 40))
    path.write_bytes(content + segments_in(drive)[0].read_bytes())
    with pytest.raises(InputError, match=r"is damaged: it lacks rig\.toml"):
        Recording(path.parent)


def test_a_segment_that_another_tool_rewrote_is_sound(drive, tmp_path, caplog):
    with (
        segments_in(drive)[0].open("rb") as source,
        (tmp_path / "segment-0000.mcap").open("wb") as target,
    ):
        reader = make_reader(source)
        writer = Writer(target)
        writer.start(library="another library, with a longer name")
        for attachment in reader.iter_attachments():
            writer.add_attachment(0, 0, attachment.name, attachment.media_type, attachment.data)
        for channel in reader.get_summary().channels.values():
            writer.register_channel(channel.topic, channel.message_encoding, 0)
        for _, channel, message in reader.iter_messages(log_time_order=False):
            writer.add_message(channel.id, message.log_time, message.data, message.publish_time)
        writer.finish()
    assert read(tmp_path) == read(drive)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize(
    "name", ["segment-0000.mcap", "segment-0003.mcap", "segment-0000 (1).mcap"]
)
def test_segments_of_two_runs_are_refused_by_name(drive, other, copy, name):
    folder = copy(other)
    shutil.copy(segments_in(drive)[0], folder / name)
    with pytest.raises(
        InputError, match=r"segments of 2 runs: .* move each run's segments"
    ) as refused:
        Recording(folder)
    assert f" {name} (started 2027-01-04 10:00:00)" in str(refused.value)
    assert "segment-0001.mcap, segment-0002.mcap (started" in str(refused.value)


def test_a_command_refuses_two_runs(drive, other, copy, masked_bundle):
    folder = copy(drive)
    shutil.copy(segments_in(other)[1], folder)
    assert "holds segments of 2 runs" in refusal("replay", masked_bundle, folder)


def test_a_new_segment_that_a_power_cut_filled_with_a_deleted_run_is_no_second_run(
    drive, other, copy, caplog
):
    folder = copy(drive)
    deleted = segments_in(other)[0]
    data_at = chunks_of(deleted)[0][0]
    for stale in (deleted.read_bytes()[:data_at], deleted.read_bytes()[data_at:]):
        (folder / "segment-0001.mcap").write_bytes(stale)
        assert read(folder) == read(drive)
    assert "segment-0001.mcap holds blocks of another run" in caplog.text
