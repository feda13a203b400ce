import csv
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from limphome.calibration import audit, report_html
from support.commands import limphome
from support.planted import write_drives


def test_the_page_shows_in_a_browser_and_names_stay_text_there_and_in_the_rows(
    need, planted, copy, tmp_path
):
    browser = need(shutil.which("chromium"), "chromium on the PATH")
    drive = copy(planted.drives[0]).rename(tmp_path / "=HYPERLINK(1)<img src=x>")
    (drive / "drive.toml").write_text(
        "group = '<script>alert(1)</script>'\ntags = {'<b>' = '@<img src=x>'}"
    )
    page, rows = tmp_path / "page.html", tmp_path / "rows.csv"
    options = "--html", page, "--rows", rows, "--fault=a:drop@20-50", "--against", planted.sound
    text = limphome("audit", planted.sound, drive, planted.drives[1], *options).stdout
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-sync",
    ]
    flags += [
        "--disable-component-update",
        "--disable-quic",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert "CONSOLE" not in shown.stderr
    assert "&lt;script&gt;alert(1)" in shown.stdout
    assert not re.search("<script|<img|<b></b>|https?:", re.sub('"[^"]*"', "", shown.stdout))
    assert [
        shown.stdout.count(f'class="{kind}"') for kind in ("reliability", "curve", "lanes timeline")
    ] == [7, 19, 2]
    assert shown.stdout.index("What failed") < shown.stdout.index("<table")
    assert all(figure in shown.stdout for figure in re.findall(r"[\d.]+%", text))
    header, first, *others = csv.reader(rows.read_text().splitlines())
    assert first[:2] == ["'=HYPERLINK(1)<img src=x>", "<script>alert(1)</script>"]
    assert (first[header.index("regime.<b>")], others[-1][header.index("regime.<b>")]) == (
        "'@<img src=x>",
        "unknown",
    )
    assert len(others) + 1 == 2 * 1199


@pytest.mark.long
def test_the_page_of_ten_hours_with_a_flapping_sensor_and_a_remark_on_every_label_stays_small(
    planted, tmp_path
):
    def flap(values, *_):
        values[np.arange(len(values)) % 100 < 10, 0] = np.nan

    (drive,) = write_drives(tmp_path, 20, count=1, seconds=36_000, change=flap)
    lines = (drive / "labels.csv").read_text().splitlines()
    (drive / "labels.csv").write_text(
        "\n".join(f"{line},remark {number}" for number, line in enumerate(lines))
    )
    found = audit(planted.sound, [drive], sweep_windows=100)
    assert len(found.outages) > 3500
    assert len(report_html(found).encode()) < 1_000_000
