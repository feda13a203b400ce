"""Run in a process of its own: the real pycuda and cuda-bindings, a mock libcuda, and the TensorRT
double.
"""

import ctypes
import json
import sys

import numpy as np

from limphome.runtime import load_bundle
from limphome.runtime.inference.backends.selection import open_for_run
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend
from limphome.tools.device.selftest import selftest
from support import gpu_trials
from support.gpu_trials import in_new_thread
from support.nvidia import Gpu

driver = ctypes.CDLL("libcuda.so.1")
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class DriverGpu(Gpu):
    """The double's engines work on the driver's memory, from the driver's streams."""

    def call(self, name):
        assert driver.mock_depth(), f"{name} was called with no current context"

    def released(self, kind):
        if not driver.mock_depth():
            print(f"{kind} was released with no current context", file=sys.stderr)

    def at(self, address, size):
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def queue(self, stream_handle, job):
        # kept alive, for graphs to call
        self.calls.append(function := HostFunction(lambda _: job()))
        assert driver.cuLaunchHostFunc(ctypes.c_void_p(stream_handle), function, None) == 0


def ticks(gpu, bundle, mode):
    if mode == "plain":
        sys.modules["cuda.bindings.driver"] = None
    calls = ctypes.c_int.in_dll(driver, "mock_calls")
    window = [sensor[0] for sensor in bundle.known.windows]
    found = {}
    for mapped in (False, True):
        with TensorRtBackend(bundle, mapped=mapped).checked() as backend, backend.held():
            found["graphs"] = backend.uses_graphs
            before = calls.value
            backend.infer(1, window)
            found["mapped calls" if mapped else "copied calls"] = calls.value - before
    result = selftest(bundle, backend="tensorrt", duration_s=0.1)
    found["selftest"] = result.passed and result.share_of_plain_loop > 0 and sorted(result.memory)
    with TensorRtBackend(bundle, mapped=False) as backend:
        found["other thread"] = (
            in_new_thread(backend.infer, 1, window)["logits"].tolist()
            == backend.infer(1, window)["logits"].tolist()
        )
    with open_for_run(bundle) as backend:
        ctypes.c_int.in_dll(driver, "mock_broken").value = 1
        backend.check_known()
        found["failure"] = backend.take_failure()
    return found


def no_start(gpu, bundle, call):
    gpu.failing.add(call)
    with open_for_run(bundle) as backend:
        return [backend.name, backend.take_failure()]


def threads(gpu, bundle, drive):
    return gpu_trials.threads(bundle, drive)


def main(trial, folder, argument):
    gpu = DriverGpu()
    sys.modules["tensorrt"] = gpu.modules["tensorrt"]
    print(json.dumps(globals()[trial](gpu, load_bundle(folder), argument)))


if __name__ == "__main__":
    main(*sys.argv[1:])
