"""Simulated drives and a Bayes-optimal model for them, into which known faults can be planted.

Each of three sensors reads the class, as -1 or 1, under noise. Where `blind_by_day` is set, `c`
does so only at night.
"""

import numpy as np
import tomli_w
import torch

SENSORS = "abc"
RATE_HZ, ROWS, NOISE = 10, 4, 2.4
STRETCH_S = 5


def write_rig(folder, **task):
    rig = {
        "task": {"classes": ["down", "up"], "window_s": ROWS / RATE_HZ, "tick_hz": RATE_HZ, **task},
        "links": {"all": {"type": "serial", "port": "unused", "fields": [*SENSORS, "speed"]}},
        "sensors": {
            name: {"link": "all", "rate_hz": RATE_HZ, "signals": [name]} for name in SENSORS
        },
        "regimes": {
            "speed": {"link": "all", "signal": "speed", "edges": [0.5], "names": ["slow", "fast"]}
        },
    }
    (folder / "rig.toml").write_text(tomli_w.dumps(rig))
    return folder / "rig.toml"


def write_drives(folder, seed, count=8, seconds=120, change=None):
    """`change(values, sign, noise, night)` may alter the readings in place."""
    rng, drives = (
        np.random.default_rng(seed),
        [folder / f"drive-{seed}-{number}" for number in range(count)],
    )
    for drive in drives:
        t = np.arange(seconds * RATE_HZ) / RATE_HZ
        stretch = (t // STRETCH_S).astype(int)
        sign, night = 2.0 * (stretch % 2) - 1, stretch // 2 % 2 == 1
        noise = rng.normal(0, NOISE, (len(t), 3))
        values = sign[:, None] + noise
        if change:
            change(values, sign, noise, night)
        drive.mkdir(parents=True)
        rows = np.column_stack([t, values, stretch // 4 % 2])
        np.savetxt(drive / "all.csv", rows, "%.4f", ",", header="time,a,b,c,speed", comments="")
        spans = [
            f"{at * STRETCH_S + 0.3},{(at + 1) * STRETCH_S},"
            f"{['down', 'up'][at % 2]},{['day', 'night'][at // 2 % 2]}\n"
            for at in range(seconds // STRETCH_S)
        ]
        (drive / "labels.csv").write_text("start,end,label,light\n" + "".join(spans))
    return drives


class Bayes(torch.nn.Module):
    def __init__(self, weights=(1.0, 1.0, 1.0), panic=0.0):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights))
        self.panic = panic

    def forward(self, *inputs):
        *windows, present = inputs
        evidence = (
            torch.stack([window.sum(dim=(1, 2)) for window in windows], dim=1)
            * self.weights
            / NOISE**2
        )
        # A model that panics at a reading of exactly zero, which a real one almost never is.
        panic = self.panic * (windows[0].abs() < 1e-6).float().amax(dim=(1, 2)) * present[:, 0]
        vote = (evidence * present).sum(dim=1) * (1 - panic)
        return torch.stack([-vote, vote], dim=1)
