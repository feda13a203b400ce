"""Starting up, the tick's latency, NMEA, and how cost grows with sensors and with hours."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pynmea2
import tomli_w

from limphome.export import export, train
from limphome.runtime import CheckError
from limphome.runtime.blocks import Packets
from limphome.runtime.core.decoding import make_decoder
from limphome.runtime.recording.reader import Recording
from limphome.runtime.rig.parse import stored_rig
from limphome.tools.bench.cases import Case, make_case, simulated, write_drive
from limphome.tools.bench.timing import LIMPHOME, Row, agree, faster, output_of, race, seconds
from limphome.tools.demo.simulated import simulate

NMEA_CAPTURE = "wire/gnss_ubx/ublox-zed-f9r.log"
# The kernel counts a parent's memory towards its child's peak, so each command reports its own.
_MEASURED = (
    "import sys; from limphome.tools.cli.main import main; status = main(sys.argv[1:]); "
    "print(open('/proc/self/status').read(), file=sys.stderr); sys.exit(status)"
)


def _peak_mb(status: str) -> float:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kilobytes) / 1024


def _cost(*arguments: str | Path) -> tuple[float, float]:
    """Return a command's seconds and megabytes."""
    began = time.perf_counter()
    done = subprocess.run(
        [LIMPHOME[0], "-c", _MEASURED, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise CheckError(f"A command of the benchmark failed: {done.stderr[:1000]}")
    return time.perf_counter() - began, _peak_mb(done.stderr)


def demo_run(folder: Path, duration_s: float) -> Iterator[Row]:
    """The demo's rig and model at 100 ticks a second, over pseudo-terminals."""
    (help_s,), _ = race(lambda: output_of([*LIMPHOME, "--help"]))
    yield Row("`limphome --help`, in seconds", "", help_s, 0.2, at_most=True)
    material = simulate(folder, drives=7, held_out=1, seconds=40)
    train(material.rig, material.training, folder / "checkpoint")
    bundle = export(folder / "checkpoint", folder / "bundle").folder
    material.rig.write_text(material.rig.read_text().replace("tick_hz = 10", "tick_hz = 100"))
    play = [*LIMPHOME, "play", str(material.rig), str(material.held_out[0])]
    with subprocess.Popen(
        play, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as player:
        assert player.stdout is not None
        options = [
            f"--rig={player.stdout.readline().strip()}",
            f"--duration={duration_s}",
            "--backend=onnxruntime",
        ]
        with (folder / "ticks").open("w") as ticks:
            command = [LIMPHOME[0], "-c", _MEASURED, "run", str(bundle), *options]
            began_ns = time.monotonic_ns()
            done = subprocess.run(
                [*command, f"--out={folder}/out", "--jsonl"],
                stdout=ticks,
                stderr=subprocess.PIPE,
                text=True,
                check=True,
            )
    ready_s = (Recording(folder / "out").header.start_monotonic_ns - began_ns) / 1e9
    answers = [
        tick
        for tick in map(json.loads, (folder / "ticks").read_text().splitlines())
        if not tick["absent"]
    ]
    median, p99 = np.percentile([tick["latency_ms"] for tick in answers], [50, 99])
    yield Row("`run` until it is ready, in seconds", "", ready_s, 2, at_most=True)
    yield Row("`run`'s peak memory, in MB", "", _peak_mb(done.stderr), 150, at_most=True)
    yield Row(
        "tick to prediction at 100 Hz, p99 in ms", f"median {median:.2f}", p99, 1, at_most=True
    )


def nmea(data: Path) -> Iterator[Row]:
    """A u-blox ZED-F9R's NMEA, UBX and RTCM, an epoch at a time as a live tick would get it."""
    signals = ["RMC.lat", "RMC.lon", "RMC.speed_knots", "GGA.altitude", "GGA.hdop"]
    epochs = re.split(rb"(?=\$GNRMC)", (data / NMEA_CAPTURE).read_bytes())[1:] * 200
    ticks = [Packets.of([(number * 10**9, 0, epoch)]) for number, epoch in enumerate(epochs)]
    document = {
        "task": {"classes": ["a", "b"], "window_s": 1, "tick_hz": 1},
        "links": {"port": {"type": "serial", "port": "unused", "protocol": "nmea"}},
        "sensors": {"gnss": {"link": "port", "rate_hz": 1, "signals": signals}},
    }
    rig = stored_rig({"rig.toml": tomli_w.dumps(document).encode()}, "the benchmark")

    def glue() -> list[float]:
        rows = []
        rest = b""
        for epoch in epochs:
            *lines, rest = (rest + epoch).split(b"\n")
            for line in lines:
                line = line[line.rfind(b"$") :]
                if line[3:6] in (b"RMC", b"GGA"):
                    found = pynmea2.parse(line.decode("ascii"), check=True)
                    if line[3:6] == b"RMC" and found.status == "A":
                        rows += [found.latitude, found.longitude, found.spd_over_grnd]
                    elif found.is_valid:
                        rows += [found.altitude, float(found.horizontal_dil)]
        return rows

    times, (theirs, ours) = race(glue, lambda: list(map(make_decoder(rig, "port").decode, ticks)))
    agree(
        "NMEA",
        np.allclose(
            np.concatenate([samples.values.ravel() for tick in ours for samples in tick]), theirs
        ),
    )
    yield faster("live NMEA, against pynmea2", times[0], times[1], 2)


def many_sensors(folder: Path) -> Iterator[Row]:
    """With twice the sensors, a cost that followed the subsets would be 64 times as high."""
    costs = []
    for count in (6, 12):
        began = time.perf_counter()
        case = make_case(folder / f"sensors-{count}", simulated(count))
        exporting_s = time.perf_counter() - began
        operands = (case.bundle.folder, case.folder / "minute")
        costs.append(
            [exporting_s, _cost("replay", *operands)[0], _cost("audit", *operands, "--no-cache")[0]]
        )
    for name, few, many in zip(("export", "replay", "audit"), *costs, strict=True):
        yield Row(
            f"{name} with 12 sensors, over 6",
            f"{seconds(many)} / {seconds(few)}",
            many / few,
            4,
            at_most=True,
        )


def long_drives(case: Case, drive: Path, minutes: float) -> Iterator[Row]:
    longer = write_drive(case.folder / "longer", case.traffic, 10 * minutes)
    for name, *options in (["inspect"], ["replay", "--jsonl"], ["audit", "--no-cache"]):
        (short_s, short_mb), (long_s, long_mb) = (
            _cost(name, case.bundle.folder, folder, *options) for folder in (drive, longer)
        )
        work = f"{name} of ten times the drive"
        yield Row(
            f"{work}, time",
            f"{seconds(long_s)} / {seconds(short_s)}",
            long_s / short_s,
            11,
            at_most=True,
        )
        yield Row(
            f"{work}, memory",
            f"{long_mb:.0f} / {short_mb:.0f} MB",
            long_mb / short_mb,
            1.5,
            at_most=True,
        )
    (longer / "bus.log").unlink()
