"""Carrying a rig's plug-ins in a kit, with the packages that they need and no index has."""

import contextlib
import json
import logging
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import Distribution, entry_points
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import tomli
from packaging.utils import canonicalize_name

from limphome.runtime.common import plugins
from limphome.runtime.decoders.serial.protocols import SERIAL_PROTOCOLS
from limphome.runtime.errors import InputError
from limphome.runtime.rig.spec import RIG_FILE, PushLink, Rig
from limphome.tools.device import wheels
from limphome.tools.device.repacking import ELF_MAGIC, find_installed, installed_files, write_wheel

log = logging.getLogger(__name__)

ELF_MACHINE = slice(18, 20)
ELF_AARCH64 = (183).to_bytes(2, "little")


def packages_for(live_rig: Rig, bundle_rig: Rig) -> list[str]:
    """Return the packages that have a run's plug-ins.

    To open a bundle takes its own rig's protocols too.
    """
    named = [
        (plugins.PROTOCOLS, name) for rig in (live_rig, bundle_rig) for name in _own_protocols(rig)
    ]
    for link in live_rig.links.values():
        if isinstance(link, PushLink) and link.source:
            named.append((plugins.SOURCES, link.source))
    return sorted({_package_of(group, name) for group, name in named} - {"limphome"})


def _own_protocols(rig: Rig) -> Iterator[str]:
    for link in tomli.loads(rig.files[RIG_FILE].decode())["links"].values():
        if "protocol" in link and link["protocol"].casefold() not in SERIAL_PROTOCOLS:
            yield link["protocol"]


def _package_of(group: str, name: str) -> str:
    for found in entry_points(group=group, name=name):
        package = find_installed(found.dist.name) if found.dist else None
        if package and package.files:
            return canonicalize_name(package.name)
    raise InputError(
        f"The kit must carry the plug-in {name!r}, and no package that pip installed here has it "
        f"among its {group} entry points. Install it with `pip install --no-deps`: it need not "
        "run on this machine."
    )


def carry(names: Sequence[str], jetpack: wheels.JetPack, folder: Path, spares: Path) -> None:
    """Put these packages' wheels in `folder`, with those of dependencies that came from no index.

    Other dependencies in pure Python go to `spares`, since an index may have only their source.
    """
    for name, package in _with_dependencies(names, jetpack).items():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if name in names or origin:
            log.info("The kit carries %s %s, for the rig's plug-ins.", name, package.version)
            _carry_exactly(package, origin, jetpack, folder)
        elif _is_tagged_pure(package.read_text("WHEEL") or ""):
            with contextlib.suppress(FileNotFoundError):  # an install that lacks files is of no use
                files = installed_files(package)
                if files and _runs_on_aarch64(files):
                    write_wheel(spares, package, files)


def _with_dependencies(names: Sequence[str], jetpack: wheels.JetPack) -> dict[str, Distribution]:
    """Return these packages and what they need on the Jetson, as far as it is installed here."""
    found = {}
    asked = [(name, frozenset[str]()) for name in names]
    for name, extras in asked:  # it grows as it is read
        package = find_installed(name)
        if package is None or name == "limphome":
            continue
        found[name] = package
        for need in wheels.needs_on(jetpack, package.requires or (), extras):
            needed = canonicalize_name(need.name)
            if need.url and not find_installed(needed):
                raise InputError(
                    f"{name} needs {need.name} from {need.url}. Install that here, for the kit to "
                    "carry."
                )
            if (needed, frozenset(need.extras)) not in asked:
                asked.append((needed, frozenset(need.extras)))
    return found


def _carry_exactly(
    package: Distribution, origin: Mapping[str, Any], jetpack: wheels.JetPack, folder: Path
) -> None:
    if origin.get("dir_info", {}).get("editable"):
        files = _built_files(package, Path(unquote(urlparse(origin["url"]).path)))
    else:
        files = installed_files(package)
    tags = "".join(
        content.decode() for name, content in files.items() if name.endswith(".dist-info/WHEEL")
    )
    if _is_tagged_pure(tags) and _runs_on_aarch64(files):
        write_wheel(folder, package, files)
        return
    # What came from a folder or a repository has only its name in common with a package on the
    # index.
    options = ["--no-deps", *(["--no-index"] if origin else [])]
    if wheels.download(folder, jetpack, *options, f"{package.name}=={package.version}"):
        raise InputError(
            f"The rig's plug-ins need {package.name} {package.version}, which is built for this "
            f"machine, and pip finds no wheel of it for aarch64 and Python {jetpack.python}. "
            f"{wheels.OWN_WHEEL_ADVICE}"
        )


def _built_files(package: Distribution, project: Path) -> dict[str, bytes]:
    """An editable install lists none of its code, so its wheel has to be built."""
    with tempfile.TemporaryDirectory() as scratch:
        reason = wheels.pip("wheel", "--no-deps", f"--wheel-dir={scratch}", str(project))
        if reason:
            raise InputError(f"pip cannot make a wheel of {package.name} from {project}: {reason}")
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return {
                name: archive.read(name) for name in archive.namelist() if not name.endswith("/")
            }


def _is_tagged_pure(wheel_file: str) -> bool:
    return re.search(r"^Tag: \S+-none-any\s*$", wheel_file, re.MULTILINE) is not None


def _runs_on_aarch64(files: Mapping[str, bytes]) -> bool:
    """Look inside the wheel: one tagged as pure may still hold a vendor's libraries."""
    machines = {content[ELF_MACHINE] for content in files.values() if content.startswith(ELF_MAGIC)}
    return not machines or ELF_AARCH64 in machines
