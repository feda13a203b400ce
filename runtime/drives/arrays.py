"""A push sensor's data as NumPy saves it: an .npz with `time` in seconds, and `values` with an array for each."""

import zipfile
from collections.abc import Iterator, Sequence

import numpy as np

from limphome.runtime.blocks import Samples
from limphome.runtime.drives.cells import TIME_UNITS_NS
from limphome.runtime.drives.notes import LogFile
from limphome.runtime.drives.text import TimeOrder, failing_as
from limphome.runtime.errors import InputError
from limphome.runtime.rig import Array
from limphome.runtime.units import SECOND

PIECE_VALUES = 1_000_000
MAX_TIME_S = 4e9


def read_arrays(files: Sequence[LogFile], array: Array) -> Iterator[list[Samples]]:
    time_order, step = TimeOrder(), max(1, PIECE_VALUES // array.size)
    for file in files:
        with failing_as(file.path, "an .npz with `time` and `values`"), zipfile.ZipFile(file.path) as archive:
            with archive.open("time.npy") as member:
                times = np.lib.format.read_array(member)
            if times.dtype.kind in "mM":  # spans or dates
                seconds = times.astype(f"{times.dtype.kind}8[us]").astype(np.int64) / 1e6
            else:
                seconds = times.astype(np.float64) * TIME_UNITS_NS[file.time_unit or "s"] / SECOND
            with archive.open("values.npy") as member:  # read in pieces, which np.load cannot do
                np.lib.format.read_magic(member)
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                if shape != (*seconds.shape, *array.shape) or by_column or dtype.kind not in "buif":
                    raise InputError(
                        f"{file.path}: values must be numbers of shape {[len(seconds), *array.shape]}, "
                        f"in C order, not {dtype} {list(shape)}."
                    )
                if not (np.abs(seconds) < MAX_TIME_S).all():
                    raise InputError(f"{file.path}: time must be in seconds.")
                for first in range(0, len(seconds), step):
                    order = np.arange(first, min(first + step, len(seconds)))
                    t_ns = np.rint(seconds[order] * 1e6).astype(np.int64) * 1000 + file.offset_ns
                    values = np.frombuffer(member.read(len(order) * array.size * dtype.itemsize), dtype)
                    rows = values.reshape(len(order), array.size).astype(np.promote_types(dtype, np.float32))
                    yield [
                        Samples(array.signals, time_order.check(t_ns, file.path, order + 1), order, array.filled(rows))
                    ]
