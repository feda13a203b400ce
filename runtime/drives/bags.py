"""ROS 1 and ROS 2 bags, by topic and field. No ROS is needed."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.drives.notes import LogFile
from limphome.runtime.drives.text import TimeOrder, failing_as, needing_extra
from limphome.runtime.errors import InputError, suggest

log = logging.getLogger(__name__)

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
METADATA_FILE = "metadata.yaml"
PIECE_VALUES = 100_000
NO_FIX = -1  # of a NavSatFix's status
PIXELS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}  # an image's other encodings have a byte for each value


def is_bag(path: Path) -> bool:
    return path.suffix.lower() in BAG_SUFFIXES or (path / METADATA_FILE).is_file()


def bags_in(folder: Path) -> list[Path]:
    """Return the folder if it is a ROS 2 bag, and otherwise the bags in it, in the order of their numbers."""
    found = [folder] if (folder / METADATA_FILE).is_file() else list(filter(is_bag, folder.iterdir()))
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))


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


def _getter(path: str) -> Callable[[Any], Any]:
    steps = [int(step) if step.isdecimal() else step for step in re.findall(r"\w+", path)]
    return lambda message: reduce(
        lambda at, step: at[step] if isinstance(step, int) else getattr(at, step), steps, message
    )


def _row(message: Any, getters: Mapping[str, Callable[[Any], Any]], width: int, where: str) -> Any:
    values = []
    for path, get in getters.items():
        try:
            value = get(message)
        except IndexError:  # a list that is shorter this time
            value = np.nan
        except (AttributeError, TypeError):
            value = None
        if not isinstance(value, int | float | np.number | np.ndarray):
            raise InputError(f"{where} has no number {path!r}. {suggest(path, fields_of(message))}")
        values.append(value)
    if message.__msgtype__.endswith("/Image") and list(getters) == ["data"]:
        values = [message.data.view("<>"[message.is_bigendian] + PIXELS.get(message.encoding, "u1"))]
    if len(row := np.hstack(values) if np.ndarray in map(type, values) else values) != width:
        raise InputError(f"{where}: {', '.join(getters)} has {len(row):,} values, and the rig expects {width:,}.")
    return [np.nan] * width if message.__msgtype__.endswith("/NavSatFix") and message.status.status == NO_FIX else row


def read_bags(files: Sequence[LogFile], topic: str, paths: Mapping[str, str], width: int) -> Iterator[list[Samples]]:
    """Yield a topic's samples, at the times that the bags received them. `paths` has each signal's field."""
    time_order, getters, count = TimeOrder(), {path: _getter(path) for path in paths.values()}, 0
    topics: set[str] = set()
    for file in files:
        with open_bag(file.path) as bag:
            topics.update(bag.topics)
            connections = [each for each in bag.connections if each.topic.strip("/") == topic.strip("/")]
            for each in connections:
                if each.msgtype not in bag.typestore.types:
                    raise InputError(f"{file.path} does not define {each.msgtype}, so {topic} cannot be read.")
            messages, where = bag.messages(connections) if connections else iter(()), f"{file.path}: {topic}"
            while piece := list(islice(messages, max(1, PIECE_VALUES // (width + 20)))):
                rows = [_row(bag.deserialize(raw, each.msgtype), getters, width, where) for each, _, raw in piece]
                order, count = np.arange(count, count + len(piece)), count + len(piece)
                t_ns = time_order.check(np.array([t for _, t, _ in piece]) + file.offset_ns, file.path, order + 1)
                yield [Samples(tuple(paths), t_ns, order, np.array(rows, np.float64))]
    if topic.strip("/") not in {each.strip("/") for each in topics}:
        log.warning("%s has no topic %s. %s", files[0].path, topic, suggest(topic, sorted(topics)))
