"""Finding ROS 1 and ROS 2 bags, and opening them, also as a power cut leaves them."""

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import zstandard

from limphome.runtime.common.extras import needing_extra
from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.types import FOREVER
from limphome.runtime.drives.formats.reading import failing_as, warn_once
from limphome.runtime.drives.formats.ros import cut_bags
from limphome.runtime.errors import InputError

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
METADATA_FILE = "metadata.yaml"
MAX_METADATA_MB = 16
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_PART = re.compile(r"(.+)_\d+\.(?:mcap|db3)(?:\.zstd)?")  # as the ROS 2 recorder names its files


class EmptyBagError(InputError):
    """A bag of which no message can be read."""


def _format_of(path: Path) -> str:
    """The ROS 1 recorder adds .active to a file until it is finished."""
    return Path(path.name.lower().removesuffix(".zstd").removesuffix(".active")).suffix


def _is_bag_file(path: Path) -> bool:
    return _format_of(path) in BAG_SUFFIXES and not path.name.startswith(".")


def _by_number(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
    )


def _parts(folder: Path) -> list[Path]:
    """Return the bag files in a folder.

    A compressed one may be unfinished while its original is still there.
    """
    files = set(filter(_is_bag_file, folder.iterdir())) if folder.is_dir() else set()
    return _by_number(path for path in files if path.with_suffix("") not in files)


def _metadata(folder: Path) -> bytes:
    path = folder / METADATA_FILE
    return read_bounded(path, MAX_METADATA_MB) if path.is_file() else b""


def _is_finished_folder(path: Path) -> bool:
    return bool(_parts(path)) and b"rosbag2" in _metadata(path)


def _is_unfinished_folder(path: Path) -> bool:
    """Tell by its files' names whether a folder is one bag. Its metadata is written last."""
    matches = [_PART.fullmatch(part.name) for part in _parts(path)]
    return all(matches) and len({match[1] for match in matches if match}) == 1


def is_bag(path: Path) -> bool:
    return _is_bag_file(path) or _is_finished_folder(path) or _is_unfinished_folder(path)


def _formats(bag: Path) -> set[str]:
    """A folder with no metadata may be an unfinished bag, or just a place for some files."""
    if bag.is_file():
        return {_format_of(bag)}
    return {"folder"} if _is_finished_folder(bag) else {"folder", *map(_format_of, _parts(bag))}


def bags_in(folder: Path) -> list[Path]:
    """Return the folder if it is a ROS 2 bag, or else the bags in it, ordered by number."""
    if _is_finished_folder(folder):
        return [folder]
    inside: list[Path] = []
    for path in folder.iterdir():
        inside += path.iterdir() if path.is_dir() and not is_bag(path) else [path]
    found = list(filter(is_bag, inside))
    if found and not set.intersection(*map(_formats, found)):
        raise InputError(
            f"{folder} has bags of several formats. Choose under [files] in drive.toml."
        )
    return _by_number(found)


@contextlib.contextmanager
def open_bag(path: Path) -> Iterator[Any]:
    """Yield rosbags' AnyReader for a file or folder.

    What is cut short is read up to the cut, with a warning.
    """
    with needing_extra(f"Reading {path}", "ros"):
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore

    # A bag from before ROS 2 Iron holds no definitions of its types, and only the standard ones can
    # be read.
    standard_types = get_typestore(Stores.LATEST)
    with failing_as(path, "a ROS bag"), contextlib.ExitStack() as stack:
        bag = None
        if _looks_finished(path):
            with contextlib.suppress(Exception):  # read file by file, it shows what is wrong
                bag = stack.enter_context(AnyReader([path], default_typestore=standard_types))
        if bag is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # AnyReader takes only paths, and tells ROS 1 from ROS 2 by their suffix. Then it gets
            # readers of ours.
            stand_in = scratch / ("stand-in.bag" if _format_of(path) == ".bag" else "stand-in.mcap")
            stand_in.touch()
            bag = AnyReader([stand_in], default_typestore=standard_types)
            bag.readers = _readers(path, scratch)
            stack.enter_context(bag)
        if bag.is2:
            bag.deserialize = partial(_unpacking, bag.deserialize)
        yield bag


def _unpacking(deserialize: Callable[[bytes, str], Any], raw: bytes, type_name: str) -> Any:
    """The ROS 2 recorder may compress each message, which only the metadata says.

    CDR never starts like zstd.
    """
    if raw[: len(ZSTD_MAGIC)] == ZSTD_MAGIC:
        raw = zstandard.ZstdDecompressor().decompressobj().decompress(raw)
    return deserialize(raw, type_name)


def _looks_finished(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix in BAG_SUFFIXES and not cut_bags.is_unfinished_database(path)
    parts = _parts(path)
    return not _unlisted(path, parts) and not any(map(cut_bags.is_unfinished_database, parts))


def _unlisted(folder: Path, parts: Iterable[Path]) -> list[Path]:
    """Return the recorder's files that the metadata does not name, because it is missing or cut."""
    metadata = _metadata(folder).decode(errors="replace")
    return [part for part in parts if _PART.fullmatch(part.name) and part.name not in metadata]


def _readers(path: Path, scratch: Path) -> list[Any]:
    """Return a reader for each of a bag's files with messages: rosbags' own, where it can."""
    from rosbags import rosbag1, rosbag2

    parts = _parts(path) if path.is_dir() else [path]
    readers = []
    problems = {}
    for part in parts:
        file = cut_bags.unpacked(part, scratch)
        try:
            if cut_bags.is_unfinished_database(file):
                raise ValueError("its database is unfinished")
            with (rosbag1 if _format_of(file) == ".bag" else rosbag2).Reader(file) as whole:
                readers.append(whole)
        except Exception as error:
            problem = (str(error)[:200] or type(error).__name__).rstrip(".")
            cut = _CutReader(cut_bags.mended(file, scratch))
            if cut.message_count:
                readers.append(cut)
                problems[part] = (
                    f"{part} is cut short or damaged ({problem}). Its first {cut.message_count:,} "
                    "messages are read."
                )
            else:
                problems[part] = (
                    f"{part} has been cut short before any whole message, or is no ROS bag "
                    f"({problem})."
                )
    if not readers:
        raise EmptyBagError(next(iter(problems.values()), f"{path} holds no ROS bag."))
    if path.is_dir() and not problems:
        problems[path] = (
            f"{path} has a missing, cut or outdated {METADATA_FILE}. The files that it holds are "
            "read."
        )
    for part, message in problems.items():
        warn_once(part, message)
    return readers


class _CutReader(contextlib.nullcontext[None]):
    """What AnyReader needs of a reader, for a file with no index."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.start_time = FOREVER
        self.end_time = 0
        topics: dict[int, cut_bags.Topic] = {}
        counts: Counter[int] = Counter()
        for record in cut_bags.records_in(path):
            if isinstance(record, cut_bags.Topic):
                topics[record.number] = record
            elif record.topic in topics:
                counts[record.topic] += 1
                self.start_time = min(self.start_time, record.t_ns)
                self.end_time = max(self.end_time, record.t_ns + 1)
        self.message_count = counts.total()
        self.connections = [
            self._connection(topic, counts[number]) for number, topic in topics.items()
        ]

    def _connection(self, topic: cut_bags.Topic, count: int) -> Any:
        from rosbags.interfaces import Connection, MessageDefinition, MessageDefinitionFormat

        language = {"msg": "MSG", "idl": "IDL"}.get(topic.encoding[-3:], "NONE")
        definition = MessageDefinition(MessageDefinitionFormat[language], topic.definition)
        return Connection(topic.number, topic.name, topic.type, definition, "", count, None, self)

    @property
    def topics(self) -> dict[str, Any]:
        from rosbags.interfaces import TopicInfo

        found = {}
        for first in self.connections:
            same = [
                connection for connection in self.connections if connection.topic == first.topic
            ]
            count = sum(connection.msgcount for connection in same)
            found[first.topic] = TopicInfo(first.msgtype, first.msgdef, count, same)
        return found

    def messages(
        self, connections: Collection[Any] = (), **_: None
    ) -> Iterator[tuple[Any, int, bytes]]:
        wanted = {connection.id: connection for connection in connections or self.connections}
        for record in cut_bags.records_in(self._path):
            if isinstance(record, cut_bags.Message) and record.topic in wanted:
                yield wanted[record.topic], record.t_ns, record.data
