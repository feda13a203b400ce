"""The audit's row for each tick, as CSV or Parquet."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from limphome.calibration.auditing.collect.recorded_answers import Basis
from limphome.runtime.common.files import (
    as_text,
    draft_folder,
    drafted,
    require_replaceable,
    utf8_name,
)
from limphome.runtime.common.types import SECOND, Bools, Ints
from limphome.runtime.common.versions import sha256
from limphome.runtime.core.pipeline import Step
from limphome.runtime.errors import InputError
from limphome.runtime.inference.predictor import STATE_WORDS, UNKNOWN_REGIME
from limphome.runtime.rig.spec import Rig

SUFFIXES = (".csv", ".parquet")
# An earlier file is known by these first columns, and by having this one too.
FIRST_COLUMNS = ["drive", "group", "t"]
OWN_COLUMN = "injected"


def _folder_for(scratch: Path, drive: Path) -> Path:
    return scratch / sha256(os.fsencode(drive.resolve()))


def _text_for(scratch: Path) -> Callable[[str], str]:
    return as_text if scratch.suffix == ".csv" else str


class TickRows:
    """Keeps each block of a drive in its own file, since other drives may add columns."""

    def __init__(self, rig: Rig, scratch: Path, drive: Path) -> None:
        self._rig = rig
        self._folder = _folder_for(scratch, drive)
        self._count = 0
        self._folder.mkdir(exist_ok=True)
        self._text = _text_for(scratch)

    def _named(self, names: list[str], picks: Ints) -> pl.Series:
        return pl.Series([name and self._text(name) for name in names], dtype=pl.String).gather(
            picks % len(names)
        )

    def _series(self, values: NDArray[Any]) -> pl.Series:
        if values.dtype == object:
            spelt = {name: name and self._text(name) for name in set(values)}
            return pl.Series([spelt[name] for name in values], dtype=pl.String)
        if np.ma.isMaskedArray(values):
            return pl.Series(values.tolist(), dtype=pl.Boolean)
        return pl.Series(values, nan_to_null=True)

    def add(
        self,
        step: Step,
        answers: Mapping[str, NDArray[Any]],
        regimes: Mapping[str, tuple[list[str], Ints]],
        injected: Bools,
        basis: Ints,
    ) -> None:
        """`answers` are the columns of all the targets."""
        columns = {
            "t": step.block.ticks_ns / SECOND,
            **{name: self._series(values) for name, values in answers.items()},
            "injected": injected,
        }
        for name, states in zip(self._rig.sensor_names, step.states.T, strict=True):
            columns[f"sensor.{name}"] = self._named(STATE_WORDS, states)
        columns |= {f"regime.{name}": self._named(*found) for name, found in regimes.items()}
        columns["basis"] = self._named([kind.name.lower() for kind in Basis], basis)
        with (self._folder / f"{self._count:08}.parquet").open("wb") as file:
            pl.DataFrame(columns).write_parquet(file)
        self._count += 1


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(
            f"{path}: the rows are written as {' or '.join(SUFFIXES)}, so end the name with one "
            "of them."
        )
    require_replaceable(path, "an audit's rows", _holds_rows)
    is_device = path.exists() and not path.is_file()
    with draft_folder(
        Path(tempfile.gettempdir(), path.name) if is_device else path.resolve()
    ) as draft:
        scratch = draft / f"rows{suffix}"
        scratch.mkdir()
        yield scratch


def _holds_rows(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix.lower() == ".csv":
            columns = file.readline(2**14).decode(errors="replace").split(",")
        else:
            try:
                columns = list(pl.read_parquet_schema(file))
            except pl.exceptions.PolarsError:
                return False
    return columns[: len(FIRST_COLUMNS)] == FIRST_COLUMNS and OWN_COLUMN in columns


def write_rows(path: Path, scratch: Path, drives: Iterable[tuple[Path, str, str]]) -> None:
    """Join the rows of these drives, each with its name and group.

    The file appears only if all goes well.
    """
    text = _text_for(scratch)
    with utf8_name(scratch) as scratch_name, drafted(path) as draft, draft.open("wb") as file:
        parts = [
            pl.scan_parquet(part).select(
                pl.lit(text(name)).alias("drive"), pl.lit(text(group)).alias("group"), pl.all()
            )
            for folder, name, group in drives
            for part in sorted(_folder_for(Path(scratch_name), folder).iterdir())
        ]
        rows = pl.concat(parts, how="diagonal", parallel=False)
        rows = rows.with_columns(pl.col(r"^regime\..*$").fill_null(UNKNOWN_REGIME))
        if scratch.suffix == ".csv":
            rows.sink_csv(file)
        else:
            rows.sink_parquet(file)
