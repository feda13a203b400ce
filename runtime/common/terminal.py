"""Tables and progress bars for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def progress_bar(
    title: str, unit: str, items: Iterable[Any] | None = None, **options: Any
) -> "tqdm[Any]":
    """Return a bar that shows only in a terminal, and goes when it is done."""
    return tqdm(items, desc=title, unit=unit, disable=None, leave=False, **options)


def tabulate(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)])
        for row in (header, *rows)
    )
