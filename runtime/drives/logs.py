"""A drive made of other people's logs: its files merged by time into blocks."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from limphome.runtime.blocks import Block, Packets, Samples
from limphome.runtime.common.ticks import ticks_between
from limphome.runtime.common.types import FOREVER, NEVER, SECOND, Ints
from limphome.runtime.drives.drive_toml import DriveConfig
from limphome.runtime.drives.formats.clocks import LastSecond, SensorClock
from limphome.runtime.drives.formats.reading import forget_warnings
from limphome.runtime.drives.sources import Source, SourceFinder
from limphome.runtime.errors import InputError
from limphome.runtime.rig.feeds import Sensor
from limphome.runtime.rig.spec import CanLink, Link, Rig

log = logging.getLogger(__name__)

# A file that ends this long before another begins is on another clock.
MAX_APART_NS = 60 * SECOND


@dataclass
class _Cursor:
    source: Source
    link: Link
    pieces: Iterator[Packets | list[Samples]]
    packets: Packets = field(default_factory=lambda: Packets.of([]))
    samples: list[Samples] = field(default_factory=list)
    first_ns: int = FOREVER
    last_ns: int = NEVER
    exhausted: bool = False
    # Clocks are kept by sensor and signal.
    _clocks: dict[tuple[str, str], SensorClock] = field(default_factory=dict)
    # These are kept by a message's signals.
    _last_seconds: dict[tuple[str, ...], LastSecond] = field(default_factory=dict)

    def read_past(self, t_ns: int) -> None:
        while not self.exhausted and self.last_ns <= t_ns:
            piece = next(self.pieces, None)
            if piece is None:
                self.exhausted = True
                return
            self._check_clock(piece)
            if isinstance(piece, Packets):
                self.packets = Packets.join([self.packets, piece])
                times = [piece.t_ns]
            else:
                self.samples = Samples.by_message(self.samples + piece)
                times = [samples.t_ns for samples in piece]
            for times_ns in filter(len, times):
                self.first_ns = min(self.first_ns, int(times_ns[0]))
                self.last_ns = max(self.last_ns, int(times_ns[-1]))

    def _check_clock(self, piece: Packets | list[Samples]) -> None:
        """Refuse times that cannot be when each sensor's rows came."""
        sensors = [feed for feed in self.source.feeds if isinstance(feed, Sensor)]
        if isinstance(piece, Packets):
            assert isinstance(self.link, CanLink)
            for sensor in sensors:
                message = self.link.signals[sensor.signals[0]].message
                self._check_sensor(
                    sensor, sensor.signals[0], piece.t_ns[message.matches(piece.ids)]
                )
            self._check_crowding((), piece.t_ns)
            return
        for samples in piece:
            for sensor in sensors:
                signal = next(
                    (signal for signal in sensor.signals if signal in samples.signals), None
                )
                if signal is not None:
                    self._check_sensor(sensor, signal, samples.t_ns)
            self._check_crowding(samples.signals, samples.t_ns)

    def _check_sensor(self, sensor: Sensor, signal: str, t_ns: Ints) -> None:
        self._clocks.setdefault(
            (sensor.name, signal), SensorClock(self.source.path, sensor, signal)
        ).add(t_ns)

    def _check_crowding(self, signals: tuple[str, ...], t_ns: Ints) -> None:
        """Limit the rows that belong to no sensor, and so have no rate to be checked against."""
        self._last_seconds.setdefault(signals, LastSecond(self.source.path)).add(t_ns)

    def take(self, until_ns: int) -> tuple[Packets, list[Samples]]:
        packets, self.packets = self.packets.split(
            int(self.packets.t_ns.searchsorted(until_ns, "right"))
        )
        counts = [samples.t_ns.searchsorted(until_ns, "right") for samples in self.samples]
        samples = [samples[:count] for samples, count in zip(self.samples, counts, strict=True)]
        self.samples = [
            samples[count:] for samples, count in zip(self.samples, counts, strict=True)
        ]
        return packets, samples


class Logs:
    def __init__(
        self, folder: Path, rig: Rig, config: DriveConfig, *, all_frames: bool = False
    ) -> None:
        forget_warnings()
        self._rig = rig
        self._sources = SourceFinder(folder, rig, config, all_frames).sources()
        self._first_pass: list[_Cursor] | None = self._open()
        if not self._first_pass:
            names = ", ".join(f"{name}.csv" for name in rig.sensor_names)
            raise InputError(
                f"{folder} holds no data: no recording, and no log or table with rows, such as "
                f"{names}."
            )
        self.start_ns = min(cursor.first_ns for cursor in self._first_pass)
        fed = {feed.key for cursor in self._first_pass for feed in cursor.source.feeds}
        for sensor in rig.sensors:
            if sensor.key not in fed:
                log.warning(
                    "%s has no data for %s, which is absent throughout.", folder, sensor.name
                )

    def _open(self) -> list[_Cursor]:
        cursors = [
            _Cursor(source, self._rig.links[source.link], source.read()) for source in self._sources
        ]
        for cursor in cursors:
            cursor.read_past(NEVER)
        return [cursor for cursor in cursors if cursor.last_ns != NEVER]

    def blocks(self, span_ns: int) -> Iterator[Block]:
        cursors = self._first_pass or self._open()
        self._first_pass = None
        latest = max(cursors, key=lambda cursor: cursor.first_ns)
        until_ns = self.start_ns - 1
        end_ns = FOREVER
        while until_ns < end_ns:
            after_ns = until_ns
            until_ns = until_ns + span_ns
            for cursor in cursors:
                cursor.read_past(until_ns)
                if cursor.exhausted and latest.first_ns - cursor.last_ns > MAX_APART_NS:
                    raise InputError(
                        f"{cursor.source.path} ends at {cursor.last_ns / SECOND:.3f} s and "
                        f"{latest.source.path} begins at {latest.first_ns / SECOND:.3f} s. A "
                        "drive's files must be on one clock; offset_s under [files] in "
                        "drive.toml shifts one."
                    )
            if all(cursor.exhausted for cursor in cursors):
                until_ns = end_ns = max(cursor.last_ns for cursor in cursors)
                for early in (cursor for cursor in cursors if cursor.last_ns < latest.first_ns):
                    log.warning(
                        "%s ends before %s begins. Are they on one clock?",
                        early.source.path,
                        latest.source.path,
                    )
            packets: dict[str, Packets] = {}
            samples: dict[str, list[Samples]] = {}
            for cursor in cursors:
                frames, rows = cursor.take(until_ns)
                if frames:
                    packets[cursor.source.link] = frames
                for feed in cursor.source.feeds if rows else ():
                    samples.setdefault(feed.key, []).extend(rows)
            ticks_ns = ticks_between(after_ns, until_ns, self.start_ns, self._rig.tick_hz)
            yield Block(until_ns, ticks_ns, packets, samples)
