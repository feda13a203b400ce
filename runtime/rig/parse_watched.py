"""Reading the signals of a rig file that the model need not see: regimes and references."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.common.types import SECOND
from limphome.runtime.rig.feeds import Reference, Regime, Sensor
from limphome.runtime.rig.parse_links import LinkParser, optional_timeout_ns
from limphome.runtime.rig.spec import Link

UNKNOWN_RATE_TIMEOUT_NS = SECOND
CODE_TOLERANCE = 0.01
WATCHED_KEYS = ("link", "signal", "rate_hz", "timeout_s")


class WatchedParser:
    def __init__(
        self, link_parser: LinkParser, links: Mapping[str, Link], sensors: Sequence[Sensor]
    ) -> None:
        self._link_parser = link_parser
        self._links = links
        self._sensors = sensors

    def regime(self, name: str, section: TomlTable) -> Regime:
        section.allow(*WATCHED_KEYS, "edges", "names")
        return Regime(name, *self._watched(section), *_bands(section, section.names("names")))

    def class_reference(self, name: str, section: TomlTable, classes: tuple[str, ...]) -> Reference:
        section.allow(*WATCHED_KEYS, *(["values"] if "values" in section else ["edges", "names"]))
        if "edges" in section:
            edges, bands = _bands(section, tuple(map(str, section.get("names", list))))
            for band in filter(None, bands):
                section.one_of("names", band, classes, "class")
        else:
            edges, bands = _coded_bands(section, classes)
        return Reference(name, *self._watched(section), edges, bands)

    def number_reference(self, name: str, section: TomlTable) -> Reference:
        section.allow(*WATCHED_KEYS)
        return Reference(name, *self._watched(section), (), ())

    def _watched(self, section: TomlTable) -> tuple[str, tuple[str], tuple[int]]:
        """Return the link, signal and timeout."""
        link = self._links[section.choice("link", self._links)]
        signal = section.get("signal", str)
        self._link_parser.check_signal(section, "signal", link, signal)
        shared = [
            timeout
            for sensor in self._sensors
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
