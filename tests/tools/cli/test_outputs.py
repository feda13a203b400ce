"""An output replaces only an earlier one of its kind, and any folder name will do."""

import json
import os
import shutil

import polars as pl
import pytest

from limphome.tools.cli.main import main
from support.commands import contents, limphome

OUTPUTS = {"--html": "page.html", "--json": "figures.json", "--rows": "rows.csv"}


@pytest.fixture
def run_audit(masked_bundle, material):
    def run(*options):
        return main(
            [
                "audit",
                *map(str, (masked_bundle, material.held_out[0], "--sweep-windows=0", *options)),
            ]
        )

    return run


def test_no_output_replaces_a_file_of_another_kind(
    run_audit, masked_bundle, material, checkpoint, tmp_path, caplog
):
    precious = [
        checkpoint,
        material.rig,
        material.training[0] / "imu.csv",
        masked_bundle / "manifest.json",
    ]
    for path in precious:
        shutil.copy(path, tmp_path)
    pl.read_csv(tmp_path / "imu.csv").write_parquet(tmp_path / "imu.parquet")
    (tmp_path / "notes.html").write_text("<!doctype html><title>Monday</title>")
    (tmp_path / "notes.parquet").write_text("not Parquet")
    before = contents(tmp_path)
    for path in before:
        for option in OUTPUTS:
            assert run_audit(option, path) == 2, (option, path)
        assert main(["selftest", str(masked_bundle), "--out", str(path)]) == 2
    assert (
        run_audit("--html", tmp_path)
        == run_audit("--html", tmp_path / "both", "--json", tmp_path / "both")
        == 2
    )
    assert contents(tmp_path) == before
    assert f"{tmp_path / 'imu.csv'} exists, and is not an audit's rows." in caplog.text


def test_each_output_replaces_an_earlier_one_of_its_own_kind_only(run_audit, tmp_path):
    (tmp_path / "page.html").touch()  # as mktemp leaves it
    options = [f"{option}={tmp_path / name}" for option, name in OUTPUTS.items()]
    assert run_audit(*options) == run_audit("--rows", tmp_path / "rows.parquet") == 0
    before = contents(tmp_path)
    assert (
        run_audit("--html", tmp_path / "figures.json")
        == run_audit("--json", tmp_path / "page.html")
        == 2
    )
    assert run_audit(*options, "--fault=imu:drop") == 0
    assert run_audit("--rows", tmp_path / "rows.parquet", "--fault=imu:drop") == 0
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert all(after[path] != content for path, content in before.items())


def test_folder_names_need_not_be_utf8(masked_bundle, material, tmp_path):
    top = tmp_path / os.fsdecode(b"donn\xe9es")
    bundle = shutil.copytree(masked_bundle, top / os.fsdecode(b"mod\xe8le"))
    drives = [
        shutil.copytree(drive, top / os.fsdecode(b"for\xeat-%d" % n))
        for n, drive in enumerate(material.held_out)
    ]
    (drives[0] / "drive.toml").unlink()
    with (drives[0] / "imu.parquet").open("wb") as file:
        pl.read_csv(material.held_out[0] / "imu.csv").write_parquet(file)
    (drives[0] / "imu.csv").unlink()
    strict = {"env": os.environ | {"PYTHONIOENCODING": "utf-8:strict"}, "errors": "surrogateescape"}
    outputs = [f"{option}={top / name}" for option, name in OUTPUTS.items()]
    limphome("audit", bundle, *drives, *outputs, "--sweep-windows=0", **strict)
    figures = json.loads((top / "figures.json").read_text())
    assert (figures["bundle"], figures["failed"]) == ("mod?le", {})
    assert [drive["name"] for drive in figures["drives"]] == ["for?t-0", "for?t-1"]
    assert (top / "rows.csv").read_text().splitlines()[1].startswith("for?t-0,for?t-0,")
    assert f"{drives[1]}:\n" in limphome("replay", bundle, *drives, **strict).stdout
    limphome("selftest", bundle, "--duration=0.1", "--out", top / "selftest.json", **strict)
