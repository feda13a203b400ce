"""Which of a drive's files feeds which sensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.common.types import to_ns
from limphome.runtime.decoders.array import Array
from limphome.runtime.drives.drive_toml import (
    CONFIG_FILE,
    DriveConfig,
    LogFile,
    files_named,
    suffix_of,
)
from limphome.runtime.drives.formats import table
from limphome.runtime.drives.formats.can_logs import readers
from limphome.runtime.drives.formats.npz import read_arrays
from limphome.runtime.drives.formats.ros.bags import BagTopic, bags_in, is_bag, read_bags
from limphome.runtime.drives.formats.ros.cut_bags import journal_of
from limphome.runtime.drives.formats.table import Table, read_tables
from limphome.runtime.errors import InputError
from limphome.runtime.rig.feeds import Feed, Sensor
from limphome.runtime.rig.spec import CanLink, Link, PushLink, Rig

CAPTURE_SUFFIXES = (".nmea", ".ubx", ".bin")  # raw bytes from a serial port
SUFFIXES = (*readers.READERS, *table.SUFFIXES, *CAPTURE_SUFFIXES, ".npz")
TEXT_SUFFIXES = (".log", ".txt")


@dataclass(frozen=True)
class Source:
    """Files that continue one another: a link's frames, or samples for some sensors and regimes."""

    files: tuple[Path, ...]  # every file, or folder of a ROS 2 bag, that `read` opens
    link: str
    feeds: Sequence[Feed]
    read: Callable[[], Iterator[Packets | list[Samples]]]

    @property
    def path(self) -> Path:
        """The file that stands for them all in a message."""
        return self.files[0]


def _paths(files: Iterable[LogFile]) -> tuple[Path, ...]:
    return tuple(path for file in files for path in (file.path, journal_of(file.path)) if path)


def _kind_of(path: Path) -> str | None:
    """Return None if the name does not tell, as that of a rotated log."""
    if is_bag(path):
        return "a bag"
    if readers.reader_for(path):
        return "a CAN log"
    if suffix_of(path) == ".npz":
        return "an .npz"
    return "a table" if suffix_of(path) in table.SUFFIXES else None


def _field_paths(
    file: LogFile, first: LogFile, feed: Feed, array: Array | None, *, all_signals: bool
) -> dict[str, str]:
    """Return each signal's field in a bag.

    What its `columns` leave out is as in the `first` bag with that topic.
    """
    paths = {}
    for signal in feed.signals:
        path = file.column_for(signal) or first.column_for(signal)
        if path or all_signals:
            paths[signal] = path or (array.field if array else signal)
    return paths


class SourceFinder:
    """Gives each sensor and regime its own table if there is one, and otherwise its link's file."""

    def __init__(self, folder: Path, rig: Rig, config: DriveConfig, all_frames: bool) -> None:
        self._folder = folder
        self._rig = rig
        self._config = config
        self._all_frames = all_frames

    def sources(self) -> list[Source]:
        sources = []
        for link in self._rig.links:
            feeds = [feed for feed in self._rig.feeds if feed.link == link]
            own = {
                feed: self._files(feed.name) for feed in feeds if feed.name not in self._rig.links
            }
            rest = [feed for feed in feeds if not own.get(feed)]
            link_files = self._files(link) or self._bags(link)
            for feed in filter(own.get, feeds):
                # A regime with no file of its own, nor of its link's, may find its signal in a
                # sensor's table.
                guests = (
                    [] if link_files else [feed for feed in rest if not isinstance(feed, Sensor)]
                )
                tables = self._sources(own[feed], [feed, *guests], needed=[feed])
                rest = [feed for feed in rest if not any(feed in source.feeds for source in tables)]
                sources += tables
            if link_files and rest:
                sources += self._sources(link_files, rest, needed=[])
            elif self._config.files.get(link):
                raise InputError(
                    f"{self._folder / CONFIG_FILE}: nothing reads files.{link}, since no sensor "
                    "or regime of that link is without a file of its own. Remove the entry, or "
                    "those files."
                )
        return sources

    def _files(self, name: str) -> list[LogFile]:
        # A .txt file is a note, unless it is named after a link.
        suffixes = [suffix for suffix in SUFFIXES if suffix != ".txt" or name in self._rig.links]
        return files_named(self._folder, self._config, name, suffixes)

    def _bags(self, name: str) -> list[LogFile]:
        link = self._rig.links[name]
        return (
            list(map(LogFile, bags_in(self._folder)))
            if isinstance(link, PushLink) and link.topic
            else []
        )

    def _sources(self, files: list[LogFile], feeds: list[Feed], needed: list[Feed]) -> list[Source]:
        link = self._rig.links[feeds[0].link]
        path = files[0].path
        self._require_one_kind(files, link)
        if is_bag(path):
            return self._topics(files, needed or feeds)
        if isinstance(link, CanLink) and readers.reader_for(path):
            if needed:
                raise InputError(
                    f"{path} holds raw frames, so name it after its link, {link.name}."
                )
            messages = {link.signals[signal].message for signal in self._rig.signals_on(link.name)}
            read = partial(readers.read_can_logs, files, link, messages, self._all_frames)
            return [Source(_paths(files), link.name, feeds, read)]
        if isinstance(link, PushLink) and suffix_of(path) == ".npz":
            for file in files:
                file.allow_keys("an .npz", "time", "time_unit")
            array = next(array for array in link.arrays if feeds[0].signals[0] in array.signals)
            served = [feed for feed in feeds if feed.signals[0] in array.signals]
            return [Source(_paths(files), link.name, served, partial(read_arrays, files, array))]
        wide = [feed.name for feed in feeds if feed.width > len(feed.signals)]
        if wide:
            raise InputError(
                f"{path} cannot hold the arrays of {wide[0]}. Save them as {wide[0]}.npz, or in a "
                "bag."
            )
        try:
            return self._tables(files, feeds, needed)
        except InputError as error:
            if suffix_of(path) not in (*CAPTURE_SUFFIXES, *TEXT_SUFFIXES):
                raise
            raise InputError(
                f"{error} If it holds a port's raw bytes, it has no times, so it cannot be a "
                "drive. `limphome record` logs a port with its times."
            ) from error

    def _require_one_kind(self, files: list[LogFile], link: Link) -> None:
        if len(files) < 2:  # telling a table's kind takes a reading of its header
            return
        kinds = [_kind_of(file.path) for file in files]
        if not isinstance(link, CanLink):  # there, a .log or .txt is a table
            kinds = ["a table" if kind == "a CAN log" else kind for kind in kinds]
        first = kinds[0] or "a table"
        for file, kind in zip(files, kinds, strict=True):
            if kind not in (None, first):
                raise InputError(
                    f"{self._folder / CONFIG_FILE} lists {files[0].path.name}, which is {first}, "
                    f"with {file.path.name}, which is {kind}. The files of one entry must be of "
                    "one kind."
                )

    def _topics(self, files: list[LogFile], feeds: list[Feed]) -> list[Source]:
        """Bags with the same topic continue one another; other topics lie side by side."""
        link = self._rig.links[feeds[0].link]
        by_topic: dict[str, list[LogFile]] = {}
        for file in files:
            file.allow_keys("a bag", "topic", "columns")
            file.allow_columns([signal for feed in feeds for signal in feed.signals])
            topic = file.topic or (link.topic if isinstance(link, PushLink) else None)
            if not topic:
                raise InputError(
                    f"{file.path} is a bag, so give the topic of {feeds[0].name} under [files] in "
                    "drive.toml."
                )
            by_topic.setdefault(topic, []).append(file)
        for topic, own in by_topic.items():
            if len(by_topic) > 1 and not own[0].columns:
                raise InputError(
                    f"{own[0].path}: {topic} is one of several topics in its entry of "
                    f"{CONFIG_FILE}, so its `columns` must say which signals it holds."
                )
        return [source for feed in feeds for source in self._topics_of(feed, by_topic)]

    def _topics_of(self, feed: Feed, by_topic: dict[str, list[LogFile]]) -> list[Source]:
        link = self._rig.links[feed.link]
        arrays = link.arrays if isinstance(link, PushLink) else ()
        array = next(
            (array for array in arrays if array.signals == feed.signals == (array.sensor,)), None
        )
        chains: dict[tuple[str, tuple[str, ...]], list[BagTopic]] = {}
        for topic, files in by_topic.items():
            for file in files:
                paths = _field_paths(file, files[0], feed, array, all_signals=len(by_topic) == 1)
                if paths:
                    chains.setdefault((topic, tuple(paths)), []).append(
                        BagTopic(file, topic, paths)
                    )
        held = [signal for _, signals in chains for signal in signals]
        for signal in feed.signals if held else ():
            if held.count(signal) != 1:
                raise InputError(
                    f"{self._folder / CONFIG_FILE}: of the topics that feed {feed.name}, "
                    f"{'more than one' if signal in held else 'none'} has {signal} in its "
                    "`columns`."
                )
        return [
            Source(
                _paths(bag.file for bag in bags), link.name, [feed], partial(read_bags, bags, array)
            )
            for bags in chains.values()
        ]

    def _tables(self, files: list[LogFile], feeds: list[Feed], needed: list[Feed]) -> list[Source]:
        """Tables with the same signals continue one another; the others lie side by side."""
        signals = tuple(dict.fromkeys(signal for feed in feeds for signal in feed.signals))
        chains: dict[tuple[str, ...], list[Table]] = {}
        for file in files:
            file.allow_keys("a table", "time", "time_unit", "columns")
            file.allow_columns(signals)
            opened = Table.open(file, signals)
            if not opened.columns:
                raise opened.sheet.lacks(signals[0].rpartition(".")[2])
            chains.setdefault(tuple(opened.columns), []).append(opened)
        held = [signal for columns in chains for signal in columns]
        for signal in signals:
            if held.count(signal) > 1:
                raise InputError(
                    f"More than one of {', '.join(str(file.path) for file in files)} has {signal}."
                )
            # A link's table may lack a whole sensor. One that lacks a part of it is misnamed.
            if signal not in held and any(
                signal in feed.signals and (feed in needed or set(feed.signals) & set(held))
                for feed in feeds
            ):
                raise next(iter(chains.values()))[0].sheet.lacks(signal.rpartition(".")[2])
        sources = []
        for columns, tables in chains.items():
            served = [feed for feed in feeds if set(feed.signals) & set(columns)]
            rates_hz = [
                feed.rate_hz
                for feed in served
                if isinstance(feed, Sensor) and feed.signals[0] in columns
            ]
            messages = list(self._rig.messages(feeds[0].link, columns).values())
            read = partial(
                read_tables, tables, messages, to_ns(1 / min(rates_hz)) if rates_hz else None
            )
            sources.append(
                Source(_paths(opened.file for opened in tables), feeds[0].link, served, read)
            )
        return sources
