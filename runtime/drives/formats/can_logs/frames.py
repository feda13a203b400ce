"""What every reader of CAN logs yields, and what they share."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, REMOTE_FLAG, Packets
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.formats.gzipped import Gzipped
from limphome.runtime.drives.formats.reading import pieces, warn_once
from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

PIECE_FRAMES = 100_000
MAX_STANDARD_ID = 0x7FF


@dataclass(frozen=True)
class Frames:
    lines: Ints  # where each is in its file
    t_ns: Ints
    channels: Ints  # places in `names`
    ids: Ints  # with SocketCAN's flags
    lengths: Ints
    payloads: NDArray[np.uint8]  # [frames, the longest]
    names: Sequence[str]

    @classmethod
    def of(cls, table: pl.DataFrame) -> "Frames":
        """From the columns `line`, `t_ns`, `channel`, `id` and `data`, which is hexadecimal."""
        lengths = (table["data"].str.len_bytes() // 2).to_numpy()
        names = table["channel"].unique().sort()
        width = int(lengths.max(initial=0))
        data = bytes.fromhex(table["data"].str.pad_end(2 * width, "0").str.join().item())
        columns = table["line"], table["t_ns"], names.search_sorted(table["channel"]), table["id"]
        lines, t_ns, channels, ids = (column.cast(pl.Int64).to_numpy() for column in columns)
        payloads = np.frombuffer(data, np.uint8).reshape(len(table), width)
        return cls(lines, t_ns, channels, ids, lengths.astype(np.int64), payloads, names.to_list())

    @classmethod
    def join(cls, parts: Sequence["Frames"]) -> "Frames":
        names = sorted({name for part in parts for name in part.names})
        width = max(part.payloads.shape[1] for part in parts)
        return cls(
            np.concatenate([part.lines for part in parts]),
            np.concatenate([part.t_ns for part in parts]),
            np.concatenate(
                [
                    np.array(list(map(names.index, part.names)), np.int64)[part.channels]
                    for part in parts
                ]
            ),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate(
                [
                    np.pad(part.payloads, ((0, 0), (0, width - part.payloads.shape[1])))
                    for part in parts
                ]
            ),
            names,
        )

    def __len__(self) -> int:
        return len(self.t_ns)

    def __getitem__(self, which: Ints) -> "Frames":
        columns = self.lines, self.t_ns, self.channels, self.ids, self.lengths
        lines, t_ns, channels, ids, lengths = (column.take(which) for column in columns)
        return Frames(
            lines, t_ns, channels, ids, lengths, self.payloads.take(which, axis=0), self.names
        )

    def packets(self) -> Packets:
        width = self.payloads.shape[1]
        data = self.payloads
        if (self.lengths < width).any():
            data = data[np.arange(width) < self.lengths[:, None]]
        return Packets(self.t_ns, self.ids, self.lengths, data.tobytes())


# Given some messages, it may leave out the frames of others, but for each piece's first and last.
Reader = Callable[[Path, Collection[Message] | None], Iterator[Frames]]


def among(ids: Ints, messages: Collection[Message]) -> Bools:
    found = np.zeros(len(ids), bool)
    for message in messages:
        found |= message.matches(ids)
    return found


def needed(ids: Ints, wanted: Collection[Message] | None) -> Ints:
    """Return the places of the frames that a reader has to yield."""
    if wanted is None or not len(ids):
        return np.arange(len(ids))
    kept = among(ids, wanted) | (ids & ERROR_FLAG > 0)
    kept[[0, -1]] = True
    return np.flatnonzero(kept)


def flagged(
    number: pl.Expr, extended: pl.Expr, remote: pl.Expr | bool, error: pl.Expr | bool = False
) -> pl.Expr:
    extended = extended | (number > MAX_STANDARD_ID)  # some programs leave the flag off
    for condition, flag in ((extended, EXTENDED_FLAG), (remote, REMOTE_FLAG), (error, ERROR_FLAG)):
        number = number | pl.when(condition).then(flag).otherwise(0).cast(pl.Int64)
    return number


def nanoseconds(whole: pl.Expr, fraction: pl.Expr) -> pl.Expr:
    return whole.cast(pl.Int64) * 10**9 + fraction.str.pad_end(9, "0").cast(pl.Int64)


@contextlib.contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """Open a log to seek in.

    One that is gzipped is unpacked into a temporary file, up to any damage.
    """
    with path.open("rb") as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            gzipped = Gzipped(file)
            shutil.copyfileobj(gzipped, unpacked)
            if gzipped.damage:
                warn_once(path, f"{path} {gzipped.damage}, so it is unpacked only up to there.")
            unpacked.seek(0)
            yield unpacked


def whole_pieces(path: Path, is_whole: Callable[[str, str], bool]) -> Iterator[tuple[int, str]]:
    """Yield a log's pieces, without a cut last line that could pass for another frame.

    `is_whole` judges such a line, and is also given some of the text before it.
    """
    previous = ""
    for first_line, text in pieces(path):
        end = text.rfind("\n") + 1
        last = text[end:].rstrip("\0")
        if last.strip() and not is_whole(last, previous + text[:end]):
            number = first_line + text.count("\n")
            if number == 1:
                raise InputError(
                    f"{path} is no CAN log, or has been cut short inside its first line."
                )
            warn_of_cut_line(path, number)
            last = ""
        previous = text[:end] + last
        if previous:
            yield first_line, previous


def warn_of_cut_line(path: Path, number: int) -> None:
    warn_once(
        path, f"{path} may have been cut short inside line {number}, its last, which is left out."
    )


def lines_of(text: str, first_line: int) -> pl.DataFrame:
    """Return the columns `line` and `text`."""
    lines = pl.read_csv(
        b"text\n" + text.encode(),
        separator="\x1f",
        quote_char=None,
        infer_schema=False,
        truncate_ragged_lines=True,
    )
    return (
        lines.with_row_index("line", first_line)
        .with_columns(pl.col("line").cast(pl.Int64))
        .drop_nulls()
    )


def account_for(path: Path, unread: pl.DataFrame, frames: int, example: str) -> None:
    """Say that some lines could not be read, or refuse a piece that is mostly such lines."""
    if len(unread) > frames + 1 or (len(unread) and not frames and unread["line"][0] < 100):
        hint = " If it is the last, the file has been cut short." if len(unread) == 1 else ""
        raise InputError(
            f"{path}, line {unread['line'][0]}: {unread['text'][0][:80]!r} is not a frame "
            f"{example}.{hint}"
        )
    if len(unread):
        log.warning(
            "%s: %d lines that are not frames are left out, the first on line %d.",
            path,
            len(unread),
            unread["line"][0],
        )
