"""Simulated drives whose class lies in the order of events, and not in any statistic."""

import numpy as np
import tomli_w

RATE_HZ = 50


def write_shapes(folder, drives=8, seconds=20):
    """One sensor's sawtooth rises or falls slowly, and either of another's two signals leads.

    Returns the rig too.
    """
    classes, rng = ["rise-lead", "fall-lead", "rise-lag", "fall-lag"], np.random.default_rng(0)
    rig = {
        "task": {"classes": classes, "window_s": 1.0, "tick_hz": 10},
        "links": {"all": {"type": "serial", "port": "unused", "fields": ["saw", "a", "b"]}},
        "sensors": {
            "ramp": {"link": "all", "rate_hz": RATE_HZ, "signals": ["saw"]},
            "pair": {"link": "all", "rate_hz": RATE_HZ, "signals": ["a", "b"]},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rig.toml").write_text(tomli_w.dumps(rig))
    t = np.arange(4 * seconds * RATE_HZ) / RATE_HZ
    label = (t // seconds).astype(int)
    made = [folder / f"shapes-{number}" for number in range(drives)]
    for drive in made:
        turns = rng.uniform(2, 4) * t + rng.random()
        saw = (2 * (turns % 1) - 1) * np.where(label & 1, -1, 1)
        pair = np.sin(2 * np.pi * np.column_stack([turns, turns + np.where(label & 2, -0.1, 0.1)]))
        rows = np.column_stack([saw, pair]) * rng.lognormal(0, 0.2, 3) + rng.normal(
            0, 0.2, (len(t), 3)
        )
        drive.mkdir()
        np.savetxt(
            drive / "all.csv",
            np.column_stack([t, rows]),
            "%.4f",
            ",",
            header="time,saw,a,b",
            comments="",
        )
        spans = [
            f"{at * seconds + 1},{(at + 1) * seconds},{name}\n" for at, name in enumerate(classes)
        ]
        (drive / "labels.csv").write_text("start,end,label\n" + "".join(spans))
    return folder / "rig.toml", made
