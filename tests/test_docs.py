"""The examples in the README and docs/ run as they are written."""

import ast
import inspect
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest

from limphome.calibration import audit
from limphome.runtime import load_rig, replay
from limphome.runtime.drives.drive_toml import read_config
from support.commands import limphome, without
from support.detector import write_detector, write_drive
from support.pages import ROOT, examples


@pytest.fixture
def after_demo(material, bundle, tmp_path):
    """A folder as the demo leaves it, from the tests' smaller material."""
    folder = tmp_path / "limphome-demo"
    shutil.copytree(material.rig.parent / "drives", folder / "drives")
    shutil.copytree(bundle, folder / "bundle")
    for name in ("rig.toml", "vehicle.dbc"):
        shutil.copy(material.rig.with_name(name), folder)
    for name in ("trial", "drives/sim-20"):
        shutil.copytree(material.held_out[0], folder / name)
    return tmp_path


def test_the_readmes_commands(after_demo):
    commands = [
        line
        for line in "".join(examples("README.md", "sh")).splitlines()
        if line.startswith("limphome ")
    ]
    assert len(commands) == 3
    assert all(limphome(*shlex.split(command)[1:], cwd=after_demo).stdout for command in commands)


def test_the_python_examples(after_demo):
    (after_demo / "thermal.toml").write_text(examples("docs/own-model.md", "toml")[0])
    for example in (
        "".join(examples("docs/own-model.md", "python")),
        *examples("docs/api.md", "python"),
    ):
        done = subprocess.run(
            [sys.executable, "-c", example], cwd=after_demo, stdout=subprocess.PIPE, check=True
        )
    assert b"10.1 timeout" in done.stdout
    found = audit(
        after_demo / "own-bundle", sorted(after_demo.glob("thermal/day-*"))[-2:], sweep_windows=0
    )
    both, *alone = (subset.accuracy for subset in found.subsets)
    assert both > 0.9
    assert max(alone) < 0.6


def run_commands(page, folder, **options):
    """Return what each of a page's commands printed."""
    commands = map(shlex.split, "".join(examples(page, "sh")).splitlines())
    return [limphome(*command[1:], cwd=folder, **options).stdout for command in commands]


@pytest.mark.long
def test_the_example_with_a_class_and_a_number(tmp_path, need):
    need(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    (tmp_path / "rover.toml").write_text(examples("docs/targets.md", "toml")[0])
    (simulation,) = examples("docs/targets.md", "python")
    subprocess.run([sys.executable, "-c", simulation], cwd=tmp_path, check=True)
    _, _, replayed, _ = run_commands("docs/targets.md", tmp_path)
    with_both = re.search(r"shake\+wheels: .*\+/- ([\d.]+)", replayed)[1]
    without_wheels = re.search(r"  shake: .*\+/- ([\d.]+)", replayed)[1]
    assert float(without_wheels) > 2 * float(with_both)
    targets = json.loads((tmp_path / "rover.json").read_text())["targets"]
    assert targets["speed"]["subsets"][0]["rmse"] < 0.25
    assert targets["ground"]["subsets"][0]["accuracy"] > 0.95
    assert len(list(tmp_path.glob("rover-bundle/engines/*/*.plan"))) == 3


def test_the_example_detector_becomes_a_bundle_with_no_pytorch(tmp_path, need):
    need(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    (tmp_path / "detector.toml").write_text(examples("docs/onnx.md", "toml")[0])
    write_detector(tmp_path / "detector.onnx")
    for day in ("monday", "tuesday"):
        frames, radar = write_drive(tmp_path / "drives" / day)
    _, audited = run_commands("docs/onnx.md", tmp_path, command=without("torch", "onnxscript"))
    assert "distance from all" in audited
    assert len(list(tmp_path.glob("detector/engines/*/*.plan"))) == 3
    original = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    for faults, gain in (([], 1), (["radar:drop"], 0)):
        *_, last = replay(tmp_path / "detector", tmp_path / "drives/tuesday", faults=faults)
        inputs = {"images": frames[-1:], "input.1": gain * radar[None, -8:]}
        (expected,) = original.run(["output0"], inputs)
        np.testing.assert_allclose(last.targets["boxes"].value, expected[0], atol=1e-5)


def test_the_example_rig_and_notes(material, tmp_path):
    shutil.copy(material.rig.with_name("vehicle.dbc"), tmp_path)
    (tmp_path / "rig.toml").write_text(examples("docs/rig.md", "toml")[0])
    (tmp_path / "drive.toml").write_text(examples("docs/drives.md", "toml")[0])
    for name in ("bus0.log.gz", "accel.csv", "gyro.csv"):
        (tmp_path / name).touch()
    assert len(read_config(tmp_path, load_rig(tmp_path / "rig.toml")).files["imu"]) == 2


def test_links_lead_to_pages_that_exist():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).is_file(), f"{page.name} links to {target}"


def documented_calls():
    """Yield each call in the first column of api.md's tables, with the module of its section."""
    for section in (ROOT / "docs/api.md").read_text().split("\n## `")[1:]:
        module = section.partition("`")[0]
        for table in re.findall(r"(?m)^\| call .*\n(?:\|.*\n)+", section):
            for cell in re.findall(r"(?m)^\| (`.*?) \|", table):
                yield from ((module, call) for call in re.findall(r"`([\w.]+\(.*?\))`", cell))


@pytest.mark.parametrize(("module", "call"), list(documented_calls()))
def test_the_signatures_in_api_md_are_true(module, call):
    name, _, arguments = call.partition("(")
    real = inspect.signature(pkgutil.resolve_name(f"{module}.{name}"))
    bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
    expected = real.replace(parameters=bare, return_annotation=real.empty)
    documented = ast.parse(f"def _({arguments}: ...").body[0].args
    assert f"({ast.unparse(documented)})" == str(expected)
