"""What `candump` writes: `(1436509052.249713) can0 0AA#1A6F` in a log, and `can0 0AA [2] 1A 6F` on the screen."""

from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, ID_MASK
from limphome.runtime.dbc import Message
from limphome.runtime.drives.can_logs.frames import account_for, flagged, lines_of, nanoseconds
from limphome.runtime.drives.text import pieces
from limphome.runtime.errors import InputError

_ID = r"(?<id>[0-9A-Fa-f]{3}|[0-9A-Fa-f]{8})"
FRAME = (
    rf"^[ \t]*\((?<whole>0*[0-3]?[0-9]{{1,9}})\.(?<fraction>[0-9]{{1,9}})\)[ \t]+(?<channel>[!-~]+)[ \t]+{_ID}#"
    r"(?:(?<remote>[Rr])[0-9]?|(?:#[0-9A-Fa-f])?(?<data>(?:[0-9A-Fa-f]{2}){0,64}))"
    r"(?:_[0-9A-Fa-f])?(?:[ \t]+[RT])?[ \t]*$"
)
SCREEN = (
    rf"^\s*(?:\((?<time>[0-9 :.-]+)\)\s+)?(?<channel>[!-~]+)\s+(?:[RT]X \S \S\s+)?{_ID}\s+[\[{{](?<length>[0-9]+)[\]}}]"
    r"\s*(?:(?<remote>remote request)|(?<data>(?: ?[0-9A-Fa-f]{2}\b)*))(?:\s+(?:'.*'|ERRORFRAME))?\s*$"
)
ERROR_MARK = " 20000"
EXAMPLE = "as `candump -l` writes it, such as '(1436509052.249713) can0 0AA#1A6F1A6F'"


def read_candump(path: Path, wanted: Collection[Message] | None) -> Iterator[pl.DataFrame]:
    text = pl.col("text")
    for first_line, piece in pieces(path):
        lines = lines_of(piece, first_line).with_columns(frame=text.str.contains(FRAME))
        if not lines["frame"].any():
            lines = _from_screen(lines, path).with_columns(frame=text.str.contains(FRAME))
        unread, lines = lines.filter(~pl.col("frame")).filter(~text.str.contains(r"^\s*(#|$)")), lines.filter("frame")
        account_for(path, unread, len(lines), EXAMPLE)
        if wanted is not None:
            ends = pl.int_range(pl.len()).is_in([0, len(lines) - 1])
            marks = [ERROR_MARK, *map(_mark, wanted)]
            lines = lines.filter(ends | text.str.contains_any(marks, ascii_case_insensitive=True))
        number = pl.col("id").str.to_integer(base=16)
        extended = (pl.col("id").str.len_bytes() == 8) & ((number & ERROR_FLAG) == 0)
        yield (
            lines.select("line", text.str.extract_groups(FRAME))
            .unnest("text")
            .select(
                "line",
                t_ns=nanoseconds(pl.col("whole"), pl.col("fraction")),
                channel="channel",
                id=flagged(number, extended, pl.col("remote").is_not_null()),
                data=pl.col("data").fill_null(""),
            )
        )


def _mark(message: Message) -> str:
    """Return some text that every line with this message has."""
    digits = f"{message.frame_id & ID_MASK:0{8 if message.frame_id & EXTENDED_FLAG else 3}X}"
    return digits[2 : 6 if message.mask & 0xFF00 else 4] if message.j1939 else f"{digits}#"


def _from_screen(lines: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Write the whole lines of the screen format anew, in that of a log."""
    parts = lines.with_columns(parts=pl.col("text").str.extract_groups(SCREEN)).unnest("parts")
    if len(untimed := parts.filter(pl.col("id").is_not_null() & pl.col("time").is_null())):
        raise InputError(
            f"{path}, line {untimed['line'][0]}: its frames have no times, so it cannot be a drive. "
            "Capture with `candump -l` or `candump -ta`."
        )
    date_us = pl.col("time").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False, time_unit="us").dt.epoch("us")
    dated = pl.format("{}.{}", date_us // 10**6, (date_us % 10**6).cast(pl.String).str.pad_start(6, "0"))
    data, remote = pl.col("data").str.replace_all(" ", ""), pl.col("remote").is_not_null()
    whole = remote | (data.str.len_bytes() == 2 * pl.col("length").str.to_integer(strict=False))
    anew = pl.format(
        "({}) {} {}#{}", pl.coalesce(dated, "time"), "channel", "id", pl.when(remote).then(pl.lit("R")).otherwise(data)
    )
    return parts.select("line", text=pl.when(whole).then(anew).otherwise("text"))
