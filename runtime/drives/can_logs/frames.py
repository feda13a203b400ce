"""What every reader of CAN logs yields, and the part that those of text formats share."""

import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, REMOTE_FLAG
from limphome.runtime.dbc import Message
from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

# `line` is where a frame is in its file, `id` has SocketCAN's flags, and `data` is hexadecimal.
SCHEMA = {"line": pl.Int64, "t_ns": pl.Int64, "channel": pl.String, "id": pl.Int64, "data": pl.String}
PIECE_FRAMES = 100_000

# Given some messages, it may leave out the frames of others, but for each piece's first and last.
Reader = Callable[[Path, Collection[Message] | None], Iterator[pl.DataFrame]]


def flagged(number: pl.Expr, extended: pl.Expr, remote: pl.Expr | bool, error: pl.Expr | bool = False) -> pl.Expr:
    for condition, flag in ((extended, EXTENDED_FLAG), (remote, REMOTE_FLAG), (error, ERROR_FLAG)):
        number = number | pl.when(condition).then(flag).otherwise(0).cast(pl.Int64)
    return number


def nanoseconds(whole: pl.Expr, fraction: pl.Expr) -> pl.Expr:
    return whole.cast(pl.Int64) * 10**9 + fraction.str.pad_end(9, "0").cast(pl.Int64)


def lines_of(text: str, first_line: int) -> pl.DataFrame:
    """Return the columns `line` and `text`."""
    lines = pl.read_csv(
        b"text\n" + text.encode(), separator="\x1f", quote_char=None, infer_schema=False, truncate_ragged_lines=True
    )
    return lines.with_row_index("line", first_line).with_columns(pl.col("line").cast(pl.Int64)).drop_nulls()


def account_for(path: Path, unread: pl.DataFrame, frames: int, example: str) -> None:
    """Say that some lines could not be read, or refuse a piece that is mostly such lines."""
    if len(unread) > frames + 1 or (len(unread) and not frames and unread["line"][0] < 100):
        raise InputError(f"{path}, line {unread['line'][0]}: {unread['text'][0][:80]!r} is not a frame {example}.")
    if len(unread):
        log.warning(
            "%s: %d lines that are not frames are left out, the first on line %d.", path, len(unread), unread["line"][0]
        )
