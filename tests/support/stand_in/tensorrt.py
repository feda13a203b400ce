"""With this folder on PYTHONPATH, the TensorRT double works on a real GPU that has no TensorRT.

Kernels fetch an engine's inputs and deliver its outputs, on the stream that it is given. Between
them, in the stream's order, ONNX Runtime does the arithmetic on the CPU.
"""

import ctypes
import sys

import numpy as np

from support import kernels
from support.nvidia import Gpu

MIRROR_BYTES = 64 * 2**20
MAPPED = 2  # CU_MEMHOSTALLOC_DEVICEMAP

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def has_context():
    context = ctypes.c_void_p()
    kernels.driver.cuCtxGetCurrent(ctypes.byref(context))
    return bool(context)


class RealGpu(Gpu):
    def __init__(self):
        super().__init__(version="99.0.stand-in")
        self._mirrors = {}  # the address of each span's twin in mapped memory
        self._free = ctypes.c_void_p()
        self._used = 0
        self._functions = []  # kept alive, for graphs to call

    def call(self, name):
        assert has_context(), f"{name} was called with no current context"

    def released(self, kind):
        if not has_context():
            print(f"{kind} was released with no current context", file=sys.stderr)

    def _mirror_of(self, address, size):
        if not self._free:
            kernels.call(
                "cuMemHostAlloc", ctypes.byref(self._free), ctypes.c_size_t(MIRROR_BYTES), MAPPED
            )
        if (address, size) not in self._mirrors:
            self._mirrors[address, size] = self._free.value + self._used
            self._used += size
            assert self._used <= MIRROR_BYTES
        return self._mirrors[address, size]

    def at(self, address, size):
        return np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(self._mirrors[address, size])
        )

    def launch(self, stream_handle, job, reads, writes):
        mirrors = {span: self._mirror_of(*span) for span in (*reads, *writes)}
        function = HostFunction(lambda _: job())
        self._functions.append(function)
        try:
            for address, size in reads:
                kernels.copy(stream_handle, mirrors[address, size], address, size)
            kernels.call("cuLaunchHostFunc", ctypes.c_void_p(stream_handle), function, None)
            for address, size in writes:
                kernels.copy(stream_handle, address, mirrors[address, size], size)
        except OSError:
            return False
        return True


sys.modules[__name__] = RealGpu().modules["tensorrt"]
