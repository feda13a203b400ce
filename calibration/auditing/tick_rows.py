"""The audit's row for each tick, as CSV or Parquet."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from limphome.calibration.metrics import Answers
from limphome.runtime.core import Step
from limphome.runtime.errors import InputError
from limphome.runtime.files import as_text, drafted
from limphome.runtime.predictor import STATE_WORDS
from limphome.runtime.rig import UNLABELLED, Rig
from limphome.runtime.units import SECOND, Bools, Ints, PathLike

SUFFIXES = (".csv", ".parquet")


class TickRows:
    """Keeps each block in a file of its own, since a later drive may bring further columns."""

    def __init__(self, rig: Rig, scratch: Path, *, for_spreadsheets: bool) -> None:
        self._rig, self._scratch = rig, scratch
        self._text = as_text if for_spreadsheets else str
        self.parts: list[Path] = []

    def _named(self, names: list[str | None] | list[str], picks: Ints) -> pl.Series:
        return pl.Series([name and self._text(name) for name in names], dtype=pl.String).gather(picks % len(names))

    def add(
        self,
        drive: tuple[str, str],
        step: Step,
        driven: Answers,
        truth: Ints,
        regimes: Mapping[str, tuple[list[str], Ints]],
        injected: Bools,
    ) -> None:
        classes, first = self._rig.classes, np.zeros(len(truth), np.int64)
        sets, of_tick = np.unique(driven.in_set & driven.answered[:, None], axis=0, return_inverse=True)
        set_names = [" | ".join(np.array(classes)[each]) or None for each in sets]
        scored = driven.answered & (truth != UNLABELLED)
        columns = {
            "drive": self._named([drive[0]], first),
            "group": self._named([drive[1]], first),
            "t": step.block.ticks_ns / SECOND,
            "label": self._named([*classes, None], driven.labels),
            "confidence": pl.Series(np.where(driven.answered, driven.confidence, np.nan), nan_to_null=True),
            "label_set": self._named(set_names, of_tick.ravel()),
            "truth": self._named([*classes, None], truth),
            "right": pl.Series([False, True, None]).gather(np.where(scored, driven.right(truth), 2)),
            "injected": injected,
        }
        for name, states in zip(self._rig.sensor_names, step.states.T, strict=True):
            columns[f"sensor.{name}"] = self._named(STATE_WORDS, states)
        columns |= {f"regime.{name}": self._named(*found) for name, found in regimes.items()}
        self.parts.append(self._scratch / f"{len(self.parts)}.parquet")
        pl.DataFrame(columns).write_parquet(self.parts[-1])


@contextlib.contextmanager
def tick_rows(path: PathLike, rig: Rig) -> Iterator[TickRows]:
    """The file appears, or replaces an older one, only if all goes well."""
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(f"{path}: the rows are written as {' or '.join(SUFFIXES)}, so end the name with one of them.")
    with drafted(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent, prefix=".rows-") as scratch:
        yield (rows := TickRows(rig, Path(scratch), for_spreadsheets=suffix == ".csv"))
        whole = pl.concat([pl.scan_parquet(part, glob=False) for part in rows.parts], how="diagonal", parallel=False)
        whole.sink_csv(draft) if suffix == ".csv" else whole.sink_parquet(draft)
