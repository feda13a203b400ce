"""TensorRT through pycuda. All paths share one stream, the buffers and one scratch block."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.backends.base import Backend, ExecutionError, drop_locals
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.backends.tensorrt.buffers import Buffers, Bytes
from limphome.runtime.inference.backends.tensorrt.cuda_context import CudaContext, primary_context
from limphome.runtime.inference.backends.tensorrt.cuda_graphs import CudaGraph, find_graph_driver
from limphome.runtime.inference.backends.tensorrt.engines import Engines
from limphome.runtime.inference.bundle import (
    Bundle,
    ModelPath,
    Outputs,
)

log = logging.getLogger(__name__)


@dataclass
class _Path:
    context: Any
    upload: tuple[int, Bytes]
    graph: CudaGraph | None = None


def tensor_names(engine: Any) -> list[str]:
    return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]


class _Resources:
    """What a back end has on the GPU.

    It stands apart so that it can be released once that is gone.
    """

    buffers: Buffers

    def __init__(self, cuda: Any, context: CudaContext) -> None:
        self._cuda = cuda
        self._context = context
        self.lock = threading.RLock()  # so that the process's exit waits for a daemon thread's call
        self.stream: Any = None
        self.runtime: Any = None
        self.engines: dict[str, Any] = {}
        self.paths: dict[str, _Path] = {}

    def release(self) -> None:
        """Free each thing before what it rests on."""
        with self.lock, self._context:
            if self.stream is not None:
                with contextlib.suppress(self._cuda.Error):
                    # A failed tick may have left work queued.
                    self.stream.synchronize()
            for graph in filter(None, [path.graph for path in self.paths.values()]):
                graph.close()
            self.paths.clear()
            self.engines.clear()
            self.runtime = None
            self.stream = None
            vars(self).pop("buffers", None)


class TensorRtBackend(Backend):
    """Leaves no CUDA context current between calls.

    If nobody closes it, it closes when dropped or at exit.
    """

    name = "tensorrt"

    def __init__(self, bundle: Bundle, *, mapped: bool | None = None) -> None:
        super().__init__(bundle)
        # The GPU comes first, since loading an engine with no driver can crash.
        self.cuda, device = discovery.find_gpu()
        self._trt = discovery.find_tensorrt()
        self.description = f"{discovery.title_of(self._trt)} on {device.name()}"
        self.integrated = bool(device.get_attribute(self.cuda.device_attribute.INTEGRATED))
        self.cache = Engines(bundle, self._trt, device)
        self.mapped = self.cache.prefers_mapped if mapped is None else mapped
        self.cuda_context = primary_context(self.cuda)
        self._gpu = _Resources(self.cuda, self.cuda_context)
        self._release = weakref.finalize(self, self._gpu.release)
        with self._gpu.lock, self.cuda_context, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self)
            try:
                self._gpu.buffers = Buffers(self.cuda, bundle, mapped=self.mapped)
                self._gpu.stream = self.cuda.Stream()
                self._load_engines()
                self._make_paths()
                self._capture_graphs()
            except (self.cuda.Error, ExecutionError) as error:
                raise CheckError(f"{self.description} could not be made ready: {error}.") from error
            on_failure.pop_all()

    @property
    def engines(self) -> dict[str, Any]:
        """The loaded engines, by graph."""
        return self._gpu.engines

    @property
    def uses_graphs(self) -> bool:
        return all(path.graph for path in self._gpu.paths.values())

    def _load_engines(self) -> None:
        plans = self.cache.plans()
        self._gpu.runtime = discovery.new_runtime(self._trt)
        for path in self.bundle.paths.values():
            self.engines[path.graph] = self._load(path, plans[path.graph])

    def _load(self, path: ModelPath, plan: bytes) -> Any:
        engine = self._gpu.runtime.deserialize_cuda_engine(plan)
        if engine is None:
            log.warning("TensorRT refuses %s, so it is built again.", self.cache.file_of(path))
            engine = self._gpu.runtime.deserialize_cuda_engine(self.cache.build(path))
            if engine is None:
                raise CheckError(
                    f"{self.description} cannot load {self.cache.file_of(path)}, freshly built."
                )
        return engine

    def _make_paths(self) -> None:
        scratch_size = max(1, *(engine.device_memory_size_v2 for engine in self.engines.values()))
        scratch = self._gpu.buffers.allocate(scratch_size)
        for graph, engine in self.engines.items():
            context = engine.create_execution_context(
                self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            if context is None:
                raise ExecutionError(f"there is no context for {graph}")
            context.set_device_memory(scratch, scratch_size)
            names = tensor_names(engine)
            if not all(
                context.set_tensor_address(name, self._gpu.buffers.addresses[name])
                for name in names
            ):
                raise ExecutionError(f"an address for {graph} was refused")
            self._gpu.paths[graph] = _Path(context, self._gpu.buffers.upload_for(names))

    def _capture_graphs(self) -> None:
        driver = find_graph_driver()
        if driver is None:
            return
        for name, path in self._gpu.paths.items():
            self._enqueue(path)
            self._gpu.stream.synchronize()
            try:
                path.graph = CudaGraph(
                    driver, self._gpu.stream.handle, partial(self._enqueue, path)
                )
            except (self.cuda.Error, ExecutionError, RuntimeError) as error:
                log.warning(
                    "%s runs without a CUDA graph, since its capture failed: %s.", name, str(error)
                )

    def _enqueue(self, path: _Path) -> None:
        stream = self._gpu.stream
        if not self.mapped:
            self.cuda.memcpy_htod_async(*path.upload, stream)
        if not path.context.execute_async_v3(stream.handle):
            raise ExecutionError("the engine did not launch")
        if not self.mapped:
            self.cuda.memcpy_dtoh_async(*self._gpu.buffers.download, stream)

    def held(self) -> contextlib.AbstractContextManager[None]:
        # A daemon thread ends wherever it stands when the process exits, so it may hold nothing.
        return super().held() if threading.current_thread().daemon else self.cuda_context

    def execute(self, graph: str, inputs: Mapping[str, Floats]) -> Outputs:
        with self._gpu.lock:
            if not self._gpu.paths:
                raise ExecutionError(f"{self.description} is closed.")
            try:
                with self.cuda_context:
                    return self._launch(self._gpu.paths[graph], inputs)
            except (self.cuda.Error, ExecutionError) as error:
                drop_locals(error)
                raise ExecutionError(f"{self.description} failed: {error}.") from error

    def _launch(self, path: _Path, inputs: Mapping[str, Floats]) -> Outputs:
        host = self._gpu.buffers.host
        for name, values in inputs.items():
            host[name][...] = values
        if path.graph:
            path.graph.launch()
        else:
            self._enqueue(path)
        self._gpu.stream.synchronize()
        return {tensor.name: host[tensor.name].copy() for tensor in self._outputs}

    def infer_many(self, subsets: Ints, windows: Sequence[Windows]) -> Outputs:
        with self.held():
            return self.infer_each(subsets, windows)

    def close(self) -> None:
        self._release()
