"""What every back end does: execute the path for a subset."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import CheckError
from limphome.runtime.inference.bundle import Bundle
from limphome.runtime.subsets import mask_of, names_of, text_of

B = TypeVar("B", bound="Backend")

# How far two back ends may differ: in a probability, or in a logit as a share of its window's
# largest (or of 1, if that is more). FP16 keeps three digits at each layer, and in INT8 a rounding
# that tips is a whole step.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 5e-2}


class ExecutionError(CheckError):
    """The processor failed while running a path."""


def logit_error(found: Floats, expected: Floats) -> float:
    scale = np.abs(expected).max(axis=-1, keepdims=True).clip(1)
    return float(np.nan_to_num(np.abs(found - expected) / scale, nan=np.inf).max())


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

    @abstractmethod
    def infer(self, subset: int, windows: Sequence[Floats]) -> Floats:
        """Return one tick's logits, given a [signals, rows] window for every sensor."""

    @abstractmethod
    def close(self) -> None:
        """Release what the back end holds."""

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Return a block in which calls from this thread cost less. It must not hold a `yield`."""
        return contextlib.nullcontext()

    def infer_each(self, subsets: Ints, windows: Sequence[Windows]) -> Floats:
        """Return logits as [choices, ticks, classes], for subsets given as [choices, ticks].

        Each goes through the path that a live run takes. The empty subset gives NaN.
        """
        logits = np.empty((*subsets.shape, len(self.bundle.rig.classes)), np.float32)
        for choice, chosen in enumerate(subsets.tolist()):
            for tick, subset in enumerate(chosen):
                logits[choice, tick] = (
                    self.infer(subset, [window.one(tick) for window in windows])
                    if subset
                    else np.nan
                )
        return logits

    def infer_many(self, subsets: Ints, windows: Sequence[Windows]) -> Floats:
        """As `infer_each`, in whichever way is fastest."""
        return self.infer_each(subsets, windows)

    def check_known(self, tolerance: float | None = None) -> float:
        """Run every path on the bundle's known inputs, which also warms it.

        Return the largest error.
        """
        known = self.bundle.known
        worst = 0.0
        tolerance = tolerance or TOLERANCES[self.bundle.manifest.precision]
        for subset, expected in zip(known.subsets.tolist(), known.logits, strict=True):
            cases = zip(*hide_absent(known.windows, subset), strict=True)
            error = logit_error(np.stack([self.infer(subset, case) for case in cases]), expected)
            if error > tolerance:
                sensors = text_of(names_of(subset, self.bundle.rig.sensor_names))
                raise CheckError(
                    f"On {self.description}, the path for {sensors} does not give the model's "
                    f"known outputs: its logits are off by {error:.2g}, and {tolerance:g} is "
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
