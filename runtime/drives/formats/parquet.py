"""Parquet tables, read by the same rules as CSV."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from limphome.runtime.drives.formats.csv import Cells, Sheet
from limphome.runtime.drives.formats.reading import failing_as, refuse_unfinished

PIECE_ROWS = 100_000
MAGIC = b"PAR1"  # at both ends of a file


def _as_text(name: str, dtype: pl.DataType) -> pl.Expr:
    column = pl.col(name)
    if isinstance(dtype, pl.Datetime):
        column = (
            column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            if dtype.time_zone
            else column
        )
    elif isinstance(dtype, pl.Duration):
        column = column + pl.datetime(1970, 1, 1)  # as a date, so that no unit in its name applies
    elif dtype.is_float() or dtype == pl.Boolean:
        column = column.cast(pl.Float64)
    return column.cast(pl.String)


class ParquetSheet(Sheet):
    @classmethod
    def open(cls, path: Path, wanted: Collection[str]) -> Sheet:
        with failing_as(path, "Parquet"), path.open("rb") as file:
            file.seek(max(len(MAGIC), file.seek(0, os.SEEK_END) - len(MAGIC)))
            refuse_unfinished(path, MAGIC, finished=file.read() == MAGIC)
            file.seek(0)
            return cls(path, "", pl.scan_parquet(file).collect_schema().names(), 0)

    def cells(self, columns: Collection[int], *, forgiving: bool = False) -> Iterator[Cells]:
        with failing_as(self.path, "Parquet"), self.path.open("rb") as file:
            table = pl.scan_parquet(file)
            types = table.collect_schema().dtypes()
            first = 1
            table = table.rename({name: str(at) for at, name in enumerate(self.names)})
            texts = {str(at): _as_text(str(at), types[at]) for at in columns} | {
                str(len(types)): pl.lit("")
            }
            while len(frame := table.slice(first - 1, PIECE_ROWS).select(**texts).collect()):
                lines = np.arange(first, first + len(frame))
                yield Cells(self, frame, lines, np.full(len(frame), len(types)), forgiving)
                first += len(frame)
