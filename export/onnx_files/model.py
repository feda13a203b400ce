"""An ONNX file, matched to a rig."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, helper

from limphome.export.graphs.editing import graphs_in, prune
from limphome.export.graphs.tensorrt_checks import data_dependent_shapes, refuse
from limphome.export.graphs.tidying import tidied
from limphome.export.onnx_files.adapters import adapt
from limphome.export.onnx_files.loading import load_model, require_standard_operators
from limphome.export.onnx_files.matching import match_inputs, match_outputs
from limphome.export.onnx_files.opsets import expanded, in_our_opset
from limphome.export.onnx_files.original import Original, trial_windows
from limphome.export.onnx_files.ports import Input, Output, Shape, require_numeric, text_of
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError, InputError, LimphomeError, cause_of, suggest
from limphome.runtime.rig.feeds import Sensor

log = logging.getLogger(__name__)

ZEROS = "zeros"
BATCH = "batch"


@dataclass(frozen=True)
class WantedOutput:
    target: str  # the name that the user knows
    name: str  # what the output must be called in our graph
    shapes: tuple[tuple[int, ...], ...]  # those allowed, without the batch axis


class OnnxModel:
    """`input_names` and `output_names` go from the file's names to the rig's."""

    def __init__(
        self,
        path: Path,
        sensors: Sequence[Sensor],
        outputs: Sequence[WantedOutput],
        *,
        input_names: Mapping[str, str],
        output_names: Mapping[str, str],
        absent: str | None,
    ) -> None:
        if absent not in (None, ZEROS):
            raise InputError(f"There is no --absent {absent!r}. {suggest(absent or '', [ZEROS])}")
        self._path = path
        self._sensors = sensors
        self._zero_absent = absent == ZEROS
        self._model = load_model(path)
        graph = self._model.graph
        self._windows, self._present = match_inputs(graph, sensors, input_names)
        if not (self._present or self._zero_absent or len(sensors) == 1):
            raise InputError(
                f"{path} has no input `present`, so it cannot be told which sensors are absent. If "
                "it was trained with each dropped sensor's input set to zero, add --absent zeros. "
                "Otherwise give it an input `present`, [batch, sensors], of ones and zeros."
            )
        aliases = {wanted.target: wanted.name for wanted in outputs}
        names = [value.name for value in match_outputs(graph, aliases, output_names)]
        inputs = [*self._windows, *filter(None, [self._present])]
        _declare(self._model, inputs, names)
        refuse(data_dependent_shapes(graph))
        require_standard_operators(self._model, path)
        self._original, shapes = self._first_run(inputs)
        self._outputs = list(map(_output_for, names, outputs, shapes))
        trial = self._batches(*trial_windows([sensor.shape for sensor in sensors]))
        self._takes_batches = not _may_squeeze_batch(graph) and self._original.takes_batches(trial)
        if not self._takes_batches:
            log.info(
                "%s was not seen to work on a batch, so audits and replays will run it one window "
                "at a time.",
                path,
            )

    def outputs(self, windows: Sequence[Floats], present: Floats) -> dict[str, Floats]:
        """Return what the file's own graph gives, as [batch, *shape] by `WantedOutput.name`."""
        run = self._original.run if self._takes_batches else self._original.run_singly
        results = run(self._batches(windows, present))
        return {
            output.new_name: result.reshape(len(present), *output.shape)
            for output, result in zip(self._outputs, results, strict=True)
        }

    def graph(self) -> ModelProto:
        """Return the model in our opset, from each sensor's window and `present` to the outputs.

        Its batch is symbolic if the model works for any, and otherwise 1.
        """
        try:
            model = in_our_opset(self._model)
            adapt(
                model,
                list(zip(self._sensors, self._windows, strict=True)),
                self._present,
                self._outputs,
                zero_absent=self._zero_absent,
                batch=BATCH if self._takes_batches else 1,
            )
            return tidied(model)
        except LimphomeError:
            raise
        except Exception as error:  # the inliner, the optimiser and the checker raise all kinds
            raise CheckError(f"{self._path} cannot be converted: {cause_of(error)}.") from error

    def _batches(self, windows: Sequence[Floats], present: Floats) -> list[Floats]:
        """Return a batch for each of the file's inputs."""
        if self._zero_absent:
            windows = [
                np.where(flags[:, None, None] > 0.5, window, np.float32(0))
                for window, flags in zip(windows, present.T, strict=True)
            ]
        return [*windows, present] if self._present else list(windows)

    def _first_run(self, inputs: Sequence[Input]) -> tuple[Original, list[Shape]]:
        """Also return the outputs' shapes for one window, which a file need not declare."""
        windows = [np.zeros((1, *sensor.shape), np.float32) for sensor in self._sensors]
        present = np.ones((1, len(windows)), np.float32)

        def run(model: ModelProto) -> tuple[Original, list[Shape]]:
            original = Original(model, inputs, str(self._path))
            results = original.run(self._batches(windows, present))
            return original, [result.shape for result in results]

        try:
            return run(self._model)
        except LimphomeError:
            # ONNX Runtime's own Attention refuses a mask that is broadcast over the queries, as
            # PyTorch's padding masks are, but it runs the operator's definition.
            with contextlib.suppress(Exception):
                return run(expanded(self._model))
            raise


def _declare(model: ModelProto, inputs: Sequence[Input], outputs: Sequence[str]) -> None:
    """Keep only these outputs, and drop each declared shape that could hide what the nodes do."""
    graph = model.graph
    del graph.input[:]
    for port in inputs:
        shape: list[int | str] = [BATCH] if port.has_batch else []
        shape += port.file_shape
        graph.input.append(helper.make_tensor_value_info(port.name, port.element_type, shape))
    declared = {value.name: value for value in graph.output}
    kept = []
    for name in outputs:
        require_numeric(declared[name])
        element_type = declared[name].type.tensor_type.elem_type
        kept.append(helper.make_tensor_value_info(name, element_type, None))
    del graph.output[:]
    graph.output.extend(kept)
    for part in graphs_in(graph):
        del part.value_info[:]
    prune(graph)


def _may_squeeze_batch(graph: GraphProto) -> bool:
    """A Squeeze with no axes also drops a batch of one, which the optimiser does not allow for."""
    return any(node.op_type == "Squeeze" and not any(node.input[1:]) for node in graph.node)


def _output_for(name: str, wanted: WantedOutput, found: Shape) -> Output:
    """`found` is the shape for one window, which may lack the batch axis."""
    with_batch = [shape for shape in wanted.shapes if found == (1, *shape)]
    if with_batch or found in wanted.shapes:
        return Output(name, wanted.name, with_batch[0] if with_batch else found)
    allowed = " or ".join(text_of([BATCH, *shape]) for shape in wanted.shapes)
    raise InputError(
        f"The model's output {name} is {text_of(found)} for a batch of 1, and the target "
        f"{wanted.target} must be {allowed}. Check the rig, or use --output NAME={wanted.target} "
        "if another output gives it."
    )
