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
from limphome.runtime.drives.can_logs.frames import PIECE_FRAMES, Frames, account_for, needed
from limphome.runtime.drives.text import failing_as, needing_extra, pieces
from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

MF4_PIECE_BYTES = 4 * 2**20
TRC_NO_FRAME = re.compile(r";|$|\S+\s+\S+\s+(ST|EC|ER|EV|FFFFFFFF|(\d+\s+)?(Warng|Error))\s")  # comments and events


def _tables(numbered: Iterable[tuple[int, Any]], first_channel: int = 0) -> Iterator[Frames]:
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
        yield Frames.of(pl.DataFrame(piece, ["line", "t_ns", "channel", "id", "data"], orient="row"))


def read_blf(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    from can import BLFReader

    with failing_as(path, "BLF"), BLFReader(path) as reader:
        if path.stat().st_size < reader.file_size:
            log.warning("%s has been cut short, so its last frames are missing.", path)
        yield from _tables(enumerate(reader, 1), first_channel=1)


def read_trc(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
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


def read_mf4(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    with failing_as(path, "MF4"), _open_mdf(path) as mdf:
        groups = [group for group, _ in mdf.whereis("CAN_DataFrame") if mdf.groups[group].channel_group.cycles_nr]
        if not groups:
            raise InputError(f"{path} holds no CAN frames. Export its decoded signals as a table.")
        mdf.configure(read_fragment_size=MF4_PIECE_BYTES)
        yield from _merged([_mf4_group(mdf, group, wanted) for group in groups])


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


def _mf4_group(mdf: Any, group: int, wanted: Collection[Message] | None) -> Iterator[Frames]:
    start_ns = round(mdf.header.start_time.timestamp() * 1e6) * 1000
    first = 0
    for signal in filter(len, mdf.iter_get("CAN_DataFrame", group, raw=True)):
        columns = {name.rpartition(".")[2]: signal.samples[name] for name in signal.samples.dtype.names}
        numbers = columns["ID"].astype(np.int64)
        ids = numbers & ID_MASK | ((numbers > 0x7FF) | (columns.get("IDE", 0) > 0)) * EXTENDED_FLAG
        kept = needed(ids, wanted)
        lengths, payloads = columns["DataLength"][kept].astype(np.int64), columns["DataBytes"][kept]
        payloads = payloads.view(np.uint8).reshape(len(kept), -1)
        if lengths.max() > payloads.shape[1]:
            raise ValueError("a frame is longer than the bytes that are stored of it")
        t_ns = start_ns + np.rint(signal.timestamps[kept] * 1e6).astype(np.int64) * 1000
        buses = columns["BusChannel"][kept]
        names = np.unique(buses[np.flatnonzero(np.diff(buses, prepend=-1))])
        channels, payloads = names.searchsorted(buses), payloads[:, : lengths.max()]
        yield Frames(first + 1 + kept, t_ns, channels, ids[kept], lengths, payloads, list(map(str, names.tolist())))
        first += len(ids)


def _merged(streams: list[Iterator[Frames]]) -> Iterator[Frames]:
    """Join groups, such as one for each bus, by time."""
    waiting = {stream: next(stream) for stream in streams}
    while len(waiting) > 1:
        first = min(waiting, key=lambda stream: waiting[stream].t_ns[-1])
        parts = [waiting.pop(first)]
        for stream, each in list(waiting.items()):
            early = each.t_ns <= parts[0].t_ns[-1]
            parts.append(each[np.flatnonzero(early)])
            waiting[stream] = each[np.flatnonzero(~early)]
        joined = Frames.join(parts)
        yield joined[joined.t_ns.argsort(kind="stable")]
        topped = {stream: waiting.get(stream) or next(stream, None) for stream in (*waiting, first)}
        waiting = {stream: each for stream, each in topped.items() if each}
    for stream, each in waiting.items():
        yield each
        yield from stream
