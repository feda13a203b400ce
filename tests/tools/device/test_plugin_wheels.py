"""A rig's plug-ins in a kit, by the real pip with a folder as its index. test_kit.py runs one on
aarch64.
"""

import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from limphome.runtime import InputError
from limphome.tools.device import plugin_wheels, wheels
from support.packages import install, publish
from support.pages import examples
from support.rigs import make_rig, serial_rig

JETPACK = wheels.JETPACKS[6]
HERE = "cp311-cp311-linux_x86_64"
JETSON = "cp310-cp310-linux_aarch64"
FROM_A_FOLDER = {"url": "file:///gone", "dir_info": {}}
X86_LIBRARY = b"\x7fELF" + bytes(14) + b"\x3e\0"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    made = SimpleNamespace(
        **{name: tmp_path / name for name in ("site", "index", "wheels", "spares")}
    )
    for folder in vars(made).values():
        folder.mkdir()
    monkeypatch.syspath_prepend(made.site)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(made.index))
    return made


def gather(folders, name):
    plugin_wheels.carry([name], JETPACK, folders.wheels, folders.spares)
    wheels.add_dependencies(folders.wheels, JETPACK, folders.spares)
    return sorted(wheel.name.removesuffix(".whl") for wheel in folders.wheels.iterdir())


def rig_with_source(source):
    links = {"front": {"type": "push", "source": source}}
    return make_rig({"camera": {"link": "front", "rate_hz": 10, "shape": [2]}}, links=links)


def test_the_packages_of_a_rigs_sources_and_of_both_rigs_protocols_are_found(folders):
    code = {"packed_protocol.py": examples("docs/serial.md", "python")[0].encode()}
    protocols = "[limphome.protocols]\nbytewise = packed_protocol:Bytewise\n"
    install(folders.site, "Own_Protocol", files=code, entry_points=protocols)
    install(
        folders.site,
        "own-camera",
        entry_points="[limphome.sources]\nfront = does_not_load_here:frames\n",
    )
    bytewise = make_rig(
        {"s": {"link": "port", "rate_hz": 10, "signals": ["BYTE.level"]}},
        port={"protocol": "bytewise"},
    )
    assert plugin_wheels.packages_for(rig_with_source("front"), bytewise) == [
        "own-camera",
        "own-protocol",
    ]
    assert plugin_wheels.packages_for(bytewise, rig_with_source("front")) == ["own-protocol"]
    assert plugin_wheels.packages_for(serial_rig(), serial_rig()) == []


def test_a_source_that_is_not_installed_is_refused():
    with pytest.raises(InputError, match=r"the plug-in 'front'.*pip install --no-deps"):
        plugin_wheels.packages_for(rig_with_source("front"), serial_rig())


def test_a_plug_in_comes_with_all_that_it_needs_on_the_jetson(folders, tmp_path):
    needs = [
        "own-helper",
        "native[fast]",
        "only-as-source",
        "only-there; platform_machine == 'aarch64'",
        "only-here; platform_machine == 'x86_64'",
        "unasked; extra == 'test'",
        "pycuda",
    ]
    files = {
        "own_camera/__init__.py": b"import own_helper",
        "own_camera/gains, 1.csv": b"7",
        "../bin/tool": b"",
    }
    install(
        folders.site,
        "own-camera",
        needs=needs,
        files=files,
        entry_points="[limphome.sources]\nfront = own_camera\n",
    )
    install(
        folders.site, "own-helper", origin=FROM_A_FOLDER, files={"own_helper.py": b"print('ours')"}
    )
    install(folders.site, "only-as-source")
    install(folders.site, "native", tag=HERE)
    publish(folders.index, "own-helper", version="9.0")  # a stranger's
    publish(folders.index, "native", tag=JETSON, needs=["own-helper", "speed; extra == 'fast'"])
    publish(folders.index, "speed")
    publish(folders.index, "only-there")
    pure = ["only_as_source", "only_there", "own_camera", "own_helper", "speed"]
    assert gather(folders, "own-camera") == [
        f"native-1.0-{JETSON}",
        *(f"{name}-1.0-py3-none-any" for name in pure),
    ]

    device = tmp_path / "device"
    assert (
        wheels.pip(
            "install", "--no-deps", f"--target={device}", *map(str, folders.wheels.glob("own*"))
        )
        is None
    )
    load = (
        "import importlib.metadata as m; m.entry_points(group='limphome.sources')['front'].load()"
    )
    assert subprocess.check_output([sys.executable, "-S", "-c", load], cwd=device) == b"ours\n"
    assert (device / "own_camera/gains, 1.csv").read_text() == "7"


def test_an_editable_plug_in_is_built_from_its_folder(folders, tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    built = publish(project, "own-camera", files={"own_camera.py": b"# the code"})
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]'
    )
    (project / "own.py").write_text(
        f"import shutil\ndef build_wheel(out, *_, **__):\n"
        f"    shutil.copy('{built.name}', out)\n    return '{built.name}'"
    )
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    install(folders.site, "own-camera", origin=origin, files={"own_camera.pth": bytes(project)})
    (name,) = gather(folders, "own-camera")
    with zipfile.ZipFile(folders.wheels / f"{name}.whl") as wheel:
        assert wheel.read("own_camera.py") == b"# the code"


@pytest.mark.parametrize("package", [{"tag": HERE}, {"files": {"vendor.so": X86_LIBRARY}}])
def test_a_compiled_plug_in_is_refused_until_there_is_a_wheel_for_the_jetson(folders, package):
    install(folders.site, "own-camera", origin=FROM_A_FOLDER, **package)
    with pytest.raises(
        InputError, match=r"own-camera 1.0, which is built for this machine.*PIP_FIND_LINKS"
    ):
        gather(folders, "own-camera")
    publish(folders.index, "own-camera", tag=JETSON)
    assert gather(folders, "own-camera") == [f"own_camera-1.0-{JETSON}"]


@pytest.mark.parametrize(
    ("package", "message"),
    [
        ({"needs": ["vendor-sdk"]}, "for aarch64 and Python 3.10: .*vendor-sdk.*pip wheel"),
        ({"needs": ["sdk @ file:///gone"]}, "needs sdk from file:///gone. Install that here"),
        (
            {"fields": "Requires-Python: >=3.11\n"},
            "own-camera needs Python >=3.11, and JetPack 6 has 3.10",
        ),
    ],
)
def test_what_the_jetson_cannot_be_given_is_named(folders, package, message):
    install(folders.site, "own-camera", **package)
    with pytest.raises(InputError, match=message):
        gather(folders, "own-camera")
