"""labels.jsonl after power cuts and damage."""

import json
import random

import pytest

from limphome.runtime import InputError
from limphome.runtime.drives.label_edits import Edit, append_edit, read_edits

EDITS = [
    Edit(1, 1.25, 20.5, "sand", {"driver": "Zoë"}),
    Edit(1, 30.0, None, None),
    Edit(1, 125.0, 1500.0, "mud", {"note": "a } brace", "version": "2"}),
]
LATER = Edit(1, 7.0, None, "gravel")


@pytest.fixture
def path(tmp_path):
    for edit in EDITS:
        append_edit(tmp_path, edit)
    return tmp_path / "labels.jsonl"


def edits_in(path):
    return [edit for _, edit in read_edits(path.parent)]


@pytest.mark.parametrize("zeros", [0, 512])
def test_a_file_cut_at_any_byte_gives_its_whole_lines_and_can_be_added_to(
    path, caplog, monkeypatch, zeros
):
    monkeypatch.setattr("os.fsync", lambda _: None)
    content = path.read_bytes()
    ends = [at for at, byte in enumerate(content) if byte == ord("\n")]
    for cut in range(len(content) + 1):
        path.write_bytes(content[:cut] + bytes(zeros))
        whole = EDITS[: sum(end <= cut for end in ends)]
        between_lines = cut == 0 or cut in ends or cut - 1 in ends
        caplog.clear()
        assert edits_in(path) == whole
        assert ("cut short" in caplog.text) == bool(zeros or not between_lines)
        append_edit(path.parent, LATER)
        caplog.clear()
        assert edits_in(path) == [*whole, LATER]
        assert not caplog.text


def test_a_garbled_line_costs_only_itself(path, caplog):
    first, second, third = path.read_bytes().splitlines(keepends=True)
    rng = random.Random(0)
    for _ in range(100):
        at = rng.randrange(second.index(b'"tags"'))
        noise = rng.choice([bytes(3), b"\xff\xfe\x80", b"}{,"])
        path.write_bytes(first + second[:at] + noise + second[at + 3 :] + third)
        caplog.clear()
        assert read_edits(path.parent) == [(1, EDITS[0]), (3, EDITS[2])]
        assert "labels.jsonl: what is damaged in line 2 is left out" in caplog.text


def test_a_garbled_key_that_a_line_can_do_without_costs_only_its_value(path, caplog):
    path.write_bytes(path.read_bytes().replace(b'"tags"', b'"tcgs"', 1))
    assert edits_in(path) == [Edit(1, 1.25, 20.5, "sand"), *EDITS[1:]]
    assert "line 1 is left out: the key 'tcgs' is unknown" in caplog.text


def test_zeros_over_a_line_cost_neither_of_its_neighbours(path, caplog):
    first, second, third = path.read_bytes().splitlines()
    path.write_bytes(first + bytes(len(second) + 2) + third + b"\n")
    assert edits_in(path) == [EDITS[0], EDITS[2]]
    assert "zeros in place of text" in caplog.text


def test_a_file_saved_by_an_editor_reads_the_same(path, caplog):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert edits_in(path) == EDITS
    assert not caplog.text


def test_a_newer_version_is_refused(path):
    with path.open("a") as file:
        file.write(json.dumps({"version": 2, "span": [1, 2]}) + "\n")
    with pytest.raises(InputError, match=r"labels\.jsonl:4 has format version 2"):
        read_edits(path.parent)
