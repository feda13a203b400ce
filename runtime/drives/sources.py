"""Which of a drive's files feeds which sensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from limphome.runtime.blocks import Packets, Samples
from limphome.runtime.drives import can_logs, table
from limphome.runtime.drives.arrays import read_arrays
from limphome.runtime.drives.bags import bags_in, is_bag, read_bags
from limphome.runtime.drives.notes import LogFile, Notes, file_named, suffix_of
from limphome.runtime.drives.table import Table, read_tables
from limphome.runtime.errors import InputError
from limphome.runtime.rig import CanLink, Feed, PushLink, Rig, Sensor
from limphome.runtime.units import to_ns

CAPTURE_SUFFIXES = (".nmea", ".ubx", ".bin")  # raw bytes from a serial port
SUFFIXES = (*can_logs.READERS, *table.SUFFIXES, *CAPTURE_SUFFIXES, ".npz")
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
    return tuple(file.path for file in files)


class SourceFinder:
    """Gives each sensor and regime its own table if there is one, and otherwise its link's file."""

    def __init__(self, folder: Path, rig: Rig, notes: Notes, all_frames: bool) -> None:
        self._folder = folder
        self._rig = rig
        self._notes = notes
        self._all_frames = all_frames

    def sources(self) -> list[Source]:
        sources = []
        for link in self._rig.links:
            feeds = [feed for feed in self._rig.feeds if feed.link == link]
            own = {feed: self._files(feed.name) for feed in feeds if feed.name not in self._rig.links}
            rest = [feed for feed in feeds if not own.get(feed)]
            link_files = self._files(link) or self._bags(link)
            for feed in filter(own.get, feeds):
                # A regime with no file of its own, nor of its link's, may find its signal in a sensor's table.
                guests = [] if link_files else [each for each in rest if not isinstance(each, Sensor)]
                tables = self._sources(own[feed], [feed, *guests], needed=[feed])
                rest = [each for each in rest if not any(each in source.feeds for source in tables)]
                sources += tables
            if link_files and rest:
                sources += self._sources(link_files, rest, needed=[])
        return sources

    def _files(self, name: str) -> list[LogFile]:
        if name in self._notes.files:
            return self._notes.files[name]
        suffixes = [each for each in SUFFIXES if each != ".txt" or name in self._rig.links]  # else it is a note
        found = [file_named(self._folder, name.lower() + suffix) for suffix in suffixes]
        if len(paths := list(filter(None, found))) > 1:
            raise InputError(
                f"{self._folder} has both {paths[0].name} and {paths[1].name}. Choose under [files] in drive.toml."
            )
        return list(map(LogFile, paths))

    def _bags(self, name: str) -> list[LogFile]:
        link = self._rig.links[name]
        return list(map(LogFile, bags_in(self._folder))) if isinstance(link, PushLink) and link.topic else []

    def _sources(self, files: list[LogFile], feeds: list[Feed], needed: list[Feed]) -> list[Source]:
        link, path = self._rig.links[feeds[0].link], files[0].path
        if is_bag(path):
            return [each for feed in needed or feeds for each in self._topics(files, feed)]
        if isinstance(link, CanLink) and can_logs.reader_for(path):
            if needed:
                raise InputError(f"{path} holds raw frames, so name it after its link, {link.name}.")
            messages = {link.signals[signal].message for signal in self._rig.signals_on(link.name)}
            read = partial(can_logs.read_can_logs, files, link, messages, self._all_frames)
            return [Source(_paths(files), link.name, feeds, read)]
        if isinstance(link, PushLink) and suffix_of(path) == ".npz":
            array = next(each for each in link.arrays if feeds[0].signals[0] in each.signals)
            served = [feed for feed in feeds if feed.signals[0] in array.signals]
            return [Source(_paths(files), link.name, served, partial(read_arrays, files, array))]
        if wide := [feed.name for feed in feeds if feed.width > len(feed.signals)]:
            raise InputError(f"{path} cannot hold the arrays of {wide[0]}. Save them as {wide[0]}.npz, or in a bag.")
        try:
            return self._tables(files, feeds, needed)
        except InputError as error:
            if suffix_of(path) not in (*CAPTURE_SUFFIXES, *TEXT_SUFFIXES):
                raise
            raise InputError(
                f"{error} If it holds a port's raw bytes, it has no times, so it cannot be a drive. "
                "`limphome record` logs a port with its times."
            ) from error

    def _topics(self, files: list[LogFile], feed: Feed) -> list[Source]:
        """Bags with the same topic continue one another; other topics lie side by side."""
        link, sources = self._rig.links[feed.link], []
        for topic in dict.fromkeys(file.topic for file in files):
            own = [file for file in files if file.topic == topic]
            if not (topic := topic or (link.topic if isinstance(link, PushLink) else None)):
                raise InputError(
                    f"{own[0].path} is a bag, so give the topic of {feed.name} under [files] in drive.toml."
                )
            mapped = {
                name: own[0].columns.get(name) or own[0].columns.get(name.rpartition(".")[2]) for name in feed.signals
            }
            arrays = link.arrays if isinstance(link, PushLink) else ()
            array = next((each for each in arrays if each.signals == feed.signals == (each.sensor,)), None)
            alone = len(own) == len(files)
            paths = {name: path or (array.field if array else name) for name, path in mapped.items() if path or alone}
            if paths:
                read = partial(read_bags, own, topic, paths, array)
                sources.append(Source(_paths(own), link.name, [feed], read))
        return sources

    def _tables(self, files: list[LogFile], feeds: list[Feed], needed: list[Feed]) -> list[Source]:
        """Tables with the same signals continue one another; the others lie side by side."""
        signals = tuple(dict.fromkeys(signal for feed in feeds for signal in feed.signals))
        chains: dict[tuple[str, ...], list[Table]] = {}
        for file in files:
            opened = Table.open(file, signals)
            if not opened.columns:
                raise opened.sheet.lacks(signals[0].rpartition(".")[2])
            chains.setdefault(tuple(opened.columns), []).append(opened)
        held = [signal for columns in chains for signal in columns]
        for signal in signals:
            if held.count(signal) > 1:
                raise InputError(f"More than one of {', '.join(str(file.path) for file in files)} has {signal}.")
            # A link's table may lack a whole sensor. One that lacks a part of it is misnamed.
            if signal not in held and any(
                signal in feed.signals and (feed in needed or set(feed.signals) & set(held)) for feed in feeds
            ):
                raise next(iter(chains.values()))[0].sheet.lacks(signal.rpartition(".")[2])
        sources = []
        for columns, tables in chains.items():
            served = [feed for feed in feeds if set(feed.signals) & set(columns)]
            rates_hz = [feed.rate_hz for feed in served if isinstance(feed, Sensor) and feed.signals[0] in columns]
            messages = list(self._rig.messages(feeds[0].link, columns).values())
            read = partial(read_tables, tables, messages, to_ns(1 / min(rates_hz)) if rates_hz else None)
            sources.append(Source(_paths(opened.file for opened in tables), feeds[0].link, served, read))
        return sources
