"""Vector's BLF and PEAK's TRC logs through python-can, and MF4 through asammdf."""

import contextlib
import gc
import io
import itertools
import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from limphome.runtime.blocks import EXTENDED_FLAG, ID_MASK, frame_id_of
from limphome.runtime.dbc import Message
from limphome.runtime.drives.can_logs.frames import PIECE_FRAMES, SCHEMA, account_for
from limphome.runtime.drives.text import failing_as, needing_extra, pieces
from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

TRC_NO_FRAME = re.compile(r";|$|\S+\s+\S+\s+(ST|EC|ER|EV|FFFFFFFF|(\d+\s+)?(Warng|Error))\s")  # comments and events


def _tables(numbered: Iterable[tuple[int, Any]], first_channel: int = 0) -> Iterator[pl.DataFrame]:
    rows = (
        (
            line,
            round(each.timestamp * 1e6) * 1000,
            str(each.channel + first_channel),
            frame_id_of(each),
            each.data.hex(),
        )
        for line, each in numbered
    )
    while piece := list(itertools.islice(rows, PIECE_FRAMES)):
        yield pl.DataFrame(piece, SCHEMA, orient="row")


def read_blf(path: Path, wanted: Collection[Message] | None) -> Iterator[pl.DataFrame]:
    from can import BLFReader

    with failing_as(path, "BLF"), BLFReader(path) as reader:
        if path.stat().st_size < reader.file_size:
            log.warning("%s has been cut short, so its last frames are missing.", path)
        yield from _tables(enumerate(reader, 1), first_channel=1)


def read_trc(path: Path, wanted: Collection[Message] | None) -> Iterator[pl.DataFrame]:
    """The library passes over some lines that it cannot read, and stops at others. So each line is accounted for."""
    from can import TRCReader
    from can.util import dlc2len

    header = ""
    for first_line, piece in pieces(path):
        header = header or "".join(re.findall(r"(?m)^;\$.*\n", piece)) or ";\n"
        lines = enumerate(map(str.strip, piece.split("\n")), first_line)
        frames, unread = [], []
        for number, line in lines:
            if not TRC_NO_FRAME.match(line):
                found = None
                with contextlib.suppress(ValueError, LookupError):
                    found = next(iter(TRCReader(io.StringIO(header + line))), None)
                if found and (found.is_remote_frame or len(found.data) in (dlc2len(found.dlc), min(found.dlc, 8))):
                    frames.append((number, found))
                else:
                    unread.append((number, line))
        account_for(
            path, pl.DataFrame(unread, ["line", "text"], orient="row"), len(frames), "of TRC 1.0, 1.1, 1.3, 2.0 or 2.1"
        )
        yield from _tables(frames)


def read_mf4(path: Path, wanted: Collection[Message] | None) -> Iterator[pl.DataFrame]:
    with failing_as(path, "MF4"), _open_mdf(path) as mdf:
        groups = [group for group, _ in mdf.whereis("CAN_DataFrame") if mdf.groups[group].channel_group.cycles_nr]
        if not groups:
            raise InputError(f"{path} holds no CAN frames. Export its decoded signals as a table.")
        yield from _merged([_mf4_group(mdf, group) for group in groups])


def _open_mdf(path: Path) -> Any:
    """Of a damaged file, asammdf prints one traceback at once, and another when its reader is collected."""
    with needing_extra(path, "mf4"):
        import asammdf

    logging.getLogger("asammdf").setLevel(logging.CRITICAL)
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return asammdf.MDF(path, use_display_names=False)
        except Exception as error:
            problem = str(error) or type(error).__name__
        gc.collect()
        raise ValueError(problem)
    finally:
        sys.unraisablehook = hook


def _mf4_group(mdf: Any, group: int) -> Iterator[pl.DataFrame]:
    start_ns = round(mdf.header.start_time.timestamp() * 1e6) * 1000
    for first in range(0, mdf.groups[group].channel_group.cycles_nr, PIECE_FRAMES):
        signal = mdf.get("CAN_DataFrame", group, record_offset=first, record_count=PIECE_FRAMES)
        columns = {name.rpartition(".")[2]: signal.samples[name] for name in signal.samples.dtype.names}
        numbers, payloads = columns["ID"].astype(np.int64), np.ascontiguousarray(columns["DataBytes"])
        extended = (numbers > 0x7FF) | (columns.get("IDE", 0) > 0)
        width = payloads.nbytes // len(numbers)
        if (columns["DataLength"] > width).any():
            raise ValueError("a frame is longer than the bytes that are stored of it")
        digits = np.frombuffer(payloads.tobytes().hex().encode(), f"S{2 * width}")
        yield pl.select(
            line=pl.Series(first + 1 + np.arange(len(numbers))),
            t_ns=pl.Series(start_ns + np.rint(signal.timestamps * 1e6).astype(np.int64) * 1000),
            channel=pl.Series(columns["BusChannel"]).cast(pl.String),
            id=pl.Series(numbers & ID_MASK | extended * EXTENDED_FLAG),
            data=pl.lit(pl.Series(digits)).cast(pl.String).str.head(pl.Series(2 * columns["DataLength"].astype(int))),
        )


def _merged(streams: list[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Join groups, such as one for each bus, by time."""
    waiting = {stream: next(stream) for stream in streams}
    while waiting:
        first = min(waiting, key=lambda stream: waiting[stream]["t_ns"][-1])
        early = pl.col("t_ns") <= waiting[first]["t_ns"][-1]
        parts = [waiting.pop(first), *(each.filter(early) for each in waiting.values())]
        yield pl.concat(parts).sort("t_ns", maintain_order=True) if len(parts) > 1 else parts[0]
        rest = {stream: each.filter(~early) for stream, each in waiting.items()} | {first: parts[0].clear()}
        topped = {stream: each if len(each) else next(stream, each) for stream, each in rest.items()}
        waiting = {stream: each for stream, each in topped.items() if len(each)}
