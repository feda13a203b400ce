"""Running any model that meets the contract, and checking that it does."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from onnx import ModelProto

from limphome.calibration.fit import fitted_targets
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import Outputs
from limphome.runtime.inference.kinds.base import worst_of
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target
from limphome.runtime.subsets import mask_of, names_of, text_of

BATCH = 256
BATCH_VALUES = 4_000_000
KNOWN_CASES = 4

# What an absent input may do to an output, as a share of its largest value: rounding, and no more.
LEAK_TOLERANCE = 1e-5


class Model(Protocol):
    """A PyTorch module or an ONNX file. Windows are [batch, signals, rows], as in a bundle."""

    def outputs(self, windows: Sequence[Floats], present: Floats) -> Outputs:
        """Run the model in its own framework."""

    def graph(self) -> ModelProto:
        """Return it as ONNX, with a bundle's names for its inputs and outputs."""


def outputs_of(model: Model, windows: Sequence[Floats], subset: int) -> Outputs:
    present = np.tile(mask_of(subset, len(windows)), (len(windows[0]), 1))
    return model.outputs(windows, present.astype(np.float32))


def dataset_outputs(model: Model, dataset: Dataset, subsets: Sequence[int]) -> Outputs:
    """Return [subsets, examples, ...] for each target that is fitted.

    An absent input is swapped for its stand-in, as in the exported graphs.
    """
    rig = dataset.rig
    values = sum(sensor.width * sensor.window_rows for sensor in rig.sensors)
    values += sum(target.size for target in rig.targets)
    size = max(1, min(BATCH, BATCH_VALUES // values))
    stand_ins = [windows[0] for windows in known_windows(dataset)]
    names = [target.output for target in fitted_targets(rig)]
    found: Outputs = {}
    for start in range(0, len(dataset), size) if names else ():
        batch = slice(start, start + size)
        windows = dataset.take(batch)
        for place, subset in enumerate(subsets):
            sensors = zip(windows, stand_ins, mask_of(subset, len(windows)), strict=True)
            guarded = [
                real if here else np.tile(stand_in, (len(real), 1, 1))
                for real, stand_in, here in sensors
            ]
            outputs = outputs_of(model, guarded, subset)
            for name in names:
                if name not in found:
                    shape = (len(subsets), len(dataset), *outputs[name].shape[1:])
                    found[name] = np.empty(shape, np.float32)
                found[name][place, batch] = outputs[name]
    return found


def known_windows(dataset: Dataset) -> list[Floats]:
    """Return a few real windows of each sensor, from all over the dataset."""
    windows = []
    for sensor_windows, present in zip(dataset.windows, dataset.present.T, strict=True):
        examples = np.flatnonzero(present)
        # The middle of each of KNOWN_CASES equal parts.
        middles = (np.arange(KNOWN_CASES) * 2 + 1) * len(examples) // (2 * KNOWN_CASES)
        windows.append(sensor_windows.take(examples[middles]))
    return windows


def _largest_change(rig: Rig, found: Outputs, expected: Outputs) -> tuple[float, Target]:
    changes = {}
    for target in rig.targets:
        values = expected[target.output]
        changes[target] = worst_of(
            np.abs(found[target.output] - values) / (np.abs(values).max() or 1)
        )
    target = max(changes, key=changes.__getitem__)
    return changes[target], target


def check_contract(
    model: Model, rig: Rig, windows: Sequence[Floats], subsets: Sequence[int]
) -> None:
    """Refuse a model whose output has the wrong form, or depends on an absent sensor."""
    for batch in (KNOWN_CASES, 1):  # running a model checks the form
        outputs_of(model, [window[:batch] for window in windows], subsets[0])
    rng = np.random.default_rng(0)
    # Far from the real windows in level, spread and shape, so that whatever the model looks at has
    # moved.
    others = [
        (rng.normal(1, 3, window.shape) * (window.std() + 1) - window).astype(np.float32)
        for window in windows
    ]
    for subset in subsets:
        names = names_of(subset, rig.sensor_names)
        expected = outputs_of(model, windows, subset)
        if not all(np.isfinite(values).all() for values in expected.values()):
            raise CheckError(
                f"The model's output is not finite for real windows of {text_of(names)}."
            )
        change, _ = _largest_change(rig, outputs_of(model, windows, subset), expected)
        if change > LEAK_TOLERANCE:
            raise CheckError(
                "The model gives two outputs for one input. Is dropout or noise on in eval mode?"
            )
        for index, name in enumerate(rig.sensor_names):
            if name in names:
                continue
            moved = [*windows[:index], others[index], *windows[index + 1 :]]
            leak, target = _largest_change(rig, outputs_of(model, moved, subset), expected)
            if leak > LEAK_TOLERANCE:
                raise CheckError(
                    f"The model ignores `present`: with only {text_of(names)} present, the input "
                    f"of {name} still moves {'its logits' if target.short else target.name} by "
                    f"{leak:.2g}. Mask each absent sensor, with torch.where for example."
                )
