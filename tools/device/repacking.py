"""Making wheels of packages that are installed here, so that a device runs the very same code."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Mapping
from importlib import metadata, resources
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

PACKAGES = ("runtime", "calibration", "export", "tools")
PURE_WHEEL = b"Wheel-Version: 1.0\nGenerator: limphome\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
ELF_MAGIC = b"\x7fELF"
PROGRAM_STARTS = (ELF_MAGIC, b"#!")
PROGRAM_MODE = 0o100755
FILE_MODE = 0o100644
INSTALLERS_FILES = ("INSTALLER", "REQUESTED", "direct_url.json")


def find_installed(name: str) -> metadata.Distribution | None:
    """Return a package as it was installed from a wheel.

    In a checkout, an egg-info folder may come first.
    """
    return next(
        (found for found in metadata.distributions(name=name) if found.read_text("WHEEL")), None
    )


def installed_files(package: metadata.Distribution) -> dict[str, bytes]:
    """Return a package's files by their names in a wheel."""
    files = {}
    for path in package.files or ():
        if "__pycache__" in path.parts or (
            path.parent.suffix == ".dist-info" and path.name in INSTALLERS_FILES
        ):
            continue
        name = str(path)
        if path.parts[0] == "..":  # outside site-packages
            inside = [part for part in path.parts if part != ".."]
            if inside[0] == "bin":
                # Its scripts name this machine's Python, and pip writes them anew.
                continue
            name = "/".join([f"{_stem(package)}.data", "data", *inside])
        files[name] = Path(path.locate()).read_bytes()
    return files


def write_wheel(folder: Path, package: metadata.Distribution, files: Mapping[str, bytes]) -> Path:
    """Write a wheel for any machine. `files` has the package's metadata too."""
    info = next(name.partition("/")[0] for name in files if name.partition("/")[2] == "METADATA")
    contents = {**files, f"{info}/WHEEL": PURE_WHEEL}
    contents.pop(f"{info}/RECORD", None)
    record = io.StringIO()
    rows = [(name, _record_hash(content), len(content)) for name, content in contents.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
    contents[f"{info}/RECORD"] = record.getvalue().encode()
    wheel = folder / f"{_stem(package)}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that a kit is repeatable
            entry.external_attr = (
                PROGRAM_MODE if content.startswith(PROGRAM_STARTS) else FILE_MODE
            ) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def write_own_wheel(folder: Path) -> None:
    """Pack this installation of Limphome, which may be an editable one."""
    installed = find_installed("limphome")
    assert installed is not None
    files = {}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{_stem(installed)}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    for package in PACKAGES:
        root = Path(str(resources.files(f"limphome.{package}")))
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[f"limphome/{package}/{path.relative_to(root)}"] = path.read_bytes()
    write_wheel(folder, installed, files)


def _stem(package: metadata.Distribution) -> str:
    return f"{canonicalize_name(package.name).replace('-', '_')}-{Version(package.version)}"


def _record_hash(content: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip(
        "="
    )
