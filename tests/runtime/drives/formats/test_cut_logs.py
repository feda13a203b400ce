"""What a power cut leaves of a table, an array or a bag: the start of its rows, or a message that
names the cause.
"""

import gzip
import io
import re
import shutil
import sqlite3
import struct

import mcap.writer
import numpy as np
import polars as pl
import pytest

from limphome.runtime import InputError, offers
from limphome.runtime.drives.formats import reading
from support.logs import TYPES, VECTOR, random_rows, read_rows, table_text, vectors, write_bag

ROWS = random_rows(300)


def parquet(folder):
    pl.DataFrame(ROWS, ["time", "x", "y"], orient="row").write_parquet(
        folder / "whole", row_group_size=50
    )
    return (folder / "whole").read_bytes()


def npz(folder):
    np.savez(folder / "whole.npz", time=np.array(ROWS)[:, 0], values=np.array(ROWS)[:, 1:])
    return (folder / "whole.npz").read_bytes()


def mcap_of(rows, compression="NONE", **options):
    file = io.BytesIO()
    writer = mcap.writer.Writer(file, 1000, mcap.writer.CompressionType[compression], **options)
    writer.start("ros2")
    schema = writer.register_schema(VECTOR, "ros2msg", b"float64 x\nfloat64 y\nfloat64 z\n")
    channel = writer.register_channel("/v", "cdr", schema)
    for t, message in vectors(rows):
        writer.add_message(
            channel, round(t * 1e6) * 1000, bytes(TYPES.serialize_cdr(message, VECTOR)), 0
        )
    writer.finish()
    return file.getvalue()


def ros1(folder, compression=None):
    return write_bag(folder / "whole.bag", vectors(ROWS), compression).read_bytes()


def db3(folder):
    return next(
        write_bag(folder / "whole", vectors(ROWS), storage="SQLITE3").glob("*.db3")
    ).read_bytes()


FORMATS = {
    "fixed decimals": ("s.csv", lambda _: table_text(ROWS).encode()),
    "shortest numbers": ("s.csv", lambda _: table_text(ROWS, "{},{},{}").encode()),
    "time last": ("s.csv", lambda _: table_text(ROWS, "{1},{2},{0}\r", "x,y,time\r").encode()),
    "quoted": ("s.csv", lambda _: table_text(ROWS, '"{}","{}","{}"').encode()),
    "gzip": ("s.csv.gz", lambda _: gzip.compress(table_text(ROWS).encode())),
    "parquet": ("s.parquet", parquet),
    "npz": ("s.npz", npz),
    "ros1": ("a.bag", ros1),
    "ros1 bz2": ("a.bag", lambda folder: ros1(folder, "BZ2")),
    "ros1 lz4": ("a.bag", lambda folder: ros1(folder, "LZ4")),
    "mcap": ("a.mcap", lambda _: mcap_of(ROWS)),
    "mcap unchunked": ("a.mcap", lambda _: mcap_of(ROWS, use_chunking=False)),
    "mcap zstd": ("a.mcap", lambda _: mcap_of(ROWS, "ZSTD")),
    "mcap lz4": ("a.mcap", lambda _: mcap_of(ROWS, "LZ4")),
    "db3": ("a.db3", db3),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_anywhere_gives_the_start_of_its_rows_or_names_the_cause(tmp_path, caplog, kind):
    name, make = FORMATS[kind]
    data = make(tmp_path)
    path = tmp_path / "drive" / name
    path.parent.mkdir()
    path.write_bytes(data)
    assert read_rows(path.parent) == ROWS
    assert not caplog.text
    counts = []
    for trial, size in enumerate(
        [*np.random.default_rng(1).integers(40, len(data), 10).tolist(), len(data) - 9]
    ):
        caplog.clear()
        path.write_bytes(data[:size] + bytes(trial % 2 * 300))  # some file systems leave zeros
        try:
            found = read_rows(path.parent)
        except InputError as error:
            found = []
            caplog.handler.stream.write(str(error))
        assert found == ROWS[: len(found)]
        between_lines = name == "s.csv" and b"\n" in data[size - 1 : size + 2]
        assert (
            between_lines
            or found == ROWS
            or re.search("cut|damaged", caplog.text.replace(str(tmp_path), ""))
        )
        counts.append(len(found))
    if kind not in ("parquet", "npz"):
        assert len(set(counts)) > 2
        assert counts[-1] >= (200 if kind == "db3" else 299)


@pytest.mark.parametrize(
    ("form", "header", "kept"),
    [
        ("{:.2f},{:.3f},{:.3f}", "time,x,y", True),
        ("{:.6e},{:.6e},{:.6e}", "time,x,y", True),
        ("{},{},{},dry", "time,x,y,road", True),
        ('{},{},"{}"', "time,x,y", True),
        ("{},{},{}", "time,x,y", False),
    ],
)
@pytest.mark.parametrize("piece_chars", [1, 10**6])
def test_a_last_line_with_no_break_is_kept_if_it_is_known_to_be_whole(
    tmp_path, caplog, monkeypatch, form, header, kept, piece_chars
):
    content = table_text(ROWS, form, header).rstrip()
    # it may be a piece alone
    monkeypatch.setattr(reading, "PIECE_CHARS", max(piece_chars, content.rindex("\n") - 1))
    (tmp_path / "s.csv").write_text(content)
    assert read_rows(tmp_path) == (ROWS if kept else ROWS[:-1])
    assert ("line 301 is left out: it ends the file with no line break" in caplog.text) != kept


def test_a_whole_number_that_has_just_gained_a_digit_is_not_taken_cut(tmp_path):
    rows = [[count / 100, 0, count] for count in range(10, 101)]
    (tmp_path / "s.csv").write_text(table_text(rows, "{},{},{}")[:-2])
    assert read_rows(tmp_path) == rows[:-1]


def test_zeros_of_any_length_at_the_end_cost_one_line(tmp_path):
    (tmp_path / "s.csv").write_bytes(table_text(ROWS).encode()[:-3] + bytes(7_000_000))
    assert read_rows(tmp_path) == ROWS[:-1]


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_a_ros_1_bag_as_a_killed_recorder_leaves_it(tmp_path, caplog, compression):
    """It has no index, its last chunk has no size yet, and its name ends in .active."""
    data = bytearray(ros1(tmp_path, compression))
    (tmp_path / "whole.bag").unlink()
    at = data.index(b"index_pos=") + len(b"index_pos=")
    data[at : at + 8] = bytes(8)
    at = data.rindex(b"size=") + len(b"size=")
    (size,) = struct.unpack_from("<I", data, at + 4)
    data[at : at + 8] = bytes(8)
    (tmp_path / "a.bag.active").write_bytes(data[: at + 8 + size])
    assert read_rows(tmp_path) == ROWS
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("metadata", [None, 0, 0.5, 1])
def test_a_ros_2_folder_whose_last_files_are_cut_and_empty(tmp_path, caplog, metadata):
    (tmp_path / "bags").mkdir()
    folder = write_bag(tmp_path / "bags/run", vectors(ROWS[:100]))
    (folder / "run.mcap").rename(folder / "run_0.mcap")
    written = (folder / "metadata.yaml").read_text().replace("run.mcap", "run_0.mcap")
    (folder / "metadata.yaml").unlink()
    if metadata is not None:
        (folder / "metadata.yaml").write_text(written[: int(metadata * len(written))])
    (folder / "run_2.mcap").write_bytes(mcap_of(ROWS[100:])[:-50])
    (folder / "run_10.mcap").touch()
    assert read_rows(tmp_path) == ROWS
    assert "run_2.mcap is cut short" in caplog.text
    assert offers(folder)[0].count == len(ROWS)


@pytest.mark.parametrize("compression", ["FILE", "MESSAGE"])
def test_a_compressed_ros_2_folder_with_no_metadata(tmp_path, caplog, compression):
    folder = write_bag(tmp_path / "run_0", vectors(ROWS), compression, "SQLITE3")
    (folder / "metadata.yaml").unlink()
    assert read_rows(tmp_path) == ROWS
    assert "metadata.yaml" in caplog.text


def test_the_messages_in_a_databases_journal_are_read(tmp_path):
    (tmp_path / "a.db3").write_bytes(db3(tmp_path))
    (tmp_path / "drive").mkdir()
    database = sqlite3.connect(tmp_path / "a.db3", isolation_level=None)
    late = database.execute("SELECT * FROM messages WHERE id > 100").fetchall()
    database.execute("DELETE FROM messages WHERE id > 100")
    database.execute("PRAGMA synchronous = OFF")
    database.execute("PRAGMA journal_mode = WAL")
    database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late)
    for name in ("a.db3", "a.db3-wal"):
        shutil.copy(tmp_path / name, tmp_path / "drive")
    database.close()
    assert read_rows(tmp_path / "drive") == ROWS


def test_a_bag_with_a_damaged_chunk_is_read_up_to_it(tmp_path, caplog):
    data = mcap_of(ROWS)
    (tmp_path / "a.mcap").write_bytes(data.replace(struct.pack("<d", ROWS[200][1]), bytes(8)))
    found = read_rows(tmp_path)
    assert found == ROWS[: len(found)]
    assert 180 <= len(found) <= 200
    assert f"only {len(found)} of its 300 messages" in caplog.text


@pytest.mark.parametrize("first", ["a.mcap", "a"])
def test_a_folder_with_no_metadata_continues_a_file_or_a_finished_folder(tmp_path, first):
    if first == "a":
        write_bag(tmp_path / first, vectors(ROWS[:100]))
    else:
        (tmp_path / first).write_bytes(mcap_of(ROWS[:100]))
    (tmp_path / "b").mkdir()
    (tmp_path / "b/b_0.mcap").write_bytes(mcap_of(ROWS[100:])[:-50])
    assert read_rows(tmp_path) == ROWS
