"""Vector's ASC logs. python-can's reader drops a first frame and cuts long ones, so this one is our own."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import FRAME_LENGTHS
from limphome.runtime.dbc import Message
from limphome.runtime.drives.can_logs.frames import account_for, flagged, lines_of, nanoseconds
from limphome.runtime.drives.text import pieces
from limphome.runtime.errors import InputError

LENGTHS = {f"{code:{form}}": length for code, length in enumerate(FRAME_LENGTHS) for form in "xd"}  # both occur

_TIMED = r"^\s*(?<whole>[0-9]{1,9})\.(?<fraction>[0-9]{1,9})\s+(?<rest>.*)$"
_ID, _BYTES = r"(?<id>[0-9a-f]{1,9})(?<extended>x)?", r"(?<bytes>(?:\s+[0-9a-f]{1,3}\b){0,64})"
_CLASSIC = rf"(?i)^(?<channel>[0-9]+)\s+{_ID}\s+[rt]x\s+(?:(?<remote>r)\b|d\s+(?<code>[0-9a-f]{{1,2}})\b{_BYTES})"
_FD = (
    rf"(?i)^canfd\s+(?<channel>[0-9]+)\s+[rt]x\s+{_ID}\s+(?:[a-z_]\w*\s+)?[01]\s+[01]\s+"
    rf"(?<code>[0-9a-f]{{1,2}})\s+(?<length>[0-9]{{1,2}})\b{_BYTES}"
)
_ERROR = r"(?i)^(?:canfd\s+)?(?<channel>[0-9]+)\s+(?:[rt]x\s+)?errorframe"
_LIKE_A_FRAME = r"(?i)^(?:[0-9]+\s+\w+\s+[rt]x|canfd\s+[0-9]+\s+[rt]x)(?:\s|$)"  # the rest are events and statistics


def read_asc(path: Path, wanted: Collection[Message] | None) -> Iterator[pl.DataFrame]:
    base, relative, latest_ns = 16, False, 0
    for first_line, piece in pieces(path):
        if first_line == 1:
            if not (header := re.search(r"(?im)^\s*base\s+(hex|dec)(\s+timestamps\s+relative)?", piece[:4096])):
                raise InputError(f"{path} is no ASC log: it has no line 'base hex' or 'base dec' at its top.")
            base, relative = 16 if header[1].lower() == "hex" else 10, bool(header[2])
        lines = lines_of(piece, first_line).with_columns(parts=pl.col("text").str.extract_groups(_TIMED))
        lines = lines.unnest("parts").drop_nulls().with_columns(t_ns=nanoseconds(pl.col("whole"), pl.col("fraction")))
        if relative and len(lines):
            lines = lines.with_columns(pl.col("t_ns").cum_sum() + latest_ns)
            latest_ns = lines["t_ns"][-1]
        frames = _frames(lines, base)
        unread = lines.filter(pl.col("rest").str.contains(_LIKE_A_FRAME)).join(frames, "line", "anti")
        account_for(path, unread.sort("line"), len(frames), "as ASC has it, with a number for its ID")
        yield frames


def _frames(lines: pl.DataFrame, base: int) -> pl.DataFrame:
    kinds = [
        lines.select("line", "t_ns", pl.col("rest").str.extract_groups(each)).unnest("rest").drop_nulls("channel")
        for each in (_CLASSIC, _FD, _ERROR)
    ]
    cells = pl.col("bytes").fill_null("").str.extract_all(r"\S+")
    if base == 10:
        cells = cells.list.eval(pl.element().replace_strict({str(n): f"{n:02x}" for n in range(256)}, default="?"))
    code = pl.col("code").str.to_lowercase().replace_strict(LENGTHS, default=None, return_dtype=pl.Int64)
    # On a classic bus, a length code over 8 still means 8 bytes. Some converters write FD frames as classic lines.
    classic = pl.when(cells.list.len() == 8).then(code.clip(0, 8)).otherwise(code)
    length = pl.coalesce(pl.col("length").str.to_integer(), pl.when(pl.col("code").is_null()).then(0), classic)
    data, error = cells.list.head(length.fill_null(0)).list.join(""), pl.col("id").is_null()
    remote = pl.col("remote").is_not_null() | ((length == 0) & (code > 0))
    number = pl.col("id").fill_null("0").str.to_integer(base=base, strict=False)
    return (
        pl.concat(kinds, how="diagonal")
        .filter(data.str.len_bytes() == 2 * length, number < 2**29)
        .select(
            "line",
            "t_ns",
            "channel",
            id=flagged(number, pl.col("extended").is_not_null(), remote, error),
            data=data,
        )
        .sort("line")
    )
