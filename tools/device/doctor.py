"""What stands between this machine and a run, and the command that mends each thing."""

import contextlib
import dataclasses
import getpass
import grp
import json
import math
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from limphome.runtime import InputError, Rig, inspect, load_bundle, load_rig, record
from limphome.runtime.common import plugins
from limphome.runtime.common.types import PathLike
from limphome.runtime.core.health.rate import RETURN_FACTOR
from limphome.runtime.inference.backends import offline_cores
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.backends.tensorrt.cuda_context import primary_context
from limphome.runtime.inference.backends.tensorrt.cuda_graphs import find_graph_driver
from limphome.runtime.links.can_controller import RATE_TOLERANCE
from limphome.runtime.links.supervisor import check_links
from limphome.runtime.live.host import power_mode
from limphome.runtime.offline.inspect_drive import SensorReport
from limphome.runtime.recording.storage import MIN_FREE_MB, Storage
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.spec import CanLink, Link, PushLink, SerialLink
from limphome.tools.device import system
from limphome.tools.device.can_setup import bring_up
from limphome.tools.device.findings import Finding, Status
from limphome.tools.device.usb_adapters import driverless_adapters

SERVICE_USER = "limphome"
LISTEN_S = 3.0
LISTEN_PERIODS = 4
MAX_LISTEN_S = 15.0
WANTED_FREE_MB = 4 * MIN_FREE_MB


def doctor(target: PathLike | None = None, *, disk: PathLike = ".") -> list[Finding]:
    """Check the machine and, given a rig or bundle, its links.

    It listens to them, and sends only what the rig asks.
    """
    rig = (
        None
        if target is None
        else load_bundle(target).rig
        if Path(target).is_dir()
        else load_rig(target)
    )
    versions = ", ".join(f"{name} {version}" for name, version in system.versions().items())
    findings = [Finding("ok", "versions", versions), *_gpu(), *_power(), _disk(Path(disk))]
    if rig is None:
        return [*findings, *driverless_adapters("fail")]
    usable = {}
    any_failed = False
    for name, link in rig.links.items():
        found = _settings(rig, link) or list(_link(link))
        findings += found
        if any(finding.status == "fail" for finding in found):
            any_failed = True
        elif not isinstance(link, PushLink) or link.source:
            usable[name] = link
    # python-can's gs_usb interface drives its adapter without the kernel's module of that name.
    interfaces = [link.interface for link in rig.links.values() if isinstance(link, CanLink)]
    findings += driverless_adapters("fail" if any_failed else "note", unneeded=interfaces)
    return [*findings, *_rates(rig, usable)]


def _gpu() -> Iterator[Finding]:
    # Away from a Jetson, the CPU is a fair choice.
    lack: Status = "fail" if system.jetson_release() else "note"
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    trt = None
    try:
        trt = discovery.find_tensorrt()
        yield Finding("ok", "TensorRT", discovery.title_of(trt))
    except discovery.UnavailableError as error:
        fix = (
            "sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages "
            f"{shlex.quote(sys.prefix)}"
        )
        yield Finding(lack, "TensorRT", str(error), fix if lack == "fail" else None)
    fix = 'sudo usermod -aG video "$USER"  # then log in again'
    try:
        cuda, device = discovery.find_gpu()
        fix = (
            "nvidia-smi; sudo dmesg | tail  # shows whether the driver is up, and fits TensorRT's "
            "CUDA"
        )
        _start_cuda(cuda, trt)
    except discovery.UnavailableError as error:
        if isinstance(error.__cause__, ImportError):
            fix = f"PATH=/usr/local/cuda/bin:$PATH {pip} pycuda"
        yield Finding(
            lack,
            "GPU",
            f"{error}, so ONNX Runtime will run on the CPU",
            fix if lack == "fail" else None,
        )
    else:
        yield Finding("ok", "GPU", device.name())
        if find_graph_driver() is None:
            yield Finding(
                "note", "CUDA graphs", "cuda-bindings is not installed", f"{pip} cuda-bindings"
            )


def _start_cuda(cuda: Any, trt: Any | None) -> None:
    """The driver may list a GPU that TensorRT cannot use."""
    with primary_context(cuda):
        if trt is not None:
            discovery.new_runtime(trt)
            discovery.new_builder(trt)


def _power() -> Iterator[Finding]:
    problem = offline_cores.onnx_runtime_problem()
    if problem:
        yield Finding(
            "fail",
            "cores",
            problem,
            f"{offline_cores.FIX}  # or choose a power mode with all cores",
        )
    mode = power_mode()
    if mode:
        if mode.startswith("MAXN"):
            yield Finding("ok", "power mode", mode)
        else:
            yield Finding(
                "note",
                "power mode",
                f"{mode}, which limits the clocks",
                "grep '< POWER_MODEL' /etc/nvpmodel.conf  # then: sudo nvpmodel -m ID",
            )


def _disk(folder: Path) -> Finding:
    free_mb = shutil.disk_usage(folder).free // 2**20
    if free_mb >= WANTED_FREE_MB:
        return Finding("ok", "disk", f"{free_mb / 1024:.1f} GB free in {folder.resolve()}")
    detail = f"{free_mb} MB free in {folder.resolve()}, and recording stops at {MIN_FREE_MB}"
    return Finding(
        "fail",
        "disk",
        detail,
        f"du -sh {shlex.quote(str(folder.resolve()))}/* | sort -h  # then move old drives away",
    )


def _settings(rig: Rig, link: Link) -> list[Finding]:
    try:
        check_links(dataclasses.replace(rig, links={link.name: link}))
    except InputError as error:
        return [Finding("fail", f"link {link.name}", str(error), "editor rig.toml")]
    return []


def _link(link: Link) -> Iterator[Finding]:
    topic = f"link {link.name}"
    if isinstance(link, PushLink):
        if link.source and link.source not in plugins.plugin_names(plugins.SOURCES):
            fix = f"{shlex.quote(sys.executable)} -m pip install PACKAGE  # the one that has it"
            yield Finding("fail", topic, f"no installed package has the source {link.source}", fix)
        elif not link.source:
            yield Finding("note", topic, "a program feeds it, so it is not checked")
    elif isinstance(link, SerialLink):
        yield from _port(topic, Path(link.port))
    elif link.interface == "slcan":
        yield from _port(topic, Path(link.channel.partition("@")[0]))
    elif link.interface == "socketcan":
        yield _socketcan(topic, link)


def _port(topic: str, port: Path) -> Iterator[Finding]:
    if not port.exists():
        yield Finding(
            "fail",
            topic,
            f"there is no port {port}",
            "ls -l /dev/serial/by-id /dev/ttyTHS*  # then name one in the rig",
        )
        return
    device = port.resolve()
    problems = []
    user = _who_may_not_open(device)
    if user:
        gid = device.stat().st_gid
        regroup = "" if gid else f"sudo chgrp dialout {shlex.quote(str(device))} && "
        join = shlex.join(
            ["sudo", "usermod", "-aG", grp.getgrgid(gid).gr_name if gid else "dialout", user]
        )
        problems.append(
            (f"the user {user} may not open {port}", f"{regroup}{join}  # then log in again")
        )
    if (
        device.name.startswith("ttyTHS")
        and system.ask("systemctl", "is-active", "nvgetty") is not None
    ):
        problems.append(
            (f"nvgetty may run a console on {port}", "sudo systemctl disable --now nvgetty")
        )
    for pid, name, unit in _readers(device):
        fix = f"sudo systemctl stop {shlex.quote(unit)}" if unit else f"kill {pid}"
        problems.append((f"{name} (process {pid}) has {port} open, and would take its data", fix))
    yield from (Finding("fail", topic, *problem) for problem in problems)
    if not problems:
        seen = "" if os.geteuid() == 0 else " of this user's"
        yield Finding("ok", topic, f"{port} can be opened, and no other program{seen} has it")


def _who_may_not_open(device: Path) -> str | None:
    """Root may open anything, so under sudo it is the service's user that counts."""
    if os.geteuid() == 0 and system.ask("id", SERVICE_USER) is not None:
        test = system.ask(
            "runuser", "-u", SERVICE_USER, "--", "test", "-r", str(device), "-a", "-w", str(device)
        )
        return SERVICE_USER if test is None else None
    return None if os.access(device, os.R_OK | os.W_OK) else getpass.getuser()


def _readers(device: Path) -> Iterator[tuple[int, str, str | None]]:
    """Yield the ID, name and service of each visible process that has the device open."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it may end meanwhile, or be another user's
            if any(
                os.path.realpath(descriptor) == str(device)
                for descriptor in (process / "fd").iterdir()
            ):
                group = (process / "cgroup").read_text().strip()
                unit = group.rpartition("/")[2] if "/system.slice/" in group else None
                yield int(process.name), (process / "comm").read_text().strip(), unit


def _socketcan(topic: str, link: CanLink) -> Finding:
    fix = f"sudo sh -c {shlex.quote(bring_up(link))}"
    shown = system.ask("ip", "-json", "-details", "link", "show", "dev", link.channel)
    if shown is None:
        return Finding(
            "fail",
            topic,
            f"there is no interface {link.channel}: is its driver loaded?",
            f"sudo modprobe --use-blacklist mttcan && {fix}",
        )
    (interface,) = json.loads(shown)
    can = interface.get("linkinfo", {}).get("info_data", {})
    state = can.get("state")
    bitrate = can.get("bittiming", {}).get("bitrate")
    listens = "LISTEN-ONLY" in can.get("ctrlmode", ())
    problem = None
    if "UP" not in interface["flags"]:
        problem = "is down"
    elif (
        bitrate and link.bitrate and not math.isclose(bitrate, link.bitrate, rel_tol=RATE_TOLERANCE)
    ):
        problem = f"runs at {bitrate} bit/s, and the rig says {link.bitrate}"
    elif can and link.data_bitrate and not _runs_fd_at(can, link.data_bitrate):
        problem = f"does not run CAN FD at the rig's {link.data_bitrate} bit/s"
    elif state == "BUS-OFF" or (state == "ERROR-PASSIVE" and not listens):
        # Some controllers listen in that state.
        problem = f"is {state}: check the bit rate, the wiring and the termination"
    elif can and listens != link.listen_only:
        problem = f"has listen-only {'on' if listens else 'off'}, unlike the rig"
    if problem:
        return Finding("fail", topic, f"{link.channel} {problem}", fix)
    if can and not listens and not can.get("restart_ms"):
        return Finding(
            "note",
            topic,
            f"{link.channel} has no restart-ms, so it may stay off after a bus-off",
            fix,
        )
    return Finding(
        "ok", topic, f"{link.channel} is up" + (f" at {bitrate} bit/s, {state}" if can else "")
    )


def _runs_fd_at(can: dict[str, Any], wanted: int) -> bool:
    # A controller with fixed rates shows no timing.
    found = can.get("data_bittiming", {}).get("bitrate", wanted)
    return "FD" in can.get("ctrlmode", ()) and math.isclose(found, wanted, rel_tol=RATE_TOLERANCE)


def _rates(rig: Rig, links: dict[str, Link]) -> Iterator[Finding]:
    sensors = [sensor for sensor in rig.sensors if sensor.link in links]
    if not sensors:
        return
    listen_s = min(
        MAX_LISTEN_S, max(LISTEN_S, *(LISTEN_PERIODS / sensor.rate_hz for sensor in sensors))
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            record(
                dataclasses.replace(
                    rig, links=links, sensors=tuple(sensors), regimes=(), targets=()
                ),
                Storage(scratch, min_free_mb=0),
                duration_s=listen_s,
            )
        except InputError as error:
            yield Finding(
                "fail", "links", str(error), "sudo dmesg | tail  # shows what the driver says"
            )
            return
        reports = inspect(rig, scratch).sensors
    for sensor in sensors:
        yield _rate(sensor, reports[sensor.name], links[sensor.link], listen_s)


def _rate(sensor: Sensor, report: SensorReport, link: Link, listen_s: float) -> Finding:
    topic = f"sensor {sensor.name}"
    if isinstance(link, CanLink):
        look = (
            f"candump {shlex.quote(link.channel)}"
            if link.interface == "socketcan"
            else (
                f"{shlex.quote(sys.executable)} -m can.logger -i {link.interface} -c "
                f"{shlex.quote(link.channel)}"
            )
        )
    elif isinstance(link, PushLink):
        look = "limphome record rig.toml --out check --duration 5"
    else:
        look = (
            f"{shlex.quote(sys.executable)} -m serial.tools.miniterm {shlex.quote(link.port)} "
            f"{link.baud}"
        )
    if report.rejected > report.rows:
        detail = (
            f"{report.rejected} samples could not be read: check the baud rate and the fields, or "
            "the DBC"
        )
        return Finding("fail", topic, detail, f"{look}  # shows what arrives")
    if report.rate_hz is None:
        if listen_s * sensor.rate_hz < LISTEN_PERIODS:
            return Finding("note", topic, f"too slow to measure in {listen_s:g} s")
        hint = (
            "; a bus with one other node needs listen_only = false"
            if isinstance(link, CanLink) and link.listen_only
            else ""
        )
        detail = f"{report.rows} rows in {listen_s:g} s: check its power and wiring{hint}"
        return Finding("fail", topic, detail, f"{look}  # shows what arrives")
    detail = f"{report.rate_hz:.1f} Hz measured, {sensor.rate_hz:g} declared"
    if 1 / RETURN_FACTOR <= report.rate_hz / sensor.rate_hz <= RETURN_FACTOR:
        return Finding("ok", topic, detail)
    change = (
        f"set the sensor to {sensor.rate_hz:g} Hz, or sensors.{sensor.name}.rate_hz to "
        f"{report.rate_hz:.3g}"
    )
    return Finding("fail", topic, detail, f"editor rig.toml  # {change} and train again")
