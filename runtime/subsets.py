"""Subsets of a rig's sensors.

A subset is an integer whose bit `i` stands for the rig's sensor `i`.
"""

import random
import re
from collections.abc import Iterable, Sequence

import numpy as np

from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.errors import InputError, suggest

MAX_SENSORS_FOR_ALL_SUBSETS = 8
SAMPLED_SUBSETS = 64


def subset_of(names: Iterable[str], sensors: Sequence[str]) -> int:
    """The names may also come as one text, such as "imu+current"."""
    subset = 0
    for name in re.split(r"\s*[+,]\s*", names.strip()) if isinstance(names, str) else names:
        if name not in sensors:
            raise InputError(f"There is no sensor {name!r}. {suggest(name, sensors)}")
        subset |= 1 << sensors.index(name)
    return subset


def names_of(subset: int, sensors: Sequence[str]) -> list[str]:
    return [name for index, name in enumerate(sensors) if subset >> index & 1]


def text_of(names: Iterable[str]) -> str:
    """Return a subset as people write it: "imu+current"."""
    return "+".join(names)


def subsets_of(present: Bools) -> Ints:
    """Turn [ticks, sensors] into each tick's subset."""
    subsets: Ints = present @ (1 << np.arange(present.shape[1]))
    return subsets


def mask_of(subsets: Ints | int, count: int) -> Bools:
    """Turn subsets into [..., sensors]."""
    mask: Bools = (np.asarray(subsets)[..., None] >> np.arange(count) & 1).astype(bool)
    return mask


def ordered(subsets: Iterable[int]) -> list[int]:
    """Sort subsets as tables list them: the largest first, then in the rig's order."""
    return sorted(
        set(subsets),
        key=lambda subset: (-subset.bit_count(), [-int(b) for b in bin(subset)[:1:-1]]),
    )


def key_subsets(count: int) -> list[int]:
    """Return the subsets that are checked, fitted and audited.

    That is all of them or, for many sensors, the full set, the singles, leave-one-out and a fixed
    sample.
    """
    full = (1 << count) - 1
    if count <= MAX_SENSORS_FOR_ALL_SUBSETS:
        return ordered(range(1, full + 1))
    singles = [1 << index for index in range(count)]
    sample = random.Random(0).sample(range(1, full), SAMPLED_SUBSETS)
    return ordered([full, *singles, *(full ^ single for single in singles), *sample])
