"""ONNX Runtime on the CPU."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from limphome.runtime.common.files import utf8_name
from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.errors import InputError
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.bundle import (
    AVAILABLE_INPUT,
    BASELINES_GRAPH,
    ENCODERS_GRAPH,
    HEAD_GRAPH,
    LOGITS_OUTPUT,
    PRESENT_INPUT,
    Bundle,
    input_name,
)
from limphome.runtime.subsets import mask_of

# Its official builds send telemetry unless this is set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

BATCH_VALUES = 2**17  # input values in one batch: small enough for the layers to stay in cache
LOG_ERRORS_ONLY = 3


def open_session(graph: str | bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_ERRORS_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Q/DQ nodes are computed as they stand. Its own INT8 kernels give results that differ by
    # processor.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class _Graph:
    def __init__(self, bundle: Bundle, name: str) -> None:
        try:
            with utf8_name(bundle.folder / name) as file:
                self._session = open_session(file, threads=1)
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot load {bundle.folder / name}: {error}") from error
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        self.masked = PRESENT_INPUT in self._inputs
        names = map(input_name, bundle.rig.sensors)
        self.sensors = [(index, name) for index, name in enumerate(names) if name in self._inputs]

    def run(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """Take from `values` what the graph needs, and return its outputs by name."""
        outputs = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))


def _in_batches(work: Callable[[Ints], None], ticks: Ints, windows: Sequence[Windows]) -> None:
    """Run each batch on one core.

    That scales better than splitting small layers, and rounds alike on any number of cores.
    """
    size = max(1, BATCH_VALUES // sum(window.length * window.rows.shape[1] for window in windows))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "limphome-batch") as pool:
        list(pool.map(work, (ticks[start : start + size] for start in range(0, len(ticks), size))))


class BaselinesGraph:
    """The models that were trained on one sensor each."""

    def __init__(self, bundle: Bundle) -> None:
        self._graph = _Graph(bundle, BASELINES_GRAPH)
        self._shape = len(bundle.rig.sensors), len(bundle.rig.classes)

    def logits(self, windows: Sequence[Windows], ticks: Ints) -> Floats:
        """Return [ticks, sensors, classes], calibrated. Those of an absent sensor mean nothing."""
        logits = np.empty((len(ticks), *self._shape), np.float32)

        def work(places: Ints) -> None:
            inputs = {
                name: windows[index].take(ticks[places]) for index, name in self._graph.sensors
            }
            logits[places] = self._graph.run(inputs)[LOGITS_OUTPUT]

        _in_batches(work, np.arange(len(ticks)), windows)
        return logits


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    description = f"ONNX Runtime {onnxruntime.__version__} on the CPU"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._graphs = {path.graph: _Graph(bundle, path.graph) for path in bundle.paths.values()}

    def infer(self, subset: int, windows: Sequence[Floats]) -> Floats:
        graph = self._graphs[self.bundle.path_for(subset).graph]
        inputs = {name: np.ascontiguousarray(windows[index][None]) for index, name in graph.sensors}
        if graph.masked:
            inputs[PRESENT_INPUT] = mask_of(subset, len(windows))[None].astype(np.float32)
        logits: Floats = graph.run(inputs)[LOGITS_OUTPUT][0]
        return logits

    @cached_property
    def _batched(self) -> tuple[_Graph, _Graph]:
        return _Graph(self.bundle, ENCODERS_GRAPH), _Graph(self.bundle, HEAD_GRAPH)

    def infer_many(self, subsets: Ints, windows: Sequence[Windows]) -> Floats:
        """Encode each tick once, and run only the head for each choice."""
        if self.bundle.manifest.precision != "fp32":  # each path rounds in its own way
            return self.infer_each(subsets, windows)
        encoders, head = self._batched
        logits = np.full((*subsets.shape, len(self.bundle.rig.classes)), np.nan, np.float32)
        available = np.bitwise_or.reduce(subsets)

        def work(ticks: Ints) -> None:
            values = {name: windows[index].take(ticks) for index, name in encoders.sensors}
            values[AVAILABLE_INPUT] = mask_of(available[ticks], len(windows)).astype(np.float32)
            values = encoders.run(values)
            for choice, present in enumerate(
                mask_of(subsets[:, ticks], len(windows)).astype(np.float32)
            ):
                if present.any():
                    logits[choice, ticks] = head.run({**values, PRESENT_INPUT: present})[
                        LOGITS_OUTPUT
                    ]

        _in_batches(work, np.flatnonzero(available), windows)
        logits[subsets == 0] = np.nan
        return logits

    def close(self) -> None:
        self._graphs.clear()
