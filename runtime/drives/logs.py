"""A drive made of other people's logs: its files merged by time into blocks."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from limphome.runtime.blocks import Block, Packets, Samples
from limphome.runtime.drives.notes import Notes
from limphome.runtime.drives.sources import Source, SourceFinder
from limphome.runtime.errors import InputError
from limphome.runtime.rig import CanLink, Link, Rig, Sensor
from limphome.runtime.ticks import ticks_between
from limphome.runtime.units import FOREVER, NEVER, NO_TIMES, SECOND

log = logging.getLogger(__name__)

# A file that ends this long before another begins is on another clock.
MAX_APART_NS = 60 * SECOND
MIN_ROWS_TO_JUDGE = 20
WRONG_RATE_FACTOR = 100  # more rows than a second's burst, or a multiplexer's other values, can explain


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

    def read_past(self, t_ns: int) -> None:
        while not self.exhausted and self.last_ns <= t_ns:
            piece = next(self.pieces, None)
            if piece is None:
                self.exhausted = True
                return
            if self.last_ns == NEVER:
                self._check_clock(piece)
            if isinstance(piece, Packets):
                self.packets, times = Packets.join([self.packets, piece]), [piece.t_ns]
            else:
                self.samples, times = Samples.by_message(self.samples + piece), [each.t_ns for each in piece]
            for each in filter(len, times):
                self.first_ns, self.last_ns = (
                    min(self.first_ns, int(each[0])),
                    max(self.last_ns, int(each[-1])),
                )

    def _check_clock(self, piece: Packets | list[Samples]) -> None:
        """Refuse times that cannot be when each sensor's rows came."""
        for sensor in (feed for feed in self.source.feeds if isinstance(feed, Sensor)):
            if isinstance(piece, Packets):
                assert isinstance(self.link, CanLink)
                t_ns = piece.t_ns[self.link.signals[sensor.signals[0]].message.matches(piece.ids)]
            else:
                t_ns = next((each.t_ns for each in piece if sensor.signals[0] in each.signals), NO_TIMES)
            if len(t_ns) < MIN_ROWS_TO_JUDGE:
                continue
            steps_s, timeout_s = (steps := np.diff(t_ns))[steps > 0] / SECOND, sensor.timeouts_ns[0] / SECOND
            if len(t_ns) > WRONG_RATE_FACTOR * (1 + steps_s.sum() * sensor.rate_hz):
                raise InputError(
                    f"{self.source.path}: {len(t_ns)} rows of {sensor.name} lie within {steps_s.sum():g} s. Are its "
                    "times too coarse, in another unit, or the steps between rows, as `candump -td` writes them?"
                )
            if 0 < 2 * len(steps_s) <= len(t_ns) and (step_s := np.median(steps_s)) >= timeout_s:
                raise InputError(
                    f"{self.source.path}: its times move in steps of {step_s:g} s, which is too coarse for "
                    f"{sensor.name}, with a timeout of {timeout_s:g} s. Use a log with finer times or, if its rows "
                    "do come in bursts, a longer timeout_s."
                )

    def take(self, until_ns: int) -> tuple[Packets, list[Samples]]:
        packets, self.packets = self.packets.split(int(self.packets.t_ns.searchsorted(until_ns, "right")))
        counts = [each.t_ns.searchsorted(until_ns, "right") for each in self.samples]
        samples = [each[:count] for each, count in zip(self.samples, counts, strict=True)]
        self.samples = [each[count:] for each, count in zip(self.samples, counts, strict=True)]
        return packets, samples


class Logs:
    def __init__(self, folder: Path, rig: Rig, notes: Notes, *, all_frames: bool = False) -> None:
        self._rig = rig
        self._sources = SourceFinder(folder, rig, notes, all_frames).sources()
        self._first_pass: list[_Cursor] | None = self._open()
        if not self._first_pass:
            names = ", ".join(f"{name}.csv" for name in rig.sensor_names)
            raise InputError(f"{folder} holds no data: no recording, and no log or table with rows, such as {names}.")
        self.start_ns = min(cursor.first_ns for cursor in self._first_pass)
        fed = {feed.key for cursor in self._first_pass for feed in cursor.source.feeds}
        for sensor in rig.sensors:
            if sensor.key not in fed:
                log.warning("%s has no data for %s, which is absent throughout.", folder, sensor.name)

    def _open(self) -> list[_Cursor]:
        cursors = [_Cursor(source, self._rig.links[source.link], source.read()) for source in self._sources]
        for cursor in cursors:
            cursor.read_past(NEVER)
        return [cursor for cursor in cursors if cursor.last_ns != NEVER]

    def blocks(self, span_ns: int) -> Iterator[Block]:
        cursors, self._first_pass = self._first_pass or self._open(), None
        latest = max(cursors, key=lambda cursor: cursor.first_ns)
        until_ns, end_ns = self.start_ns - 1, FOREVER
        while until_ns < end_ns:
            after_ns, until_ns = until_ns, until_ns + span_ns
            for cursor in cursors:
                cursor.read_past(until_ns)
                if cursor.exhausted and latest.first_ns - cursor.last_ns > MAX_APART_NS:
                    raise InputError(
                        f"{cursor.source.path} ends at {cursor.last_ns / SECOND:.3f} s and {latest.source.path} "
                        f"begins at {latest.first_ns / SECOND:.3f} s. A drive's files must be on one clock; "
                        "offset_s under [files] in drive.toml shifts one."
                    )
            if all(cursor.exhausted for cursor in cursors):
                until_ns = end_ns = max(cursor.last_ns for cursor in cursors)
                for early in (cursor for cursor in cursors if cursor.last_ns < latest.first_ns):
                    log.warning(
                        "%s ends before %s begins. Are they on one clock?", early.source.path, latest.source.path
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
