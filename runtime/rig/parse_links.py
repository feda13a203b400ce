"""Reading and checking the [links] of a rig file."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from limphome.runtime.blocks import EXTENDED_FLAG, ID_MASK
from limphome.runtime.common import plugins
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.common.types import FOREVER, MILLISECOND, to_ns
from limphome.runtime.decoders.array import Array
from limphome.runtime.decoders.base import SerialProtocol
from limphome.runtime.decoders.can.checks import Checks
from limphome.runtime.decoders.can.dbc import Field, Signal, add_signal, parse_dbc
from limphome.runtime.decoders.checksums import CHECKSUMS, MAKERS_CHECKSUMS
from limphome.runtime.decoders.serial.protocols import SERIAL_PROTOCOLS
from limphome.runtime.errors import InputError
from limphome.runtime.rig.spec import CanLink, Link, PushLink, Request, SerialLink

RATE_RANGE_HZ = (0.01, 20_000.0)
SPAN_RANGE_S = (0.001, 3600.0)
TIMEOUT_PERIODS = 3
MIN_TIMEOUT_NS = 40 * MILLISECOND
MAX_REQUEST_HZ = 100
MAX_STANDARD_ID = 0x7FF
RECORD_MB_PER_MINUTE = 60
DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "float16", "float32", "float64")
TIMING_KEYS = ("rate_hz", "timeout_s", "event")
ARRAY_KEYS = ("dtype", "record_mb_per_minute", "field", "fill")  # of a sensor on a push link


def default_timeout_ns(rate_hz: float) -> int:
    return max(to_ns(TIMEOUT_PERIODS / rate_hz), MIN_TIMEOUT_NS)


def timeout_ns(section: TomlTable) -> int:
    if "timeout_s" in section:
        return to_ns(section.number("timeout_s", *SPAN_RANGE_S))
    return default_timeout_ns(section.number("rate_hz", *RATE_RANGE_HZ))


def optional_timeout_ns(section: TomlTable) -> int | None:
    """Return the timeout of a table in which a rate serves only to give one."""
    if "timeout_s" in section:
        section.ignore("rate_hz", "timeout_s is given too, and a rate only sets the timeout.")
    return timeout_ns(section) if "timeout_s" in section or "rate_hz" in section else None


def frame_id_in(section: TomlTable) -> int:
    number = section.whole("id", 0, ID_MASK)
    return number | EXTENDED_FLAG * (number > MAX_STANDARD_ID)


def bytes_per_minute_in(section: TomlTable) -> float:
    return section.number("record_mb_per_minute", 0, math.inf, RECORD_MB_PER_MINUTE) * 2**20


def frame_of(section: TomlTable) -> tuple[int, ...]:
    frame = section.get("shape", list, [])
    if not all(type(size) is int and size > 0 for size in frame):
        section.fail("shape", f"expected a list of sizes, such as [3, 240, 320], found {frame!r}.")
    return tuple(frame)


class LinkParser:
    def __init__(self, read: Callable[[str], bytes], sensors: Mapping[str, TomlTable]) -> None:
        self._read = read
        self._sensors = sensors
        self.files: dict[str, bytes] = {}  # the DBCs, by the names that they are stored under
        self._timeouts_ns: dict[tuple[str, str], int] = {}  # by link and message name

    def link(self, name: str, section: TomlTable) -> Link:
        parse = {"serial": self._serial, "can": self._can, "push": self._push}
        return parse[section.choice("type", parse)](name, section)

    def own_timeout_ns(self, link: Link, signal: str) -> int | None:
        return self._timeouts_ns.get((link.name, signal.rpartition(".")[0]))

    def check_signal(self, section: TomlTable, key: str, link: Link, signal: str) -> None:
        section.one_of(key, signal, link.signals, f"signal on link {link.name} named")
        if isinstance(link, CanLink):
            found = link.signals[signal]
            _check_fields(section, key, signal, found)
            if found.message.j1939 and found.message.length > 8 and not link.data_bitrate:
                section.fail(
                    key,
                    f"{found.message.name} spans several frames, and J1939's transport is not "
                    "read.",
                )

    def _messages(
        self, name: str, section: TomlTable, known: set[str], *keys: str
    ) -> dict[str, TomlTable]:
        messages = section.sections("messages")
        for message, own in messages.items():
            section.one_of("messages", message, known, "message")
            own.allow(*TIMING_KEYS, *keys)
            if own.get("event", bool, False):
                self._timeouts_ns[name, message] = FOREVER
                for key in ("rate_hz", "timeout_s"):
                    own.ignore(key, "an event never times out.")
            elif timeout := optional_timeout_ns(own):
                self._timeouts_ns[name, message] = timeout
        return messages

    def _serial(self, name: str, section: TomlTable) -> Link:
        chosen = section.get("protocol", str, "lines")
        if chosen.casefold() in SERIAL_PROTOCOLS:
            kind = SERIAL_PROTOCOLS[chosen.casefold()]
        else:
            section.one_of(
                "protocol",
                chosen,
                [*SERIAL_PROTOCOLS, *plugins.plugin_names(plugins.PROTOCOLS)],
                "protocol",
            )
            kind = plugins.load_plugin(plugins.PROTOCOLS, chosen)
            if not (isinstance(kind, type) and issubclass(kind, SerialProtocol)):
                section.fail(
                    "protocol", f"the plug-in {chosen!r} is no subclass of StreamProtocol."
                )
        section.allow(
            "type", "port", "baud", "protocol", "messages", "startup", "startup_hex", *kind.KEYS
        )
        startup = section.get("startup", str, "").encode()
        startup += section.hexadecimal("startup_hex") if "startup_hex" in section else b""
        baud = int(section.number("baud", 50, 50e6, 115_200))
        try:
            protocol = kind(section)
            signals = {
                signal: message for message, names in protocol.messages.items() for signal in names
            }
        except InputError:
            raise
        except Exception as error:  # a plug-in is someone else's code
            section.fail("protocol", f"{chosen!r} cannot be set up: {error!r}.")
        self._messages(name, section, {signal.rpartition(".")[0] for signal in signals})
        return SerialLink(name, section.get("port", str), baud, protocol, signals, startup)

    def _push(self, name: str, section: TomlTable) -> Link:
        section.allow("type", "source", "options", "topic")
        arrays = []
        signals = dict[str, str]()
        for sensor, own in self._sensors.items():
            if str(own.values.get("link")).casefold() != name.casefold():
                continue
            if "signals" not in own and not frame_of(own):
                own.fail(
                    "shape", "a sensor on a push link needs a shape, or the names of its signals."
                )
            names = own.numbered_names("signals") if "signals" in own else (sensor,)
            shape = frame_of(own) or (len(names),)
            dtype = "float64" if "signals" in own else "float32"
            budget = bytes_per_minute_in(own)
            fill = own.number("fill", -1e30, 1e30) if "fill" in own else None
            dtype = own.choice("dtype", DTYPES, dtype)
            field = own.get("field", str, "data")
            if names != (sensor,):
                own.ignore("field", "each of the signals is the path of its own field.")
            arrays.append(Array(sensor, names, shape, dtype, budget, field, fill))
            for signal in names:
                if signals.setdefault(signal, sensor) != sensor:
                    own.fail(
                        "signals",
                        f"{signals[signal]} has a signal {signal!r} too. Give each a link of its "
                        "own.",
                    )
        source, topic = (section.get(key, str, "") or None for key in ("source", "topic"))
        if not source:
            section.ignore("options", "they are for a source, and the link names none.")
        return PushLink(
            name, tuple(arrays), signals, source, section.get("options", dict, {}), topic
        )

    def _can(self, name: str, section: TomlTable) -> Link:
        section.allow(
            *(
                "type",
                "interface",
                "channel",
                "dbc",
                "j1939",
                "bitrate",
                "data_bitrate",
                "listen_only",
            ),
            *("log_channel", "messages", "requests"),
        )
        signals = self._dbcs(name, section)
        checks = {}
        known = {signal.message.name for signal in signals.values()}
        keys = "source", "counter", "checksum", "checksum_signal", "valid"
        for message, own in self._messages(name, section, known, *keys).items():
            members = {
                key: signal for key, signal in signals.items() if signal.message.name == message
            }
            if "source" in own:
                if not all(member.message.j1939 for member in members.values()):
                    own.fail(
                        "source",
                        f"{message} is no J1939 message. Set j1939 = true for the link if it is.",
                    )
                source = own.whole("source", 0, 255)
                signals |= {
                    k: Signal(member.message.from_source(source), member.field, member.flaw)
                    for k, member in members.items()
                }
            found = _checks(own, {key.partition(".")[2]: member for key, member in members.items()})
            if found != Checks():
                checks[message] = found
        bitrate, data_bitrate = (
            int(section.number(key, 1000, 20e6)) if key in section else None
            for key in ("bitrate", "data_bitrate")
        )
        listen_only = section.get("listen_only", bool, True)
        requests = tuple(map(_request, section.listed("requests")))
        if requests and listen_only:
            section.fail(
                "requests",
                "a link that only listens can send none. Set listen_only = false to allow them.",
            )
        return CanLink(
            name,
            _interface(section),
            _channel(section, "channel"),
            signals,
            bitrate,
            data_bitrate,
            listen_only,
            _channel(section, "log_channel") if "log_channel" in section else None,
            checks,
            requests,
        )

    def _dbcs(self, name: str, section: TomlTable) -> dict[str, Signal]:
        several = isinstance(section.values.get("dbc"), list)
        j1939 = section.get("j1939", bool) if "j1939" in section else None
        signals = dict[str, Signal]()
        stored = list[str]()
        for dbc in section.names("dbc") if several else [section.get("dbc", str)]:
            try:
                content = self._read(dbc)
            except InputError as error:
                section.fail("dbc", str(error))
            found = parse_dbc(content, j1939)
            if not found:
                section.fail("dbc", f"no message with signals could be read from {dbc}.")
            for key, signal in found.items():
                add_signal(signals, key, signal)
            stored.append(f"{name}.{len(stored) + 1}.dbc" if stored else f"{name}.dbc")
            self.files[stored[-1]] = content
        section.values["dbc"] = stored if several else stored[0]
        return signals


def _check_fields(section: TomlTable, key: str, name: str, signal: Signal) -> None:
    if signal.flaw:
        section.fail(key, f"the DBC leaves {name} in doubt: {signal.flaw}.")
    for field in (signal.field, *(selector.field for selector in signal.message.selectors)):
        sizes = (32, 64) if field.floating else range(1, 65)
        if field.size not in sizes or field.start < 0 or field.bytes_needed > 64:
            section.fail(key, f"the DBC gives {name} a size or place that no number can have.")


def _checks(section: TomlTable, signals: Mapping[str, Signal]) -> Checks:
    def field(key: str, name: str) -> Field:
        signal = signals[section.one_of(key, name, signals, "signal in this message named")]
        _check_fields(section, key, name, signal)
        if signal.message.selectors:
            section.fail(key, f"{name} is multiplexed, so not every frame has it.")
        return dataclasses.replace(signal.field, unavailable_from=None)

    def raw(key: str, default: str | None = None) -> Field:
        found = field(key, section.get(key, str, default))
        return Field(found.start, found.size, found.big_endian)

    checksum = None
    if "checksum" in section or "checksum_signal" in section:
        kind = section.choice(
            "checksum", [*MAKERS_CHECKSUMS, *(name for name in CHECKSUMS if name != "none")]
        )
        place = raw("checksum_signal", "CHECKSUM")
        checksum = kind, place
        if kind in CHECKSUMS and (place.start % 8 or place.size != 8 * CHECKSUMS[kind].size):
            section.fail(
                "checksum", f"{kind} needs a signal of {CHECKSUMS[kind].size} whole bytes."
            )
    flags = []
    for name, listed in section.get("valid", dict, {}).items():
        values = listed if isinstance(listed, list) else [listed]
        if not values or not all(isinstance(value, int | float) for value in values):
            section.fail(
                f"valid.{name}",
                f"expected the number, or the numbers, that mean valid, found {listed!r}.",
            )
        flags.append((field("valid", name), tuple(map(float, values))))
    return Checks(raw("counter") if "counter" in section else None, checksum, tuple(flags))


def _request(section: TomlTable) -> Request:
    section.allow("id", "data", "rate_hz")
    frame_id = frame_id_in(section)
    data = section.hexadecimal("data")
    if len(data) > 8:
        section.fail("data", "a request may have up to 8 bytes.")
    period_ns = to_ns(1 / section.number("rate_hz", RATE_RANGE_HZ[0], MAX_REQUEST_HZ))
    return Request(frame_id, data, period_ns)


def _interface(section: TomlTable) -> str:
    """Check the interface's name.

    python-can is imported only if needed: it is slow to load, and takes 100 MB with asammdf.
    """
    name = section.get("interface", str, "socketcan").casefold()
    if name in ("socketcan", "slcan"):
        return name
    from can.interfaces import VALID_INTERFACES

    return section.choice("interface", sorted(VALID_INTERFACES))


def _channel(section: TomlTable, key: str) -> str:
    value = section.values.get(key)
    return str(value) if type(value) is int else section.get(key, str)
