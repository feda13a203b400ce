"""A back end with another standing by, so that a failing GPU costs no tick."""

import contextlib
from collections.abc import Mapping

import numpy as np

from limphome.runtime.common.types import Floats
from limphome.runtime.inference.backends.base import Backend, ExecutionError
from limphome.runtime.inference.bundle import Outputs


def _finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


class Fallback(Backend):
    """Changes over for good when the first back end fails: a CUDA error spoils the context.

    It serves a live run, so `with` also holds the first back end in the thread that ticks.
    """

    def __init__(
        self, first: Backend, standby: Backend | None = None, *, failure: str | None = None
    ) -> None:
        super().__init__(first.bundle)
        self._first = first
        self._standby = standby
        self._failure = failure
        self._holding = contextlib.ExitStack()
        self._use(first)

    def __enter__(self) -> "Fallback":
        self._holding.enter_context(self._first.held())
        return self

    def _use(self, backend: Backend) -> None:
        self._active = backend
        self.name = backend.name
        self.description = backend.description

    def take_failure(self) -> str | None:
        """Return why the standby took over, once."""
        failure = self._failure
        self._failure = None
        return failure

    def execute(self, graph: str, inputs: Mapping[str, Floats]) -> Outputs:
        if self._standby is None or self._active is self._standby:
            return self._active.execute(graph, inputs)
        try:
            outputs = self._first.execute(graph, inputs)
        except ExecutionError as error:
            self._failure = str(error)
            self._use(self._standby)
            return self._standby.execute(graph, inputs)
        if _finite(outputs):
            return outputs
        outputs = self._standby.execute(graph, inputs)
        if _finite(outputs):  # otherwise the input is to blame, and not the GPU
            self._failure = f"{self.description} gave an output that is not finite."
            self._use(self._standby)
        return outputs

    def close(self) -> None:
        with self._holding, self._first:
            if self._standby is not None:
                self._standby.close()
