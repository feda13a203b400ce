"""CSV files with a frame in each row, as SavvyCAN and CANedge's converter write them."""

from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from limphome.runtime.dbc import Message
from limphome.runtime.drives.can_logs.frames import Frames, account_for, flagged
from limphome.runtime.drives.cells import Cells, Sheet
from limphome.runtime.errors import InputError

SAVVYCAN = ("Time Stamp", "ID", "Extended", "Bus", "LEN")  # its times are microseconds, and its bytes follow
CANEDGE = ("TimestampEpoch", "ID", "IDE", "BusChannel", "DataLength", "DataBytes")
MAX_BYTES = 64


def open_frames(path: Path) -> tuple[Sheet, list[int]] | None:
    """Return the sheet and its columns, if it is one of these two kinds."""
    try:
        sheet = Sheet.open(path, ["ID", *SAVVYCAN, *CANEDGE])
        for names in (SAVVYCAN, CANEDGE):
            if len(columns := [at for name in names if (at := sheet.find(name)) is not None]) == len(names):
                return sheet, columns
    except InputError:
        pass
    return None


def read_sheet(path: Path, wanted: Collection[Message] | None) -> Iterator[Frames]:
    found = open_frames(path)
    assert found is not None
    sheet, columns = found
    if savvycan := len(columns) == len(SAVVYCAN):  # its header names eight bytes, however many a frame has
        named = [at for number in range(1, MAX_BYTES + 1) if (at := sheet.find(f"D{number}")) is not None]
        last = max(at for at, name in enumerate(sheet.names) if name.strip())
        columns += [*named, *range(last + 1, width := last + 1 + MAX_BYTES - len(named))]
        sheet = sheet.widened(width)
    for cells in sheet.cells(columns):
        yield Frames.of(_frames(cells, columns, "us" if savvycan else None))


def _frames(cells: Cells, columns: list[int], unit: str | None) -> pl.DataFrame:
    t_ns, timed = cells.times(columns[0], unit=unit)
    names = ("time", "id", "extended", "channel", "length")
    table = pl.DataFrame({"line": cells.lines, "t_ns": t_ns, "timed": timed})
    table = table.with_columns(**{name: cells.text(at) for name, at in zip(names, columns, strict=False)})
    parts = [cells.text(at) for at in columns[len(names) :]]
    data = pl.concat_str([each.replace("", None).str.pad_start(2, "0") for each in parts], ignore_nulls=True)
    length = pl.col("length").str.to_integer(strict=False)
    # A spreadsheet drops a byte's leading zero. In the last row, a lone digit may rather be half of a byte.
    cut = (pl.int_range(pl.len()) == pl.len() - 1) & (pl.concat_str(parts).str.len_bytes() % 2 == 1)
    table = table.with_columns(
        timed=pl.col("timed") & ~cut,
        number=pl.col("id").str.to_lowercase().str.strip_prefix("0x").str.to_integer(base=16, strict=False),
        data=data.str.head(2 * length) if len(parts) > 1 else data,
    ).filter((pl.col("time") != "") | (pl.col("id") != ""))
    sound = pl.col("data").str.contains(r"^[0-9A-Fa-f]{0,128}$") & (pl.col("data").str.len_bytes() == 2 * length)
    sound = (sound & pl.col("timed") & pl.col("number").is_between(0, 2**29 - 1)).fill_null(False)
    frames, unread = table.filter(sound), table.filter(~sound).select("line", text=pl.concat_str(names, separator=","))
    account_for(cells.sheet.path, unread, len(frames), "with a time, an ID, and as many bytes as its length says")
    extended = pl.col("extended").str.to_lowercase().is_in(["1", "true"])
    return frames.select("line", "t_ns", "channel", id=flagged(pl.col("number"), extended, False), data="data")
