"""Tables, arrays and bags for one sensor, `s`, and reading them back as a drive."""

import numpy as np
import tomli_w
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from limphome.runtime.drives.drive import Drive
from limphome.runtime.rig.parse import stored_rig

TYPES = get_typestore(Stores.LATEST)
VECTOR = "geometry_msgs/msg/Vector3"


def push_rig(rate_hz=100, **sensor):
    document = {
        "task": {"classes": ["p", "q"], "window_s": 10 / rate_hz, "tick_hz": 1},
        "links": {"app": {"type": "push", "topic": "/v"}},
        "sensors": {
            "s": {"link": "app", "rate_hz": rate_hz, **(sensor or {"signals": ["x", "y"]})}
        },
    }
    return stored_rig({"rig.toml": tomli_w.dumps(document).encode()}, "test")


RIG = push_rig()


def read_rows(folder, rig=RIG):
    """Return each row as its time in seconds, and then its values."""
    arrivals = [step.arrivals[0] for step in Drive(folder, rig).steps()[1]]
    return np.vstack(
        [np.column_stack([part.row_ns / 1e9, part.rows]) for part in arrivals]
    ).tolist()


def random_rows(count, seed=0):
    values = np.random.default_rng(seed).normal(0, 30, (count, 2)).round(3)
    return [[(1000 + row) / 100, *pair] for row, pair in enumerate(values.tolist())]


def table_text(rows, form="{:.2f},{:.3f},{:.3f}", header="time,x,y"):
    return "".join(f"{line}\n" for line in [header, *(form.format(*row) for row in rows)])


def vectors(rows):
    return [(t, TYPES.types[VECTOR](x, y, 1.0)) for t, x, y in rows]


def write_bag(path, messages, compression=None, storage="MCAP"):
    """Write (seconds, message) pairs on /v: as ROS 1 if the path ends in .bag, and otherwise as a
    ROS 2 folder.
    """
    if path.suffix == ".bag":
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 2000
        serialize = TYPES.serialize_ros1
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        serialize = TYPES.serialize_cdr
        if compression:
            writer.set_compression(
                rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD
            )
    with writer:
        type_name = messages[0][1].__msgtype__
        connection = writer.add_connection("/v", type_name, typestore=TYPES)
        for t, message in messages:
            writer.write(connection, round(t * 1e6) * 1000, serialize(message, type_name))
    return path
