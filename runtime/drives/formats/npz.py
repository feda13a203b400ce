"""A push sensor's data as an .npz: `time` in seconds, and `values` with an array for each."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.blocks import Samples
from limphome.runtime.common.types import SECOND, Ints
from limphome.runtime.decoders.array import Array
from limphome.runtime.drives.drive_toml import LogFile
from limphome.runtime.drives.formats.csv import TIME_UNITS_NS
from limphome.runtime.drives.formats.reading import TimeOrder, failing_as, refuse_unfinished
from limphome.runtime.errors import InputError

PIECE_VALUES = 1_000_000
MAX_TIME_S = 4e9


class _Member:
    """An array in an .npz, read some rows at a time, which np.load cannot do."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        major, _ = np.lib.format.read_magic(file)
        # Version 3 differs from 2 only in how it spells the names of a record's fields.
        read_header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        self.shape, self.by_column, self.dtype = read_header(file)

    def read(self, rows: int) -> NDArray[Any]:
        width = math.prod(self.shape[1:])
        return np.frombuffer(
            self._file.read(rows * width * self.dtype.itemsize), self.dtype
        ).reshape(rows, width)


def read_arrays(files: Sequence[LogFile], array: Array) -> Iterator[list[Samples]]:
    time_order = TimeOrder()
    step = max(1, PIECE_VALUES // array.size)
    for file in files:
        time_name = file.time or "time"
        with failing_as(file.path, f"an .npz with `{time_name}` and `values`"):
            refuse_unfinished(file.path, b"PK\x03\x04", finished=zipfile.is_zipfile(file.path))
            with (
                zipfile.ZipFile(file.path) as archive,
                archive.open(f"{time_name}.npy") as times_file,
                archive.open("values.npy") as values_file,
            ):
                times = _Member(times_file)
                values = _Member(values_file)
                _check_layout(file, times, values, array)
                for first in range(0, times.shape[0], step):
                    order = np.arange(first, min(first + step, times.shape[0]))
                    t_ns = time_order.check(
                        _times_ns(times.read(len(order))[:, 0], file), file.path, order + 1
                    )
                    rows = array.from_log(values.read(len(order)))
                    yield [Samples(array.signals, t_ns, order, rows)]


def _check_layout(file: LogFile, times: _Member, values: _Member, array: Array) -> None:
    if len(times.shape) != 1 or times.dtype.kind in "bcOV":
        raise InputError(
            f"{file.path}: time must be a list of seconds, not {times.dtype} {list(times.shape)}."
        )
    if times.dtype.kind in "mM":
        file.allow_keys("an .npz whose times have their own unit", "time")
    shape = (*times.shape, *array.shape)
    if values.shape != shape or values.dtype.kind not in "buif":
        raise InputError(
            f"{file.path}: values must be numbers of shape {list(shape)}, not {values.dtype} "
            f"{list(values.shape)}."
        )
    if values.by_column:
        raise InputError(
            f"{file.path}: values must be in C order. Save np.ascontiguousarray(values)."
        )


def _times_ns(times: NDArray[Any], file: LogFile) -> Ints:
    if times.dtype.kind in "mM":  # spans or dates
        seconds = times.astype(f"{times.dtype.kind}8[us]").astype(np.int64) / 1e6
    else:
        seconds = times.astype(np.float64) * TIME_UNITS_NS[file.time_unit or "s"] / SECOND
    if not (np.abs(seconds) < MAX_TIME_S).all():
        raise InputError(f"{file.path}: time must be in seconds.")
    t_ns: Ints = np.rint(seconds * 1e6).astype(np.int64) * 1000 + file.offset_ns
    return t_ns
