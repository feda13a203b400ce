"""The live view: a run's status at the foot of a terminal, with the log scrolling above."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence

from limphome.runtime import Status
from limphome.runtime.common.terminal import tabulate
from limphome.runtime.live.journal import answer_texts, host_line
from limphome.runtime.recording.array_budget import BUDGET_KEY, SOME_ARRAYS
from limphome.runtime.recording.backlog import EVERYTHING
from limphome.runtime.subsets import text_of

STALE_S = 2.0
GREEN = "32"
YELLOW = "33"
RED = "31"
BOLD = "1"
WAITING_STATES = ("starting", "refilling")

Line = tuple[str, str]  # a colour or none, and the text


def _printable(text: str) -> str:
    """Names come from rigs and from other processes, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def lines_of(status: Status) -> list[Line]:
    minutes, seconds = divmod(int(status.t), 60)
    clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    rows = [
        (
            name,
            sensor.state,
            f"{sensor.rate_hz:.1f}",
            "-" if sensor.age_s is None else f"{sensor.age_s:.2f}",
        )
        for name, sensor in status.sensors.items()
    ]
    colours = [
        GREEN if sensor.present else YELLOW if sensor.state in WAITING_STATES else RED
        for sensor in status.sensors.values()
    ]
    table = tabulate(("sensor  ", "    state", "rate (Hz)", "age (s)"), rows).split("\n")
    lines = [(BOLD, f"limphome {clock}  {status.drive}"), *zip(["", *colours], table, strict=True)]
    lines += [(RED, f"link     {name} is down: {why}") for name, why in status.links_down.items()]
    lines += _answer(status) + _disk(status)
    host = host_line(status.host)
    if host:
        lines.append((YELLOW if status.host.throttled else "", f"host     {host}"))
    if status.age_s > STALE_S:
        lines.append((RED, f"stuck    it has done nothing for {status.age_s:.0f} s"))
    return [(colour, _printable(text)) for colour, text in lines]


def _answer(status: Status) -> list[Line]:
    prediction = status.prediction
    if not prediction:
        return []
    path = f"{text_of(prediction.present)} ({status.path})" if status.path else "none"
    latency = ", ".join(f"{name} {value:.2f} ms" for name, value in status.latency_ms.items())
    answers = zip(prediction.answers().values(), answer_texts(prediction), strict=True)
    return [
        ("", f"path     {path}, {status.backend}"),
        *((RED if answer.no_answer else BOLD, f"answer   {text}") for answer, text in answers),
        ("", f"latency  {latency}; {status.ticks} ticks, {status.skipped} skipped"),
    ]


def _disk(status: Status) -> list[Line]:
    disk = status.disk
    behind_s = status.t - disk.synced_s
    has_failed = disk.keeps not in (EVERYTHING, SOME_ARRAYS)
    facts = [
        f"recording {disk.keeps}: {disk.cause}" if has_failed else f"recording {disk.keeps}",
        "" if disk.free_mb is None else f"{disk.free_mb / 1024:.1f} GB free",
        f"last saved {behind_s:.0f} s ago" if behind_s > STALE_S else "",
    ]
    colour = RED if has_failed else YELLOW if behind_s > STALE_S or disk.over_budget else ""
    budgets = [
        (YELLOW, f"budget   {sensor} is left out: raise its {BUDGET_KEY}")
        for sensor in disk.over_budget
    ]
    return [(colour, f"disk     {'; '.join(filter(None, facts))}"), *budgets]


class LiveView(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: Sequence[Line] = ()
        self._drawn = 0

    def show(self, lines: Sequence[Line]) -> None:
        self.acquire()
        try:
            self._lines = lines
            self._draw("")
        finally:
            self.release()

    def emit(self, record: logging.LogRecord) -> None:
        self._draw(
            "".join(f"\x1b[K{_printable(line)}\n" for line in self.format(record).split("\n"))
        )

    def _draw(self, above: str) -> None:
        with contextlib.suppress(OSError):  # as when an SSH session has gone
            columns, rows = os.get_terminal_size(sys.stderr.fileno())
            lines = self._lines[: (rows or 24) - 1]
            plain = bool(os.environ.get("NO_COLOR"))
            view = "".join(
                f"\x1b[K\x1b[{'' if plain else colour}m{text[: (columns or 80) - 1]}\x1b[m\n"
                for colour, text in lines
            )
            back = f"\r\x1b[{self._drawn}A" if self._drawn else ""
            self._drawn = len(lines)
            os.write(
                sys.stderr.fileno(),
                f"{back}{above}{view}\x1b[J".encode(sys.stderr.encoding, "replace"),
            )


@contextlib.contextmanager
def live_view(*, wanted: bool = True) -> Iterator[Callable[[Sequence[Line]], None] | None]:
    """Yield what shows some lines, or None if standard error is no terminal that can."""
    if not wanted or not sys.stderr.isatty() or os.environ.get("TERM", "dumb") == "dumb":
        yield None
        return
    logger = logging.getLogger("limphome")
    view = LiveView()
    before = logger.handlers
    logger.handlers = [view]
    try:
        yield view.show
    finally:
        logger.handlers = before
