"""A tick's memory on the GPU: all inputs in one pinned buffer, and the logits in another."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from limphome.runtime.common.types import Floats
from limphome.runtime.inference.bundle import LOGITS_OUTPUT, PRESENT_INPUT, input_name
from limphome.runtime.rig.spec import Rig

FLOAT_BYTES = 4
ALIGNMENT_FLOATS = 256 // FLOAT_BYTES  # TensorRT wants every tensor on a 256-byte boundary


class Buffers:
    """With `mapped`, the GPU works on the pinned memory itself.

    Otherwise that has a twin on the device.

    pycuda frees each block with its last reference, so all of them go with this object.
    """

    def __init__(self, cuda: Any, rig: Rig, *, mapped: bool) -> None:
        self._cuda = cuda
        self._mapped = mapped
        self._allocations: list[Any] = []
        shapes: dict[str, tuple[int, ...]] = {
            input_name(sensor): sensor.shape for sensor in rig.sensors
        }
        shapes[PRESENT_INPUT] = (len(rig.sensors),)
        self._spans = {}
        end = 0
        for name, shape in shapes.items():
            self._spans[name] = slice(end, end + math.prod(shape))
            end += math.ceil(math.prod(shape) / ALIGNMENT_FLOATS) * ALIGNMENT_FLOATS
        self._packed, inputs_address = self._pair(end)
        self.logits, logits_address = self._pair(len(rig.classes))
        *self.windows, self.present = (
            self._packed[self._spans[name]].reshape(shapes[name]) for name in shapes
        )
        self.addresses = {
            name: inputs_address + span.start * FLOAT_BYTES for name, span in self._spans.items()
        }
        self.addresses[LOGITS_OUTPUT] = logits_address

    def _pair(self, floats: int) -> tuple[Floats, int]:
        flags = self._cuda.host_alloc_flags.DEVICEMAP if self._mapped else 0
        host = self._cuda.pagelocked_zeros(floats, np.float32, mem_flags=flags)
        return host, int(host.base.get_device_pointer()) if self._mapped else self.allocate(
            host.nbytes
        )

    def allocate(self, size: int) -> int:
        self._allocations.append(self._cuda.mem_alloc(size))
        return int(self._allocations[-1])

    def upload_for(self, tensors: Collection[str]) -> tuple[int, Floats]:
        """Return the target and source of the one copy that covers an engine's inputs."""
        names = [name for name in self._spans if name in tensors]
        return self.addresses[names[0]], self._packed[
            self._spans[names[0]].start : self._spans[names[-1]].stop
        ]
