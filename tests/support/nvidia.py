"""A strict test double of pycuda and cuda-bindings, and the GPU behind them.

Queued work happens only at a synchronise, memory starts as NaN, and every call checks what the real
libraries leave undefined: the thread's context, and the lifetime of memory. What happens in a
destructor or at a thread's end cannot raise, so it is listed by `Gpu.leftovers`.
"""

import enum
import threading
import types
import weakref

import numpy as np

from support.tensorrt_double import MisuseError, module_of, tensorrt_module


class CudaError(Exception):
    pass


class _ContextStack:
    """One thread's pushed contexts. It goes when the thread ends."""

    def __init__(self, misuses):
        self.depth = 0
        self._misuses = misuses

    def __del__(self):
        if self.depth:
            self._misuses.append("pycuda aborts: a thread ended with a context pushed")


class Gpu:
    """The state behind the doubles. `modules` are put into `sys.modules`."""

    def __init__(self, version="10.3.0", name="Double Orin", graphs=True):
        self.version, self.name, self.integrated = version, name, True
        self.initialised = False
        self._thread = threading.local()
        self._stacks = weakref.WeakSet()
        self._misuses = []
        self.memory = {}  # by address
        self.pinned = weakref.WeakValueDictionary()  # by address
        self.streams = weakref.WeakValueDictionary()
        self.graphs = {}
        self.objects = weakref.WeakSet()  # what must be released in the context
        self.calls = []
        self.builds = []  # the timing cache that each started from
        self.executed = []
        self.spoil = None  # a function that every output goes through
        self.failing = set()  # names of calls that fail
        self._next_address = 0x10000
        self.modules = {
            "tensorrt": tensorrt_module(self),
            "cuda.bindings.driver": _bindings(self) if graphs else None,
        }
        self.modules["pycuda.driver"] = _pycuda(self)

    @property
    def stack(self):
        if not hasattr(self._thread, "stack"):
            self._thread.stack = _ContextStack(self._misuses)
            self._stacks.add(self._thread.stack)
        return self._thread.stack

    def track(self, resource):
        self.objects.add(resource)
        weakref.finalize(resource, self.released, type(resource).__name__).atexit = False

    def released(self, kind):
        if not self.stack.depth:
            self._misuses.append(f"{kind} was released with no current context")

    def call(self, name):
        if not self.stack.depth:
            raise MisuseError(f"{name} was called in a thread with no current context")
        self.calls.append(name)

    def new_address(self, size):
        address, self._next_address = (
            self._next_address,
            self._next_address + (size // 256 + 2) * 256,
        )
        return address

    def at(self, address, size):
        mapped = {start: block for start, block in self.pinned.items() if block.mapped}
        for start, block in {**self.memory, **mapped}.items():
            if start <= address and address + size <= start + len(block):
                return np.frombuffer(block, np.uint8, size, address - start)
        raise MisuseError(f"{size} bytes at {address:#x} are not allocated, or were freed")

    def queue(self, stream_handle, job):
        stream = self.streams[stream_handle]
        (stream.work if stream.captured is None else stream.captured).append(job)

    def launch(self, stream_handle, job, reads, writes):
        """Queue an engine's work, which touches only these spans of memory.

        Tell whether it was accepted.
        """
        self.queue(stream_handle, job)
        return True

    def pinned_bytes(self, array):
        if not any(
            np.shares_memory(array, np.frombuffer(each, np.uint8)) for each in self.pinned.values()
        ):
            raise MisuseError("an asynchronous copy needs pinned memory")
        return array.reshape(-1).view(np.uint8)

    def leftovers(self):
        pushed = ["a pushed context" for stack in self._stacks if stack.depth]
        return [*self.memory, *self.pinned, *self.graphs, *self.objects, *pushed, *self._misuses]


def _pycuda(gpu):
    Error = CudaError
    device_attribute = types.SimpleNamespace(INTEGRATED=18)
    host_alloc_flags = types.SimpleNamespace(DEVICEMAP=2)

    def _call(name):
        gpu.call(name)
        if name in gpu.failing:
            raise Error(f"{name} failed: an illegal memory access was encountered")

    def init():
        gpu.initialised = True

    class Context:
        def push(self):
            gpu.stack.depth += 1
            gpu.call("push")

        def pop(self):
            gpu.call("pop")
            gpu.stack.depth -= 1

    class Device:
        def __init__(self, number):
            if not gpu.initialised:
                raise MisuseError("CUDA is not initialised")

        def name(self):
            return gpu.name

        def compute_capability(self):
            return 8, 7

        def get_attribute(self, attribute):
            return {device_attribute.INTEGRATED: int(gpu.integrated)}[attribute]

        def retain_primary_context(self):
            if "retain_primary_context" in gpu.failing:
                raise Error("cuDevicePrimaryCtxRetain failed: out of memory")
            return Context()

    class DeviceAllocation:
        def __init__(self, size):
            self._address = gpu.new_address(size)
            gpu.memory[self._address] = bytearray(b"\xff" * size)

        def __int__(self):
            return self._address

        def __del__(self):
            gpu.memory.pop(self._address, None)
            gpu.released("DeviceAllocation")

    def mem_alloc(size):
        _call("mem_alloc")
        return DeviceAllocation(size)

    class PagelockedHostAllocation(bytearray):
        def get_device_pointer(self):
            if not self.mapped:
                raise Error("cuMemHostGetDevicePointer failed: invalid argument")
            return self.address

    def pagelocked_zeros(shape, dtype, mem_flags=0):
        _call("pagelocked_zeros")
        block = PagelockedHostAllocation(np.zeros(shape, dtype).nbytes)
        block.address, block.mapped = (
            gpu.new_address(len(block)),
            mem_flags == host_alloc_flags.DEVICEMAP,
        )
        gpu.pinned[block.address] = block
        return np.ndarray(shape, dtype, block)

    class Stream:
        def __init__(self):
            _call("Stream")
            self.handle, self.work, self.captured = id(self), [], None
            gpu.streams[self.handle] = self
            gpu.track(self)

        def synchronize(self):
            if self.captured is not None:
                raise MisuseError("a stream in capture cannot be synchronised")
            work, self.work = self.work, []
            _call("synchronize")
            for job in work:
                job()

    def memcpy_htod_async(dest, src, stream):
        _call("memcpy_htod_async")
        host = gpu.pinned_bytes(src)
        gpu.queue(stream.handle, lambda: np.copyto(gpu.at(int(dest), len(host)), host))

    def memcpy_dtoh_async(dest, src, stream):
        _call("memcpy_dtoh_async")
        host = gpu.pinned_bytes(dest)
        gpu.queue(stream.handle, lambda: np.copyto(host, gpu.at(int(src), len(host))))

    return module_of("pycuda.driver", locals())


def _bindings(gpu):
    CUstream = int
    CUstreamCaptureMode = enum.Enum("CUstreamCaptureMode", ["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])

    def _status(name):
        gpu.call(name)
        return 901 if name in gpu.failing else 0

    def _keep(jobs):
        gpu.graphs[handle := gpu.new_address(0)] = jobs
        return handle

    def cuStreamBeginCapture(stream, mode):
        if not (status := _status("cuStreamBeginCapture")):
            gpu.streams[stream].captured = []
        return (status,)

    def cuStreamEndCapture(stream):
        jobs, gpu.streams[stream].captured = gpu.streams[stream].captured, None
        return (status, None) if (status := _status("cuStreamEndCapture")) else (0, _keep(jobs))

    def cuGraphInstantiate(graph, flags):
        return (
            (status, None)
            if (status := _status("cuGraphInstantiate"))
            else (0, _keep(gpu.graphs[graph]))
        )

    def cuGraphLaunch(executable, stream):
        if not (status := _status("cuGraphLaunch")):
            gpu.streams[stream].work += gpu.graphs[executable]
        return (status,)

    def cuGraphDestroy(graph):
        del gpu.graphs[graph]
        return (_status("cuGraphDestroy"),)

    cuGraphExecDestroy = cuGraphDestroy
    return module_of("cuda.bindings.driver", locals())
