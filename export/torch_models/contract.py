"""Running any module that meets the model's contract, and checking that it does."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.backends.base import logit_error
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import mask_of, names_of, text_of

BATCH = 256
BATCH_VALUES = 4_000_000
KNOWN_CASES = 4

# What an absent input may do to the logits: rounding, and no more.
LEAK_TOLERANCE = 1e-5


class Guarded(nn.Module):
    """The module, with each absent input swapped for its first known window before it can see it.

    Zeros would not do: they make NaN in a model that scales each window by itself. The guard has a
    mask of its own, `available`, so that what it and the module compute before `present` matters
    can be shared by subsets.
    """

    def __init__(self, module: nn.Module, known: Sequence[Floats]) -> None:
        super().__init__()
        self.module = module
        for index, windows in enumerate(known):
            self.register_buffer(f"stand_in_{index}", torch.tensor(windows[0]))

    def forward(self, *inputs: Tensor) -> Tensor:
        *windows, available, present = inputs
        guarded = [
            torch.where(
                available[:, index : index + 1, None] > 0.5,
                window,
                self.get_buffer(f"stand_in_{index}"),
            )
            for index, window in enumerate(windows)
        ]
        logits: Tensor = self.module(*guarded, present)
        return logits


class Framed(nn.Module):
    """The module, taking windows as graphs do: [batch, signals, rows], whatever their shape."""

    def __init__(self, module: nn.Module, rig: Rig) -> None:
        super().__init__()
        self.module = module
        self._shapes = [sensor.input_shape for sensor in rig.sensors]

    def forward(self, *inputs: Tensor) -> Tensor:
        *windows, present = inputs
        framed = [
            window.reshape(-1, *shape) for window, shape in zip(windows, self._shapes, strict=True)
        ]
        logits: Tensor = self.module(*framed, present)
        return logits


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


def tensors(windows: Sequence[Floats], subset: int) -> tuple[Tensor, ...]:
    """Return the arguments of `forward`."""
    present = np.tile(mask_of(subset, len(windows)), (len(windows[0]), 1)).astype(np.float32)
    return tuple(torch.tensor(array) for array in (*windows, present))


def logits_of(module: nn.Module, windows: Sequence[Floats], subset: int) -> Floats:
    with torch.no_grad():
        logits: Floats = module(*tensors(windows, subset)).numpy()
    return logits


def dataset_logits(module: nn.Module, dataset: Dataset, subsets: Sequence[int]) -> Floats:
    """Return [subsets, examples, classes].

    An absent input is swapped for its stand-in, as in the exported graphs.
    """
    size = max(
        1,
        min(
            BATCH,
            BATCH_VALUES
            // sum(sensor.width * sensor.window_rows for sensor in dataset.rig.sensors),
        ),
    )
    guarded = Guarded(module, known_windows(dataset))
    logits = np.empty((len(subsets), len(dataset), len(dataset.rig.classes)), np.float32)
    with torch.no_grad():
        for start in range(0, len(dataset), size):
            batch = slice(start, start + size)
            windows = dataset.take(batch)
            for place, subset in enumerate(subsets):
                *inputs, present = tensors(windows, subset)
                logits[place, batch] = guarded(*inputs, present, present).numpy()
    return logits


def known_windows(dataset: Dataset) -> list[Floats]:
    """Return a few real windows of each sensor, from all over the dataset."""
    windows = []
    for sensor_windows, present in zip(dataset.windows, dataset.present.T, strict=True):
        examples = np.flatnonzero(present)
        # The middle of each of KNOWN_CASES equal parts.
        middles = (np.arange(KNOWN_CASES) * 2 + 1) * len(examples) // (2 * KNOWN_CASES)
        windows.append(sensor_windows.take(examples[middles]))
    return windows


def _check_form(module: nn.Module, rig: Rig, inputs: tuple[Tensor, ...]) -> None:
    shape = [len(inputs[0]), len(rig.classes)]
    try:
        with torch.no_grad():
            output = module(*inputs)
    except (TypeError, RuntimeError, ValueError, IndexError) as error:
        arguments = ", ".join(
            f"{sensor.name} {['batch', *sensor.input_shape]}" for sensor in rig.sensors
        )
        raise CheckError(
            f"The model's forward must take {arguments} and then present. With a batch of "
            f"{shape[0]} it failed: {error}"
        ) from error
    if (
        not isinstance(output, Tensor)
        or list(output.shape) != shape
        or output.dtype != torch.float32
    ):
        raise CheckError(
            f"For a batch of {shape[0]}, the model must return float32 logits of shape {shape}."
        )


def _change(found: Floats, expected: Floats) -> float:
    """Return `logit_error`, after scaling up logits that are all small, as a temperature would."""
    scale = min(1.0, float(np.abs(expected).max())) or 1.0
    return logit_error(found / scale, expected / scale)


def check_contract(
    module: nn.Module, rig: Rig, windows: Sequence[Floats], subsets: Sequence[int]
) -> None:
    """Refuse a module whose output has the wrong form, or depends on an absent sensor."""
    for batch in (len(windows[0]), 1):
        _check_form(module, rig, tensors([window[:batch] for window in windows], subsets[0]))
    rng = np.random.default_rng(0)
    # Far from the real windows in level, spread and shape, so that whatever the model looks at has
    # moved.
    others = [
        (rng.normal(1, 3, window.shape) * (window.std() + 1) - window).astype(np.float32)
        for window in windows
    ]
    for subset in subsets:
        names = names_of(subset, rig.sensor_names)
        expected = logits_of(module, windows, subset)
        if not np.isfinite(expected).all():
            raise CheckError(
                f"The model's output is not finite for real windows of {text_of(names)}."
            )
        if _change(logits_of(module, windows, subset), expected) > LEAK_TOLERANCE:
            raise CheckError(
                "The model gives two outputs for one input. Is dropout or noise on in eval mode?"
            )
        for index, name in enumerate(rig.sensor_names):
            if name not in names:
                moved = logits_of(
                    module, [*windows[:index], others[index], *windows[index + 1 :]], subset
                )
                leak = _change(moved, expected)
                if leak > LEAK_TOLERANCE:
                    raise CheckError(
                        f"The model ignores `present`: with only {text_of(names)} present, the "
                        f"input of {name} still moves its logits by {leak:.2g}. Mask each absent "
                        "sensor, with torch.where for example."
                    )
