"""What `candump` writes.

That is `(1436509052.249713) can0 0AA#1A6F` in a log, and `can0 0AA [2] 1A 6F` on the screen.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, REMOTE_FLAG
from limphome.runtime.common.types import Ints
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.formats.can_logs.frames import (
    Frames,
    account_for,
    lines_of,
    needed,
    whole_pieces,
)
from limphome.runtime.drives.formats.dates import epoch_us
from limphome.runtime.errors import InputError

Codes = NDArray[np.uint8]

_ID = r"(?P<id>[0-9A-Fa-f]{3}|[0-9A-Fa-f]{8})"
FRAME = re.compile(
    (
        rf"[ \t]*\((?P<whole>0*[0-3]?[0-9]{{1,9}})\.(?P<fraction>[0-9]{{1,9}})\)[ "
        rf"\t]+(?P<channel>[!-~]+)[ \t]+{_ID}#"
        r"(?:(?P<remote>[Rr])[0-9]?|(?:#[0-9A-Fa-f])?(?P<data>(?:[0-9A-Fa-f]{2}){0,64}))"
        r"(?:_[0-9A-Fa-f])?(?:[ \t]+[RT])?[ \t]*"
    ).encode()
)
SCREEN = (
    r"^\s*(?:\((?<time>[0-9 :.-]+)\)\s+)?(?<channel>[!-~]+)\s+(?:[RT]X \S "
    rf"\S\s+)?{_ID}\s+[\[{{](?<length>[0-9]+)[\]}}]"
    r"\s*(?:(?<remote>remote request)|(?<data>(?: "
    r"?[0-9A-Fa-f]{2}\b)*))(?:\s+(?:'.*'|ERRORFRAME))?\s*$"
)
EXAMPLE = "as `candump -l` writes it, such as '(1436509052.249713) can0 0AA#1A6F1A6F'"
MAX_FRAME_CHARS = 400
MAX_LAYOUTS = 256  # of the lines of one length

# A digit's code has its kind in the high half and its value in the low. Other characters stand as
# they are.
_HEX = 0x80
_DECIMAL = 0xC0
_DIGITS = {
    ord(digit): int(digit, 16) | (_DECIMAL if digit.isdigit() else _HEX)
    for digit in "0123456789abcdefABCDEF"
}
_CODES = bytes(_DIGITS.get(byte, byte if byte < _HEX else 0) for byte in range(256))


def read_candump(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    for first_line, text in whole_pieces(path, _is_whole):
        piece = _Piece(path, text, first_line, wanted)
        if not piece.count:
            screen = _from_screen(lines_of(text, first_line), path)
            anew = dict(screen.iter_rows())
            numbers = range(first_line, max(anew, default=0) + 1)
            piece = _Piece(
                path, "\n".join(anew.get(number, "") for number in numbers), first_line, wanted
            )
        account_for(
            path,
            pl.DataFrame(sorted(piece.unread), ["line", "text"], orient="row"),
            piece.count,
            EXAMPLE,
        )
        if piece.parts:
            frames = Frames.join(piece.parts)
            yield frames[frames.lines.argsort(kind="stable")]


def _is_whole(line: str, earlier: str) -> bool:
    """A log's line does not say how long its frame is, but most IDs have one length throughout."""
    match = FRAME.fullmatch(line.encode())
    if match is None:
        # The screen format gives the length, so there only an empty frame may have lost its end.
        return not re.search(r"[\[{]0+[\]}]\s*$", line)
    if match["remote"] or match.end("data") < match.end():
        return True
    frame = re.escape(f"{match['id'].decode()}#")
    bus = match["channel"].decode()
    lengths = {
        len(found[1])
        for found in re.finditer(rf"{frame}(?:#.)?([0-9A-Fa-f]*)(?=[\s_])", earlier)
        if earlier[max(0, found.start() - MAX_FRAME_CHARS) : found.start()].split()[-1:] == [bus]
    }
    digits = len(match["data"])
    longest = 128 if "##" in line or max([digits, *lengths]) > 16 else 16
    return digits == longest or lengths == {digits}


class _Piece:
    """A log's lines come in a few layouts.

    The pattern reads one line of each, and the rest are held against that.
    """

    def __init__(
        self, path: Path, text: str, first_line: int, wanted: Collection[Message] | None
    ) -> None:
        self._path = path
        self._first_line = first_line
        self._wanted = wanted
        self._text = text.encode() + b"\n" * 8
        self._codes = self._text.translate(_CODES)
        ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == ord("\n"))
        self._starts = np.concatenate(([0], ends[:-1] + 1))
        self._sizes = ends - self._starts
        self.count = 0
        self.parts = list[Frames]()
        self.unread = list[tuple[int, str]]()
        sizes = np.minimum(self._sizes, MAX_FRAME_CHARS + 1).astype(np.int16)
        for size in np.flatnonzero(np.bincount(sizes)).tolist():
            lines = np.flatnonzero(sizes == size)
            for _ in range(MAX_LAYOUTS):
                if size == 0 or not len(lines := self._take_a_layout(lines)):
                    break
            else:
                raise InputError(
                    f"{path}, line {first_line + lines[0]}: it has over {MAX_LAYOUTS} buses or "
                    "layouts."
                )

    def _take_a_layout(self, lines: Ints) -> Ints:
        """Read the first of these lines that is a frame, and all that are like it.

        Return the others after it.
        """
        for skipped, line in enumerate(lines):
            text = self._text[(start := self._starts[line]) : start + self._sizes[line]]
            if len(text) <= MAX_FRAME_CHARS and (match := FRAME.fullmatch(text)):
                return self._take_like(match, lines[skipped:])
            if text.strip() and not text.lstrip().startswith(b"#"):
                self.unread.append((self._first_line + int(line), text.decode()))
        return lines[:0]

    def _take_like(self, match: re.Match[bytes], lines: Ints) -> Ints:
        width = -(-match.end() // 8) * 8
        point = match.end("whole")
        mask = np.where(np.arange(width) < match.end(), 0xFF, 0).astype(np.uint8)
        mask[max(match.start("whole"), point - 9) : point] = mask[
            slice(*match.span("fraction"))
        ] = _DECIMAL
        mask[slice(*match.span("id"))] = mask[slice(*match.span("data"))] = _HEX
        rows = np.ndarray(len(self._codes) - width + 1, f"V{width}", self._codes, strides=(1,))[
            self._starts[lines]
        ]
        words = rows.view(np.uint64).reshape(len(lines), -1)
        differing = np.zeros(len(lines), np.uint64)
        for column, bits in zip(words.T, mask.view(np.uint64), strict=True):
            differing |= (column ^ column[0]) & bits
        codes = words.view(np.uint8)
        others = lines[differing > 0]
        if len(others):
            codes = codes[differing == 0]
            lines = lines[differing == 0]
        self._add(match, codes, lines)
        return others

    def _add(self, match: re.Match[bytes], codes: Codes, lines: Ints) -> None:
        ids = _number(codes, match.span("id"), 16)
        if len(match["id"]) == 8:
            ids |= (ids & ERROR_FLAG == 0) * EXTENDED_FLAG
        ids |= REMOTE_FLAG * bool(match["remote"])
        kept = needed(ids, self._wanted)
        self.count = self.count + len(ids)
        codes = codes.take(kept, axis=0)
        t_ns = _number(codes, match.span("whole"), 10) * 10**9
        t_ns += _number(codes, match.span("fraction"), 10) * 10 ** (9 - len(match["fraction"]))
        digits = codes[:, slice(*match.span("data"))]
        payloads = (digits[:, ::2] << 4 | digits[:, 1::2] & 0x0F).view(np.uint8)
        channels = np.zeros_like(kept)
        lengths = np.full_like(kept, payloads.shape[1])
        names = [match["channel"].decode()]
        self.parts.append(
            Frames(
                self._first_line + lines[kept], t_ns, channels, ids[kept], lengths, payloads, names
            )
        )


def _number(codes: Codes, span: tuple[int, int], base: int) -> Ints:
    number = np.zeros(len(codes), np.int64)
    for column in range(*span):
        number *= base
        number += codes[:, column] & 0x0F
    return number


def _from_screen(lines: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Write the whole lines of the screen format anew, in that of a log."""
    parts = lines.with_columns(parts=pl.col("text").str.extract_groups(SCREEN)).unnest("parts")
    untimed = parts.filter(pl.col("id").is_not_null() & pl.col("time").is_null())
    if len(untimed):
        raise InputError(
            f"{path}, line {untimed['line'][0]}: its frames have no times, so it cannot be a "
            "drive. Capture with `candump -l` or `candump -ta`."
        )
    date_us = epoch_us(pl.col("time"))
    dated = pl.format(
        "{}.{}", date_us // 10**6, (date_us % 10**6).cast(pl.String).str.pad_start(6, "0")
    )
    data = pl.col("data").str.replace_all(" ", "")
    remote = pl.col("remote").is_not_null()
    whole = remote | (data.str.len_bytes() == 2 * pl.col("length").str.to_integer(strict=False))
    anew = pl.format(
        "({}) {} {}#{}",
        pl.coalesce(dated, "time"),
        "channel",
        "id",
        pl.when(remote).then(pl.lit("R")).otherwise(data),
    )
    return parts.select("line", text=pl.when(whole).then(anew).otherwise("text"))
