"""CSV files with a frame in each row, as SavvyCAN and CANedge's converter write them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import ID_MASK
from limphome.runtime.decoders.can.dbc import Message
from limphome.runtime.drives.drive_toml import LogFile
from limphome.runtime.drives.formats.can_logs.frames import (
    Frames,
    account_for,
    flagged,
    warn_of_cut_line,
)
from limphome.runtime.drives.formats.csv import Cells, Sheet
from limphome.runtime.errors import InputError

MAX_BYTES = 64
TRUE = ("1", "1.0", "true")


@dataclass(frozen=True)
class Layout:
    """What one program calls its columns."""

    time: str
    time_unit: str
    extended: str
    channel: str
    length: str
    data: str  # all the bytes, or the first of a column for each

    @property
    def names(self) -> tuple[str, ...]:
        """Those by which a file is known, whatever its time column is called."""
        return "ID", self.extended, self.channel, self.length, self.data


SAVVYCAN = Layout("Time Stamp", "us", "Extended", "Bus", "LEN", "D1")
CANEDGE = Layout("TimestampEpoch", "s", "IDE", "BusChannel", "DataLength", "DataBytes")


@dataclass(frozen=True)
class _FrameSheet(Sheet):
    """A frame's row gives its length.

    So a last row with no line break is in doubt less often than a table's.
    """

    columns: dict[str, int]
    data_columns: list[int]

    def _without_cut_row(
        self, cells: Cells, previous: Cells | None, columns: Collection[int], *, quoted: bool
    ) -> Cells:
        last = int(cells.widths[-1]) - 1
        half_a_byte = last in self.data_columns and len(cells.text(last)[-1]) == 1
        free_number = last in (self.columns[name] for name in ("time", "id", "channel", "length"))
        if quoted or not (half_a_byte or free_number):
            return cells
        warn_of_cut_line(self.path, int(cells.lines[-1]))
        return Cells(self, cells.frame[:-1], cells.lines[:-1], cells.widths[:-1])


def open_frames(path: Path) -> tuple[Sheet, Layout] | None:
    """Return the sheet and its layout, if it is one of these two kinds."""
    try:
        sheet = Sheet.open(path, [*SAVVYCAN.names, *CANEDGE.names])
        for layout in (SAVVYCAN, CANEDGE):
            if all(sheet.find(name) is not None for name in layout.names):
                return sheet, layout
    except InputError:
        pass
    return None


def read_sheet(
    path: Path,
    wanted: Collection[Message] | None,
    time: str | None = None,
    time_unit: str | None = None,
) -> Iterator[Frames]:
    """`time` and `time_unit` override the usual time column and its unit."""
    found = open_frames(path)
    assert found is not None
    sheet, layout = found
    names = {
        "time": time or layout.time,
        "id": "ID",
        "extended": layout.extended,
        "channel": layout.channel,
        "length": layout.length,
    }
    if sheet.find("RTR") is not None:
        names["remote"] = "RTR"
    columns = {key: sheet.need(name) for key, name in names.items()}
    data_columns = [sheet.need(layout.data)]
    if layout is SAVVYCAN:  # its header names eight bytes, however many a frame has
        data_columns = [
            at for number in range(1, MAX_BYTES + 1) if (at := sheet.find(f"D{number}")) is not None
        ]
        first_unnamed = 1 + max(at for at, name in enumerate(sheet.names) if name.strip())
        width = first_unnamed + MAX_BYTES - len(data_columns)
        data_columns += range(first_unnamed, width)
        sheet = sheet.widened(width)
    sheet = _FrameSheet(
        sheet.path, sheet.separator, sheet.names, sheet.header_line, columns, data_columns
    )
    for cells in sheet.cells([*columns.values(), *data_columns], forgiving=True):
        if time_unit and cells.has_dates(columns["time"]):
            LogFile(path, time_unit=time_unit).allow_keys("a table whose times are dates")
        unit = time_unit or cells.time_unit(columns["time"]) or layout.time_unit
        yield Frames.of(_frames(cells, columns, data_columns, unit))


def _frames(
    cells: Cells, columns: dict[str, int], data_columns: list[int], time_unit: str
) -> pl.DataFrame:
    t_ns, timed = cells.times(columns["time"], unit=time_unit)
    texts = {"remote": pl.lit("0")} | {name: cells.text(at) for name, at in columns.items()}
    table = pl.DataFrame({"line": cells.lines, "t_ns": t_ns, "timed": timed}).with_columns(**texts)
    length = pl.col("length").str.to_integer(strict=False)
    remote = pl.col("remote").str.to_lowercase().is_in(TRUE)
    if len(data_columns) > 1:
        filled = [
            at for at in data_columns if cells.frame[str(at)].null_count() < len(table)
        ] or data_columns[:1]
        data = pl.concat_str([_byte(cells.text(at)) for at in filled]).str.head(2 * length)
    else:
        data = pl.lit(cells.text(data_columns[0]))
    table = table.with_columns(
        number=pl.col("id")
        .str.to_lowercase()
        .str.strip_prefix("0x")
        .str.to_integer(base=16, strict=False),
        data=pl.when(remote).then(pl.lit("")).otherwise(data),
    ).filter((pl.col("time") != "") | (pl.col("id") != ""))
    sound = pl.all_horizontal(
        pl.col("timed"),
        pl.col("number").is_between(0, ID_MASK),
        pl.col("extended", "channel", "remote").str.contains(r"^[\w .:/-]+$"),
        pl.col("data").str.contains(r"^[0-9A-Fa-f]{0,128}$"),
        remote | (pl.col("data").str.len_bytes() == 2 * length),
    ).fill_null(False)
    frames = table.filter(sound)
    unread = table.filter(~sound).select("line", text=pl.concat_str(list(columns), separator=","))
    account_for(
        cells.sheet.path,
        unread,
        len(frames),
        "with a time, an ID, and as many bytes as its length says",
    )
    extended = pl.col("extended").str.to_lowercase().is_in(TRUE)
    return frames.select(
        "line", "t_ns", "channel", id=flagged(pl.col("number"), extended, remote), data="data"
    )


def _byte(cells: pl.Series) -> pl.Expr:
    """Return two digits for each cell, or "??" for one that is no byte.

    A spreadsheet drops a leading zero.
    """
    is_byte = cells.str.len_bytes().is_between(1, 2)
    return pl.when(is_byte).then(cells.str.pad_start(2, "0")).otherwise(pl.lit("??"))
