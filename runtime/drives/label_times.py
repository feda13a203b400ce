"""Whether labels are on a drive's clock: in seconds, and from the same zero."""

import logging
from datetime import datetime
from pathlib import Path

from limphome.runtime.common.types import SECOND
from limphome.runtime.errors import InputError

log = logging.getLogger(__name__)

Span = tuple[float, float]  # in nanoseconds

SMALLER_UNITS = {"ms": 10**3, "us": 10**6, "ns": 10**9}  # with how many make a second
# In the right unit, labels cover this share of the drive at least, and are at most so many times as
# long.
MIN_COVERED_SHARE = 0.1
MAX_LENGTH_FACTOR = 10
MAX_QUIET_OVERHANG_NS = SECOND  # people round their times, and a drive ends with its last row


def span_text(span_ns: Span) -> str:
    return f"{span_ns[0] / SECOND:.1f} to {span_ns[1] / SECOND:.1f} s"


def _fits(labelled_ns: Span, driven_ns: Span) -> bool:
    drive_length_ns = driven_ns[1] - driven_ns[0]
    covered_ns = min(labelled_ns[1], driven_ns[1]) - max(labelled_ns[0], driven_ns[0])
    not_too_long = labelled_ns[1] - labelled_ns[0] <= MAX_LENGTH_FACTOR * drive_length_ns
    return not_too_long and covered_ns > 0 and covered_ns >= MIN_COVERED_SHARE * drive_length_ns


def smaller_unit(labelled_ns: Span, driven_ns: Span) -> str | None:
    """Return the unit, if any, in which labels that were read as seconds would fit the drive."""
    for unit, per_second in SMALLER_UNITS.items():
        if _fits((labelled_ns[0] / per_second, labelled_ns[1] / per_second), driven_ns):
            return unit
    return None


def check_label_times(
    folder: Path, labelled_ns: Span, driven_ns: Span, zero: datetime | None
) -> None:
    """Refuse labels in another unit or on another clock. Warn of those that only overhang.

    `zero` is the date at which a recording's clock started.
    """
    both = (
        f"{folder}: the labels run from {span_text(labelled_ns)}, and the drive from "
        f"{span_text(driven_ns)}."
    )
    unit = smaller_unit(labelled_ns, driven_ns)
    if unit:
        raise InputError(
            f"{both} They would fit as {unit}. If that is their unit, name the columns 'start "
            f"({unit})' and 'end ({unit})'. If they are seconds, end them where the drive ends."
        )
    if labelled_ns[0] > driven_ns[1] or labelled_ns[1] <= driven_ns[0]:
        started = f", which was 0 at {zero:%Y-%m-%d %H:%M:%S%z}" if zero else ""
        raise InputError(f"{both} Labels must be on the drive's own clock{started}.")
    if max(driven_ns[0] - labelled_ns[0], labelled_ns[1] - driven_ns[1]) > MAX_QUIET_OVERHANG_NS:
        log.warning("%s Was the drive cut short? The labels beyond it are not used.", both)
