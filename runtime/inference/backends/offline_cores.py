"""Finding out safely whether ONNX Runtime loads.

On Arm it can abort the process on import if some cores are offline, as Jetson's power modes leave
them. So on such a machine it is first tried in a process that we can afford to lose.
"""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")
FIX = f"echo 1 | sudo tee {CPUS}/cpu[1-9]*/online"


@functools.cache
def onnx_runtime_problem() -> str | None:
    if platform.machine() != "aarch64" or not (CPUS / "present").exists():
        return None
    present, online = ((CPUS / name).read_text().strip() for name in ("present", "online"))
    if present == online:
        return None
    trial = [sys.executable, "-c", "import onnxruntime"]
    if not subprocess.run(
        trial, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"}, capture_output=True
    ).returncode:
        return None
    return f"ONNX Runtime crashes here, where only cores {online} of {present} are online"
