"""ROS 1 and ROS 2 bags, by topic and field. No ROS is needed."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.drives.notes import LogFile
from limphome.runtime.drives.text import TimeOrder, failing_as, needing_extra
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.files import read_bounded
from limphome.runtime.rig import Array

log = logging.getLogger(__name__)

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
METADATA_FILE = "metadata.yaml"
PIECE_VALUES = 100_000
_STEP = r"\.(\w+)|\[(\w[\w/-]*)\]"
NO_FIX = -1  # of a NavSatFix's status
PIXELS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}  # an image's other encodings have a byte for each value


def _is_bag_folder(path: Path) -> bool:
    return path.is_dir() and any(_is_bag_file(each) for each in path.iterdir()) and (path / METADATA_FILE).is_file()


def _is_bag_file(path: Path) -> bool:
    return path.name.lower().removesuffix(".zstd").endswith(BAG_SUFFIXES) and not path.name.startswith(".")


def is_bag(path: Path) -> bool:
    return _is_bag_file(path) or (_is_bag_folder(path) and b"rosbag2" in read_bounded(path / METADATA_FILE, 16))


def bags_in(folder: Path) -> list[Path]:
    """Return the folder if it is a ROS 2 bag, and otherwise the bags in it, in the order of their numbers."""
    inside = [
        each for path in folder.iterdir() for each in (path.iterdir() if path.is_dir() and not is_bag(path) else [path])
    ]
    found = [folder] if is_bag(folder) else list(filter(is_bag, inside))
    if len({path.suffix if path.is_file() else "" for path in found}) > 1:
        raise InputError(f"{folder} has bags of several formats. Choose under [files] in drive.toml.")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


@contextlib.contextmanager
def open_bag(path: Path) -> Iterator[Any]:
    with needing_extra(path, "ros"):
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore

    # A bag from before ROS 2 Iron holds no definitions of its types, and only the standard ones can be read.
    with failing_as(path, "a ROS bag"), AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as bag:
        yield bag


def fields_of(message: Any, prefix: str = "") -> dict[str, Any]:
    """Return a message's numbers and arrays of numbers, by their paths."""
    if isinstance(message, int | float | np.ndarray):
        return {prefix[:-1]: message}
    names = [name for name in getattr(message, "__dataclass_fields__", ()) if not name.isupper()]
    return {
        path: each for name in names for path, each in fields_of(getattr(message, name), f"{prefix}{name}.").items()
    }


class _Fields:
    """Takes one row from each message of a topic. A step in brackets is a place in a list, or a joint's name."""

    def __init__(self, paths: Sequence[str], array: Array | None, where: str) -> None:
        for path in paths:
            if not re.fullmatch(rf"({_STEP})+", f".{path}"):
                raise InputError(f"{where}: {path!r} is not the path of a field, such as pose.position.x or ranges[3].")
        self._steps = {path: re.findall(_STEP, f".{path}") for path in paths}
        self._array, self._where = array, where
        self._joints: list[str] | None = None

    def row(self, message: Any) -> Any:
        """Return None for a message that is about other joints."""
        values = [self._value(message, path) for path in self._steps]
        if any(value is None for value in values):
            return None
        if self._array and message.__msgtype__.endswith("/Image"):
            values = [self._pixels(message, self._array.shape)]
        width = self._array.size if self._array else len(values)
        if len(row := np.hstack(values) if np.ndarray in map(type, values) else values) != width:
            names = ", ".join(self._steps)
            raise InputError(f"{self._where}: {names} has {len(row):,} values, and the rig expects {width:,}.")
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
        if not isinstance(value, int | float | np.number | np.ndarray):
            raise InputError(f"{self._where} has no number {path!r}. {suggest(path, fields_of(message))}")
        return value

    def _require_same_joints(self, message: Any) -> None:
        if message.__msgtype__.endswith("/JointState"):
            self._joints = self._joints or list(message.name)
            if self._joints != list(message.name):
                raise InputError(
                    f"{self._where} lists other joints in turn. Name one, as in position[{self._joints[0]}]."
                )

    def _pixels(self, image: Any, shape: tuple[int, ...]) -> Any:
        kind = np.dtype("<>"[image.is_bigendian] + PIXELS.get(image.encoding, "u1"))
        rows = image.data.reshape(image.height, image.step)
        channels = image.step // (image.width * kind.itemsize)
        pixels = rows[:, : image.width * channels * kind.itemsize].view(kind).reshape(image.height, image.width, -1)
        for layout in (pixels, pixels.transpose(2, 0, 1), pixels.squeeze()):
            if layout.shape == shape:
                return layout.ravel()
        raise InputError(f"{self._where} has images of {list(pixels.shape)}, and the rig expects {list(shape)}.")


def read_bags(
    files: Sequence[LogFile], topic: str, paths: Mapping[str, str], array: Array | None
) -> Iterator[list[Samples]]:
    """Yield a topic's samples, at the times that the bags received them. `paths` has each signal's field."""
    time_order, count = TimeOrder(), 0
    topics: set[str] = set()
    for file in files:
        with open_bag(file.path) as bag:
            topics.update(bag.topics)
            connections = [each for each in bag.connections if each.topic.strip("/") == topic.strip("/")]
            for each in connections:
                if each.msgtype not in bag.typestore.types:
                    raise InputError(f"{file.path} does not define {each.msgtype}, so {topic} cannot be read.")
            messages = bag.messages(connections) if connections else iter(())
            fields = _Fields(list(paths.values()), array, f"{file.path}: {topic}")
            rows = ((t, fields.row(bag.deserialize(raw, each.msgtype))) for each, t, raw in messages)
            timed = (pair for pair in rows if pair[1] is not None)
            while piece := list(islice(timed, max(1, PIECE_VALUES // ((array.size if array else 0) + 20)))):
                order, count = np.arange(count, count + len(piece)), count + len(piece)
                t_ns = time_order.check(np.array([t for t, _ in piece]) + file.offset_ns, file.path, order + 1)
                values = np.array([row for _, row in piece], np.float64)
                yield [Samples(tuple(paths), t_ns, order, array.filled(values) if array else values)]
    if topic.strip("/") not in {each.strip("/") for each in topics}:
        log.warning("%s has no topic %s. %s", files[0].path, topic, suggest(topic, sorted(topics)))
