"""Runs inside the virtual machine: plays a vehicle on a vcan interface, against the real `limphome
run`.
"""

import json
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

bundle, rig, out = sys.argv[1:]
sent, marks = 0, {}
send_spans_ns = []  # of each frame with the ID 257


def link(state):
    subprocess.run(["busybox", "ip", "link", "set", "can0", state], check=True)


def send(number, payload, size=8):
    global sent
    with socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW) as bus:
        bus.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, 1)
        bus.bind(("can0",))
        for each in payload:
            bus.send(struct.pack("=IB3x", number, len(each)) + each.ljust(size, b"\0"))
            sent += 1


def drive(seconds):
    """Both messages at 10 Hz, the second as CAN FD."""
    start = time.monotonic()
    for turn in range(10 * seconds):
        time.sleep(max(0, start + turn / 10 - time.monotonic()))
        send(256, [struct.pack("<ii", 30_000 + turn, 30_000)])
        began_ns = time.monotonic_ns()
        send(257, [struct.pack("<ii", 700_000 + turn, 700_000).ljust(12, b"\0")], 64)
        send_spans_ns.append((began_ns, time.monotonic_ns()))


link("up")
command = [
    sys.executable,
    "-m",
    "limphome.tools",
    "run",
    bundle,
    "--rig",
    rig,
    "--out",
    f"{out}/drive",
    "--jsonl",
]
with Path(out, "ticks").open("w") as ticks, Path(out, "log").open("w") as log:
    run = subprocess.Popen([*command, "--backend=onnxruntime"], stdout=ticks, stderr=log)
    while run.poll() is None and Path(out, "ticks").read_text().count("\n") < 10:
        time.sleep(0.2)
    for name, step in {
        "first": lambda: drive(3),
        "down": lambda: (link("down"), time.sleep(2)),
        "up": lambda: (link("up"), drive(4)),
        "bus-off": lambda: (send(0x20000040, [bytes(8)]), drive(3)),
        "clock": lambda: [
            (time.clock_settime(time.CLOCK_REALTIME, time.time() + s), drive(1))
            for s in (-1e6, 2e6)
        ],
        "stopped": lambda: (
            run.send_signal(signal.SIGSTOP),
            drive(2),
            run.send_signal(signal.SIGCONT),
            drive(2),
        ),
        "flood": lambda: (
            run.send_signal(signal.SIGSTOP),
            send(999, [b"x"] * 15000),
            run.send_signal(signal.SIGCONT),
        ),
        "last": lambda: drive(3),
    }.items():
        marks[name] = time.monotonic_ns()
        step()
    run.terminate()
    status = run.wait()
on_the_bus = int(Path("/sys/class/net/can0/statistics/tx_packets").read_text())
result = {"status": status, "sent": sent, "on_the_bus": on_the_bus}
result |= {"marks": marks, "send_spans_ns": send_spans_ns}
Path(out, "result").write_text(json.dumps(result))
