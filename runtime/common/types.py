"""Time and array types.

Inside Limphome, time is whole nanoseconds, so no decision hangs on rounding.
"""

import os
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Doubles: TypeAlias = NDArray[np.float64]
Floats: TypeAlias = NDArray[np.float32]
PathLike: TypeAlias = str | os.PathLike[str]

SECOND = 1_000_000_000
MILLISECOND = 1_000_000

# Further than any drive's clock reaches, and still safe to add to or subtract from one.
FOREVER = 2**61
NEVER = -FOREVER

NO_TIMES: Ints = np.empty(0, np.int64)


def to_ns(seconds: float) -> int:
    return round(seconds * SECOND)
