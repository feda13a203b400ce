"""Timing two ways to do the same work."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from limphome.runtime import CheckError

LIMPHOME = [sys.executable, "-m", "limphome.tools"]
RACE_S = 8.0  # turns go on for about this long
MAX_TURNS = 5


@dataclass(frozen=True)
class Row:
    work: str
    measured: str
    figure: float
    target: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def seconds(value: float) -> str:
    return (
        f"{value:.3g} s"
        if value >= 1
        else f"{value * 1e3:.3g} ms"
        if value >= 1e-3
        else f"{value * 1e6:.3g} us"
    )


def faster(work: str, theirs_s: float, ours_s: float, target: float) -> Row:
    return Row(work, f"{seconds(theirs_s)} / {seconds(ours_s)}", theirs_s / ours_s, target)


def race(*sides: Callable[[], Any]) -> tuple[list[float], list[Any]]:
    """Return each side's best time of a few turns, and its result."""
    best = [float("inf")] * len(sides)
    results = [None] * len(sides)
    began = time.perf_counter()
    for turn in range(MAX_TURNS):
        if turn > 1 and time.perf_counter() - began > RACE_S:
            break
        for side, function in enumerate(sides):
            start = time.perf_counter()
            results[side] = function()
            best[side] = min(best[side], time.perf_counter() - start)
    return best, results


def agree(work: str, same: object) -> None:
    if not same:
        raise CheckError(f"In the benchmark of {work}, the two sides give different answers.")


def output_of(command: Sequence[str | Path]) -> bytes:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise CheckError(
            f"A command of the benchmark failed: {done.stderr.decode(errors='replace')[-1000:]}"
        )
    return done.stdout
