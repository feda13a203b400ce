"""CSV files with a frame in each row, as SavvyCAN and CANedge's converter write them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from limphome.runtime.blocks import ID_MASK
from limphome.runtime.dbc import Message
from limphome.runtime.drives.can_logs.frames import Frames, account_for, flagged
from limphome.runtime.drives.cells import Cells, Sheet
from limphome.runtime.drives.text import pieces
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
    path: Path, wanted: Collection[Message] | None, time: str | None = None, time_unit: str | None = None
) -> Iterator[Frames]:
    """`time` and `time_unit` name the time column and its unit, where they are not the program's own."""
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
    if not time_unit and not re.search(r"[)\]]\s*$", sheet.names[columns["time"]]):  # else the header has a unit
        time_unit = layout.time_unit
    data_columns = [sheet.need(layout.data)]
    if layout is SAVVYCAN:  # its header names eight bytes, however many a frame has
        data_columns = [at for number in range(1, MAX_BYTES + 1) if (at := sheet.find(f"D{number}")) is not None]
        first_unnamed = 1 + max(at for at, name in enumerate(sheet.names) if name.strip())
        width = first_unnamed + MAX_BYTES - len(data_columns)
        data_columns += range(first_unnamed, width)
        sheet = sheet.widened(width)
    cut_line = 0
    for cells in sheet.cells([*columns.values(), *data_columns]):
        doubtful = _ends_in_doubt(cells, columns, data_columns)
        if doubtful and not cut_line:
            cut_line = _unfinished_line(path)
        yield Frames.of(_frames(cells, columns, data_columns, time_unit, cut_line if doubtful else 0))


def _frames(
    cells: Cells, columns: dict[str, int], data_columns: list[int], time_unit: str | None, cut_line: int
) -> pl.DataFrame:
    t_ns, timed = cells.times(columns["time"], unit=time_unit)
    texts = {"remote": pl.lit("0")} | {name: cells.text(at) for name, at in columns.items()}
    table = pl.DataFrame({"line": cells.lines, "t_ns": t_ns, "timed": timed}).with_columns(**texts)
    length = pl.col("length").str.to_integer(strict=False)
    remote = pl.col("remote").str.to_lowercase().is_in(TRUE)
    # A spreadsheet drops a byte's leading zero.
    parts = [cells.text(at).replace("", None).str.pad_start(2, "0") for at in data_columns]
    data = pl.concat_str(parts, ignore_nulls=True)
    if len(parts) > 1:
        data = data.str.head(2 * length)
    table = table.with_columns(
        number=pl.col("id").str.to_lowercase().str.strip_prefix("0x").str.to_integer(base=16, strict=False),
        data=pl.when(remote).then(pl.lit("")).otherwise(data),
    ).filter((pl.col("time") != "") | (pl.col("id") != ""))
    sound = pl.all_horizontal(
        pl.col("timed"),
        pl.col("number").is_between(0, ID_MASK),
        pl.col("extended", "channel", "remote").str.contains(r"^[\w .:/-]+$"),
        pl.col("data").str.contains(r"^[0-9A-Fa-f]{0,128}$"),
        remote | (pl.col("data").str.len_bytes() == 2 * length),
        pl.col("line") != cut_line,
    ).fill_null(False)
    frames = table.filter(sound)
    unread = table.filter(~sound).select("line", text=pl.concat_str(list(columns), separator=","))
    account_for(cells.sheet.path, unread, len(frames), "with a time, an ID, and as many bytes as its length says")
    extended = pl.col("extended").str.to_lowercase().is_in(TRUE)
    return frames.select("line", "t_ns", "channel", id=flagged(pl.col("number"), extended, remote), data="data")


def _ends_in_doubt(cells: Cells, columns: dict[str, int], data_columns: list[int]) -> bool:
    """Tell whether the last row ends in a cell that would look the same had it been cut short."""
    last_column = int(cells.widths[-1]) - 1
    half_a_byte = last_column in data_columns and len(cells.text(last_column)[-1]) == 1
    return half_a_byte or last_column in (columns["time"], columns["id"], columns["channel"])


def _unfinished_line(path: Path) -> int:
    """Return the number of the line after the file's last newline."""
    return 1 + sum(text.count("\n") for _, text in pieces(path))
