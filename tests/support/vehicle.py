"""A simulated vehicle on pseudo-terminals, in real time: two serial links and two CAN buses that
can fail.
"""

import contextlib
import os
import random
import struct
import threading
import time
import tty

import numpy as np
import tomli_w

from limphome.runtime.links.slcan import slcan_line

SOAK = os.environ.get("LIMPHOME_SOAK") == "1"  # `make soak` runs the trials at full length
RATES_HZ = {"imu": 100, "sonar": 20, "wheels": 50, "motor": 50}
BUSES = {"wheels": 256, "motor": 257}
DBC = "".join(
    f'BO_ {number} {name.upper()}: 8 A\n SG_ count : 0|32@1+ (1,0) [0|0] "" B\n'
    ' SG_ x : 32|32@1- (0.001,0) [0|0] "" B\n\n'
    for name, number in BUSES.items()
)


def write_rig(folder, **tables):
    """Each sensor has a link of its own, of the same name."""
    links = {
        name: {"type": "serial", "port": str(folder / name), "fields": ["count", "x"]}
        for name in RATES_HZ
    }
    sensors = {
        name: {"link": name, "rate_hz": hz, "signals": ["x"], "timeout_s": 0.25}
        for name, hz in RATES_HZ.items()
    }
    for name in BUSES:
        links[name] = {
            "type": "can",
            "interface": "slcan",
            "channel": str(folder / name),
            "dbc": "bus.dbc",
        }
        sensors[name]["signals"] = [f"{name.upper()}.x"]
    if "output" in tables:
        links[tables["output"]["link"]]["listen_only"] = False
    task = {"classes": ["calm", "rough"], "window_s": 0.5, "tick_hz": 100}
    (folder / "bus.dbc").write_text(DBC)
    (folder / "rig.toml").write_text(
        tomli_w.dumps({"task": task, "links": links, "sensors": sensors, **tables})
    )
    return folder / "rig.toml"


def export_bundle(folder):
    """The reference model, untrained."""
    from limphome.export import export_model
    from limphome.export.reference.model import FusionModel
    from limphome.runtime import load_rig

    rig, rng = load_rig(write_rig(folder)), np.random.default_rng(0)
    for drive in ("one", "two"):
        (folder / drive).mkdir()
        (folder / drive / "labels.csv").write_text("start,end,label\n0,5,calm\n5,10,rough\n")
        for name, hz in RATES_HZ.items():
            rows = np.column_stack([np.arange(10 * hz) / hz, rng.normal(size=10 * hz)])
            np.savetxt(
                folder / drive / f"{name}.csv", rows, "%.3f", ",", header="time,x", comments=""
            )
    drives = [folder / "one", folder / "two"]
    return export_model(
        FusionModel(rig), rig, drives, folder / "bundle", training_groups=[], layout="masked"
    ).folder


def message(name, count):
    x = (count * 7919 % 2001) - 1000
    return struct.pack("<Ii", count, x) if name in BUSES else b"%d,%.3f\n" % (count, x / 1000)


class Vehicle:
    """Message `n` of a sensor is sent `n` periods after `start_ns`, and holds that number."""

    def __init__(self, folder, **tables):
        folder.mkdir(exist_ok=True)
        self.folder, self.rig = folder, write_rig(folder, **tables)
        self.ports, self.silent = {}, set()
        self.sent = dict.fromkeys(RATES_HZ, 0)
        self._stop, self._lock = threading.Event(), threading.Lock()
        for name in RATES_HZ:
            self.plug(name)
        self._thread = threading.Thread(target=self._drive)

    def plug(self, name):
        master, slave = os.openpty()
        tty.setraw(slave)
        os.set_blocking(master, False)
        (self.folder / name).symlink_to(os.ttyname(slave))
        self.ports[name] = master, slave

    def unplug(self, name):
        with self._lock:
            (self.folder / name).unlink()
            list(map(os.close, self.ports.pop(name)))

    def write(self, name, data):
        with self._lock, contextlib.suppress(BlockingIOError, KeyError):
            return os.write(self.ports[name][0], data)
        return 0

    def heard(self, name):
        """Return what has been sent to a link since the last call."""
        chunks = []
        with contextlib.suppress(BlockingIOError):
            while True:
                chunks.append(os.read(self.ports[name][0], 4096))
        return b"".join(chunks)

    def _drive(self):
        while not self._stop.wait(0.004):
            for name, hz in RATES_HZ.items():
                while self.sent[name] < (time.monotonic_ns() - self.start_ns) * hz // 10**9:
                    data = message(name, self.sent[name] + 1)
                    if name in BUSES:  # amid others' frames
                        data = slcan_line(BUSES[name], data) + slcan_line(0x300, data) * 4
                    if name not in self.silent:
                        self.write(name, data)
                    self.sent[name] += 1

    def misbehave(self, seconds, seed):
        """Silence sensors and pull plugs at random.

        Return each sensor's name, how it failed, and from when to when.
        """
        rng, end, spells, running = random.Random(seed), time.monotonic() + seconds, [], {}
        rested = dict.fromkeys(RATES_HZ, 0)
        while (now := time.monotonic()) < end or running:
            name = rng.choice(list(RATES_HZ))
            if name in running and now > running[name][2]:
                kind, began, _ = running.pop(name)
                self.plug(name) if kind == "link_down" else self.silent.remove(name)
                spells.append((name, kind, began, now))
                rested[name] = now + rng.uniform(1.5, 12 if SOAK else 2)
            elif name not in running and rested[name] < now < end:
                running[name] = (
                    (kind := rng.choice(["timeout", "link_down"])),
                    now,
                    now + rng.uniform(0.6, 2),
                )
                self.unplug(name) if kind == "link_down" else self.silent.add(name)
            time.sleep(0.03)
        return spells

    def __enter__(self):
        self.start_ns = time.monotonic_ns()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        for name in list(self.ports):
            self.unplug(name)
