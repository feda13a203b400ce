"""The shapes and types in which a file takes its inputs and gives its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ValueInfoProto, helper

from limphome.runtime.common.types import Floats
from limphome.runtime.errors import InputError

NUMERIC_TYPES = frozenset(
    helper.np_dtype_to_tensor_dtype(np.dtype(code))
    for code in ("?", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    name: str  # in the file
    element_type: int
    shape: Shape  # of one window as the rig lays it out, with any rows last
    rows_first: bool  # whether the file wants the rows before the signals
    has_batch: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.element_type)

    @property
    def file_shape(self) -> Shape:
        """The shape of one window as the file takes it."""
        return (self.shape[-1], *self.shape[:-1]) if self.rows_first else self.shape

    @property
    def limits(self) -> tuple[float, float] | None:
        """The range of an integer input, as far as float32 can reach it."""
        if self.dtype.kind not in "iu":
            return None
        limits = np.iinfo(self.dtype)
        highest = np.nextafter(np.float32(limits.max + 1), np.float32(0))
        return float(limits.min), float(np.floor(highest))

    def feed(self, windows: Floats) -> NDArray[Any]:
        """Lay out a batch as the file takes it. With no batch axis, it must be a batch of one."""
        values = windows.reshape(len(windows), *self.shape)
        if self.rows_first:
            values = np.moveaxis(values, -1, 1)
        if self.limits:
            values = np.rint(np.nan_to_num(values)).clip(*self.limits)
        return np.ascontiguousarray(values if self.has_batch else values[0], self.dtype)


@dataclass(frozen=True)
class Output:
    name: str  # in the file
    new_name: str
    shape: Shape  # for one window


def input_for(value: ValueInfoProto, role: str, shape: Shape, has_rows: bool) -> Input:
    """Find how a file's input takes windows of this shape. The rig's own layout comes first."""
    require_numeric(value)
    element_type = value.type.tensor_type.elem_type
    for has_batch in (True, False):
        for rows_first in (False, True) if has_rows else (False,):
            candidate = Input(value.name, element_type, shape, rows_first, has_batch)
            if _fits(value, (1, *candidate.file_shape) if has_batch else candidate.file_shape):
                return candidate
    raise InputError(
        f"The model's input {describe(value)} does not fit {role}, which is "
        f"{text_of(['batch', *shape])} with a batch that is dynamic or 1. Check the rig, or use "
        "--input if the input is meant for something else."
    )


def require_numeric(value: ValueInfoProto) -> None:
    if value.type.tensor_type.elem_type not in NUMERIC_TYPES:
        raise InputError(
            f"The model's {value.name} is not a tensor of booleans, integers, float16, float32 or "
            "float64. Export the model with one that is."
        )


def describe(value: ValueInfoProto) -> str:
    sizes = _declared_shape(value)
    return value.name if sizes is None else f"{value.name} {text_of(sizes)}"


def text_of(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _declared_shape(value: ValueInfoProto) -> list[int | str] | None:
    tensor_type = value.type.tensor_type
    if not tensor_type.HasField("shape"):
        return None
    # Some exporters write 0 or -1 for a dynamic axis.
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
        for dim in tensor_type.shape.dim
    ]


def _fits(value: ValueInfoProto, shape: Shape) -> bool:
    declared = _declared_shape(value)
    if declared is None:
        return True
    return len(declared) == len(shape) and all(map(_axis_fits, declared, shape))


def _axis_fits(declared: int | str, size: int) -> bool:
    if isinstance(declared, int):
        return declared == size
    return size == 1 or "batch" not in declared.casefold()
