"""The GPU's primary context, which TensorRT uses too.

Each thread has its own current context, and pycuda aborts the process if a thread ends with
one still current. So it is made current for a `with` block, and no such block may hold a `yield`.
"""

import functools
import threading
from typing import Any

from limphome.runtime.inference.backends.tensorrt.discovery import UnavailableError


class _Depth(threading.local):
    blocks = 0  # that are open in this thread


class CudaContext:
    """Current inside `with`, in any thread. Only the outermost block calls the driver."""

    def __init__(self, primary: Any) -> None:
        self._primary = primary
        self._depth = _Depth()

    def __enter__(self) -> None:
        if not self._depth.blocks:
            self._primary.push()
        self._depth.blocks += 1

    def __exit__(self, *_: object) -> None:
        self._depth.blocks -= 1
        if not self._depth.blocks:
            self._primary.pop()


@functools.cache
def primary_context(cuda: Any) -> CudaContext:
    """Return the process's one context. pycuda detaches it when any object that retains it goes."""
    try:
        return CudaContext(cuda.Device(0).retain_primary_context())
    except cuda.Error as error:
        raise UnavailableError(f"CUDA cannot start ({error})") from error
