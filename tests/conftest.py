import contextlib
import dataclasses
import fcntl
import os
import shutil
import sys
from types import SimpleNamespace

import hypothesis
import pytest

from limphome.runtime import load_dataset
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.tools.demo.material import Material
from limphome.tools.demo.simulated import simulate
from support.commands import start
from support.data import DATA
from support.nvidia import Gpu

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
os.environ["XDG_CACHE_HOME"] = os.devnull  # for fixtures that outlive a test


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """No test meets another's results, or the user's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "limphome"


@pytest.fixture(scope="session")
def need():
    """Skip a test for want of something, except in CI, which must have it."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
        return found

    return check


@pytest.fixture(scope="session")
def data(need):
    need(DATA.is_dir(), f"the real data in {DATA}; set LIMPHOME_DATA")
    return DATA


@contextlib.contextmanager
def _alone_with(path):
    """The processes of one test run share what is dear to make.

    Tell whether it still has to be made.
    """
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield not path.exists()


@pytest.fixture(scope="session")
def material(tmp_path_factory, worker_id):
    """Simulated drives, with a short window so that live tests are quick."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "material"
    with _alone_with(folder) as missing:
        if missing:
            made = simulate(folder, drives=8, held_out=2, seconds=40)
            made.rig.write_text(made.rig.read_text().replace("window_s = 2.0", "window_s = 0.5"))
    drives = sorted((folder / "drives").iterdir())
    return Material("8 simulated drives of 40 s", folder / "rig.toml", drives[:6], drives[6:])


@pytest.fixture(scope="session")
def checkpoint(material):
    from limphome.export import train

    with _alone_with(path := material.rig.with_name("checkpoint")) as missing:
        if missing:
            train(material.rig, material.training, path)
    return path


@pytest.fixture(scope="session")
def bare_checkpoint(checkpoint):
    """The same model without its baselines, which halves the time of an export."""
    from limphome.export.reference.checkpoint import load_checkpoint, save_checkpoint

    with _alone_with(path := checkpoint.with_name("bare")) as missing:
        if missing:
            save_checkpoint(dataclasses.replace(load_checkpoint(checkpoint), baselines=None), path)
    return path


@contextlib.contextmanager
def _no_tensorrt():
    """So that a bundle gets no engines."""
    with pytest.MonkeyPatch.context() as patch:
        for module in discovery.TENSORRT_MODULES:
            patch.setitem(sys.modules, module, None)
        yield


def _export(checkpoint, name, **options):
    from limphome.export import export

    with _alone_with(path := checkpoint.with_name(name)) as missing, _no_tensorrt():
        return export(checkpoint, path, **options).folder if missing else path


@pytest.fixture(scope="session")
def bundle(checkpoint):
    return _export(checkpoint, "bundle")


@pytest.fixture(scope="session")
def masked_bundle(bare_checkpoint):
    return _export(bare_checkpoint, "masked", layout="masked")


@pytest.fixture(scope="session")
def mixed_bundle(bare_checkpoint):
    return _export(bare_checkpoint, "mixed", subsets=[["imu"], ["odometry", "current"]])


@pytest.fixture(scope="session")
def fp16_bundle(checkpoint):
    return _export(checkpoint, "fp16", precision="fp16")


@pytest.fixture(scope="session")
def tank(material):
    """A bundle with a number, a class and a tensor, and drives that it has not seen."""
    from limphome.export import export_model
    from support.tank import Tank, write_drives, write_rig

    folder = material.rig.parent.with_name("tank")
    with _alone_with(folder) as missing, _no_tensorrt():
        if missing:
            calibration = write_drives(folder, 1)
            write_drives(folder, 2)
            rig = write_rig(folder / "rig.toml")
            export_model(Tank(), rig, calibration, folder / "bundle", training_groups=[])
    return SimpleNamespace(
        rig=folder / "rig.toml",
        bundle=folder / "bundle",
        calibration=sorted(folder.glob("tank-1-*")),
        drives=sorted(folder.glob("tank-2-*")),
    )


@pytest.fixture(scope="session")
def windows(material):
    dataset = load_dataset(material.rig, material.held_out)
    return dataset.inputs(dataset.with_subset(0b111)[::150])


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


@pytest.fixture
def use_double(monkeypatch):
    def use(**options):
        double = Gpu(**options)
        for name, module in double.modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        return double

    return use


@pytest.fixture
def double(use_double):
    return use_double()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            discovery.find_gpu()
            discovery.find_tensorrt()
        except discovery.UnavailableError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture
def bench(material):
    """Start `limphome play`, and return the rig with its ports."""
    players = []

    def play(*faults):
        players.append(
            start(
                "play",
                material.rig,
                material.held_out[0],
                *(f"--fault={fault}" for fault in faults),
            )
        )
        return players[-1].stdout.readline().strip()

    yield play
    for player in players:
        player.terminate()
        assert "Traceback" not in player.communicate()[1]
