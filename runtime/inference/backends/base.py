"""What every back end does: execute the path for a subset."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import PRESENT_INPUT, Bundle, Outputs, input_name
from limphome.runtime.subsets import mask_of, names_of, text_of

B = TypeVar("B", bound="Backend")

# How far two back ends may differ, on the scale that each kind of target gives its errors. FP16
# keeps three digits at each layer, and in INT8 a rounding that tips is a whole step.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 5e-2}


class ExecutionError(CheckError):
    """The processor failed while running a path."""


def output_error(bundle: Bundle, found: Outputs, expected: Outputs) -> float:
    """Return the largest error in any target. Each array is [windows, ...]."""
    return max(
        answerer.output_error(found[answerer.target.output], expected[answerer.target.output])
        for answerer in bundle.answerers
    )


def stacked(parts: Sequence[Outputs]) -> Outputs:
    return {name: np.stack([part[name] for part in parts]) for name in parts[0]}


def hide_absent(windows: Sequence[Floats], subset: int) -> list[Floats]:
    """Fill the windows of absent sensors with NaN, which spoils any output that it reaches."""
    present = mask_of(subset, len(windows))
    return [
        window if here else np.full_like(window, np.nan)
        for window, here in zip(windows, present, strict=True)
    ]


def drop_locals(error: BaseException | None) -> None:
    """Empty the frames in an error's traceback.

    They may hold GPU objects, which must not outlive their context.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Backend(ABC):
    """Any thread may use or close a back end, one at a time."""

    name: str
    description: str  # with the version and the processor

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._outputs = bundle.outputs
        self._sensors = {input_name(sensor): at for at, sensor in enumerate(bundle.rig.sensors)}

    @abstractmethod
    def execute(self, graph: str, inputs: Mapping[str, Floats]) -> Outputs:
        """Run one of the bundle's paths once. The arrays are as its manifest lists them."""

    def infer(self, subset: int, windows: Sequence[Floats]) -> Outputs:
        """Return one tick's outputs, given a [signals, rows] window for every sensor."""
        path = self.bundle.path_for(subset)
        inputs = {
            tensor.name: mask_of(subset, len(windows)).astype(np.float32)
            if tensor.name == PRESENT_INPUT
            else windows[self._sensors[tensor.name]]
            for tensor in path.inputs
        }
        return self.execute(path.graph, inputs)

    @abstractmethod
    def close(self) -> None:
        """Release what the back end holds."""

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Return a block in which calls from this thread cost less. It must not hold a `yield`."""
        return contextlib.nullcontext()

    def infer_each(self, subsets: Ints, windows: Sequence[Windows]) -> Outputs:
        """Return each output as [choices, ticks, ...], for subsets given as [choices, ticks].

        Each goes through the path that a live run takes. The empty subset gives NaN.
        """
        outputs = self._room_for(subsets)
        for choice, chosen in enumerate(subsets.tolist()):
            for tick, subset in enumerate(chosen):
                if subset:
                    found = self.infer(subset, [window.one(tick) for window in windows])
                for name, values in outputs.items():
                    values[choice, tick] = found[name] if subset else np.nan
        return outputs

    def _room_for(self, subsets: Ints) -> Outputs:
        return {
            tensor.name: np.empty(subsets.shape + tensor.shape, tensor.dtype)
            for tensor in self._outputs
        }

    def infer_many(self, subsets: Ints, windows: Sequence[Windows]) -> Outputs:
        """As `infer_each`, in whichever way is fastest."""
        return self.infer_each(subsets, windows)

    def check_known(self, tolerance: float | None = None) -> float:
        """Run every path on the bundle's known inputs, which also warms it.

        Return the largest error.
        """
        known = self.bundle.known
        worst = 0.0
        tolerance = tolerance or TOLERANCES[self.bundle.manifest.precision]
        for place, subset in enumerate(known.subsets.tolist()):
            cases = zip(*hide_absent(known.windows, subset), strict=True)
            found = stacked([self.infer(subset, case) for case in cases])
            error = output_error(self.bundle, found, known.of_subset(place))
            if error > tolerance:
                sensors = text_of(names_of(subset, self.bundle.rig.sensor_names))
                raise CheckError(
                    f"On {self.description}, the path for {sensors} does not give the model's "
                    f"known outputs: they are off by {error:.2g}, and {tolerance:g} is "
                    "allowed."
                )
            worst = max(worst, error)
        return worst

    def checked(self: B) -> B:
        """Return this back end if it gives the known outputs. Otherwise close it, and raise."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self).check_known()
            stack.pop_all()
        return self

    def __enter__(self: B) -> B:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        drop_locals(error)
        self.close()
