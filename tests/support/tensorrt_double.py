"""A strict test double of TensorRT, whose engine is ONNX Runtime.

It has only the names that Limphome uses, and takes no others. test_bindings.py holds each of them,
with its parameters, against the real bindings. It shows nothing of TensorRT's own kernels, numerics
or speed.
"""

import enum
import types
import weakref
from importlib.machinery import ModuleSpec

import numpy as np
import onnx

from limphome.runtime.inference.backends.onnx_runtime import open_session

SCRATCH_BYTES = 4096


class MisuseError(AssertionError):
    """Something that the real libraries would crash on, or silently get wrong."""


class _Closed:
    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise MisuseError(f"{type(self).__name__} has no attribute {name}")
        super().__setattr__(name, value)


def module_of(name, members):
    module = types.ModuleType(name)
    vars(module).update({key: value for key, value in members.items() if key != "gpu"})
    module.__spec__ = ModuleSpec(name, None)  # PyTorch's exporter asks for it
    return module


def tensorrt_module(gpu):
    __version__ = gpu.version

    class NetworkDefinitionCreationFlag(enum.IntEnum):
        STRONGLY_TYPED = 1 if gpu.version.startswith("10.") else 0

    BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])
    MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
    ExecutionContextAllocationStrategy = enum.Enum(
        "ExecutionContextAllocationStrategy", ["STATIC", "USER_MANAGED"]
    )

    class ILogger(_Closed):
        ERROR = 1

        def log(self, severity, msg):
            raise NotImplementedError

    class INetworkDefinition(_Closed):
        num_layers = 0

    class OnnxParser(_Closed):
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, model):
            assert type(model) is str
            self._network._model = onnx.load(model)
            self._network.num_layers = len(self._network._model.graph.node)
            self.num_errors = int("parse_from_file" in gpu.failing)
            return not self.num_errors

        def get_error(self, index):
            return f"error {index} of the parser"

    class ITimingCache(_Closed):
        def serialize(self):
            return memoryview(self._content)

    class IBuilderConfig(_Closed):
        max_aux_streams = -1
        _tf32 = True

        def set_memory_pool_limit(self, pool, pool_size):
            assert isinstance(pool, MemoryPoolType)

        def clear_flag(self, flag):
            self._tf32 &= flag != BuilderFlag.TF32

        def create_timing_cache(self, serialized_timing_cache):
            cache = ITimingCache()
            cache._content = bytes(serialized_timing_cache)
            return cache

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = weakref.ref(cache)  # the caller must keep it alive
            return True

    def _stamp():
        return f"{gpu.version} {gpu.name}\n".encode()

    def _start(name, logger):
        gpu.call(name)
        if name in gpu.failing:
            logger.log(ILogger.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    class Builder(_Closed):
        def __init__(self, logger):
            _start("Builder", logger)
            self._logger = logger

        def create_network(self, flags):
            if flags != 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED:
                raise MisuseError("the network is not strongly typed")
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def build_serialized_network(self, network, config):
            if config._tf32:
                raise MisuseError("TF32 is on, so FP32 would have a 10-bit mantissa")
            if "build_serialized_network" in gpu.failing:
                self._logger.log(ILogger.ERROR, "no tactic fits")
                return None
            gpu.builds.append(config._timings()._content)
            config._timings()._content += b"."
            return memoryview(_stamp() + network._model.SerializeToString())

    class Runtime(_Closed):
        def __init__(self, logger):
            _start("Runtime", logger)
            gpu.track(self)

        def deserialize_cuda_engine(self, serialized_engine):
            gpu.call("deserialize_cuda_engine")
            if not serialized_engine.startswith(_stamp()):
                return None
            engine = ICudaEngine()
            engine._session = session = open_session(
                serialized_engine.removeprefix(_stamp()), threads=1
            )
            engine._shapes = {
                each.name: each.shape for each in (*session.get_inputs(), *session.get_outputs())
            }
            engine.num_io_tensors = len(engine._shapes)
            engine.device_memory_size_v2 = SCRATCH_BYTES * len(engine._shapes)
            gpu.track(engine)
            return engine

    class ICudaEngine(_Closed):
        num_io_tensors = device_memory_size_v2 = 0

        def get_tensor_name(self, index):
            return list(self._shapes)[index]

        def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
            gpu.call("create_execution_context")
            context = IExecutionContext()
            context._engine, context._addresses = weakref.ref(self), {}
            context._scratch = (
                None if strategy == ExecutionContextAllocationStrategy.USER_MANAGED else ()
            )
            gpu.track(context)
            return context

    class IExecutionContext(_Closed):
        def set_device_memory(self, memory, size):
            if size < self._engine().device_memory_size_v2:
                raise MisuseError("the scratch block is too small")
            self._scratch = memory, size

        def set_tensor_address(self, name, memory):
            if name not in self._engine()._shapes or type(memory) is not int or memory % 256:
                raise MisuseError(f"{name} is no tensor, or {memory!r} is no aligned address")
            self._addresses[name] = memory
            return True

        def execute_async_v3(self, stream_handle):
            gpu.call("execute_async_v3")
            if self._engine() is None:
                raise MisuseError("the engine was freed before its context")
            session, shapes = self._engine()._session, self._engine()._shapes
            addresses, scratch = dict(self._addresses), self._scratch
            if shapes.keys() - addresses.keys() or scratch is None:
                raise MisuseError(
                    "an address is not set: "
                    f"{shapes.keys() - addresses.keys() or 'the scratch block'}"
                )

            spans = {
                name: (addresses[name], 4 * int(np.prod(shape))) for name, shape in shapes.items()
            }

            def tensor(name):
                return gpu.at(*spans[name]).view(np.float32).reshape(shapes[name])

            def execute():
                if scratch:
                    gpu.at(*scratch)[:] = 0xFF
                inputs = {each.name: tensor(each.name) for each in session.get_inputs()}
                for output, values in zip(
                    session.get_outputs(), session.run(None, inputs), strict=True
                ):
                    tensor(output.name)[...] = gpu.spoil(values) if gpu.spoil else values
                gpu.executed.append(sorted(inputs))

            if "execute_async_v3" in gpu.failing:
                return False
            reads = [spans[each.name] for each in session.get_inputs()]
            writes = [spans[output.name] for output in session.get_outputs()]
            writes += [scratch] if scratch else []
            return gpu.launch(stream_handle, execute, reads, writes)

    return module_of("tensorrt", locals())
