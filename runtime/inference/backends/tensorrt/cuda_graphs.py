"""CUDA graphs, which launch a whole tick in one call. They need `cuda-bindings`."""

import importlib
from collections.abc import Callable
from typing import Any

from limphome.runtime.inference.backends.base import ExecutionError


def find_graph_driver() -> Any | None:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None


def _checked(call: str, status: Any, *values: Any) -> Any:
    if status != 0:
        raise ExecutionError(f"{call} returned {status!r}")
    return values[0] if values else None


class CudaGraph:
    """What `enqueue` puts on the stream.

    It must have run once before: TensorRT does deferred work then.
    """

    def __init__(self, driver: Any, stream_handle: int, enqueue: Callable[[], None]) -> None:
        self._driver = driver
        self._stream = driver.CUstream(stream_handle)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked("cuStreamBeginCapture", *driver.cuStreamBeginCapture(self._stream, mode))
        graph = None
        try:
            try:
                enqueue()
            finally:
                # End the capture even after a failure, or the stream is of no further use.
                graph = _checked("cuStreamEndCapture", *driver.cuStreamEndCapture(self._stream))
            self._executable = _checked("cuGraphInstantiate", *driver.cuGraphInstantiate(graph, 0))
        finally:
            if graph is not None:
                driver.cuGraphDestroy(graph)

    def launch(self) -> None:
        _checked("cuGraphLaunch", *self._driver.cuGraphLaunch(self._executable, self._stream))

    def close(self) -> None:
        self._driver.cuGraphExecDestroy(self._executable)
