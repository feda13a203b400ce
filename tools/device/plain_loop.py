"""The usual way to run a TensorRT engine from Python, as the self-test's baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from limphome.runtime.common.types import Floats
from limphome.runtime.inference.backends.base import ExecutionError
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend, tensor_names
from limphome.runtime.inference.bundle import LOGITS_OUTPUT, PRESENT_INPUT, input_name
from limphome.runtime.subsets import mask_of


class PlainLoop:
    """Copy each input in, execute, copy out and synchronise, on the back end's own engines.

    Buffers are pinned and addresses are set once, as in NVIDIA's samples. Close it before the back
    end.
    """

    def __init__(self, backend: TensorRtBackend) -> None:
        self._bundle = backend.bundle
        self._cuda = backend.cuda
        self._cuda_context = backend.cuda_context
        with self._cuda_context:
            self._prepare(backend)

    def _prepare(self, backend: TensorRtBackend) -> None:
        rig = backend.bundle.rig
        self._inputs = [*map(input_name, rig.sensors), PRESENT_INPUT]
        shapes = [
            *(sensor.shape for sensor in rig.sensors),
            (len(rig.sensors),),
            (len(rig.classes),),
        ]
        self._stream = self._cuda.Stream()
        self._buffers: dict[str, tuple[Floats, Any]] = {}
        for name, shape in zip([*self._inputs, LOGITS_OUTPUT], shapes, strict=True):
            host = self._cuda.pagelocked_zeros(shape, np.float32)
            self._buffers[name] = host, self._cuda.mem_alloc(host.nbytes)
        self._contexts = {}
        for graph, engine in backend.engines.items():
            context = engine.create_execution_context()
            names = tensor_names(engine)
            for name in names:
                context.set_tensor_address(name, int(self._buffers[name][1]))
            inputs = [
                (index, *self._buffers[name])
                for index, name in enumerate(self._inputs)
                if name in names
            ]
            self._contexts[graph] = context, inputs

    def infer(self, subset: int, windows: Sequence[Floats]) -> Floats:
        with self._cuda_context:
            return self._execute(subset, windows)

    def _execute(self, subset: int, windows: Sequence[Floats]) -> Floats:
        context, inputs = self._contexts[self._bundle.path_for(subset).graph]
        for index, host, device in inputs:
            host[...] = windows[index] if index < len(windows) else mask_of(subset, len(windows))
            self._cuda.memcpy_htod_async(device, host, self._stream)
        if not context.execute_async_v3(self._stream.handle):
            raise ExecutionError("The plain loop could not execute an engine.")
        logits, device = self._buffers[LOGITS_OUTPUT]
        self._cuda.memcpy_dtoh_async(logits, device, self._stream)
        self._stream.synchronize()
        return logits.copy()

    def close(self) -> None:
        with self._cuda_context:
            self._contexts.clear()
            self._buffers.clear()
            self._stream = None
