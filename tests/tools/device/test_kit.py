"""A JetPack 6 kit, installed with no network on aarch64 Python 3.10 under emulation: `make
test-kit`.

The installer is the real one. The system's tools for users, udev and systemd are stand-ins that log
their calls.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from limphome.runtime.common.versions import sha256
from support import packages
from support.commands import limphome
from support.system import fake_tools

pytestmark = pytest.mark.kit

AARCH64 = Path(__file__).parents[3] / "build/aarch64"
OFFLINE = ["unshare", "--net", "--map-root-user"]


@pytest.fixture(scope="module")
def kit(material, bundle, tmp_path_factory):
    rig = material.rig.with_name("device.toml")
    rig.write_text(
        material.rig.read_text()
        .replace('"can0"', '"can0"\nbitrate = 500000')
        .replace("ttyUSB0", "ttyTHS1")
    )
    with rig.open("a") as text:
        text.write('\n[links.front]\ntype = "push"\nsource = "own-camera"\n')
    site = tmp_path_factory.mktemp("site")
    source = {"own_camera.py": b"import xxhash\ndef frames(): return xxhash.xxh32(b'').hexdigest()"}
    entry_points = "[limphome.sources]\nown-camera = own_camera:frames\n"
    packages.install(site, "own-camera", files=source, needs=["xxhash"], entry_points=entry_points)
    folder = tmp_path_factory.mktemp("packed") / "my kit"
    limphome(
        "pack",
        bundle,
        "--jetpack=6",
        "--out",
        folder,
        "--rig",
        rig,
        env={**os.environ, "PYTHONPATH": str(site)},
    )
    return folder


@pytest.fixture(scope="module")
def jetson(kit, need, tmp_path_factory):
    need(shutil.which("qemu-aarch64-static"), "qemu-user-static")
    root = tmp_path_factory.mktemp("jetson")
    # This stands in for Python itself, also through a virtual environment's link to it.
    (python := AARCH64 / "bin/python3").unlink()
    emulator = (
        f"qemu-aarch64-static -L ${{BOARD:-{AARCH64}/aarch64-conda-linux-gnu/sysroot}} -E "
        f"LD_LIBRARY_PATH={AARCH64}/lib"
    )
    python.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" {AARCH64}/bin/python3.10 "$@"\n')
    python.chmod(0o755)
    log = fake_tools(
        root / "tools",
        **dict.fromkeys(("useradd", "usermod", "systemctl", "udevadm"), ""),
        id='grep -q ^useradd "$(dirname "$0")/calls"',
        install=(
            'case "$*" in *"-o limphome"*) mkdir -p "$6" ;; *) exec /usr/bin/install "$@" ;; esac'
        ),
        runuser='[ -z "$FAIL_SELFTEST" ] && shift 3 && exec "$@"',
        python3=f'exec {python} "$@"',
    )
    environment = {
        "PATH": f"{log.parent}:/usr/bin:/bin",
        "LIMPHOME_ROOT": str(root),
        "HOME": str(root),
    }

    def install(folder, *options, status=0, **more):
        command = [*OFFLINE, "bash", folder / "install.sh", "--selftest-seconds", "1", *options]
        done = subprocess.run(
            command, env=environment | more, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stderr
        return done

    dry = install(kit, "--cpu", "--dry-run").stdout
    assert "systemctl enable limphome.service" in dry
    assert os.listdir(root) == ["tools"]  # noqa: PTH208
    install(kit, "--cpu")
    base = root / "opt/limphome"
    return SimpleNamespace(
        root=root,
        base=base,
        log=log,
        install=install,
        command=[*OFFLINE, root / "usr/local/bin/limphome"],
    )


def test_the_installer_leaves_a_tested_release_and_a_service(jetson):
    result = json.loads((jetson.base / "current/bundle/engines/selftest.json").read_text())
    assert (result["passed"], result["versions"]["machine"], result["versions"]["Python"][:4]) == (
        True,
        "aarch64",
        "3.10",
    )
    assert (
        "include-system-site-packages = true"
        in (jetson.base / "current/venv/pyvenv.cfg").read_text()
    )
    assert "User=limphome" in (jetson.root / "etc/systemd/system/limphome.service").read_text()
    calls = jetson.log.read_text()
    for call in (
        "useradd --system",
        "--groups dialout limphome",
        "disable --now nvgetty",
        "enable limphome.service",
    ):
        assert call in calls


def test_a_replay_there_makes_the_same_decisions_as_here(jetson, bundle, material):
    arguments = (
        material.held_out[0],
        "--fault=imu:drop@5-12",
        "--fault=current:drop@10-20",
        "--fault=odometry:drop@11-15",
        "--jsonl",
    )
    there = limphome(
        "replay", jetson.base / "current/bundle", *arguments, command=jetson.command
    ).stdout.splitlines()
    here = limphome("replay", bundle, *arguments).stdout.splitlines()
    assert len({tuple(json.loads(line)["present"]) for line in here}) >= 5
    for theirs, ours in zip(map(json.loads, there), map(json.loads, here), strict=True):
        assert theirs == {
            **ours,
            **{key: pytest.approx(ours[key], abs=1e-5) for key in ("probs", "confidence")},
        }


def test_the_rigs_plug_in_runs_there_with_its_compiled_dependency(jetson):
    code = "from limphome.runtime.common.plugins import *\n"
    code += "print(load_plugin(SOURCES, 'own-camera')())"
    python = [*OFFLINE, jetson.base / "current/venv/bin/python", "-I"]
    assert subprocess.check_output([*python, "-c", code], text=True) == "02cc5d05\n"


def test_the_kit_has_all_that_pycuda_needs_up_to_its_compile_step(jetson, kit):
    pip = [*OFFLINE, jetson.base / "current/venv/bin/python", "-m", "pip", "--isolated"]
    options = ["--dry-run", "--no-index", "--no-build-isolation", "--check-build-dependencies"]
    assert "Would install pycuda" in subprocess.check_output(
        [*pip, "install", *options, *kit.glob("sources/*")], text=True
    )
    subprocess.run([*pip, "check"], check=True)


def test_a_damaged_kit_or_a_machine_without_tensorrt_is_refused(jetson, kit, copy):
    assert "No module named 'tensorrt'" in jetson.install(kit, status=1).stderr
    (damaged := copy(kit)).joinpath("bundle/calibration.json").write_text("")
    assert "the kit is damaged" in jetson.install(damaged, "--cpu", status=1).stderr


def test_installing_again_upgrading_and_going_back(jetson, kit, copy):
    def links():
        return [
            path.resolve().name
            for path in (jetson.base / "current", jetson.base / "previous")
            if path.exists()
        ]

    (first,) = links()
    assert "Making" not in jetson.install(kit, "--cpu").stderr
    assert links() == [first]
    assert jetson.log.read_text().count("useradd") == 1
    assert "no earlier release" in jetson.install(kit, "--rollback", status=1).stderr

    (newer := copy(kit)).joinpath("rig/note").write_text("")
    with (newer / "SHA256SUMS").open("a") as sums:
        sums.write(f"{sha256(b'')}  rig/note\n")
    assert (
        "the service is as it was"
        in jetson.install(newer, "--cpu", status=1, FAIL_SELFTEST="1").stderr
    )
    assert links() == [first]
    assert jetson.log.read_text().endswith("systemctl start --no-block limphome.service\n")
    jetson.install(newer, "--cpu")
    second, previous = links()
    assert previous == first != second
    jetson.install(newer, "--rollback")
    assert links() == [first, second]
    assert not (jetson.base / "current/rig/note").exists()


def test_cores_that_a_power_mode_took_offline_get_a_message_and_the_units_remedy_works(
    jetson, material, tmp_path
):
    """QEMU looks for each file under its prefix first, so that can hold a sysfs with 8 of 12 cores
    online.
    """
    for entry in (AARCH64 / "aarch64-conda-linux-gnu/sysroot").iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    cpus = tmp_path / "sys/devices/system/cpu"
    for number in range(12):
        (cpus / f"cpu{number}/cpufreq").mkdir(parents=True)
        (cpus / f"cpu{number}/cpufreq/cpuinfo_max_freq").write_text("2201600\n")
    (tmp_path / "proc").mkdir()
    core = (
        "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd42\nCPU "
        "revision\t: 1\n"
    )
    (tmp_path / "proc/cpuinfo").write_text(
        "".join(f"processor\t: {n}\nFeatures\t: fp asimd\n{core}\n" for n in range(8))
    )
    options = {"command": jetson.command, "env": {**os.environ, "BOARD": str(tmp_path)}}
    for present, status in (("0-11", 2), ("0-7", 0)):
        # the second is what the service's bind mount shows
        for name, cores in (("possible", "0-11"), ("online", "0-7"), ("present", present)):
            (cpus / name).write_text(f"{cores}\n")
        done = limphome(
            "replay", jetson.base / "current/bundle", material.held_out[0], status=status, **options
        )
        assert ("only cores 0-7 of 0-11 are online" in done.stderr) == bool(status)
