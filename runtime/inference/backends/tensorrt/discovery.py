"""Finding TensorRT and a GPU. Neither is imported until it is needed."""

import functools
import importlib
import importlib.util
import logging
import sys
from typing import Any

from limphome.runtime.errors import InputError

TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
OLDEST_TENSORRT = (10, 3)


class UnavailableError(InputError):
    """This machine cannot use TensorRT."""


def find_tensorrt() -> Any:
    """Return the TensorRT module or, where it is missing, that of TensorRT for RTX."""
    for name in TENSORRT_MODULES:
        try:
            trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise UnavailableError(f"{name} is installed, but does not load: {error}") from error
        if not is_rtx(trt) and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST_TENSORRT:
            raise UnavailableError(
                f"TensorRT {trt.__version__} is too old: 10.3 (JetPack 6.1) or later is needed"
            )
        return trt
    raise UnavailableError(
        "TensorRT is not installed (on a Jetson, make the virtual environment with "
        "--system-site-packages)"
    )


def find_gpu() -> tuple[Any, Any]:
    """Return pycuda's driver module, initialised, and the first device."""
    try:
        cuda = importlib.import_module("pycuda.driver")
    except ImportError as error:
        raise UnavailableError(
            f"pycuda, from the `jetson` extra, does not load ({error})"
        ) from error
    try:
        cuda.init()
        return cuda, cuda.Device(0)
    except cuda.Error as error:
        raise UnavailableError(f"CUDA finds no GPU ({error})") from error


def expects_gpu() -> bool:
    """Tell whether TensorRT itself is installed. TensorRT for RTX is also of use with no GPU."""
    return bool(sys.modules.get("tensorrt") or importlib.util.find_spec("tensorrt"))


def new_builder(trt: Any) -> Any:
    return _start(trt, trt.Builder)


def new_runtime(trt: Any) -> Any:
    return _start(trt, trt.Runtime)


def _start(trt: Any, factory: Any) -> Any:
    logger = logger_of(trt)
    try:
        return factory(logger)
    except TypeError as error:  # how its bindings report a null pointer; it has logged the cause
        raise UnavailableError(f"{title_of(trt)} cannot start CUDA ({error})") from error


@functools.cache
def logger_of(trt: Any) -> Any:
    """Return the one logger that TensorRT allows a process. It must outlive all else.

    TensorRT's own writes to standard output, which is for predictions.
    """

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                logging.getLogger(__name__).error("TensorRT: %s", msg)

    return Logger()


def is_rtx(trt: Any) -> bool:
    """TensorRT for RTX compiles with no GPU, and does not time its kernels."""
    return bool(trt.__name__ == "tensorrt_rtx")


def title_of(trt: Any) -> str:
    return f"{'TensorRT for RTX' if is_rtx(trt) else 'TensorRT'} {trt.__version__}"
