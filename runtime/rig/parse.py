"""Reading and checking a rig file."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import tomli_w

from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.common.types import FOREVER, SECOND, PathLike
from limphome.runtime.errors import InputError, check_version
from limphome.runtime.rig.parse_links import (
    ARRAY_KEYS,
    RATE_RANGE_HZ,
    SPAN_RANGE_S,
    LinkParser,
    frame_id_in,
    frame_of,
    optional_timeout_ns,
    timeout_ns,
)
from limphome.runtime.rig.spec import (
    MAX_OUTPUT_CLASSES,
    OUTPUT_MESSAGE,
    RIG_FILE,
    CanLink,
    FrozenLimit,
    Link,
    Output,
    PushLink,
    Reference,
    Regime,
    Rig,
    Sensor,
)

log = logging.getLogger(__name__)

RIG_VERSION = 1

MAX_RIG_MB = 1
MAX_DBC_MB = 32
MAX_SENSORS = 32
MAX_WINDOW_VALUES = 1_000_000

UNKNOWN_RATE_TIMEOUT_NS = SECOND
CODE_TOLERANCE = 0.01
SENSOR_KEYS = (
    "link",
    "rate_hz",
    "signals",
    "timeout_s",
    "window_s",
    "shape",
    "ranges",
    "frozen_s",
    "frozen_at_zero",
)
WATCHED_KEYS = ("link", "signal", "rate_hz", "timeout_s")

# Links and sensors lend their names to files and graph inputs.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def load_rig(path: PathLike) -> Rig:
    """Read a rig file and the DBCs that it names, and warn of each key that has no effect."""
    path = Path(path)
    top = TomlTable.parse(str(path), read_bounded(path, MAX_RIG_MB))
    rig = _Parser(top, lambda name: read_bounded(path.parent / name, MAX_DBC_MB)).rig()
    _note_unused_messages(top, rig)
    for sentence in top.ignored:
        log.warning("%s", sentence)
    return rig


def _note_unused_messages(top: TomlTable, rig: Rig) -> None:
    for name, link in top.sections("links").items():
        used = {signal.rpartition(".")[0] for signal in rig.signals_on(name)}
        messages = link.section("messages")
        for message in messages.values:
            if message not in used:
                messages.ignore(
                    message, "no sensor, regime or reference uses a signal of this message."
                )


def as_rig(rig: Rig | PathLike) -> Rig:
    return rig if isinstance(rig, Rig) else load_rig(rig)


def stored_rig(files: Mapping[str, bytes], where: str) -> Rig:
    """Read back the `Rig.files` that a checkpoint, bundle or recording holds."""

    def read(name: str) -> bytes:
        if name not in files:
            raise InputError(f"{where} is damaged: it lacks {name}.")
        return files[name]

    return _Parser(TomlTable.parse(f"{where}: {RIG_FILE}", read(RIG_FILE)), read).rig()


class _Parser:
    def __init__(self, top: TomlTable, read: Callable[[str], bytes]) -> None:
        self._top = top
        self._links: dict[str, Link] = {}
        self._link_parser = LinkParser(read, top.sections("sensors"))

    def rig(self) -> Rig:
        top = self._top
        top.allow(
            "version", "task", "links", "sensors", "regimes", "reference", "output", "played_faults"
        )
        check_version(top.file, int(top.number("version", 1, 1e6, RIG_VERSION)), RIG_VERSION)
        task = top.section("task")
        task.allow("classes", "window_s", "tick_hz", "accuracy_floor")
        classes = task.names("classes")
        if len(classes) < 2:
            task.fail("classes", "a task needs at least two classes.")
        window_s = task.number("window_s", *SPAN_RANGE_S)
        tick_hz = task.number("tick_hz", 0.1, 1000)
        floor = task.number("accuracy_floor", 0, 1, 0)
        for name, section in self._named("links").items():
            self._links[name] = self._link_parser.link(name, section)
        sections = self._named("sensors")
        if not 1 <= len(sections) <= MAX_SENSORS:
            top.fail(
                "sensors",
                f"expected 1 to {MAX_SENSORS} [sensors.NAME] tables, found {len(sections)}.",
            )
        sensors = tuple(self._sensor(name, section, window_s) for name, section in sections.items())
        regimes = tuple(self._regime(*named, sensors) for named in self._named("regimes").items())
        files = {
            **self._link_parser.files,
            RIG_FILE: tomli_w.dumps({"version": RIG_VERSION, **top.values}).encode(),
        }
        reference = (
            self._reference(top.section("reference"), sensors, classes)
            if "reference" in top
            else None
        )
        played = tuple(map(str, top.get("played_faults", list, [])))
        output = self._output(top.section("output"), classes) if "output" in top else None
        return Rig(
            classes, tick_hz, self._links, sensors, regimes, files, floor, reference, played, output
        )

    def _output(self, section: TomlTable, classes: tuple[str, ...]) -> Output:
        section.allow("link", "id")
        link = self._links[section.choice("link", self._links)]
        frame_id = frame_id_in(section)
        if not isinstance(link, CanLink) or link.listen_only:
            section.fail(
                "link",
                f"predictions need a CAN link with listen_only = false, and {link.name} is none.",
            )
        if len(classes) > MAX_OUTPUT_CLASSES:
            section.fail("link", f"the message has room for {MAX_OUTPUT_CLASSES} classes.")
        for message in {signal.message for signal in link.signals.values()}:
            if message.name != OUTPUT_MESSAGE and message.matches(np.array([frame_id]))[0]:
                section.fail(
                    "id",
                    f"the vehicle would take it for {message.name}, which has this ID in the DBC.",
                )
        return Output(link.name, frame_id)

    def _named(self, key: str) -> dict[str, TomlTable]:
        sections = self._top.sections(key)
        folded = [name.casefold() for name in sections]
        for name in sections:
            if not NAME.fullmatch(name):
                self._top.fail(
                    f"{key}.{name}", "a name may hold up to 64 letters, digits, '_' and '-'."
                )
            if folded.count(name.casefold()) > 1:
                self._top.fail(
                    f"{key}.{name}", "another name differs from this only in letter case."
                )
        return sections

    def _sensor(self, name: str, section: TomlTable, window_s: float) -> Sensor:
        link = self._links[section.choice("link", self._links)]
        frame = frame_of(section)
        pushed = isinstance(link, PushLink)
        section.allow(*SENSOR_KEYS, *(ARRAY_KEYS if pushed else ()))
        signals = (
            (name,) if pushed and "signals" not in section else section.numbered_names("signals")
        )
        for signal in signals:
            self._link_parser.check_signal(section, "signals", link, signal)
        if frame and "signals" in section and math.prod(frame) != len(signals):
            section.fail(
                "shape",
                f"expected sizes whose product is the {len(signals)} signals, found {list(frame)}.",
            )
        rate_hz = section.number("rate_hz", *RATE_RANGE_HZ)
        rows = max(1, round(section.number("window_s", *SPAN_RANGE_S, window_s) * rate_hz))
        if rows * math.prod(frame or [len(signals)]) > MAX_WINDOW_VALUES:
            section.fail(
                "window_s" if rows > 1 else "shape",
                f"a window may hold at most {MAX_WINDOW_VALUES:,} values.",
            )
        timeouts = tuple(
            self._link_parser.own_timeout_ns(link, signal) or timeout_ns(section)
            for signal in signals
        )
        if all(self._link_parser.own_timeout_ns(link, signal) for signal in signals):
            section.ignore(
                "timeout_s", f"each of its messages has a timeout under links.{link.name}.messages."
            )
        if timeouts[0] == FOREVER:
            section.fail(
                "signals",
                f"the first signal sets the pace of rows, so {signals[0]} cannot be an event.",
            )
        frozen_limit = None
        if "frozen_s" in section or "frozen_at_zero" in section:
            at_zero = section.get("frozen_at_zero", bool, True)
            frozen_limit = FrozenLimit(
                section.number("frozen_s", SPAN_RANGE_S[0], math.inf), at_zero
            )
            if frozen_limit.seconds == math.inf:
                section.ignore(
                    "frozen_at_zero", "with frozen_s = inf the sensor never counts as frozen."
                )
        ranges = _ranges(section.section("ranges"), signals)
        return Sensor(
            name, link.name, signals, timeouts, rate_hz, rows, frame, frozen_limit, ranges=ranges
        )

    def _regime(self, name: str, section: TomlTable, sensors: tuple[Sensor, ...]) -> Regime:
        section.allow(*WATCHED_KEYS, "edges", "names")
        return Regime(
            name, *self._watched(section, sensors), *_bands(section, section.names("names"))
        )

    def _reference(
        self, section: TomlTable, sensors: tuple[Sensor, ...], classes: tuple[str, ...]
    ) -> Reference:
        section.allow(*WATCHED_KEYS, *(["values"] if "values" in section else ["edges", "names"]))
        if "edges" in section:
            edges, bands = _bands(section, tuple(map(str, section.get("names", list))))
            for name in filter(None, bands):
                section.one_of("names", name, classes, "class")
        else:
            edges, bands = _coded_bands(section, classes)
        return Reference("reference", *self._watched(section, sensors), edges, bands)

    def _watched(
        self, section: TomlTable, sensors: tuple[Sensor, ...]
    ) -> tuple[str, tuple[str], tuple[int]]:
        """Return the link, signal and timeout of a signal that the model need not see."""
        link = self._links[section.choice("link", self._links)]
        signal = section.get("signal", str)
        self._link_parser.check_signal(section, "signal", link, signal)
        shared = [
            timeout
            for sensor in sensors
            for other, timeout in zip(sensor.signals, sensor.timeouts_ns, strict=True)
            if sensor.link == link.name and link.message_of(other) == link.message_of(signal)
        ]
        timeout = (
            optional_timeout_ns(section)
            or self._link_parser.own_timeout_ns(link, signal)
            or max(shared, default=UNKNOWN_RATE_TIMEOUT_NS)
        )
        return link.name, (signal,), (timeout,)


def _bands(section: TomlTable, names: tuple[str, ...]) -> tuple[tuple[float, ...], tuple[str, ...]]:
    edges = section.get("edges", list)
    if not all(type(edge) in (int, float) for edge in edges) or not all(
        low < high for low, high in pairwise([-math.inf, *edges])
    ):
        section.fail("edges", f"expected numbers in rising order, found {edges!r}.")
    if len(names) != len(edges) + 1:
        section.fail(
            "names", f"{len(edges)} edges make {len(edges) + 1} bands, but {len(names)} are named."
        )
    return tuple(map(float, edges)), names


def _coded_bands(
    section: TomlTable, classes: tuple[str, ...]
) -> tuple[tuple[float, ...], tuple[str, ...]]:
    """Return a band around each number that stands for a class, and empty bands between."""
    codes: dict[int, str] = {}
    for name, listed in section.get("values", dict).items():
        section.one_of("values", name, classes, "class")
        for code in listed if isinstance(listed, list) else [listed]:
            if type(code) is not int or codes.setdefault(code, name) != name:
                section.fail(
                    f"values.{name}",
                    f"expected whole numbers that no other class has, found {listed!r}.",
                )
    edges = tuple(code + side * CODE_TOLERANCE for code in sorted(codes) for side in (-1, 1))
    return edges, ("", *(name for code in sorted(codes) for name in (codes[code], "")))


def _ranges(section: TomlTable, signals: tuple[str, ...]) -> tuple[tuple[float, float], ...]:
    """A signal is named in full, or by the part after its dot."""
    names = [signal if signal in section else signal.rpartition(".")[2] for signal in signals]
    section.allow(*names)
    return (
        tuple(section.span(n) if n in section else (-math.inf, math.inf) for n in names)
        if section.values
        else ()
    )
