"""The kit's own files. test_kit.py makes a whole kit and installs it."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from limphome.runtime import InputError, load_rig
from limphome.tools.device.pack import setup_files
from limphome.tools.device.wheels import JETPACKS
from support.commands import refusal
from support.system import fake_tools


def with_buses(material, *buses):
    rig = load_rig(material.rig)
    links = {
        f"bus{n}": dataclasses.replace(rig.links["chassis"], **changes)
        for n, changes in enumerate(buses)
    }
    return dataclasses.replace(rig, links=links)


@pytest.fixture
def kit(material, tmp_path):
    second = {
        "channel": "can1",
        "bitrate": 500_000,
        "data_bitrate": 2_000_000,
        "listen_only": False,
    }
    for name, content in setup_files(
        with_buses(material, {"bitrate": 250_000}, second), JETPACKS[6]
    ).items():
        (tmp_path / "kit" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kit" / name).write_bytes(content)
    return tmp_path / "kit"


def test_the_scripts_pass_shellcheck(need, kit):
    need(shutil.which("shellcheck"), "shellcheck")
    subprocess.run(["shellcheck", kit / "install.sh", *kit.glob("system/*.sh")], check=True)


def test_the_units_pass_systemds_own_check(need, kit):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    (program := kit / "current/venv/bin/limphome").parent.mkdir(parents=True)
    program.symlink_to("/bin/true")
    units = sorted(kit.glob("system/*.service"))
    for unit in units:  # it wants the programs to exist
        unit.write_text(unit.read_text().replace("/opt/limphome", str(kit)))
    done = subprocess.run(
        ["systemd-analyze", "verify", *units], capture_output=True, text=True, check=False
    )
    assert (len(units), done.returncode, done.stdout + done.stderr) == (2, 0, "")


def test_each_bus_is_brought_up_even_if_another_is_missing_or_cannot_restart(kit, tmp_path):
    log = fake_tools(
        tmp_path / "bin", modprobe="exit 1", ip='case "$*" in *"$REFUSED"*) exit 1 ;; esac'
    )

    def bring_up(*arguments, refused="nothing"):
        log.write_text("")
        environment = {"PATH": f"{log.parent}:{os.environ['PATH']}", "REFUSED": refused}
        status = subprocess.run(
            ["sh", kit / "system/can-up.sh", *arguments], env=environment, check=False
        ).returncode
        return status, [
            line.removeprefix("ip link set dev ")
            for line in log.read_text().splitlines()
            if line[:2] == "ip"
        ]

    first, second = (
        [
            f"{name} {change}"
            for change in ("down", f"type can {settings}", "type can restart-ms 100", "up")
        ]
        for name, settings in (
            ("can0", "bitrate 250000 listen-only on"),
            ("can1", "bitrate 500000 dbitrate 2000000 fd on listen-only off"),
        )
    )
    assert bring_up() == bring_up(refused="restart-ms") == (0, first + second)
    assert bring_up(refused="can0") == (1, first[:1] + second)
    assert bring_up("can1") == (0, second)
    assert bring_up("can9") == (0, [])


@pytest.mark.parametrize(
    ("setting", "loaded"), [("", ["can_raw", "mttcan"]), ("blacklist mttcan", ["can_raw"])]
)
def test_a_blacklisted_module_is_not_loaded(need, kit, tmp_path, setting, loaded):
    """The real modprobe, with settings under which to load a module is to print its name."""
    modprobe = need(shutil.which("modprobe", path="/usr/sbin:/sbin"), "kmod")
    settings = tmp_path / "modprobe.conf"
    settings.write_text(f"install can_raw echo can_raw\ninstall mttcan echo mttcan\n{setting}\n")
    log = fake_tools(
        tmp_path / "bin", ip="", modprobe=f'exec {modprobe} -d {tmp_path} -C {settings} "$@"'
    )
    environment = {"PATH": f"{log.parent}:{os.environ['PATH']}"}
    assert (
        subprocess.check_output(
            ["sh", kit / "system/can-up.sh"], env=environment, text=True
        ).split()
        == loaded
    )


def test_the_service_starts_after_the_gpu(kit):
    lines = (kit / "system/limphome.service").read_text().splitlines()
    after = {
        unit
        for line in lines
        if line.startswith("After=")
        for unit in line.removeprefix("After=").split()
    }
    assert after >= {"nv-load-gpu-libs.service", "nv-load-display-modules.service"}
    assert "ExecStartPre=-+/bin/sh /opt/limphome/current/system/wait-for-gpu.sh" in lines


@pytest.mark.parametrize(
    ("backend", "started_s", "gpu_up_s", "ended_s"),
    [
        ("auto", 10, 0, 10),
        ("auto", 10, 30, 30),
        ("auto", 10, 999, 40),
        ("auto", 500, 999, 500),
        ("onnxruntime", 10, 30, 10),
    ],
)
def test_the_service_waits_for_cuda_only_at_boot_and_not_for_ever(
    kit, tmp_path, backend, started_s, gpu_up_s, ended_s
):
    """The uptime is a file, each sleep adds 10 s to it, and libcuda is a stand-in."""
    uptime = tmp_path / "uptime"
    uptime.write_text(str(started_s))
    source = (
        f'int system(const char *); int cuInit(int flags) {{ return system("[ $(cat {uptime}) -ge '
        f'{gpu_up_s} ]"); }}'
    )
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    log = fake_tools(
        tmp_path / "bin",
        cut=f"cat {uptime}",
        sleep=f"now=$(cat {uptime}); echo $((now + 10)) >{uptime}",
        python3=f'exec {sys.executable} "$@"',
    )
    environment = {
        "PATH": f"{log.parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(tmp_path),
        "BACKEND": backend,
    }
    subprocess.run(["sh", kit / "system/wait-for-gpu.sh"], env=environment, check=True)
    assert int(uptime.read_text()) == ended_s


@pytest.mark.parametrize("channel", ["can0; reboot", "$(reboot)", "can0\n", "-h"])
def test_a_channel_cannot_become_a_command(material, channel):
    with pytest.raises(InputError, match="not the name of a network interface"):
        setup_files(with_buses(material, {"channel": channel, "bitrate": 500_000}), JETPACKS[6])


def test_a_bus_with_no_bit_rate_is_refused(bundle, tmp_path):
    assert "links.chassis.bitrate is needed" in refusal(
        "pack", bundle, "--jetpack=6", "--out", tmp_path / "kit"
    )
    assert list(tmp_path.iterdir()) == []
