import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from limphome.runtime import InputError
from limphome.tools.device import doctor as module
from limphome.tools.device import system, usb_adapters
from limphome.tools.device.doctor import doctor
from limphome.tools.device.pack import pack
from support.commands import limphome
from support.system import fake_tools


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda **scripts: fake_tools(tmp_path / "bin", **scripts)


@pytest.fixture
def rig(material, tmp_path):
    shutil.copy(material.rig.with_name("vehicle.dbc"), tmp_path)
    text = material.rig.read_text().replace("/dev/ttyUSB0", str(tmp_path / "port"))
    (tmp_path / "rig.toml").write_text(text.replace('"can0"', '"can7"\nbitrate = 500000'))
    return tmp_path / "rig.toml"


def failures(findings, topic):
    found = [finding for finding in findings if finding.status == "fail"]
    for each in found:
        subprocess.run(["bash", "-n", "-c", each.fix], check=True)
    return [f"{each.detail} $ {each.fix}" for each in found if each.topic == topic]


def test_a_healthy_bench_passes_with_its_rates_measured(bench):
    shown = limphome("doctor", bench()).stdout
    assert shown.count("Hz measured") == 3
    assert "fail" not in shown


def test_a_wrong_rate_wrong_fields_and_silence_are_each_named(bench):
    rig = Path(bench("odometry:drop"))
    rig.write_text(
        rig.read_text()
        .replace("rate_hz = 10\n", "rate_hz = 20\n", 1)
        .replace("fields = [", 'fields = ["extra",')
    )
    findings = doctor(rig)
    assert "could not be read: check the baud rate" in failures(findings, "sensor imu")[0]
    assert "20 declared" in failures(findings, "sensor current")[0]
    assert "0 rows in 3 s" in failures(findings, "sensor odometry")[0]


def test_a_missing_port_and_interface_fail_the_command(rig, tools):
    tools(ip="exit 1")
    shown = limphome("doctor", rig, status=1).stdout
    assert "there is no port" in shown
    assert (
        "$ sudo modprobe --use-blacklist mttcan && sudo sh -c 'ip link set dev can7 down && "
        in shown
    )


def test_another_reader_and_nvgetty_are_found(rig, tools, tmp_path):
    tools(ip="exit 1", systemctl="echo active")
    (tmp_path / "port").symlink_to(device := tmp_path / "ttyTHS1")
    with device.open("w") as held, subprocess.Popen(["sleep", "60"], stdout=held) as other:
        held.close()
        nvgetty, reader = failures(doctor(rig), "link imu")
        other.kill()
    assert nvgetty.endswith("$ sudo systemctl disable --now nvgetty")
    assert reader.startswith(f"sleep (process {other.pid})")


def test_under_sudo_it_is_the_services_user_that_must_be_let_in(rig, tools, tmp_path, monkeypatch):
    tools(ip="exit 1", id="", runuser="exit 1")
    (tmp_path / "port").touch()
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "the user limphome may not open" in failures(doctor(rig), "link imu")[0]


def test_a_port_that_the_user_may_not_open(rig, tools, tmp_path, monkeypatch):
    tools(ip="exit 1", id="exit 1")
    (tmp_path / "port").touch()
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, access=os.access: path != tmp_path / "port" and access(path, mode),
    )
    assert "sudo usermod -aG" in failures(doctor(rig), "link imu")[0]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({}, None),
        ({"flags": ["NOARP"]}, "can7 is down"),
        ({"bittiming": {"bitrate": 250000}}, "runs at 250000 bit/s"),
        ({"bittiming": {"bitrate": 499999}}, None),
        ({"ctrlmode": []}, "has listen-only off"),
        ({"state": "BUS-OFF"}, "is BUS-OFF"),
    ],
)
def test_the_state_of_a_can_interface(rig, tools, monkeypatch, change, problem):
    """The stand-in answers in the form of iproute2's `ip -json -details link`."""
    can = {
        "ctrlmode": ["LISTEN-ONLY"],
        "state": "ERROR-ACTIVE",
        "restart_ms": 100,
        "bittiming": {"bitrate": 500000},
    } | change
    shown = {
        "flags": can.pop("flags", ["NOARP", "UP"]),
        "linkinfo": {"info_kind": "can", "info_data": can},
    }
    tools(ip=f"echo '{json.dumps([shown])}'")
    monkeypatch.setattr(module, "_rates", lambda rig, links: [])
    found = failures(doctor(rig), "link chassis")
    assert len(found) == bool(problem)
    assert all(
        problem in each and "type can bitrate 500000 listen-only on" in each for each in found
    )


@pytest.mark.parametrize(
    ("modes", "data_bitrate", "fails"), [([], 0, 1), (["FD"], 5000000, 1), (["FD"], 2000000, 0)]
)
def test_the_data_rate_of_a_can_interface(rig, tools, monkeypatch, modes, data_bitrate, fails):
    rig.write_text(
        rig.read_text().replace("bitrate = 500000", "bitrate = 500000\ndata_bitrate = 2000000")
    )
    can = {"ctrlmode": ["LISTEN-ONLY", *modes], "data_bittiming": {"bitrate": data_bitrate}}
    tools(ip=f"echo '{json.dumps([{'flags': ['UP'], 'linkinfo': {'info_data': can}}])}'")
    monkeypatch.setattr(module, "_rates", lambda rig, links: [])
    found = failures(doctor(rig), "link chassis")
    assert ["dbitrate 2000000 fd on" in failure for failure in found] == [True] * fails


def test_a_link_that_cannot_listen_only_is_refused_by_doctor_and_pack(rig, bundle, tmp_path):
    text = rig.read_text().replace('interface = "socketcan"\n', "")
    rig.write_text(text.replace('"can7"', '"0"\ninterface = "gs_usb"'))
    assert failures(doctor(rig), "link chassis")[0].startswith("links.chassis.listen_only: ")
    with pytest.raises(InputError, match=r"links\.chassis\.listen_only: "):
        pack(bundle, tmp_path / "kit", jetpack=6, rig=rig)


def test_on_a_jetson_a_missing_gpu_fails_and_the_power_mode_is_shown(tmp_path, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx", "pycuda.driver"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(system, "TEGRA_RELEASE", tmp_path / "release")
    assert failures(doctor(), "GPU") == []
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    monkeypatch.setattr(module, "power_mode", lambda: "15W")
    findings = doctor()
    assert "Jetson Linux R36.4.3" in findings[0].detail
    assert "--system-site-packages" in failures(findings, "TensorRT")[0]
    assert "pip install pycuda" in failures(findings, "GPU")[0]
    assert [finding.detail for finding in findings if finding.topic == "power mode"] == [
        "15W, which limits the clocks"
    ]


def test_a_nearly_full_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "WANTED_FREE_MB", 2**40)
    assert "recording stops at" in failures(doctor(disk=tmp_path), "disk")[0]


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Lay a USB device out as sysfs does."""
    monkeypatch.setattr(usb_adapters, "USB_DEVICES", tmp_path / "usb")
    monkeypatch.setattr(usb_adapters, "UDEV_RULES", (tmp_path,))
    monkeypatch.setattr(module, "_gpu", list)

    def bind(folder, driver):
        (tmp_path / "drivers" / driver).mkdir(parents=True, exist_ok=True)
        (folder / "driver").symlink_to(tmp_path / "drivers" / driver)

    def plug(port, usb_id, driver=None):
        interface = tmp_path / "usb" / port / f"{port}:1.0"
        interface.mkdir(parents=True)
        (tmp_path / "usb" / interface.name).symlink_to(interface)
        bind(interface.parent, "usb")
        for name, number in zip(("idVendor", "idProduct"), usb_id.split(":"), strict=True):
            (interface.parent / name).write_text(f"{number}\n")
        if driver:
            bind(interface, driver)

    return plug


def test_an_adapter_whose_driver_the_kernel_lacks_gets_the_command_that_builds_it(
    plug_in, tools, tmp_path, monkeypatch
):
    monkeypatch.setattr(platform, "release", lambda: "5.15.148-tegra")
    (tmp_path / "source").write_text("the driver")
    with tarfile.open(tmp_path / "linux.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "source", "linux-5.15.148/drivers/net/can/usb/gs_usb.c")
    log = tools(
        modinfo="exit 1", wget=f"cat {tmp_path}/linux.tar.gz", make="cat Makefile gs_usb.c", sudo=""
    )
    plug_in("1-1", "1d50:606f")
    plug_in("1-2", "1d50:606f", driver="gs_usb")
    plug_in("1-3", "046d:c52b")
    (finding,) = [finding for finding in doctor() if finding.topic.startswith("USB")]
    assert (finding.status, finding.topic) == ("fail", "USB 1-1")
    assert "this kernel lacks gs_usb" in finding.detail
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert (
        subprocess.check_output(["bash", "-c", finding.fix], text=True)
        == "obj-m=gs_usb.o\nthe driver"
    )
    assert log.read_text().endswith("sudo depmod\nsudo modprobe gs_usb\n")


@pytest.mark.parametrize("driver", [None, "usbfs"])
@pytest.mark.parametrize(
    ("comment", "fix"), [("", "$ sudo apt remove brltty"), ("# ", "$ sudo modprobe ch341")]
)
def test_brltty_is_blamed_only_if_its_rule_takes_the_adapter(
    plug_in, tools, tmp_path, driver, comment, fix
):
    tools(modinfo="")
    plug_in("1-2.4", "1a86:7523", driver)
    rule = 'ENV{PRODUCT}=="1a86/7523/*", ENV{BRLTTY_BRAILLE_DRIVER}="bm", GOTO="brltty_usb_run"'
    (tmp_path / "85-brltty.rules").write_text(f"# Baum\n{comment}{rule}\n")
    (found,) = failures(doctor(), "USB 1-2.4")
    assert fix in found


def test_an_adapter_without_a_driver_fails_only_a_rig_that_lacks_a_link(
    plug_in, rig, tools, tmp_path, monkeypatch
):
    monkeypatch.setattr(module, "_rates", lambda rig, links: [])
    tools(modinfo="exit 1", id="exit 1", ip="""echo '[{"flags": ["UP"]}]'""")
    plug_in("1-1", "1a86:7523")
    assert "lacks ch341" in failures(doctor(rig), "USB 1-1")[0]
    (tmp_path / "port").touch()
    assert [finding.status for finding in doctor(rig) if finding.topic == "USB 1-1"] == ["note"]
