"""USB adapters that are plugged in and have no driver.

JetPack 6 comes without those listed here.
"""

import platform
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from limphome.tools.device import system
from limphome.tools.device.findings import Finding, Status

USB_DEVICES = Path("/sys/bus/usb/devices")
UDEV_RULES = (Path("/usr/lib/udev/rules.d"), Path("/etc/udev/rules.d"))  # the later overrides
PROGRAM_DRIVER = "usbfs"  # shown as the driver of an interface that a program has claimed


@dataclass(frozen=True)
class Driver:
    module: str
    adapter: str
    source_folder: str  # in the kernel's tree
    usb_ids: tuple[str, ...]


DRIVERS = (
    Driver(
        "gs_usb",
        "candleLight CAN adapter",
        "drivers/net/can/usb",
        ("1d50:606f", "1209:2323", "1cd2:606f", "16d0:10b8", "16d0:0f30"),
    ),
    Driver(
        "ch341",
        "CH340 serial adapter",
        "drivers/usb/serial",
        ("1a86:7523", "1a86:7522", "1a86:5523", "4348:5523", "2184:0057", "9986:7523"),
    ),
)


def driverless_adapters(status: Status, unneeded: Collection[str] = ()) -> Iterator[Finding]:
    """Yield what keeps each such adapter from its driver, but for the `unneeded` modules."""
    drivers = {usb_id: driver for driver in DRIVERS for usb_id in driver.usb_ids}
    for device in sorted(USB_DEVICES.glob("*")):
        usb_id = _usb_id(device)
        driver = drivers.get(usb_id)
        if driver is None or driver.module in unneeded or _has_driver(device):
            continue
        for cause, fix in _causes(driver, usb_id):
            detail = f"a {driver.adapter} ({usb_id}) has no driver: {cause}"
            yield Finding(status, f"USB {device.name}", detail, fix)


def _usb_id(device: Path) -> str:
    try:
        return ":".join((device / name).read_text().strip() for name in ("idVendor", "idProduct"))
    except OSError:  # an interface's folder, or a device that was just unplugged
        return ""


def _has_driver(device: Path) -> bool:
    links = device.glob(f"{device.name}:*/driver")
    return any(link.resolve().name != PROGRAM_DRIVER for link in links)


def _causes(driver: Driver, usb_id: str) -> list[tuple[str, str]]:
    causes = []
    if system.ask("modinfo", driver.module) is None:
        causes.append((f"this kernel lacks {driver.module}", _build_command(driver)))
    if _brltty_takes(usb_id):
        cause = "brltty takes it for a braille display"
        causes.append((cause, "sudo apt remove brltty  # then plug the adapter in again"))
    load = f"sudo modprobe {driver.module}  # then plug the adapter in again"
    return causes or [(f"{driver.module} is installed, and has not taken it", load)]


def _brltty_takes(usb_id: str) -> bool:
    product = "/".join(number.lstrip("0") for number in usb_id.split(":"))  # as udev writes it
    files = {file.name: file for folder in UDEV_RULES for file in folder.glob("*brltty*.rules")}
    rule = re.compile(rf'^[^#\n]*"{product}/', re.MULTILINE)
    return any(
        rule.search(file.read_text(errors="replace")) for file in files.values() if file.is_file()
    )


def _build_command(driver: Driver) -> str:
    """Return a command that builds one module from Linux's source, for this kernel."""
    release = platform.release()
    version = release.partition("-")[0].removesuffix(".0")
    address = f"https://www.kernel.org/pub/linux/kernel/v{version.partition('.')[0]}.x/linux-{version}.tar.gz"
    steps = (
        'cd "$(mktemp -d)"',
        f"wget -O- {address} | tar -xzO linux-{version}/{driver.source_folder}/{driver.module}.c "
        f">{driver.module}.c",
        f"echo obj-m={driver.module}.o >Makefile",
        f'make -C /lib/modules/{release}/build M="$PWD" modules',
        f"sudo install -D -m 644 -t /lib/modules/{release}/extra {driver.module}.ko",
        "sudo depmod",
        f"sudo modprobe {driver.module}",
    )
    return f"({' && '.join(steps)})  # needs a network"
