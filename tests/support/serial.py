"""Serial protocols under test: each with a rig, and a way to make sound frames for it."""

import os
import threading
import time
import tty

import numpy as np
import tomli
import tomli_w

from limphome.runtime import record
from limphome.runtime.drives.drive import Drive
from limphome.runtime.rig.parse import stored_rig
from support.pages import examples
from support.rigs import MS, run_core

VECTORNAV = tomli.loads(examples("docs/serial.md", "toml")[1])
PROTOCOLS = {
    "lines": ({"fields": ["x", "y"]}, ["x", "y"]),
    "nmea": ({"protocol": "nmea"}, ["GGA.lat", "GGA.altitude"]),
    "ubx": ({"protocol": "ubx"}, ["NAV-PVT.lon", "NAV-PVT.velN"]),
    "ubx-raw": ({"protocol": "ubx"}, ["ESF-RAW.xAccel", "ESF-RAW.zAngRate"]),
    "ubx-meas": ({"protocol": "ubx"}, ["ESF-MEAS.xAccel", "ESF-MEAS.zAccel"]),
    "witmotion": ({"protocol": "binary", "preset": "witmotion"}, ["GYRO.wx", "GYRO.wz"]),
    "tfmini": ({"protocol": "binary", "preset": "tfmini"}, ["RANGE.distance", "RANGE.temperature"]),
    "vectornav": (VECTORNAV, ["VN.ax", "VN.yaw"]),
}


def rig_for(link, *sensors, port="unused"):
    document = {
        "task": {"classes": ["p", "q"], "window_s": 0.1, "tick_hz": 20},
        "links": {"port": {"type": "serial", "port": port, **link}},
        "sensors": {
            f"s{n}": {"link": "port", "rate_hz": 100, "signals": sensor}
            for n, sensor in enumerate(sensors)
        },
    }
    return stored_rig({"rig.toml": tomli_w.dumps(document).encode()}, "test")


def frames_for(name, count, rng):
    """Return a rig, some values, and a frame for each row of them."""
    rig, values = rig_for(*PROTOCOLS[name]), rng.integers(4, 200, (count, 2)) / 4
    encode = rig.links["port"].protocol.encode
    return (
        rig,
        values,
        [encode(dict(zip(PROTOCOLS[name][1], row, strict=True))) for row in values.tolist()],
    )


def decoded(rig, *chunks):
    """Return each sensor's rows."""
    return [
        each.rows
        for each in run_core(rig, {"port": [(MS, 0, chunk) for chunk in chunks]}, MS)[0].arrivals
    ]


def through_a_terminal(folder, link, sensors, stream):
    """Return each sensor's rows, as a recording of a real port has them."""
    master, slave = os.openpty()
    tty.setraw(slave)
    rig, stop = rig_for(link, *sensors, port=os.ttyname(slave)), threading.Event()

    def send():
        while not folder.exists():
            time.sleep(0.01)
        with os.fdopen(master, "wb", closefd=False) as port:
            port.write(stream)
        time.sleep(0.3)
        stop.set()

    threading.Thread(target=send, daemon=True).start()
    record(rig, folder, stop=stop, duration_s=60)
    os.close(master), os.close(slave)
    return [each.rows for each in next(Drive(folder, rig).steps()[1]).arrivals]


def damaged(frame, rng):
    at = int(rng.integers(len(frame)))
    flipped = frame[:at] + bytes([frame[at] ^ 1 << rng.integers(8)]) + frame[at + 1 :]
    return [flipped, frame[:at], frame[at + 1 :], frame[:at] + frame[at + 1 :], rng.bytes(at + 1)][
        rng.integers(5)
    ]


def cut(stream, rng, pieces):
    ends = np.sort(rng.integers(len(stream) + 1, size=pieces)).tolist()
    return [stream[a:b] for a, b in zip([0, *ends], [*ends, len(stream)], strict=True) if a < b]
