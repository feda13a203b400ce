"""The project as users install it, outside the checkout.

These take minutes: `make test-install`.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from support.commands import limphome

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
DEVICE_PYTHON = ROOT / "build/python3.10/bin/python"  # as on JetPack 6


def environment(folder, *requirements, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    install = [
        folder / "bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*install, *requirements], check=True, cwd=folder)
    return partial(limphome, command=[folder / "bin/limphome"], cwd=folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", folder, folder / "clone"],
        check=True,
        capture_output=True,
    )
    shutil.rmtree(folder / "clone")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def demo(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workstation")
    story = environment(folder, f"{wheel}[train]")("demo").stdout
    return folder, story


def test_the_demo_runs_from_a_wheel(demo):
    folder, story = demo
    assert "simulated" in story
    assert (folder / "limphome-demo/report.html").is_file()
    (packages,) = folder.glob("lib/python*/site-packages")
    assert sorted(path.name for path in (packages / "limphome").iterdir()) == [
        "calibration",
        "export",
        "runtime",
        "tools",
    ]
    assert not any(
        (packages / name).exists()
        for name in ("runtime", "tools", "export", "calibration", "tests")
    )


def test_the_demo_runs_from_a_git_url(tmp_path):
    assert (
        "ticks agree"
        in environment(tmp_path, f"limphome[train] @ git+file://localhost{ROOT}")("demo").stdout
    )


def test_adapters_and_readers_work_with_the_older_libraries_of_jetpack_6(wheel, tmp_path):
    """With numpy 2, which asammdf needs. The next test has the numpy of JetPack 6."""
    environment(
        tmp_path,
        f"{wheel}[mf4,ros]",
        "cantools",
        "hypothesis",
        "onnx",
        "pytest",
        "pytest-xdist",
        python=DEVICE_PYTHON,
    )
    files = ["tests/runtime/links/test_adapters.py", "tests/runtime/drives/formats"]
    done = subprocess.run(
        [tmp_path / "bin/pytest", "--quiet", *files], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_a_copied_bundle_works_with_no_extras(wheel, demo, tmp_path):
    device = environment(tmp_path, wheel, "numpy==1.26.*", python=DEVICE_PYTHON)
    assert not list(tmp_path.glob("lib/python*/site-packages/torch*"))
    made = demo[0] / "limphome-demo"
    shutil.copytree(made / "bundle", tmp_path / "bundle")
    play = [
        tmp_path / "bin/limphome",
        "play",
        made / "rig.toml",
        made / "drives/sim-20",
        "--fault=imu:drop@3-",
    ]
    with subprocess.Popen(play, stdout=subprocess.PIPE, text=True) as player:
        ran = device(
            "run",
            "bundle",
            "--rig",
            player.stdout.readline().strip(),
            "--out",
            "drive",
            "--duration=4",
            "--jsonl",
        )
    assert '"present":["current","odometry"]' in ran.stdout.splitlines()[-1]
    assert "ticks agree" in device("replay", "bundle", "drive", "--check").stdout
    assert "ticks agree" in device("replay", "bundle", made / "trial", "--check").stdout
    assert (
        "imu+current+odometry"
        in device(
            "audit", "bundle", made / "trial", made / "drives/sim-20", "--html=page.html"
        ).stdout
    )
    assert (
        "Before > after"
        in device("calibrate", "bundle", made / "drives/sim-21", made / "drives/sim-22").stdout
    )
    assert (
        device("replay", "bundle", "drive", made / "trial", "--check", "--workers=2").stdout.count(
            "agree"
        )
        == 2
    )
    assert "chassis 100#" in device("candump", "drive").stdout
    assert "mud" in device("label", "drive", "mud", "--from=1").stdout
    assert (
        "[train] extra"
        in device("export", made / "checkpoint.safetensors", "--out", "other", status=2).stderr
    )
