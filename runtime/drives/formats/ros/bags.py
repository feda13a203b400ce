"""ROS 1 and ROS 2 bags, by topic and field. No ROS is needed."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.decoders.array import Array
from limphome.runtime.drives.drive_toml import LogFile
from limphome.runtime.drives.formats.reading import TimeOrder, warn_once
from limphome.runtime.drives.formats.ros.bag_files import EmptyBagError, bags_in, is_bag, open_bag
from limphome.runtime.errors import InputError, suggest

__all__ = ["BagTopic", "bags_in", "fields_of", "is_bag", "open_bag", "read_bags"]

log = logging.getLogger(__name__)

PIECE_VALUES = 100_000
_STEP = r"\.(\w+)|\[(\w[\w/-]*)\]"
NO_FIX = -1  # of a NavSatFix's status

# Those of sensor_msgs/image_encodings that give each pixel the same values, as OpenCV's types.
_OPENCV_TYPE = re.compile(r"(8|16|32|64)([USF])C(\d*)")
_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_CHANNELS |= {f"bayer_{pattern}": 1 for pattern in ("rggb", "bggr", "gbrg", "grbg")}
ENCODINGS = {
    f"{name}{bits}": f"{bits}UC{channels}"
    for name, channels in _CHANNELS.items()
    for bits in (8, 16)
}
ENCODINGS |= dict.fromkeys(("yuv422", "yuv422_yuy2", "uyvy", "yuyv"), "8UC2")


@dataclass(frozen=True)
class BagTopic:
    file: LogFile
    topic: str
    paths: Mapping[str, str]  # each signal's field


def fields_of(message: Any, prefix: str = "") -> dict[str, Any]:
    """Return a message's numbers and arrays of numbers, by their paths."""
    if isinstance(message, int | float | np.ndarray):
        return {prefix[:-1]: message}
    names = [name for name in getattr(message, "__dataclass_fields__", ()) if not name.isupper()]
    return {
        path: value
        for name in names
        for path, value in fields_of(getattr(message, name), f"{prefix}{name}.").items()
    }


class _Fields:
    """Takes one row from each message of a topic.

    A step in brackets is a place in a list, or a joint's name.
    """

    def __init__(self, paths: Sequence[str], array: Array | None, where: str) -> None:
        for path in paths:
            if not re.fullmatch(rf"({_STEP})+", f".{path}"):
                raise InputError(
                    f"{where}: {path!r} is not the path of a field, such as pose.position.x or "
                    "ranges[3]."
                )
        self._steps = {path: re.findall(_STEP, f".{path}") for path in paths}
        self._array = array
        self._where = where
        self._joints: list[str] | None = None

    def row(self, message: Any) -> Any:
        """Return None for a message that is about other joints."""
        values = [self._value(message, path) for path in self._steps]
        if any(value is None for value in values):
            return None
        if self._array and message.__msgtype__.endswith("/Image") and "data" in self._steps:
            values = [self._pixels(message, self._array.shape)]
        width = self._array.size if self._array else len(values)
        row = np.hstack(values) if np.ndarray in map(type, values) else values
        if len(row) != width:
            names = ", ".join(self._steps)
            raise InputError(
                f"{self._where}: {names} has {len(row):,} values, and the rig expects {width:,}."
            )
        no_fix = message.__msgtype__.endswith("/NavSatFix") and message.status.status == NO_FIX
        return [np.nan] * width if no_fix else row

    def _value(self, message: Any, path: str) -> Any:
        value = message
        try:
            for name, place in self._steps[path]:
                if name:
                    value = getattr(value, name)
                elif place.isdecimal():
                    self._require_same_joints(message)
                    value = value[int(place)]
                elif place in message.name:
                    value = value[message.name.index(place)]
                else:
                    return None
        except IndexError:  # a list that is shorter this time
            return np.nan
        except (AttributeError, TypeError):
            value = None
        if not isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
            raise InputError(
                f"{self._where} has no number {path!r}. {suggest(path, fields_of(message))}"
            )
        return value

    def _require_same_joints(self, message: Any) -> None:
        if message.__msgtype__.endswith("/JointState"):
            self._joints = self._joints or list(message.name)
            if self._joints != list(message.name):
                raise InputError(
                    f"{self._where} lists other joints in turn. Name one, as in "
                    f"position[{self._joints[0]}]."
                )

    def _pixels(self, image: Any, shape: tuple[int, ...]) -> Any:
        match = _OPENCV_TYPE.fullmatch(ENCODINGS.get(image.encoding.lower(), image.encoding))
        if not match:
            raise InputError(
                f"{self._where} has images in the encoding {image.encoding!r}, which cannot be "
                "read."
            )
        number = {"U": "u", "S": "i", "F": "f"}[match[2]]
        kind = np.dtype(f"{'>' if image.is_bigendian else '<'}{number}{int(match[1]) // 8}")
        channels = int(match[3] or 1)
        if (
            image.step < image.width * channels * kind.itemsize
            or len(image.data) != image.height * image.step
        ):
            raise InputError(
                f"{self._where} has an image whose bytes do not fit its size and encoding."
            )
        rows = image.data.reshape(image.height, image.step)  # each may end in padding
        pixels = (
            rows[:, : image.width * channels * kind.itemsize]
            .view(kind)
            .reshape(image.height, image.width, -1)
        )
        for layout in (pixels, pixels.transpose(2, 0, 1), pixels.squeeze()):
            if layout.shape == shape:
                return layout.ravel()
        raise InputError(
            f"{self._where} has images of {list(pixels.shape)}, and the rig expects {list(shape)}."
        )


def read_bags(bags: Sequence[BagTopic], array: Array | None) -> Iterator[list[Samples]]:
    """Yield a topic's samples from consecutive bags, at the times they were received."""
    time_order = TimeOrder()
    count = 0
    piece_rows = max(1, PIECE_VALUES // ((array.size if array else 0) + 20))
    topics: set[str] = set()
    for bag in bags:
        path = bag.file.path
        rows = _rows(bag, array, topics)
        try:
            while piece := list(islice(rows, piece_rows)):
                order = np.arange(count, count + len(piece))
                count += len(piece)
                t_ns = time_order.check(
                    np.array([t for t, _ in piece]) + bag.file.offset_ns, path, order + 1
                )
                values = np.array([row for _, row in piece])
                values = array.from_log(values) if array else values.astype(np.float64, copy=False)
                yield [Samples(tuple(bag.paths), t_ns, order, values)]
        except EmptyBagError as error:
            if not topics:
                raise
            warn_once(path, str(error))  # the recorder had only just begun this one
    topic = bags[0].topic
    if topic.strip("/") not in {name.strip("/") for name in topics}:
        log.warning(
            "%s has no topic %s. %s", bags[0].file.path, topic, suggest(topic, sorted(topics))
        )


def _rows(wanted: BagTopic, array: Array | None, topics: set[str]) -> Iterator[tuple[int, Any]]:
    """Yield the time and row of each message, and add all of the bag's topics to `topics`."""
    path = wanted.file.path
    fields = _Fields(list(wanted.paths.values()), array, f"{path}: {wanted.topic}")
    with open_bag(path) as bag:
        topics.update(bag.topics)
        connections = [
            found for found in bag.connections if found.topic.strip("/") == wanted.topic.strip("/")
        ]
        for connection in connections:
            if connection.msgtype not in bag.typestore.types:
                raise InputError(
                    f"{path} does not define {connection.msgtype}, so {wanted.topic} cannot be "
                    "read."
                )
        for connection, t_ns, raw in _messages(bag, connections, path) if connections else ():
            row = fields.row(bag.deserialize(raw, connection.msgtype))
            if row is not None:
                yield t_ns, row


def _messages(bag: Any, connections: Sequence[Any], path: Path) -> Iterator[tuple[Any, int, bytes]]:
    """Yield the messages of one topic, up to any damage in the bag."""
    listed = sum(connection.msgcount for connection in connections)
    count = 0
    try:
        for message in bag.messages(connections):
            count += 1
            yield message
    except Exception:
        if not count:
            raise
    if count < listed:
        topic = connections[0].topic
        warn_once(
            path,
            f"{path} is damaged: only {count:,} of its {listed:,} messages on {topic} can be read.",
        )
