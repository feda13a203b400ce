"""One garbled line costs that line. A fault that many lines share is refused."""

import numpy as np
import pytest

from limphome.runtime import InputError, inspect
from limphome.runtime.drives.formats import reading
from support.logs import RIG, random_rows, read_rows, table_text

ROWS = random_rows(200)
GARBLED = [
    b"\xff\xfe\x81 garbage",
    b"\x81,\x82,\x83,\x84,\x85",
    b"\0\0\0\0",
    b"TIME,1\0\0\0\0,2",
    b'TIME,"1,2',
    b'TIME,1,2"',
    b'"TIME,1,2',
    b'TIME,"1"x"y,2',
    b"TIME,12%,2",
    b'TIME,"1,234.5",2',
    b"TIME,1.2.3,2",
    b"1:23,1,2",
    b"2026-03-14 09:30:00,1,2",
    b"1.2.3,1,2",
    b"inf,1,2",
    b"1e30,1,2",
    b"1773480600,1,2",
    b"5000,1,2",
    b"-500,1,2",
]


def with_line(place, line, content=None):
    lines = (content or table_text(ROWS)).encode().split(b"\n")
    lines[1 + place] = line.replace(b"TIME", b"%.2f" % ROWS[place][0])
    return b"\n".join(lines)


@pytest.mark.parametrize("line", GARBLED)
def test_a_garbled_line_costs_that_line_wherever_it_is(tmp_path, caplog, monkeypatch, line):
    """Also at the ends of the file, and of its first piece."""
    for place in (0, 1, 98, 99, 198, 199):
        caplog.clear()
        content = with_line(place, line)
        first_piece = content.decode(errors="replace").split("\n")[:100]
        monkeypatch.setattr(reading, "PIECE_CHARS", len("\n".join(first_piece)))
        (tmp_path / "s.csv").write_bytes(content)
        assert read_rows(tmp_path) == ROWS[:place] + ROWS[place + 1 :]
        assert (
            f"line {place + 2}" in caplog.text or inspect(RIG, tmp_path).sensors["s"].rejected == 1
        )


def test_random_bytes_in_a_line_cost_no_other(tmp_path):
    rng = np.random.default_rng(0)
    alphabet = np.frombuffer(b'""",,,\0\xff\x81.:-e% 19', np.uint8)
    for place in rng.integers(len(ROWS), size=25).tolist():
        (tmp_path / "s.csv").write_bytes(
            with_line(place, b"TIME,?" + rng.choice(alphabet, 8).tobytes())
        )
        assert read_rows(tmp_path) == ROWS[:place] + ROWS[place + 1 :]


def test_a_time_that_is_a_little_ahead_does_not_hold_up_the_rows_after_it(tmp_path):
    (tmp_path / "s.csv").write_bytes(with_line(100, b"11.40,1,2"))
    assert read_rows(tmp_path) == ROWS[:100] + ROWS[101:]


def test_a_point_among_decimal_commas_costs_its_line(tmp_path):
    content = table_text(ROWS).replace(",", ";").replace(".", ",")
    (tmp_path / "s.csv").write_bytes(with_line(100, b"11,00;1.234;2", content))
    assert read_rows(tmp_path) == ROWS[:100] + ROWS[101:]


def test_a_stray_quote_leaves_a_note_of_two_lines_alone(tmp_path):
    content = table_text(ROWS, "{},{},{},", "time,x,y,note")
    content = with_line(100, b'TIME,"1,2,', content).replace(b",\n", b',"two\nlines"\n', 1)
    (tmp_path / "s.csv").write_bytes(content)
    assert read_rows(tmp_path) == ROWS[:100] + ROWS[101:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'TIME,"1,234.5",2', "not a plain number"),
        (b'TIME,"1,2', "stray quote"),
        (b"5000,1,2", "time jumps"),
    ],
)
def test_a_fault_in_every_tenth_line_is_refused(tmp_path, line, message):
    content = table_text(ROWS)
    for place in range(5, len(ROWS), 10):
        content = with_line(place, line, content).decode()
    (tmp_path / "s.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path)


@pytest.mark.parametrize("hole", [b"\0\0\0ad", bytes(512)], ids=["inside a cell", "long"])
def test_zeros_that_pad_a_note_cost_nothing_and_a_hole_in_one_costs_its_line(tmp_path, hole):
    content = table_text(ROWS, "{},{},dry\0\0\0,{}", "time,x,note,y")
    (tmp_path / "s.csv").write_bytes(with_line(100, b"TIME,1,dr" + hole + b",2", content))
    assert read_rows(tmp_path) == ROWS[:100] + ROWS[101:]
