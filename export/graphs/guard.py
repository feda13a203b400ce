"""The guard, which swaps each absent input for a real window before the model can see it.

Zeros would not do: they make NaN in a model that scales each window by itself. The guard has a mask
of its own, `available`, so that what it and the model compute before `present` matters can be
shared by subsets.
"""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, helper

from limphome.export.graphs.editing import NodeWriter, replace_nodes
from limphome.runtime.common.types import Floats
from limphome.runtime.inference.bundle import AVAILABLE_INPUT, PRESENT_INPUT, input_name
from limphome.runtime.rig.spec import Rig


def guarded(model: ModelProto, rig: Rig, stand_ins: Sequence[Floats]) -> ModelProto:
    """Return a copy of a model's graph with the guard in front, and the input `available`."""
    copy = ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    writer = NodeWriter(graph, "guard")
    half = writer.constant(0.5)
    swapped = {}
    for index, (sensor, stand_in) in enumerate(zip(rig.sensors, stand_ins, strict=True)):
        # These indices give [batch, 1, 1], which spreads over a window.
        flag = writer.add("Gather", AVAILABLE_INPUT, writer.constant([[index]], np.int64), axis=1)
        here = writer.add("Greater", flag, half)
        window = input_name(sensor)
        swapped[window] = writer.add("Where", here, window, writer.constant(stand_in))
    for node in graph.node:
        node.input[:] = [swapped.get(name, name) for name in node.input]
    replace_nodes(graph, [*writer.nodes, *graph.node])
    (present,) = (value for value in graph.input if value.name == PRESENT_INPUT)
    graph.input.append(helper.make_value_info(AVAILABLE_INPUT, present.type))
    return copy
