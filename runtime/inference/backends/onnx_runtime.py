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
    PRESENT_INPUT,
    Bundle,
    Outputs,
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
        # A user's ONNX file may take only one window at a time.
        self.one_at_a_time = any(tensor.shape[:1] == [1] for tensor in self._session.get_inputs())
        names = map(input_name, bundle.rig.sensors)
        self.sensors = [(index, name) for index, name in enumerate(names) if name in self._inputs]

    def run(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """Take from `values` what the graph needs, and return its outputs by name."""
        outputs = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))


def _in_batches(
    work: Callable[[Ints], None], ticks: Ints, windows: Sequence[Windows], *, single: bool = False
) -> None:
    """Run each batch on one core.

    That scales better than splitting small layers, and rounds alike on any number of cores.
    """
    values = sum(window.length * window.rows.shape[1] for window in windows)
    size = 1 if single else max(1, BATCH_VALUES // values)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "limphome-batch") as pool:
        list(pool.map(work, (ticks[start : start + size] for start in range(0, len(ticks), size))))


class BaselinesGraph:
    """The models that were trained on one sensor each."""

    def __init__(self, bundle: Bundle) -> None:
        self._graph = _Graph(bundle, BASELINES_GRAPH)
        self._outputs = bundle.outputs

    def outputs(self, windows: Sequence[Windows], ticks: Ints) -> Outputs:
        """Return each as [ticks, sensors, ...], calibrated. An absent sensor's mean nothing."""
        outputs = {
            tensor.name: np.empty((len(ticks), len(windows), *tensor.shape), np.float32)
            for tensor in self._outputs
        }

        def work(places: Ints) -> None:
            inputs = {
                name: windows[index].take(ticks[places]) for index, name in self._graph.sensors
            }
            for name, values in self._graph.run(inputs).items():
                outputs[name][places] = values

        _in_batches(work, np.arange(len(ticks)), windows)
        return outputs


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    description = f"ONNX Runtime {onnxruntime.__version__} on the CPU"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._graphs = {path.graph: _Graph(bundle, path.graph) for path in bundle.paths.values()}

    def execute(self, graph: str, inputs: Mapping[str, Floats]) -> Outputs:
        batch = {name: np.ascontiguousarray(values[None]) for name, values in inputs.items()}
        return {name: values[0] for name, values in self._graphs[graph].run(batch).items()}

    @cached_property
    def _batched(self) -> tuple[_Graph, _Graph]:
        return _Graph(self.bundle, ENCODERS_GRAPH), _Graph(self.bundle, HEAD_GRAPH)

    def infer_many(self, subsets: Ints, windows: Sequence[Windows]) -> Outputs:
        """Encode each tick once, and run only the head for each choice."""
        if self.bundle.manifest.precision != "fp32":  # each path rounds in its own way
            return self.infer_each(subsets, windows)
        encoders, head = self._batched
        outputs = self._room_for(subsets)
        available = np.bitwise_or.reduce(subsets)

        def work(ticks: Ints) -> None:
            tokens = {name: windows[index].take(ticks) for index, name in encoders.sensors}
            tokens[AVAILABLE_INPUT] = mask_of(available[ticks], len(windows)).astype(np.float32)
            tokens = encoders.run(tokens)
            masks = mask_of(subsets[:, ticks], len(windows)).astype(np.float32)
            for choice, present in enumerate(masks):
                if present.any():
                    for name, values in head.run({**tokens, PRESENT_INPUT: present}).items():
                        outputs[name][choice, ticks] = values

        _in_batches(work, np.flatnonzero(available), windows, single=encoders.one_at_a_time)
        for values in outputs.values():
            values[subsets == 0] = np.nan
        return outputs

    def close(self) -> None:
        self._graphs.clear()
