"""Dates with times of day, as loggers and people write them."""

from __future__ import annotations

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from limphome.runtime.common.types import Doubles

FORM = "%Y-%m-%d %H:%M:%S%.f"


def epoch_us(dates: pl.Expr, zone: timedelta = timedelta()) -> pl.Expr:
    """Return microseconds since 1970, or null for what is no date.

    `zone` is for dates that name none.
    """
    text = dates.str.replace(r"\s*(Z|UTC)$", "+00:00")
    text = text.str.replace_many(["/", "T", ","], ["-", " ", "."])
    zoned = text.str.to_datetime(f"{FORM}%#z", strict=False, time_unit="us").dt.epoch("us")
    plain = text.str.to_datetime(FORM, strict=False, time_unit="us").dt.epoch("us")
    return zoned.fill_null(plain - zone // timedelta(microseconds=1))


def date_seconds(dates: pl.Series, zero: datetime) -> Doubles:
    """Return seconds since `zero`, or NaN for what is no date.

    One with no zone is in that of `zero`.
    """
    since_zero_us = epoch_us(pl.lit(dates), zero.utcoffset() or timedelta()) - round(
        zero.timestamp() * 1e6
    )
    return (pl.select(since_zero_us).to_series() / 1e6).fill_null(np.nan).to_numpy()
