"""What a DBC, a log, a bag or a rig's links have to offer, for someone who is writing a rig."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, ID_MASK
from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.types import SECOND, PathLike
from limphome.runtime.decoders.can.dbc import Message, Signal, group_mask, parse_dbc
from limphome.runtime.errors import InputError
from limphome.runtime.rig.parse import MAX_DBC_MB, load_rig


@dataclass(frozen=True)
class Offer:
    """A message, a topic or a table."""

    name: str
    signals: list[str]
    detail: str = ""
    count: int | None = None
    rate_hz: float | None = None


def offers(path: PathLike, *, dbcs: Sequence[PathLike] = ()) -> list[Offer]:
    """List what a file holds. `dbcs` give names to the frames of a CAN log."""
    from limphome.runtime.drives.drive_toml import suffix_of
    from limphome.runtime.drives.formats import table
    from limphome.runtime.drives.formats.can_logs import readers
    from limphome.runtime.drives.formats.reading import forget_warnings
    from limphome.runtime.drives.formats.ros import bags

    forget_warnings()
    path = Path(path)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if bags.is_bag(path):
        return _of_bag(path)
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Name a file in it, or give a rig and then the drive."
        )
    if suffix_of(path) == ".dbc":
        return [
            Offer(message.name, names, _number(message.frame_id))
            for message, names in _messages(_signals([path])).items()
        ]
    if suffix_of(path) == ".toml":
        found: dict[tuple[str, str], list[str]] = {}
        for link in load_rig(path).links.values():
            for signal in link.signals:
                found.setdefault((link.name, signal.rpartition(".")[0] or link.name), []).append(
                    signal
                )
        return [Offer(message, names, f"link {link}") for (link, message), names in found.items()]
    if readers.reader_for(path):
        return _of_can_log(path, _messages(_signals(dbcs)))
    if suffix_of(path) in table.SUFFIXES:
        return [
            Offer(
                path.name, [name.strip() for name in table.open_sheet(path, table.TIME_NAMES).names]
            )
        ]
    raise InputError(f"{path} is not named as a DBC, a rig, a CAN log, a table or a ROS bag is.")


def _signals(dbcs: Sequence[PathLike]) -> dict[str, Signal]:
    return {
        name: signal
        for dbc in dbcs
        for name, signal in parse_dbc(read_bounded(Path(dbc), MAX_DBC_MB)).items()
    }


def _messages(signals: dict[str, Signal]) -> dict[Message, list[str]]:
    """Each with the signals of all its multiplexer values."""
    found: dict[Message, list[str]] = {}
    for name, signal in signals.items():
        message = signal.message
        found.setdefault(
            Message(message.name, message.frame_id, message.length, mask=message.mask), []
        ).append(name)
    return found


def _number(frame_id: int) -> str:
    if frame_id & ERROR_FLAG:
        return "error frames"
    if not frame_id & EXTENDED_FLAG:
        return f"0x{frame_id & ID_MASK:03X}"
    group = (frame_id & group_mask(frame_id) & ID_MASK) >> 8
    return f"0x{frame_id & ID_MASK:08X} (as J1939: PGN {group} from {frame_id & 0xFF})"


def _rate_hz(count: int, span_ns: int) -> float | None:
    return (count - 1) * SECOND / span_ns if span_ns > 0 else None


def _of_can_log(path: Path, messages: dict[Message, list[str]]) -> list[Offer]:
    import numpy as np
    import polars as pl

    from limphome.runtime.drives.formats.can_logs import readers

    reader = readers.reader_for(path)
    t_ns = pl.col("t_ns")
    keys = ("channel", "id")
    assert reader is not None
    sums = {"count": pl.len(), "first": t_ns.min(), "last": t_ns.max(), "bytes": pl.max("bytes")}
    tables = (
        pl.DataFrame({"id": frames.ids, "t_ns": frames.t_ns, "bytes": frames.lengths}).with_columns(
            channel=pl.Series(frames.names, dtype=pl.String).gather(frames.channels)
        )
        for frames in reader(path, None)
    )
    parts = [table.group_by(keys).agg(**sums) for table in tables]
    if not parts:
        return []
    totals = pl.sum("count"), pl.max("last") - pl.min("first"), pl.max("bytes")
    found = []
    for channel, number, count, span_ns, length in (
        pl.concat(parts).group_by(keys).agg(totals).sort(keys).rows()
    ):
        message = next((message for message in messages if message.matches(np.array(number))), None)
        name, signals = (message.name, messages[message]) if message else ("", [])
        detail = f"bus {channel}, {_number(number)}, {length} bytes"
        found.append(Offer(name, signals, detail, count, _rate_hz(count, span_ns)))
    return found


def _of_bag(path: Path) -> list[Offer]:
    from limphome.runtime.drives.formats.ros.bags import fields_of, open_bag

    found = []
    with open_bag(path) as bag:
        for topic, about in bag.topics.items():
            first = (
                next(bag.messages(about.connections), None)
                if about.msgtype in bag.typestore.types
                else None
            )
            fields = fields_of(bag.deserialize(first[2], about.msgtype)) if first else {}
            names = [
                f"{name}[{len(field)}]" if hasattr(field, "shape") else name
                for name, field in fields.items()
            ]
            found.append(
                Offer(
                    topic,
                    names,
                    about.msgtype,
                    about.msgcount,
                    _rate_hz(about.msgcount, bag.duration),
                )
            )
    return found
