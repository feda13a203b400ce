"""The demo's live part: a drive is played into `limphome run` while its sensors fail."""

import csv
import gc
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import tomli_w

from limphome.runtime import Bundle, CheckError, Prediction, inspect
from limphome.runtime.common.types import SECOND, Ints
from limphome.runtime.drives.drive import Drive
from limphome.runtime.drives.groups import groups_of
from limphome.runtime.recording.reader import Recording
from limphome.runtime.rig.targets import SHORT_NAME, UNLABELLED, labels_of
from limphome.tools.player.player import Player

TRIAL_S = 26
DROPS_S = [("imu", 4, 8), ("current", 12, 18), ("imu", 14, 19), ("odometry", 16, 20)]
SHOW_EVERY_S = 2


def run_trial(bundle: Bundle, drive: Drive, out: Path, backend: str) -> list[Prediction]:
    """Return what the run printed. Its recording is left in `out`, with the drive's labels."""
    faults = [f"{sensor}:drop@{start}-{end}" for sensor, start, end in DROPS_S]
    print(f"Playing {drive.folder.name} over serial and slcan, with {', '.join(faults)}.")
    # A collection that walked all of PyTorch would silence the player for longer than a timeout.
    gc.freeze()
    stop = threading.Event()
    with (
        Player(bundle.rig, drive.folder, faults=faults) as player,
        tempfile.TemporaryDirectory() as scratch,
        Path(scratch, "log").open("w+") as messages,
        ThreadPoolExecutor(1) as pool,
    ):
        rig = Path(scratch, "rig.toml")
        player.write_rig(rig)
        options = [
            f"--out={out}",
            f"--rig={rig}",
            f"--duration={TRIAL_S}",
            f"--backend={backend}",
            "--jsonl",
        ]
        command = [
            sys.executable,
            "-m",
            "limphome.tools",
            "run",
            str(bundle.folder.resolve()),
            *options,
        ]
        playing = pool.submit(player.play, stop=stop)
        try:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as run:
                assert run.stdout is not None
                predictions = _show(run.stdout, drive, player)
        finally:
            stop.set()
            gc.unfreeze()
        playing.result()
        if run.returncode:
            messages.seek(0)
            raise CheckError(f"`limphome run` failed:\n{messages.read()}")
    assert player.start_monotonic_ns is not None
    late_ns = player.start_monotonic_ns - Recording(out).header.start_monotonic_ns
    _label(out, drive, late_ns - player.drive_start_ns)
    return predictions


def _show(lines: Iterable[bytes], drive: Drive, player: Player) -> list[Prediction]:
    sensors = drive.rig.sensor_names
    classes = drive.rig.classes
    print("".join(f"{name:<11}" for name in ("time", *sensors, "truth")) + "answer")
    predictions: list[Prediction] = []
    shown: Prediction | None = None
    for line in lines:
        tick = msgspec.json.decode(line, type=Prediction)
        predictions.append(tick)
        if (
            shown is None
            or tick.absent != shown.absent
            or round(tick.t - shown.t, 1) >= SHOW_EVERY_S
        ):
            played_ns = time.monotonic_ns() - (player.start_monotonic_ns or time.monotonic_ns())
            truth = _labels_at(drive, np.array([player.drive_start_ns + played_ns]))[0]
            cells = [
                f"{tick.t:4.1f} s",
                *(tick.absent.get(name, "ok") for name in sensors),
                classes[truth],
            ]
            answer = "no answer" if tick.label is None else f"{tick.label} {tick.confidence:.0%}"
            print("".join(f"{cell:<11}" for cell in cells) + answer, flush=True)
            shown = tick
    return predictions


def _labels_at(drive: Drive, t_ns: Ints) -> Ints:
    return labels_of(drive.labels.at(SHORT_NAME, t_ns))


def _label(trial: Path, played: Drive, shift_ns: int) -> None:
    """Give the recording the played drive's labels, group and tags."""
    edges_s = ((played.labels.from_ns + shift_ns) / SECOND).clip(0, TRIAL_S + 1).tolist()
    labels = _labels_at(played, played.labels.from_ns)
    with (trial / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["start", "end", "label"])
        for start, end, label in zip(edges_s, [*edges_s[1:], TRIAL_S + 1], labels, strict=True):
            if start < end and label != UNLABELLED:
                rows.writerow([f"{start:.3f}", f"{end:.3f}", played.rig.classes[label]])
    (trial / "drive.toml").write_text(
        tomli_w.dumps({"group": groups_of([played])[0], "tags": played.config.tags})
    )


def review_trial(bundle: Bundle, trial: Path, predictions: list[Prediction]) -> None:
    """Say what the run did. Raise CheckError unless each dropped sensor left and came back."""
    facts = Recording(trial).header.model
    assert facts is not None
    latencies = [tick.latency_ms or 0.0 for tick in predictions]
    print(
        f"{len(predictions)} of {TRIAL_S * bundle.rig.tick_hz:.0f} ticks on "
        f"{facts.backend_description}, {sum(tick.label is None for tick in predictions)} with no "
        f"answer. From tick to answer: median {np.median(latencies):.2f} ms, worst "
        f"{max(latencies):.2f} ms."
    )
    found = inspect(bundle.rig, trial)
    for name, start_s, end_s in DROPS_S:
        outages = found.sensors[name].outages
        outage = next(
            (outage for outage in outages if outage.start_s < (start_s + end_s) / 2 < outage.end_s),
            None,
        )
        if outage is None or outage.end_s >= found.duration_s:
            raise CheckError(
                f"{name} was dropped from {start_s} to {end_s} s, and did not leave and come back."
            )
        during = [tick for tick in predictions if outage.start_s <= tick.t < outage.end_s]
        if any(name in tick.present for tick in during):
            raise CheckError(f"{name} was used after it had timed out at {outage.start_s:.3f} s.")
        print(
            f"{name} timed out at {outage.start_s:.3f} s, was left out from the tick at "
            f"{during[0].t:.1f} s, and was back at {outage.end_s:.3f} s."
        )
