"""A tick's memory on the GPU: all inputs in one pinned buffer, and all outputs in another."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limphome.runtime.inference.bundle import Bundle, TensorSpec, inputs_of

ALIGNMENT = 256  # TensorRT wants every tensor on such a boundary

Bytes = NDArray[np.uint8]


class Buffers:
    """With `mapped`, the GPU works on the pinned memory itself.

    Otherwise that has a twin on the device.

    pycuda frees each block with its last reference, so all of them go with this object.
    """

    def __init__(self, cuda: Any, bundle: Bundle, *, mapped: bool) -> None:
        self._cuda = cuda
        self._mapped = mapped
        self._allocations: list[Any] = []
        self._spans: dict[str, slice] = {}
        self.host: dict[str, NDArray[Any]] = {}  # by tensor
        self.addresses: dict[str, int] = {}  # on the device
        inputs = inputs_of(bundle.rig, None)
        self._input_names = [tensor.name for tensor in inputs]
        self._inputs, _ = self._pack(inputs)
        self.download = self._pack(bundle.outputs)  # the target and source of that copy

    def _pack(self, tensors: Sequence[TensorSpec]) -> tuple[Bytes, int]:
        """Lay these out in one new buffer, and return it with its address on the device."""
        size = 0
        for tensor in tensors:
            start = math.ceil(size / ALIGNMENT) * ALIGNMENT
            size = start + math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
            self._spans[tensor.name] = slice(start, size)
        flags = self._cuda.host_alloc_flags.DEVICEMAP if self._mapped else 0
        packed = self._cuda.pagelocked_zeros(size, np.uint8, mem_flags=flags)
        address = int(packed.base.get_device_pointer()) if self._mapped else self.allocate(size)
        for tensor in tensors:
            span = self._spans[tensor.name]
            self.host[tensor.name] = packed[span].view(tensor.dtype).reshape(tensor.shape)
            self.addresses[tensor.name] = address + span.start
        return packed, address

    def allocate(self, size: int) -> int:
        self._allocations.append(self._cuda.mem_alloc(size))
        return int(self._allocations[-1])

    def upload_for(self, tensors: Collection[str]) -> tuple[int, Bytes]:
        """Return the target and source of the one copy that covers an engine's inputs."""
        names = [name for name in self._input_names if name in tensors]
        start = self._spans[names[0]].start
        stop = self._spans[names[-1]].stop
        return self.addresses[names[0]], self._inputs[start:stop]
