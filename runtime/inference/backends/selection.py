"""What executes the graphs."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import CheckError, InputError, suggest
from limphome.runtime.inference.backends import offline_cores
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.fallback import Fallback
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend
from limphome.runtime.inference.backends.tensorrt.engines import Engines
from limphome.runtime.inference.bundle import BASELINES_GRAPH, Bundle, as_bundle

if TYPE_CHECKING:
    from limphome.runtime.inference.backends.onnx_runtime import BaselinesGraph

log = logging.getLogger(__name__)


def _require_onnx_runtime() -> None:
    problem = offline_cores.onnx_runtime_problem()
    if problem:
        raise InputError(
            f"{problem}. Choose a power mode with all cores, or run: {offline_cores.FIX}"
        )


def open_baselines(bundle: Bundle) -> "BaselinesGraph | None":
    """Return the bundle's single-sensor models, if it has them. They run on the CPU."""
    if BASELINES_GRAPH not in bundle.manifest.files:
        return None
    _require_onnx_runtime()
    from limphome.runtime.inference.backends.onnx_runtime import BaselinesGraph

    return BaselinesGraph(bundle)


def _onnx_runtime(bundle: Bundle) -> Backend:
    _require_onnx_runtime()
    from limphome.runtime.inference.backends.onnx_runtime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(bundle)


AUTO = "auto"
BACKENDS: dict[str, Callable[[Bundle], Backend]] = {
    AUTO: TensorRtBackend,  # its first choice
    "tensorrt": TensorRtBackend,
    "onnxruntime": _onnx_runtime,
}


def _open(
    bundle: Bundle, name: str, tolerated: tuple[type[Exception], ...]
) -> tuple[Backend, str | None]:
    """Return a checked back end and, if it stands in for a GPU that should have worked, the reason.

    `auto` takes ONNX Runtime where TensorRT raises one of the `tolerated` errors.
    """
    if name not in BACKENDS:
        raise InputError(f"There is no back end {name!r}. {suggest(name, BACKENDS)}")
    failure = None
    try:
        backend = BACKENDS[name](bundle).checked()
    except tolerated as error:
        if name != AUTO:
            raise
        reason = f"{str(error).rstrip('.')}."
        if discovery.expects_gpu() or not isinstance(error, discovery.UnavailableError):
            failure = reason
        else:
            log.info("Not using TensorRT: %s", reason)
        backend = _onnx_runtime(bundle).checked()
    log.info("Back end: %s.", backend.description)
    return backend, failure


def open_backend(bundle: Bundle, name: str = AUTO) -> Backend:
    """Return a back end with every path loaded, checked against the known outputs, and warm."""
    backend, failure = _open(bundle, name, tolerated=(discovery.UnavailableError,))
    if failure:
        log.warning("Not using TensorRT: %s", failure)
    return backend


def open_for_run(bundle: Bundle, name: str = AUTO) -> Fallback:
    """As `open_backend`, with ONNX Runtime standing by.

    A run must answer, so `auto` also survives bad engines.
    """
    first, failure = _open(
        bundle, name, tolerated=(discovery.UnavailableError, CheckError, OSError)
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(first)
        standby = open_standby(bundle) if isinstance(first, TensorRtBackend) else None
        stack.pop_all()
    return Fallback(first, standby, failure=failure)


def open_standby(bundle: Bundle) -> Backend | None:
    try:
        return _onnx_runtime(bundle).checked()
    except InputError as error:
        log.warning("Nothing stands by in case the GPU fails. %s", error)
        return None


def build_engines(bundle: Bundle | PathLike) -> list[Path]:
    """Build the missing engines, check them if there is a GPU, and return their files."""
    bundle = as_bundle(bundle)
    trt = discovery.find_tensorrt()
    device = None
    try:
        _, device = discovery.find_gpu()
    except discovery.UnavailableError as error:
        if not discovery.is_rtx(trt):
            raise
        log.info("The engines cannot be run or checked here: %s.", error)
    engines = Engines(bundle, trt, device)
    if device is None:
        engines.plans()
    else:
        open_backend(bundle, "tensorrt").close()
    return [engines.file_of(path) for path in bundle.paths.values()]
