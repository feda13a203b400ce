"""Vector's ASC logs.

python-can's reader drops a first frame and cuts long ones, so this one is our own.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import FRAME_LENGTHS
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.formats.can_logs.frames import (
    Frames,
    account_for,
    flagged,
    lines_of,
    nanoseconds,
    whole_pieces,
)
from limphome.runtime.errors import InputError

# Logs write the length code in hex or in decimal.
LENGTHS = {f"{code:{form}}": length for code, length in enumerate(FRAME_LENGTHS) for form in "xd"}

_HEADER = re.compile(r"(?im)^\s*base\s+(hex|dec)(\s+timestamps\s+relative)?")
_TIMED = (
    r"^[\s\x00]*(?<minus>-)?(?<whole>[0-3]?[0-9]{1,9})(?:[.,](?<fraction>[0-9]{1,9}))?"
    r"\s+(?:CAN\s+)?(?<rest>.*)$"
)
_ID = r"(?<id>[0-9a-f]{1,9})(?<extended>x)?"
_BYTES = r"(?<bytes>(?:\s+[0-9a-f]{1,3}\b){0,64})"
_CLASSIC = (
    rf"(?i)^(?<channel>[0-9]+)\s+{_ID}\s+[rt]x\s+"
    rf"(?:(?<remote>r)\b|d\s+(?<code>[0-9a-f]{{1,2}})\b{_BYTES})"
)
# No length code and no bytes, then a duration, a count of bits, and flags with 0x10 among them.
_EMPTY_REMOTE = r"0\s+0\s+[0-9]+\s+[0-9]+\s+[0-9a-f]*(?<remote>[13579bdf])[0-9a-f]\b"
_FD = (
    rf"(?i)^canfd\s+(?<channel>[0-9]+)\s+[rt]x\s+{_ID}\s+(?:[a-z_]\w*\s+)?[01]\s+[01]\s+"
    rf"(?:{_EMPTY_REMOTE}|(?<code>[0-9a-f]{{1,2}})\s+(?<length>[0-9]{{1,2}})\b{_BYTES})"
)
_ERROR = r"(?i)^(?:canfd\s+)?(?<channel>[0-9]+)\s+(?:[rt]x\s+)?errorframe"
_DIRECTION = r"(?i)\s[rt]x(?:\s|$)"  # every frame has one
_NO_CAN = r"^(?:[0-9]+\s+J1939TP|L[i0-9]|Fr\b|ETH\b)"  # a summary of frames, or another kind of bus
_BEFORE_DIRECTION = re.compile(r"(?i)\s*[-0-9.,]+(\s+(can(fd?)?|[0-9a-f]+x?|[rt]))*\s*")
_BEFORE_FLAGS = re.compile(
    r"(?i)\s*\S+\s+canfd\s+\S+\s+[rt]x\s+\S+\s+([a-z_]\w*\s+)?[01]\s+[01]\s+0\s+0(\s+\S+){0,3}\s*"
)
_EIGHT_OF_MORE_BYTES = re.compile(r"(?i)\sd\s+(9|[a-f]|1[0-5])(\s+[0-9a-f]+){8}\s*$")


def read_asc(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    base = 16
    relative = False
    latest_ns = 0

    def is_whole(line: str, earlier: str) -> bool:
        header = _HEADER.search(earlier[:4096])
        return _is_whole(line, decimal=base == 10 or bool(header and header[1].lower() == "dec"))

    for first_line, piece in whole_pieces(path, is_whole):
        if first_line == 1:
            header = _HEADER.search(piece[:4096])
            if not header:
                raise InputError(
                    f"{path} is no ASC log: it has no line 'base hex' or 'base dec' at its top."
                )
            base = 16 if header[1].lower() == "hex" else 10
            relative = bool(header[2])
        lines = lines_of(piece, first_line).with_columns(
            parts=pl.col("text").str.extract_groups(_TIMED)
        )
        t_ns = nanoseconds(pl.col("whole"), pl.col("fraction").fill_null("0"))
        lines = lines.unnest("parts").with_columns(
            t_ns=pl.when(pl.col("minus").is_null()).then(t_ns).otherwise(-t_ns)
        )
        if relative:
            lines = lines.with_columns(pl.col("t_ns").cum_sum() + latest_ns)
            latest_ns = (
                latest_ns if lines["t_ns"].is_null().all() else lines["t_ns"].drop_nulls()[-1]
            )
        lines = lines.with_columns(directions=pl.col("text").str.count_matches(_DIRECTION))
        # A line with two directions was cut, and ran into the next.
        frames = _frames(lines.filter(pl.col("directions") <= 1), base)
        missed = (pl.col("directions") > 0) & ~pl.col("line").is_in(frames["line"].implode())
        unread = lines.filter(missed, ~pl.col("rest").fill_null("").str.contains(_NO_CAN))
        account_for(path, unread, len(frames), "as ASC has it, with a number for its ID")
        yield Frames.of(frames)


def _is_whole(line: str, decimal: bool) -> bool:
    """Judge a line that lacks its newline.

    One that has fewer bytes than its length is found out later.
    """
    if (
        _BEFORE_DIRECTION.fullmatch(line)
        or _BEFORE_FLAGS.fullmatch(line)
        or _EIGHT_OF_MORE_BYTES.search(line)
    ):
        return False
    last_number = re.search(r"\s([1-9][0-9]?)$", line)
    could_go_on = decimal and last_number and 10 * int(last_number[1]) <= 0xFF
    return not could_go_on or "=" in line  # notes such as `BitCount = 125` follow the bytes


def _frames(lines: pl.DataFrame, base: int) -> pl.DataFrame:
    kinds = [
        lines.select("line", "t_ns", pl.col("rest").str.extract_groups(pattern))
        .unnest("rest")
        .drop_nulls("channel")
        for pattern in (_CLASSIC, _FD, _ERROR)
    ]
    cells = pl.col("bytes").fill_null("").str.extract_all(r"\S+")
    if base == 10:
        cells = cells.list.eval(
            pl.element().replace_strict({str(n): f"{n:02x}" for n in range(256)}, default="?")
        )
    code = (
        pl.col("code")
        .str.to_lowercase()
        .replace_strict(LENGTHS, default=None, return_dtype=pl.Int64)
    )
    # On a classic bus, a length code over 8 still means 8 bytes. Some converters write FD frames as
    # classic lines.
    classic = pl.when(cells.list.len() == 8).then(code.clip(0, 8)).otherwise(code)
    length = pl.coalesce(
        pl.col("length").str.to_integer(), pl.when(pl.col("code").is_null()).then(0), classic
    )
    table = pl.concat(kinds, how="diagonal")
    # polars 2.0, which JetPack 6 gets, cannot join the heads of no rows.
    data = cells.list.head(length.fill_null(0)).list.join("") if len(table) else pl.lit("")
    error = pl.col("id").is_null()
    remote = pl.col("remote").is_not_null() | ((length == 0) & (code > 0))
    number = pl.col("id").fill_null("0").str.to_integer(base=base, strict=False)
    return (
        table.with_columns(data=data)
        .filter(pl.col("data").str.len_bytes() == 2 * length, number < 2**29)
        .with_columns(id=flagged(number, pl.col("extended").is_not_null(), remote, error))
        .select("line", "t_ns", "channel", "id", "data")
        .sort("line")
    )
