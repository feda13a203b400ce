"""The audit's row for each tick, as CSV or Parquet."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from limphome.calibration.auditing.collect.recorded_answers import Basis
from limphome.calibration.auditing.collect.sums import Conditions
from limphome.calibration.metrics import Answers
from limphome.runtime.common.files import (
    as_text,
    draft_folder,
    drafted,
    require_replaceable,
    utf8_name,
)
from limphome.runtime.common.types import SECOND, Ints
from limphome.runtime.common.versions import sha256
from limphome.runtime.core.pipeline import Step
from limphome.runtime.errors import InputError
from limphome.runtime.inference.predictor import STATE_WORDS, UNKNOWN_REGIME
from limphome.runtime.rig.spec import UNLABELLED, Rig

SUFFIXES = (".csv", ".parquet")
FIRST_COLUMNS = ["drive", "group", "t", "label", "confidence"]  # by which an earlier file is known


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

    def _named(self, names: list[str | None] | list[str], picks: Ints) -> pl.Series:
        return pl.Series([name and self._text(name) for name in names], dtype=pl.String).gather(
            picks % len(names)
        )

    def add(
        self,
        step: Step,
        driven: Answers,
        truth: Ints,
        regimes: Mapping[str, tuple[list[str], Ints]],
        ticks: Conditions,
    ) -> None:
        classes = self._rig.classes
        sets, of_tick = np.unique(
            driven.in_set & driven.answered[:, None], axis=0, return_inverse=True
        )
        set_names = [" | ".join(np.array(classes)[members]) or None for members in sets]
        scored = driven.answered & (truth != UNLABELLED)
        columns = {
            "t": step.block.ticks_ns / SECOND,
            "label": self._named([*classes, None], driven.labels),
            "confidence": pl.Series(
                np.where(driven.answered, driven.confidence, np.nan), nan_to_null=True
            ),
            "label_set": self._named(set_names, of_tick.ravel()),
            "truth": self._named([*classes, None], truth),
            "right": pl.Series([False, True, None]).gather(
                np.where(scored, driven.right(truth), 2)
            ),
            "injected": ticks.injected,
        }
        for name, states in zip(self._rig.sensor_names, step.states.T, strict=True):
            columns[f"sensor.{name}"] = self._named(STATE_WORDS, states)
        columns |= {f"regime.{name}": self._named(*found) for name, found in regimes.items()}
        columns["basis"] = self._named([basis.name.lower() for basis in Basis], ticks.basis)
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
            columns = file.readline(2**12).decode(errors="replace").split(",")
        else:
            try:
                columns = list(pl.read_parquet_schema(file))
            except pl.exceptions.PolarsError:
                return False
    return columns[: len(FIRST_COLUMNS)] == FIRST_COLUMNS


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
