"""The benchmark runs, and its two sides agree. No time is judged here."""

import pytest

from limphome.runtime import CheckError
from limphome.tools.bench import buses, cases, glue, offline
from support.commands import refusal


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cases.make_case(tmp_path_factory.mktemp("bench") / "case", cases.simulated(2))


@pytest.mark.long
def test_both_sides_of_each_race_give_the_same_answers(case, monkeypatch):
    monkeypatch.setattr("limphome.tools.bench.timing.MAX_TURNS", 1)
    minute = case.folder / "minute"
    races = (
        offline.candump(case, minute),
        offline.mf4(case, 0.2),
        offline.replay(case, minute),
        offline.windows(case),
    )
    rows = [row for race in (*races, buses.live_cpu(case, 1, 10)) for row in race]
    assert len(rows) == 7
    assert all(row.figure > 0 for row in rows)


def test_a_race_whose_sides_differ_gives_no_figure(case, monkeypatch):
    rows = glue.Glue.rows
    monkeypatch.setattr(
        glue.Glue, "rows", lambda *given: ((t, at, row[::-1]) for t, at, row in rows(*given))
    )
    with pytest.raises(CheckError, match="different answers"):
        list(offline.candump(case, case.folder / "minute"))


def test_wrong_options_are_refused_before_any_output():
    assert "needs --data" in refusal("bench", "--only=rav4")
