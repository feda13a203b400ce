"""Deriving the graphs for a tick, and those for batches, from the one traced graph."""

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

from limphome.export.graphs.tidying import tidied
from limphome.runtime.inference.bundle import (
    AVAILABLE_INPUT,
    PRESENT_INPUT,
    input_name,
)
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import mask_of


def split_at_presence(traced: ModelProto) -> tuple[ModelProto, ModelProto]:
    """Return the encoders, which do not depend on `present`, and the head, which is the rest."""
    inputs = [value.name for value in traced.graph.input if value.name != PRESENT_INPUT]
    outputs = [value.name for value in traced.graph.output]
    encoded = set(inputs)
    mixed = {PRESENT_INPUT}
    crossing: dict[str, None] = {}
    for node in traced.graph.node:
        if mixed.intersection(node.input) or not set(outputs).isdisjoint(node.output):
            mixed.update(node.output)
            crossing |= dict.fromkeys(name for name in node.input if name in encoded)
        elif encoded.intersection(node.input):
            encoded.update(node.output)
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(traced))
    return (
        extractor.extract_model(inputs, list(crossing)),
        extractor.extract_model([*crossing, PRESENT_INPUT], outputs),
    )


def masked_graph(traced: ModelProto) -> ModelProto:
    """Return the masked graph for one tick: static shapes, and one mask for guard and module."""
    model = _copy(traced)
    (available,) = (value for value in model.graph.input if value.name == AVAILABLE_INPUT)
    model.graph.input.remove(available)
    for node in model.graph.node:
        node.input[:] = [PRESENT_INPUT if name == AVAILABLE_INPUT else name for name in node.input]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return tidied(model)


def subset_graph(masked: ModelProto, rig: Rig, subset: int) -> ModelProto:
    """Make `present` and the absent inputs constants, and fold away what depends only on them."""
    present = mask_of(subset, len(rig.sensors))
    constants = {PRESENT_INPUT: present[None].astype(np.float32)}
    for sensor, here in zip(rig.sensors, present, strict=True):
        if not here:
            # The guard swaps it out.
            constants[input_name(sensor)] = np.zeros((1, *sensor.shape), np.float32)
    model = _copy(masked)
    for value in list(model.graph.input):
        if value.name in constants:
            model.graph.input.remove(value)
            model.graph.initializer.append(
                numpy_helper.from_array(constants[value.name], value.name)
            )
    return tidied(model)


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    return copy
