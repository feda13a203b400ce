"""A kit: all that a freshly flashed Jetson needs to run a bundle as a service, offline."""

import math
import tempfile
from importlib.resources import files
from pathlib import Path

from limphome.runtime.common.files import new_folder, write_whole
from limphome.runtime.common.types import PathLike
from limphome.runtime.common.versions import sha256
from limphome.runtime.errors import InputError
from limphome.runtime.inference.bundle import MANIFEST_FILE, Bundle, as_bundle
from limphome.runtime.links.supervisor import check_links
from limphome.runtime.rig.spec import CanLink, Rig, SerialLink
from limphome.tools.device import plugin_wheels, wheels
from limphome.tools.device.can_setup import bring_up
from limphome.tools.device.repacking import write_own_wheel

MIN_WATCHDOG_S = 10
WATCHDOG_TICKS = 3


def pack(
    bundle: Bundle | PathLike, out: PathLike, *, jetpack: int, rig: Rig | PathLike | None = None
) -> Path:
    """Write a kit to the new folder `out`.

    `rig` may differ from the bundle's in ports, bit rates and timeouts.
    """
    if jetpack not in wheels.JETPACKS:
        raise InputError(
            f"JetPack {jetpack} is not supported. Choose from "
            f"{', '.join(map(str, wheels.JETPACKS))}."
        )
    bundle = as_bundle(bundle)
    live_rig = bundle.rig_for_run(rig)
    check_links(live_rig)
    target = wheels.JETPACKS[jetpack]
    contents = setup_files(live_rig, target)
    plugins = plugin_wheels.packages_for(live_rig, bundle.rig)
    contents |= {f"rig/{name}": content for name, content in live_rig.files.items()}
    contents |= {
        f"bundle/{name}": (bundle.folder / name).read_bytes()
        for name in (MANIFEST_FILE, *bundle.manifest.files)
    }
    with new_folder(out) as kit, tempfile.TemporaryDirectory() as spares:
        for name, content in contents.items():
            write_whole(kit / name, content)
        (kit / "wheels").mkdir()
        write_own_wheel(kit / "wheels")
        plugin_wheels.carry(plugins, target, kit / "wheels", Path(spares))
        wheels.add_dependencies(
            kit / "wheels", target, Path(spares), ["pip", *target.pins, *wheels.PYCUDA_NEEDS]
        )
        wheels.add_pycuda_source(kit / "sources")
        (kit / "install.sh").chmod(0o755)
        paths = sorted(path for path in kit.rglob("*") if path.is_file())
        (kit / "SHA256SUMS").write_text(
            "".join(f"{sha256(path.read_bytes())}  {path.relative_to(kit)}\n" for path in paths)
        )
    return Path(out)


def setup_files(rig: Rig, jetpack: wheels.JetPack) -> dict[str, bytes]:
    """Return the installer and what it gives the system.

    Of the rig's text, only checked interface names get in.
    """
    buses = [
        link
        for link in rig.links.values()
        if isinstance(link, CanLink) and link.interface == "socketcan"
    ]
    for bus in buses:
        if bus.bitrate is None:
            raise InputError(
                f"links.{bus.name}.bitrate is needed to bring {bus.channel} up at boot. "
                "Add it to a copy of the rig, and pass that with --rig."
            )
    on_board_uart = any(
        isinstance(link, SerialLink) and "ttyTHS" in link.port for link in rig.links.values()
    )
    values = {
        "JETPACK": str(jetpack.number),
        "PYTHON": jetpack.python,
        "ON_BOARD_UART": str(on_board_uart).lower(),
        "WATCHDOG_S": str(max(MIN_WATCHDOG_S, math.ceil(WATCHDOG_TICKS / rig.tick_hz))),
        "BUSES": "\n".join(
            f"if wanted {bus.channel}; then {bring_up(bus)} || status=1; fi" for bus in buses
        ),
    }
    contents = {}
    for template in files("limphome.tools.device").joinpath("kit").iterdir():
        text = template.read_text("utf-8")
        for key, value in values.items():
            text = text.replace(f"@{key}@", value)
        contents[template.name if template.name == "install.sh" else f"system/{template.name}"] = (
            text.encode()
        )
    return contents
