import importlib.util

import pytest

from limphome.runtime.inference.backends.tensorrt import discovery


@pytest.fixture(scope="session")
def compiles(need):
    """Tell whether the real compiler of TensorRT for RTX builds a graph."""
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx")
    trt = importlib.import_module("tensorrt_rtx")
    logger = discovery.logger_of(trt)
    builder = trt.Builder(logger)

    def build(model):
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(model.SerializeToString()):
            return False
        return (
            builder.build_serialized_network(network, builder.create_builder_config()) is not None
        )

    return build
