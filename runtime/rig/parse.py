"""Reading and checking a rig file."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tomli_w

from limphome.runtime.blocks import EXTENDED_FLAG, ID_MASK
from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.common.types import FOREVER, PathLike
from limphome.runtime.errors import InputError, check_version
from limphome.runtime.rig.feeds import FrozenLimit, Sensor
from limphome.runtime.rig.limits import LIMITS_FILE, decode_limits
from limphome.runtime.rig.parse_links import (
    ARRAY_KEYS,
    MAX_STANDARD_ID,
    RATE_RANGE_HZ,
    SPAN_RANGE_S,
    LinkParser,
    frame_id_in,
    frame_of,
    timeout_ns,
)
from limphome.runtime.rig.parse_targets import parse_targets
from limphome.runtime.rig.parse_watched import WatchedParser
from limphome.runtime.rig.spec import (
    MAX_OUTPUT_CLASSES,
    OUTPUT_MESSAGE,
    RIG_FILE,
    CanLink,
    Link,
    Output,
    PushLink,
    Rig,
)
from limphome.runtime.rig.targets import ClassTarget, Target

log = logging.getLogger(__name__)

RIG_VERSION = 2  # version 1 has no [targets]

MAX_RIG_MB = 1
MAX_DBC_MB = 32
MAX_SENSORS = 32
MAX_WINDOW_VALUES = 1_000_000

TOP_KEYS = (
    "version",
    "task",
    "targets",
    "links",
    "sensors",
    "regimes",
    "reference",
    "output",
    "played_faults",
)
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

# Links, sensors and targets lend their names to files and to a graph's tensors.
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

    rig = _Parser(TomlTable.parse(f"{where}: {RIG_FILE}", read(RIG_FILE)), read).rig()
    if LIMITS_FILE in files:
        return rig.with_limits(decode_limits(files[LIMITS_FILE], where))
    return rig


class _Parser:
    def __init__(self, top: TomlTable, read: Callable[[str], bytes]) -> None:
        self._top = top
        self._links: dict[str, Link] = {}
        self._link_parser = LinkParser(read, top.sections("sensors"))

    def rig(self) -> Rig:
        top = self._top
        top.allow(*TOP_KEYS)
        check_version(top.file, int(top.number("version", 1, 1e6, 1)), RIG_VERSION)
        task = top.section("task")
        task.allow("classes", "window_s", "tick_hz", "accuracy_floor")
        window_s = task.number("window_s", *SPAN_RANGE_S)
        tick_hz = task.number("tick_hz", 0.1, 1000)
        for name, section in self._named("links").items():
            self._links[name] = self._link_parser.link(name, section)
        sections = self._named("sensors")
        if not 1 <= len(sections) <= MAX_SENSORS:
            top.fail(
                "sensors",
                f"expected 1 to {MAX_SENSORS} [sensors.NAME] tables, found {len(sections)}.",
            )
        sensors = tuple(self._sensor(name, section, window_s) for name, section in sections.items())
        watched = WatchedParser(self._link_parser, self._links, sensors)
        regimes = tuple(watched.regime(*named) for named in self._named("regimes").items())
        targets = parse_targets(top, self._named("targets"), watched)
        # The oldest version that holds it, so that an older release reads what it can.
        document = {**top.values, "version": RIG_VERSION if "targets" in top else 1}
        files = {**self._link_parser.files, RIG_FILE: tomli_w.dumps(document).encode()}
        played = tuple(map(str, top.get("played_faults", list, [])))
        output = self._output(top.section("output"), targets) if "output" in top else None
        return Rig(targets, tick_hz, self._links, sensors, regimes, files, played, output)

    def _output(self, section: TomlTable, targets: tuple[Target, ...]) -> Output:
        section.allow("link", "id")
        link = self._links[section.choice("link", self._links)]
        frame_id = frame_id_in(section)
        if not isinstance(link, CanLink) or link.listen_only:
            section.fail(
                "link",
                f"predictions need a CAN link with listen_only = false, and {link.name} is none.",
            )
        for target in targets:
            if isinstance(target, ClassTarget) and len(target.classes) > MAX_OUTPUT_CLASSES:
                section.fail("link", f"the message has room for {MAX_OUTPUT_CLASSES} classes.")
        further = sum(not target.short for target in targets)
        highest = EXTENDED_FLAG | ID_MASK if frame_id & EXTENDED_FLAG else MAX_STANDARD_ID
        if frame_id + further > highest:
            section.fail("id", f"the targets need the {further} IDs after it, so choose a lower.")
        frame_ids = frame_id + np.arange(1 + further)
        for message in {signal.message for signal in link.signals.values()}:
            taken = message.matches(frame_ids)
            if taken.any() and not message.name.startswith(OUTPUT_MESSAGE):
                which = "it" if taken[0] else f"a target's {frame_ids[taken][0] & ID_MASK:#x}"
                section.fail(
                    "id",
                    f"the vehicle would take {which} for {message.name}, which has this ID in "
                    "the DBC.",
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


def _ranges(section: TomlTable, signals: tuple[str, ...]) -> tuple[tuple[float, float], ...]:
    """A signal is named in full, or by the part after its dot."""
    names = [signal if signal in section else signal.rpartition(".")[2] for signal in signals]
    section.allow(*names)
    return (
        tuple(section.span(n) if n in section else (-math.inf, math.inf) for n in names)
        if section.values
        else ()
    )
