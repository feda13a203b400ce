"""Stand-ins for the system's own tools, and what it says of a process."""

import resource
from pathlib import Path


def fake_tools(folder, **scripts):
    """Write each script as a program that first logs its call. Return the log."""
    folder.mkdir(exist_ok=True)
    log = folder / "calls"
    log.touch()
    for name, script in scripts.items():
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> "{log}"\n{script}\n')
        (folder / name).chmod(0o755)
    return log


def resident_mb(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
