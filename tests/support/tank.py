"""Simulated drives and a model for them with a number, a class and a tensor.

Three gauges read a tank's level under noise, which triples while the ground is rough. Only `a`
feels the roughness, and only `a` sees the box.
"""

import numpy as np
import tomli_w
import torch

NOISES = {"a": 0.2, "b": 0.4, "c": 0.8}
RATE_HZ = 20
MEAN_LEVEL = 10
SIGNALS = {"a": ["a", "rough"], "b": ["b"], "c": ["c"]}


def write_rig(path, **changes):
    """Each change is to the table of a target, which None leaves out."""
    targets = {
        "level": {"kind": "number", "unit": "cm", "reference": {"link": "dip", "signal": "dip"}},
        "side": {"kind": "class", "classes": ["low", "high"]},
        "box": {"kind": "tensor", "shape": [2, 3]},
    }
    for name, change in changes.items():
        targets[name] = change and targets[name] | change
    links = {**SIGNALS, "dip": ["dip"]}
    rig = {
        "task": {"window_s": 0.2, "tick_hz": 10},
        "targets": {name: table for name, table in targets.items() if table},
        "links": {
            name: {"type": "serial", "port": f"/dev/{name}", "fields": fields}
            for name, fields in links.items()
        },
        "sensors": {
            name: {"link": name, "rate_hz": RATE_HZ, "signals": signals, "timeout_s": 0.3}
            for name, signals in SIGNALS.items()
        },
        "regimes": {
            "ground": {"link": "a", "signal": "rough", "edges": [0.5], "names": ["smooth", "rough"]}
        },
    }
    path.write_text(tomli_w.dumps(rig))
    return path


def save_table(path, **columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, "%.5f", ",", header=",".join(columns), comments="")


def level_at(drive, t):
    phase = sum(map(int, drive.name.split("-")[1:]))
    return MEAN_LEVEL + 1.4 * np.sin(0.2 * t + phase)


def nearness(box, drive, t):
    """A user's own score of a box. The first 20 s have no truth."""
    return None if t < 20 else float(np.exp(-abs(box[0].mean() - level_at(drive, t))))


def write_drives(folder, seed, count=6, seconds=120, noise=1.0):
    rng = np.random.default_rng(seed)
    drives = [folder / f"tank-{seed}-{number}" for number in range(count)]
    t = np.arange(seconds * RATE_HZ) / RATE_HZ
    rough = t // 10 % 2
    for drive in drives:
        drive.mkdir(parents=True)
        level = level_at(drive, t)
        for name, deviation in NOISES.items():
            reading = level + rng.normal(0, noise * deviation, len(t)) * (1 + 2 * rough)
            extra = {"rough": rough} if name == "a" else {}
            save_table(drive / f"{name}.csv", time=t, **{name: reading}, **extra)
        save_table(drive / "truth.csv", time=t, level=level)
        sides = np.where(level_at(drive, np.arange(seconds) + 0.5) > MEAN_LEVEL, "high", "low")
        spans = [f"{second},{second + 1},{side}\n" for second, side in enumerate(sides)]
        (drive / "labels.csv").write_text("start,end,side\n" + "".join(spans))
    return drives


class Tank(torch.nn.Module):
    """Weighs the gauges by their precision, unless it is given other `weights`."""

    def __init__(self, weights=None):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights or [n**-2 for n in NOISES.values()]))

    def forward(self, a, b, c, present):
        readings = torch.stack([window[:, 0].mean(dim=1) for window in (a, b, c)], dim=1)
        weights = self.weights * present
        level = (readings * weights).sum(dim=1) / weights.sum(dim=1)
        log_scale = torch.log(1 + 2 * a[:, 1].mean(dim=1) * present[:, 0])
        box = torch.where(present[:, :1, None] > 0.5, a[:, :, 1:], -1.0)
        return {
            "level": torch.stack([level, log_scale], dim=1),
            "side": torch.stack([MEAN_LEVEL - level, level - MEAN_LEVEL], dim=1),
            "box": box,
        }
