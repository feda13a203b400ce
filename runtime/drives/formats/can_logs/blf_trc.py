"""Vector's BLF and PEAK's TRC logs, through python-can."""

import contextlib
import io
import itertools
import logging
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from limphome.runtime.blocks import FRAME_LENGTHS, frame_id_of
from limphome.runtime.common import python_can_version
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.formats.can_logs.frames import (
    PIECE_FRAMES,
    Frames,
    account_for,
    open_binary,
    whole_pieces,
)
from limphome.runtime.drives.formats.csv import TIME_RANGE_S
from limphome.runtime.drives.formats.reading import failing_as, warn_once
from limphome.runtime.errors import InputError

BLF_HEADER_BYTES = 144
# Comments and events.
TRC_NO_FRAME = re.compile(r";|$|\S+\s+\S+\s+(ST|EC|ER|EV|FFFFFFFF|(\d+\s+)?(Warng|Error))\s")


def _tables(numbered: Iterable[tuple[int, Any]], first_channel: int = 0) -> Iterator[Frames]:
    rows = (
        (
            line,
            round(frame.timestamp * 1e6) * 1000,
            str(frame.channel + first_channel),
            frame_id_of(frame),
            frame.data.hex(),
        )
        for line, frame in numbered
    )
    while piece := list(itertools.islice(rows, PIECE_FRAMES)):
        yield Frames.of(
            pl.DataFrame(piece, ["line", "t_ns", "channel", "id", "data"], orient="row")
        )


def read_blf(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    with failing_as(path, "BLF"):
        yield from _tables(enumerate(_blf_frames(path), 1), first_channel=1)


def _blf_frames(path: Path) -> Iterator[Any]:
    from can.io.blf import BLFParseError, BLFReader

    with open_binary(path) as file:
        size = file.seek(0, io.SEEK_END)
        if size < BLF_HEADER_BYTES:
            raise InputError(f"{path} is no BLF log, or has been cut short inside its header.")
        file.seek(0)
        reader = BLFReader(file)
        damaged = size < reader.file_size
        latest = None
        try:
            for frame in reader:
                if latest is not None:
                    yield latest
                latest = frame
        except (struct.error, zlib.error):
            # A container is cut inside its header, or cannot be unpacked.
            damaged = True
        except BLFParseError:
            # What follows is no object, so the damage may have begun inside the last frame.
            damaged = True
            latest = None
        if latest is not None:
            yield latest
    if damaged:
        warn_once(path, f"{path} has been cut short or damaged, so it is read only up to there.")
    elif reader.file_size <= BLF_HEADER_BYTES < size:
        # A logger fills in the header when it closes the file.
        warn_once(
            path,
            f"{path} was never closed, so it may have been cut short, and may lack its time of "
            "day.",
        )


def read_trc(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    """The library passes over some lines that it cannot read, and stops at others.

    So each line is accounted for.
    """
    logging.getLogger("can.io.trc").setLevel(logging.ERROR)
    header = ""
    for first_line, piece in whole_pieces(path, _is_whole_trc):
        header = header or "".join(re.findall(r"(?m)^;\$.*\n", piece)) or ";\n"
        frames = []
        unread = []
        for number, line in enumerate(map(str.strip, piece.split("\n")), first_line):
            if TRC_NO_FRAME.match(line):
                continue
            frame = _trc_frame(header, line)
            if frame is None:
                unread.append((number, line))
            else:
                frames.append((number, frame))
        account_for(
            path,
            pl.DataFrame(unread, ["line", "text"], orient="row"),
            len(frames),
            "of TRC 1.0, 1.1, 1.3, 2.0 or 2.1",
        )
        yield from _tables(frames)


def _trc_frame(header: str, line: str) -> Any:
    """Return None for a line that is not a whole frame."""
    from can import TRCReader

    if line.count(")") > 1:  # two frames' numbers: a cut line has run into the next
        return None
    with contextlib.suppress(ValueError, LookupError, OverflowError):
        for frame in TRCReader(io.StringIO(header + line)):
            whole = frame.is_remote_frame or len(frame.data) in _lengths_of(frame)
            if whole and TIME_RANGE_S[0] < frame.timestamp < TIME_RANGE_S[1]:
                frame.channel = _bus_number(frame.channel)
                return frame
    return None


def _lengths_of(frame: Any) -> list[int]:
    """Return how many bytes a whole frame of a TRC log may have."""
    by_code = FRAME_LENGTHS[min(frame.dlc, 15)]
    if not frame.is_fd:
        # On a classic bus, a length code over 8 still means 8 bytes.
        return [by_code, min(frame.dlc, 8)]
    return [by_code if python_can_version.is_before_4_7() else frame.dlc]


def _bus_number(channel: Any) -> int:
    """Return the number that the TRC log has.

    From 4.7 the library counts from 0, and has None for the log's 0.
    """
    if channel is None:
        return 0
    return int(channel if python_can_version.is_before_4_7() else channel + 1)


def _is_whole_trc(line: str, earlier: str) -> bool:
    """Judge a last line that lacks its newline.

    The library takes half a byte for a byte, and a length of 0 may have been `08`, or have had
    `RTR` after it.
    """
    if re.match(r";|.*\sRR\s", line):
        return True
    if re.search(r"\s(DT|FD|FB|FE|BI)\s.*\s[RT]x\s+(-\s+)?0\s*$", line):
        # Version 2, which has no `RTR`.
        return bool(re.search(r"\s[RT]x\s+(-\s+)?[0-9]\s", earlier))
    return not re.search(r"\s([0-9A-Fa-f]|0\s+R?T?)$", line)
