"""From the samples of a sensor's messages to its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.blocks import Samples, Values
from limphome.runtime.common.types import FOREVER, NEVER, NO_TIMES, Bools, Doubles, Ints
from limphome.runtime.rig.feeds import Feed

# Models work in 32-bit floats, so anything larger is an impossible value. It is no Python
# float, which would become infinite when compared with float16.
LARGEST_VALUE = np.array(np.finfo(np.float32).max)


@dataclass(slots=True)
class SensorRows:
    """One block's valid samples for one sensor, and the rows that they made."""

    t_ns: Ints
    deadline_ns: Ints  # after each arrival: when the first of the messages will time out
    row_count: Ints  # after each arrival: how many rows this block has made
    row_ns: Ints
    rows: Values  # [rows, signals]
    rejected_ns: Ints
    unrecorded: Bools | None = None  # the rows whose values mean nothing; None if there are none


@dataclass(frozen=True)
class _Columns:
    """Where the signals of one message go in a row."""

    source: Ints | slice
    target: Ints
    timeout_ns: int
    leads: bool
    ranges: Doubles | None  # the lowest and the highest values


def _valid_samples(samples: Samples, ranges: Doubles | None) -> Bools | None:
    """Return None if all are plainly valid."""
    values = samples.values
    possible = np.abs(values) <= LARGEST_VALUE
    if ranges is not None:
        possible &= (ranges[0] <= values) & (values <= ranges[1])
    if samples.rejected is None and np.count_nonzero(possible) == possible.size:
        return None
    valid: Bools = np.all(possible, axis=1)
    if samples.unrecorded is not None:
        valid |= samples.unrecorded
    if samples.rejected is not None:
        valid &= ~samples.rejected
    return valid


class Rows:
    """Makes a row whenever the first signal's message arrives.

    The other signals hold their latest value.

    No row is made while another of the messages has timed out, so a stale value never enters a
    window.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._columns: dict[tuple[str, ...], _Columns | None] = {}
        self._held = np.full(len(feed.signals), np.nan)
        self._deadlines = np.full(len(feed.signals), NEVER)
        self._nothing = SensorRows(
            NO_TIMES, NO_TIMES, NO_TIMES, NO_TIMES, np.empty((0, feed.width)), NO_TIMES
        )

    def add(self, messages: Sequence[Samples]) -> SensorRows:
        parts: list[tuple[_Columns, Samples]] = []
        rejected = []
        for samples in messages:
            columns = self._columns_of(samples.signals)
            if columns is None:
                continue
            own = Samples(
                samples.signals,
                samples.t_ns,
                samples.order,
                samples.values[:, columns.source],
                samples.rejected,
                samples.unrecorded,
            )
            valid = _valid_samples(own, columns.ranges)
            if valid is not None:
                rejected.append(own.t_ns[~valid])
                own = own[valid]
            parts.append((columns, own))
        if not parts:
            return self._nothing
        rejected_ns = np.sort(np.concatenate(rejected)) if rejected else NO_TIMES
        columns, own = parts[0]
        if len(columns.target) == len(self._held):
            count = np.arange(1, len(own.t_ns) + 1)
            deadline_ns = own.t_ns + columns.timeout_ns
            arrivals = SensorRows(own.t_ns, deadline_ns, count, own.t_ns, own.values, rejected_ns)
            # Only pushed arrays go unrecorded, and each is a whole row, so `_merge` meets none.
            if own.unrecorded is not None and own.unrecorded.any():
                arrivals.unrecorded = own.unrecorded
            return arrivals
        return self._merge(parts, rejected_ns)

    def _merge(self, parts: list[tuple[_Columns, Samples]], rejected_ns: Ints) -> SensorRows:
        # Values from one row of a table have the same order. The leading message goes last, to see
        # the others.
        parts.sort(key=lambda part: part[0].leads)
        t_ns = np.concatenate([samples.t_ns for _, samples in parts])
        by_arrival = np.lexsort((np.concatenate([samples.order for _, samples in parts]), t_ns))
        t_ns = t_ns[by_arrival]
        origin = np.repeat(np.arange(len(parts)), [len(samples.t_ns) for _, samples in parts])[
            by_arrival
        ]
        leading = (origin == len(parts) - 1) & parts[-1][0].leads
        rows = np.tile(self._held, (int(leading.sum()), 1))
        quiet = np.delete(self._deadlines, np.concatenate([columns.target for columns, _ in parts]))
        deadline_ns = np.full(len(t_ns), quiet.min(initial=2 * FOREVER))
        for index, (columns, samples) in enumerate(parts):
            latest = (origin == index).cumsum()  # 0 stands for what is held from earlier blocks
            deadlines = np.concatenate(
                (self._deadlines[columns.target[:1]], samples.t_ns + columns.timeout_ns)
            )
            values = np.concatenate((self._held[None, columns.target], samples.values))
            deadline_ns = np.minimum(deadline_ns, deadlines[latest])
            rows[:, columns.target] = values[latest[leading]]
            self._deadlines[columns.target] = deadlines[-1]
            self._held[columns.target] = values[-1]
        makes_row = leading & (t_ns <= deadline_ns)
        return SensorRows(
            t_ns,
            deadline_ns,
            makes_row.cumsum(),
            t_ns[makes_row],
            rows[makes_row[leading]],
            rejected_ns,
        )

    def _columns_of(self, signals: tuple[str, ...]) -> _Columns | None:
        if signals not in self._columns:
            feed = self._feed
            places = {name: place for place, name in enumerate(signals)}
            self._columns[signals] = None
            target = [index for index, name in enumerate(feed.signals) if name in places]
            if target:
                whole = signals == feed.signals  # as for an array, whose one signal has many values
                source = (
                    slice(None)
                    if whole
                    else np.array([places[feed.signals[index]] for index in target])
                )
                ranges = np.array(feed.ranges)[target].T if feed.ranges else None
                timeout_ns = feed.timeouts_ns[target[0]]
                self._columns[signals] = _Columns(
                    source, np.array(target), timeout_ns, target[0] == 0, ranges
                )
        return self._columns[signals]
