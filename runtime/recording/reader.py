"""Reading a recording, also one that is unfinished, damaged or lacks some segments.

What is missing is a gap.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from mcap.records import Channel, Message

from limphome.runtime.blocks import Block, LinkEvent
from limphome.runtime.common.types import SECOND
from limphome.runtime.errors import InputError
from limphome.runtime.inference.prediction import Prediction, TensorAnswer
from limphome.runtime.recording import records
from limphome.runtime.recording.records import Event, HostState, TickRecord
from limphome.runtime.recording.run_facts import read_setting, require_one_run
from limphome.runtime.recording.salvage import chunks_in, is_closed
from limphome.runtime.recording.storage import is_under_way, segment_name, segments_in
from limphome.runtime.rig.targets import TensorTarget

log = logging.getLogger(__name__)

MAX_STRETCH_BYTES = 32 * 2**20
MAX_BLOCK_BYTES = 2**30
MOST_GAPS_TOLD = 5
DAMAGE = "that part of the recording is damaged or missing"
FIRST_SEGMENTS_GONE = "its first segments have been deleted or moved away"

_decode_tick = msgspec.json.Decoder(TickRecord).decode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_prediction = msgspec.json.Decoder(Prediction).decode
_decode_host = msgspec.json.Decoder(HostState).decode

_Messages = list[tuple[str, bytes]]


@dataclass(frozen=True)
class Gap:
    start_s: float
    end_s: float
    cause: str


@dataclass
class RecordedSpan:
    """The messages of some blocks that follow one another.

    In a gap, they lack their raw data or are lost.
    """

    since_ns: int
    until_ns: int
    gap: str = ""  # its cause
    down: list[str] = field(default_factory=list)  # the links that are down when a gap ends
    messages: dict[str, list[bytes]] = field(default_factory=dict)  # by topic
    ticks: list[TickRecord] = field(default_factory=list)
    size: int = 0

    def add(self, tick: TickRecord, messages: _Messages, size: int) -> None:
        for topic, content in messages:
            self.messages.setdefault(topic, []).append(content)
        self.ticks.append(tick)
        self.until_ns = tick.t_ns
        self.size += size

    def events(self) -> list[Event]:
        return list(map(_decode_event, self.messages.get(records.EVENTS_TOPIC, ())))

    def block(self) -> Block:
        if self.gap:
            down = [LinkEvent(self.until_ns, link, up=False) for link in self.down]
            return Block(self.until_ns, link_events=down, gap=True)
        events = self.events()
        return Block(
            self.until_ns,
            np.array([tick.t_ns for tick in self.ticks if tick.tick is not None], np.int64),
            {
                topic.removeprefix(records.RAW_PREFIX): records.decode_packets(messages)
                for topic, messages in self.messages.items()
                if topic.startswith(records.RAW_PREFIX)
            },
            link_events=[
                LinkEvent(event.t_ns, event.name, event.kind == "link_up", event.detail)
                for event in events
                if event.kind in ("link_up", "link_down")
            ],
            stalls_ns=[(event.t_ns, event.until_ns) for event in events if event.kind == "stall"],
        )

    def predictions(self, tensors: Iterable[TensorTarget] = ()) -> list[Prediction]:
        """These `tensors` are given their values, where those were recorded."""
        messages = self.messages.get(records.PREDICTIONS_TOPIC, ())
        predictions = list(map(_decode_prediction, messages))
        for target in tensors:
            by_time = {prediction.t: prediction.targets[target.name] for prediction in predictions}
            for message in self.messages.get(records.TENSOR_PREFIX + target.name, ()):
                t_ns, value = records.decode_tensor(message, target.shape)
                answer = by_time.get(t_ns / SECOND)
                if isinstance(answer, TensorAnswer):
                    answer.holding(value)
        return predictions

    def host_states(self) -> list[HostState]:
        return list(map(_decode_host, self.messages.get(records.HOST_TOPIC, ())))


class Recording:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments = segments_in(folder)
        require_one_run(folder)
        setting = read_setting(self._segments)
        self.header = setting.header
        self.rig = setting.rig
        self.gaps: list[Gap] = []  # as far as it has been read
        self._remedy = setting.remedy
        self._mixed_segments: set[Path] = set()  # those with blocks of another run
        self._told = False

    def is_under_way(self) -> bool:
        return is_under_way(self._folder)

    def spans(self, span_ns: int) -> Iterator[tuple[Block, RecordedSpan]]:
        """Yield the recording in parts of about this length."""
        self.gaps = []
        finished = False
        try:
            for span in self._spans(span_ns):
                if span.gap:
                    self._note(Gap(span.since_ns / SECOND, span.until_ns / SECOND, span.gap))
                finished = any(tick.last for tick in span.ticks[-1:])
                yield span.block(), span
        except (ValueError, KeyError, OverflowError) as error:
            raise InputError(f"The recording {self._folder} is damaged: {error}.") from error
        if not self._told:
            self._tell(finished)

    def _note(self, gap: Gap) -> None:
        if self.gaps and (self.gaps[-1].end_s, self.gaps[-1].cause) == (gap.start_s, gap.cause):
            gap = Gap(self.gaps.pop().start_s, gap.end_s, gap.cause)
        self.gaps.append(gap)

    def _tell(self, finished: bool) -> None:
        self._told = True
        if self._remedy:
            log.warning("%s is damaged at its start. %s", self._segments[0], self._remedy)
        for segment in sorted(self._mixed_segments):
            log.warning(
                "%s holds blocks of another run, as a power cut may leave. They are left out.",
                segment,
            )
        for gap in self.gaps[:MOST_GAPS_TOLD]:
            log.warning(
                "%s has a gap from %.2f to %.2f s: %s.",
                self._folder,
                gap.start_s,
                gap.end_s,
                gap.cause,
            )
        if len(self.gaps) > MOST_GAPS_TOLD:
            log.warning("%s has %d more gaps.", self._folder, len(self.gaps) - MOST_GAPS_TOLD)
        if not finished and is_closed(self._segments[-1]):
            log.warning(
                "The end of %s is damaged or missing, so it is read up to its last whole tick.",
                self._folder,
            )
        elif not finished:
            log.warning("%s was not closed, so it is read up to its last whole tick.", self._folder)

    def _spans(self, span_ns: int) -> Iterator[RecordedSpan]:
        span = RecordedSpan(0, 0)
        for tick, messages, size, whole in self._blocks():
            if tick.since_ns < span.until_ns or tick.t_ns < tick.since_ns:  # a copy of a segment
                continue
            if tick.since_ns > span.until_ns:
                yield from [span] if span.ticks else ()
                span = RecordedSpan(
                    span.until_ns, tick.since_ns, self._cause_of_loss(span.until_ns, tick)
                )
            # A gap lasts until there is raw data again.
            gap = (
                ""
                if whole and (tick.consumed or not span.gap or not tick.gap)
                else tick.gap or DAMAGE
            )
            span.down = tick.down
            if (
                gap != span.gap
                or span.until_ns - span.since_ns >= span_ns
                or span.size > MAX_STRETCH_BYTES
            ):
                yield from [span] if span.ticks or span.gap else ()
                span = RecordedSpan(tick.since_ns, tick.since_ns, gap)
            span.add(tick, messages, size)
        yield from [span] if span.ticks else ()

    def _cause_of_loss(self, since_ns: int, following: TickRecord) -> str:
        if since_ns == 0 and self._segments[0].name != segment_name(0):
            return FIRST_SEGMENTS_GONE
        return following.gap or DAMAGE

    def _blocks(self) -> Iterator[tuple[TickRecord, _Messages, int, bool]]:
        """Yield each block's closing record, other messages and size, and whether it is whole."""
        links = {records.RAW_PREFIX + link: link for link in self.rig.links}
        for segment in self._segments:
            topics = dict(enumerate(records.topics_of(self.rig), 1))
            messages: _Messages = []
            counts: dict[str, int] = {}
            size = t_ns = 0
            for chunk in chunks_in(segment):
                # What an earlier chunk left open is void unless this one goes on with it.
                if messages and not any(
                    type(record) is Message and record.log_time == t_ns for record in chunk[:1]
                ):
                    messages = []
                    counts = {}
                    size = 0
                for record in chunk:
                    if type(record) is not Message:
                        topics |= {record.id: record.topic} if isinstance(record, Channel) else {}
                    elif (topic := topics.get(record.channel_id, "")) != records.TICKS_TOPIC:
                        messages.append((topic, record.data))
                        size = size + len(record.data)
                        t_ns = record.log_time
                        link = links.get(topic)
                        if link:
                            counts[link] = counts.get(link, 0) + records.count_packets(record.data)
                    else:
                        tick = _decode_tick(record.data)
                        if tick.run == self.header.start_monotonic_ns:
                            yield tick, messages, size, counts == tick.consumed
                        else:
                            self._mixed_segments.add(segment)
                        messages = []
                        counts = {}
                        size = 0
                if size > MAX_BLOCK_BYTES:
                    raise ValueError(
                        f"one tick holds more than the limit of {MAX_BLOCK_BYTES // 2**20} MB"
                    )
