"""A PyTorch module as a `Model`: run on arrays, and traced once into ONNX."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from onnx import ModelProto
from torch import Tensor, nn

from limphome.export.graphs.masks import restore_attention_masks
from limphome.export.graphs.tensorrt_checks import OPSET
from limphome.export.graphs.tidying import quiet, tidied
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import PRESENT_INPUT, Outputs, input_name
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target


@contextlib.contextmanager
def evaluating_on_cpu(module: nn.Module) -> Iterator[None]:
    """Borrow a user's module, and give it back as it was. Not every module can be copied."""
    modes = {part: part.training for part in module.modules()}
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
    module.cpu().eval()
    try:
        yield
    finally:
        module.to(device)
        for part, training in modes.items():
            part.training = training


class _Framed(nn.Module):
    """The module, with windows as graphs take them, and one output for each target in order.

    Its inputs come in one tuple, as PyTorch 2.9 cannot export a `forward` that takes `*inputs`.
    """

    def __init__(self, module: nn.Module, rig: Rig) -> None:
        super().__init__()
        self.module = module
        self._shapes = [sensor.input_shape for sensor in rig.sensors]
        self._targets = rig.targets

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        sensors = zip(inputs, self._shapes, strict=False)
        windows = [window.reshape(-1, *shape) for window, shape in sensors]
        result = self.module(*windows, *inputs[len(windows) :])
        if isinstance(result, Tensor) and len(self._targets) == 1:
            result = {self._targets[0].name: result}
        names = [target.name for target in self._targets]
        found = result if isinstance(result, Mapping) else {}
        if not all(isinstance(found.get(name), Tensor) for name in names):
            bare = ", or that tensor alone" if len(names) == 1 else ""
            raise CheckError(
                f"The model must return a dict with a tensor for {', '.join(names)}{bare}. It "
                f"returns {list(found) or type(result).__name__}."
            )
        # Detections and masks may be integers.
        return tuple(
            found[name] if found[name].is_floating_point() else found[name].float()
            for name in names
        )


class TorchModel:
    def __init__(self, module: nn.Module, rig: Rig) -> None:
        self._module = _Framed(module, rig).eval()
        self._rig = rig

    def outputs(self, windows: Sequence[Floats], present: Floats) -> Outputs:
        results = self._run([*windows, present])
        for target, result in zip(self._rig.targets, results, strict=True):
            _check_form(target, result, len(present))
        return self._named(results)

    def graph(self) -> ModelProto:
        return self._traced([PRESENT_INPUT], [torch.ones(2, len(self._rig.sensors))])

    def _named(self, results: Sequence[Tensor]) -> Outputs:
        pairs = zip(self._rig.targets, results, strict=True)
        return {target.output: result.numpy() for target, result in pairs}

    def _run(self, inputs: Sequence[Floats]) -> tuple[Tensor, ...]:
        try:
            with torch.no_grad():
                results: tuple[Tensor, ...] = self._module(tuple(map(torch.tensor, inputs)))
        except (TypeError, RuntimeError, ValueError, IndexError) as error:
            arguments = ", ".join(
                f"{sensor.name} {['batch', *sensor.input_shape]}" for sensor in self._rig.sensors
            )
            raise CheckError(
                f"The model's forward must take {arguments} and then present. With a batch of "
                f"{len(inputs[0])} it failed: {error}"
            ) from error
        return results

    def _traced(self, more_names: list[str], more_inputs: list[Tensor]) -> ModelProto:
        """Return the whole graph, for any number of windows."""
        sensors = self._rig.sensors
        inputs = (*(torch.ones(2, *sensor.shape) for sensor in sensors), *more_inputs)
        try:
            with quiet():
                program = torch.onnx.export(
                    self._module,
                    (inputs,),
                    input_names=[*map(input_name, sensors), *more_names],
                    output_names=[target.output for target in self._rig.targets],
                    opset_version=OPSET,
                    dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
                    dynamo=True,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise CheckError(
                f"PyTorch cannot export the model: {cause} "
                "(it must take any batch size, and choose by `present` with torch.where, not `if`)."
            ) from error
        assert program is not None
        graph: ModelProto = program.model_proto
        restore_attention_masks(graph.graph)
        return tidied(graph)


class TorchBaselines(TorchModel):
    """The single-sensor models. They take no `present`, and give [batch, sensors, ...]."""

    def outputs(self, windows: Sequence[Floats], present: Floats) -> Outputs:
        return self._named(self._run(windows))

    def graph(self) -> ModelProto:
        return self._traced([], [])


def _check_form(target: Target, result: Tensor, batch: int) -> None:
    shapes = [[batch, *shape] for shape in target.shapes]
    if list(result.shape) not in shapes or result.dtype != torch.float32:
        what = "logits" if target.short else f"values for {target.name}"
        raise CheckError(
            f"For a batch of {batch}, the model must return float32 {what} of shape "
            f"{' or '.join(map(str, shapes))}. It returns "
            f"{str(result.dtype).removeprefix('torch.')} of shape {list(result.shape)}."
        )
