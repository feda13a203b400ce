"""The host's temperature, throttling and power mode, where the system shows them."""

import os
import re
from pathlib import Path

from limphome.runtime.recording.records import HostState

ROOT = Path("/")
# Cooling devices that are no fans.
THROTTLES = re.compile(r"cpufreq|devfreq|throttle|Processor|powerclamp")
MAX_MILLIDEGREES = 200_000


def _text(path: Path) -> str:
    """The zone of a block that is powered down refuses to be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 2**20).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _numbers(pattern: str) -> dict[Path, int]:
    return {
        path: int(text)
        for path in ROOT.glob(pattern)
        if re.fullmatch(r"-?\d+", text := _text(path))
    }


def power_mode() -> str | None:
    """Return a Jetson's, as `nvpmodel -q` names it."""
    mode = re.search(r"pmode:0*(\d+)", _text(ROOT / "var/lib/nvpmodel/status"))
    if not mode:
        return None
    name = re.search(
        rf"(?m)^< *POWER_MODEL +ID={mode[1]} +NAME=([^\s>]+)", _text(ROOT / "etc/nvpmodel.conf")
    )
    return name[1] if name else f"mode {mode[1]}"


class HostWatch:
    def __init__(self) -> None:
        self._events: dict[Path, int] = {}  # a Jetson's counts of throttling for too much current
        self.state = HostState()

    def look(self) -> None:
        zones = {
            path: value
            for path, value in _numbers("sys/class/thermal/thermal_zone*/temp").items()
            if value
        }
        zones = {path: value for path, value in zones.items() if abs(value) < MAX_MILLIDEGREES}
        hottest = max(zones, key=zones.__getitem__, default=None)
        coolers = _numbers("sys/class/thermal/cooling_device*/cur_state")
        throttles = {
            path: kind
            for path in coolers
            if THROTTLES.search(kind := _text(path.with_name("type")))
        }
        active = {kind for path, kind in throttles.items() if coolers[path] > 0}
        before = self._events
        self._events = _numbers("sys/class/hwmon/hwmon*/oc*_event_cnt")
        active |= {
            "over-current"
            for path, count in self._events.items()
            if count > before.get(path, count)
        }
        self.state = HostState(
            zones[hottest] / 1000 if hottest else None,
            _text(hottest.with_name("type")) if hottest else None,
            bool(active) if throttles or self._events else None,
            sorted(active),
            power_mode(),
        )
