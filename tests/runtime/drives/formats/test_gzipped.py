import gzip
import zlib

import numpy as np
import pytest

from limphome.runtime.drives.formats import gzipped
from limphome.runtime.drives.formats.reading import pieces
from limphome.runtime.errors import InputError

TEXT = "".join(f"{row / 100},{row**3 % 99991}\n" for row in range(20_000))
PACKED = gzip.compress(TEXT.encode())


def read(path, data):
    path.write_bytes(data)
    return "".join(text for _, text in pieces(path))


@pytest.mark.parametrize("zeros", [0, 4096])
def test_a_cut_file_gives_every_whole_line_that_it_holds_and_one_warning(tmp_path, caplog, zeros):
    for size in np.random.default_rng(zeros).integers(500, len(PACKED), 10):
        caplog.clear()
        path = tmp_path / f"{size}.gz"
        held = zlib.decompressobj(31).decompress(PACKED[:size].rstrip(b"\0")).decode()
        assert read(path, PACKED[:size] + bytes(zeros)) == held[: held.rindex("\n") + 1]
        list(pieces(path))
        assert len(caplog.messages) == 1
        assert "cut short" in caplog.text


def test_whole_members_are_read_in_silence_to_the_last_character(tmp_path, caplog):
    data = PACKED + bytes(100) + gzip.compress(b"1,2") + gzip.compress(b"")
    assert read(tmp_path / "a.gz", data) == TEXT + "1,2"
    assert not caplog.messages


def test_what_damage_unpacks_to_is_never_read(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(gzipped, "DOUBTFUL_BYTES", 100_000)
    text = read(tmp_path / "a.gz", PACKED[:-5000] + np.random.default_rng(0).bytes(200_000))
    assert text.endswith("\n")
    assert TEXT.startswith(text)
    assert "is damaged" in caplog.text


def test_damage_that_only_the_checksum_shows_is_refused(tmp_path):
    stored = gzip.compress(TEXT.encode(), compresslevel=0)
    with pytest.raises(InputError, match="checksum"):
        read(tmp_path / "a.gz", stored.replace(b"\n1.5,", b"\n1.7,"))
