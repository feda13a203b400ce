"""Gathering the packages that a Jetson with no network needs."""

import email
import logging
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

OLDEST_GLIBC = 17
PYCUDA = "pycuda==2026.1"
PYCUDA_NEEDS = ("setuptools", "wheel", "pytools", "platformdirs", "mako")
ON_DEVICE = ("pycuda", "tensorrt")  # the installer compiles one, and JetPack has the other
OWN_WHEEL_ADVICE = (
    "Make a package's wheel on a Jetson with `pip wheel`, put it in a folder here, "
    "and pack again with PIP_FIND_LINKS=FOLDER."
)


@dataclass(frozen=True)
class JetPack:
    number: int
    python: str
    glibc: int
    pins: Sequence[str]


JETPACKS = {
    # JetPack 6's own packages, which the environment can see, were built against numpy 1.
    6: JetPack(6, "3.10", 35, ("numpy==1.26.*", "cuda-bindings==12.9.*")),
    7: JetPack(7, "3.12", 39, ("cuda-bindings==13.0.*",)),
}


def pip(*arguments: str) -> str | None:
    """Run pip, and return its reason if it fails."""
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.returncode:
        return None
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    # Its other errors list every version that it saw, or point to its manual.
    reasons = [line for line in lines if "Cannot install" in line] or lines[-1:]
    return " ".join(reasons).removeprefix("ERROR: ").rstrip(".") + "."


def download(folder: Path, jetpack: JetPack, *arguments: str) -> str | None:
    """Fetch wheels for the Jetson, and return pip's reason if it fails."""
    glibcs = range(OLDEST_GLIBC, jetpack.glibc + 1)
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in glibcs), "linux"]
    target = [
        f"--python-version={jetpack.python}",
        *(f"--platform={name}_aarch64" for name in platforms),
    ]
    return pip("download", f"--dest={folder}", "--only-binary=:all:", *target, *arguments)


def add_dependencies(
    wheels: Path, jetpack: JetPack, spares: Path, tools: Sequence[str] = ()
) -> None:
    """Add `tools`, and all that the wheels need on the Jetson.

    `spares` has wheels that the index may lack.
    """
    for wheel in wheels.iterdir():
        pythons = SpecifierSet(_metadata(wheel).get("Requires-Python", ""))
        if f"{jetpack.python}.99" not in pythons:
            raise InputError(
                f"{_name(wheel)} needs Python {pythons}, and JetPack {jetpack.number} has "
                f"{jetpack.python}."
            )
    # No namesake from the index may take the place of a wheel that is already here.
    constraints = spares / "constraints.txt"
    constraints.write_text(
        "".join(f"{_name(wheel)} @ {wheel.resolve().as_uri()}\n" for wheel in wheels.iterdir())
    )
    options = [f"--find-links={spares}", f"--constraint={constraints}"]
    log.info("Downloading wheels for aarch64 and Python %s.", jetpack.python)
    wanted: list[str] = []
    # pip judges each dependency's markers by the Python that runs it, so what only the target needs
    # is added here.
    while lacking := sorted({*tools, *_lacking(wheels, jetpack)} - set(wanted)):
        wanted += lacking
        reason = download(wheels, jetpack, *options, *wanted)
        if reason:
            raise InputError(
                "pip could not download the kit's packages for aarch64 and Python "
                f"{jetpack.python}: {reason} It needs a package index. Does that lack a wheel? "
                f"{OWN_WHEEL_ADVICE}"
            )
    names = [_name(wheel) for wheel in wheels.iterdir()]
    problems = [*_lacking(wheels, jetpack), *{name for name in names if names.count(name) > 1}]
    if problems:
        raise InputError(
            f"The package index has no consistent set of wheels for JetPack {jetpack.number}: "
            f"{', '.join(problems)}."
        )


def add_pycuda_source(sources: Path) -> None:
    reason = pip("download", f"--dest={sources}", "--no-deps", "--no-binary=pycuda", PYCUDA)
    if reason:
        raise InputError(
            f"pip could not download pycuda, for which it needs a package index: {reason}"
        )


def needs_on(
    jetpack: JetPack, requirements: Iterable[str], extras: Iterable[str]
) -> Iterator[Requirement]:
    """Yield those of a package's requirements that a kit must meet, with these extras."""
    target = {
        "python_version": jetpack.python,
        "python_full_version": f"{jetpack.python}.0",
        "platform_machine": "aarch64",
        "platform_system": "Linux",
        "sys_platform": "linux",
        "os_name": "posix",
    }
    environments = [{**target, "extra": extra} for extra in ("", *extras)]
    for need in map(Requirement, requirements):
        applies = need.marker is None or any(map(need.marker.evaluate, environments))
        if applies and canonicalize_name(need.name) not in ON_DEVICE:
            yield need


def _lacking(wheels: Path, jetpack: JetPack) -> Iterator[str]:
    """Yield what these wheels need on the target, and is not among them."""
    have = {_name(wheel): _metadata(wheel) for wheel in wheels.iterdir()}
    asked = [(name, frozenset[str]()) for name in have]
    for name, extras in asked:  # it grows as extras are asked for
        for need in needs_on(jetpack, have[name].get_all("Requires-Dist", []), extras):
            needed = canonicalize_name(need.name)
            if needed not in have or not need.specifier.contains(
                have[needed]["Version"], prereleases=True
            ):
                yield f"{need.name}{need.specifier}"
            elif (needed, frozenset(need.extras)) not in asked:
                asked.append((needed, frozenset(need.extras)))


def _name(wheel: Path) -> str:
    return parse_wheel_filename(wheel.name)[0]


def _metadata(wheel: Path) -> Message:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.count("/") == 1]
        return email.message_from_bytes(
            archive.read(next(name for name in names if name.endswith("-info/METADATA")))
        )
