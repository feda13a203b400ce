"""What this machine is, from its files and its own tools."""

import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
TOOL_TIMEOUT_S = 10


def ask(*command: str) -> str | None:
    """Return what a tool prints, or None if it is missing or fails."""
    tool = shutil.which(command[0]) or shutil.which(command[0], path="/usr/sbin:/sbin")
    if tool is None:
        return None
    try:
        done = subprocess.run(
            [tool, *command[1:]], capture_output=True, text=True, timeout=TOOL_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def jetson_release() -> str | None:
    """Return the release of Jetson Linux, such as "R36.4.3"."""
    if not TEGRA_RELEASE.is_file():
        return None
    match = re.search(r"(R\d+).*REVISION: ([\d.]+)", TEGRA_RELEASE.read_text(errors="replace"))
    return f"{match[1]}.{match[2]}" if match else "unknown"


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "machine": platform.machine()}
    for package in ("limphome", "numpy", "onnxruntime", "pycuda", "cuda-bindings"):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    release = jetson_release()
    if release:
        found["Jetson Linux"] = release
    return found
