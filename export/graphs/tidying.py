"""Making a graph small, acceptable to TensorRT, and free of what the exporter noted in it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import onnxslim
from onnx import ModelProto

from limphome.export.graphs.masks import make_masks_finite
from limphome.export.graphs.rewrites import rewrite_for_tensorrt, spell_constants_as_tensors

IR_VERSION = 10  # the newest that the oldest supported ONNX Runtime loads


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter and its optimisers, which report their progress at length."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def tidied(model: ModelProto) -> ModelProto:
    spell_constants_as_tensors(model.graph)
    with quiet():
        slim: ModelProto = onnxslim.slim(model)
    rewrite_for_tensorrt(slim.graph)
    make_masks_finite(slim.graph)
    # The optimiser drops an input that nothing reads, such as `present` in a rig with one sensor.
    del slim.graph.input[:]
    slim.graph.input.extend(model.graph.input)
    slim.ir_version = min(slim.ir_version, IR_VERSION)
    # The exporter notes source paths and stack traces, which have no place in a bundle that is
    # passed around.
    graph = slim.graph
    parts: list[Any] = [
        slim,
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ]
    for part in parts:
        del part.metadata_props[:]
        part.doc_string = ""
    onnx.checker.check_model(slim)
    return slim
