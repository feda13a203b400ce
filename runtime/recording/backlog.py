"""What waits for the disk. It is bounded: raw data gives way first, and then whole blocks."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from limphome.runtime.blocks import Packets
from limphome.runtime.recording.records import TickRecord, encoded_size

MAX_RAW_BYTES = 64 * 2**20
MAX_BLOCKS = 12_000  # two minutes, at 100 ticks a second
SLOW_DISK = "the disk is too slow"

EVERYTHING, NO_RAW_DATA, NOTHING = KEEPS = "everything", "no raw data", "nothing"


@dataclass(slots=True)
class Entry:
    tick: TickRecord
    packets: Mapping[str, Packets]
    messages: Sequence[tuple[str, int, bytes]]  # topic, time and JSON
    tensors: Mapping[str, bytes] = field(default_factory=dict)  # by target; they count as raw data
    size: int = 0

    def drop_raw_data(self) -> None:
        self.packets = {}
        self.tensors = {}


class Backlog:
    """One thread puts and one takes, and neither ever waits for the other."""

    def __init__(self) -> None:
        self._entries: deque[Entry] = deque()
        self._put_bytes = self._taken_bytes = 0
        self.keeps = EVERYTHING

    @property
    def raw_bytes(self) -> int:
        return self._put_bytes - self._taken_bytes

    def put(self, entry: Entry) -> None:
        fill = max(self.raw_bytes / MAX_RAW_BYTES, 2 * len(self._entries) / MAX_BLOCKS)
        was_short = self.keeps != EVERYTHING
        # Once short of room it stays so until half is free, which makes one gap and not many.
        if len(self._entries) >= MAX_BLOCKS and not entry.tick.last:
            self.keeps = NOTHING
            return
        self.keeps = NO_RAW_DATA if fill >= (0.5 if was_short else 1) else EVERYTHING
        if was_short or self.keeps != EVERYTHING:
            entry.tick.gap = SLOW_DISK
        if self.keeps != EVERYTHING:
            entry.drop_raw_data()
        entry.size = sum(map(encoded_size, entry.packets.values()))
        entry.size += sum(map(len, entry.tensors.values()))
        self._put_bytes += entry.size
        self._entries.append(entry)

    def take(self) -> Iterator[Entry]:
        """Yield what waits now."""
        for _ in range(len(self._entries)):
            entry = self._entries.popleft()
            self._taken_bytes += entry.size
            yield entry
