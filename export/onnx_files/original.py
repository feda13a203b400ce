"""Running the user's own graph, unconverted, on ONNX Runtime."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from limphome.export.onnx_files.ports import Input
from limphome.runtime.common.types import Floats
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.inference.backends.onnx_runtime import open_session

LOG_NOTHING = 4

TRIAL_SCALES = (1, 10, 100)  # of the windows of a trial batch, so that not all of them saturate
TRIAL_TOLERANCE = 1e-4


class Original:
    """Takes a batch for each of `inputs`, and gives the model's outputs as float32."""

    def __init__(self, model: ModelProto, inputs: Sequence[Input], title: str) -> None:
        self._inputs = inputs
        self._title = title
        try:
            threads = len(os.sched_getaffinity(0))
            self._session = open_session(model.SerializeToString(), threads)
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot load {title}: {_reason(error)}.") from error
        self._options = _silent_runs()

    def run(self, batches: Sequence[Floats]) -> list[Floats]:
        """Return the outputs in the shapes that the model gives them."""
        feeds = {
            port.name: port.feed(batch) for port, batch in zip(self._inputs, batches, strict=True)
        }
        try:
            outputs = self._session.run(None, feeds, self._options)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(feed.shape)}" for name, feed in feeds.items())
            raise CheckError(f"{self._title} fails on {shapes}: {_reason(error)}.") from error
        return [np.asarray(output, np.float32) for output in outputs]

    def run_singly(self, batches: Sequence[Floats]) -> list[Floats]:
        """Run one window at a time, and stack the results along a new first axis."""
        results = [
            self.run([batch[index : index + 1] for batch in batches])
            for index in range(len(batches[0]))
        ]
        for outputs in zip(*results, strict=True):
            if len({output.shape for output in outputs}) > 1:
                raise CheckError(f"The shape of an output of {self._title} depends on the data.")
        return [np.stack(outputs) for outputs in zip(*results, strict=True)]

    def takes_batches(self, trial: Sequence[Floats]) -> bool:
        """Tell whether batches of two and three give what their windows give alone.

        What a file declares says little: it may reshape to one window inside, or mix windows.
        """
        if not all(port.has_batch for port in self._inputs):
            return False
        try:
            alone = self.run_singly(trial)
            together = {size: self.run([batch[:size] for batch in trial]) for size in (2, 3)}
        except CheckError:
            return False
        telling = any((outputs != outputs[0]).any() for outputs in alone)
        return telling and all(
            _agree(found, expected[:size])
            for size, outputs in together.items()
            for found, expected in zip(outputs, alone, strict=True)
        )


def trial_windows(shapes: Sequence[tuple[int, ...]]) -> tuple[list[Floats], Floats]:
    """Return made-up windows and `present`. They are positive, to suit images and logarithms."""
    rng = np.random.default_rng(0)
    windows = [
        np.stack([scale * rng.uniform(0.1, 1, shape) for scale in TRIAL_SCALES]).astype(np.float32)
        for shape in shapes
    ]
    present = np.ones((len(TRIAL_SCALES), len(shapes)), np.float32)
    present[1, 1:] = 0
    present[2, :-1] = 0
    return windows, present


def _agree(found: Floats, expected: Floats) -> bool:
    if found.size != expected.size or found.shape[:1] != expected.shape[:1]:
        return False
    expected = expected.reshape(len(expected), -1)
    if not np.isfinite(expected).all():
        return False
    errors = np.abs(found.reshape(expected.shape) - expected)
    scales = np.abs(expected).max(axis=1, keepdims=True)
    return bool((errors <= TRIAL_TOLERANCE * scales).all())


def _silent_runs() -> Any:
    """A run that fails is otherwise logged in red, even if it was only a trial."""
    import onnxruntime  # only after the back end has turned its telemetry off

    options = onnxruntime.RunOptions()
    options.log_severity_level = LOG_NOTHING
    return options


def _reason(error: Exception) -> str:
    """Return ONNX Runtime's message without its error codes and the places in its source."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)? ", "", text)
    return text.rstrip(".")
