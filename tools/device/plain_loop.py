"""The usual way to run a TensorRT engine from Python, as the self-test's baseline."""

from collections.abc import Sequence
from typing import Any

from limphome.runtime.common.types import Floats
from limphome.runtime.inference.backends.base import ExecutionError
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend, tensor_names
from limphome.runtime.inference.bundle import Outputs, inputs_of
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
        bundle = backend.bundle
        inputs = inputs_of(bundle.rig, None)
        self._inputs = [tensor.name for tensor in inputs]
        self._stream = self._cuda.Stream()
        self._buffers: dict[str, tuple[Floats, Any]] = {}
        for tensor in (*inputs, *bundle.outputs):
            host = self._cuda.pagelocked_zeros((1, *tensor.shape), tensor.dtype)
            self._buffers[tensor.name] = host, self._cuda.mem_alloc(host.nbytes)
        self._outputs = [tensor.name for tensor in bundle.outputs]
        self._contexts = {}
        for graph, engine in backend.engines.items():
            context = engine.create_execution_context()
            names = tensor_names(engine)
            for name in names:
                context.set_tensor_address(name, int(self._buffers[name][1]))
            own = [
                (index, *self._buffers[name])
                for index, name in enumerate(self._inputs)
                if name in names
            ]
            self._contexts[graph] = context, own

    def infer(self, subset: int, windows: Sequence[Floats]) -> Outputs:
        with self._cuda_context:
            return self._execute(subset, windows)

    def _execute(self, subset: int, windows: Sequence[Floats]) -> Outputs:
        context, inputs = self._contexts[self._bundle.path_for(subset).graph]
        for index, host, device in inputs:
            host[...] = windows[index] if index < len(windows) else mask_of(subset, len(windows))
            self._cuda.memcpy_htod_async(device, host, self._stream)
        if not context.execute_async_v3(self._stream.handle):
            raise ExecutionError("The plain loop could not execute an engine.")
        for name in self._outputs:
            self._cuda.memcpy_dtoh_async(*self._buffers[name], self._stream)
        self._stream.synchronize()
        return {name: self._buffers[name][0][0].copy() for name in self._outputs}

    def close(self) -> None:
        with self._cuda_context:
            self._contexts.clear()
            self._buffers.clear()
            self._stream = None
