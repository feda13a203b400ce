"""Loading what needs an extra only when it is used, and telling the user which a job needs."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping

from limphome.runtime.errors import InputError

# The modules by whose absence each extra is missed.
EXTRAS = {
    "onnx": ("onnx", "onnxslim"),
    "train": ("torch", "onnx", "onnxscript", "onnxslim"),
    "mf4": ("asammdf",),
    "ros": ("rosbags",),
    "dask": ("distributed",),
}
EXTRAS["bench"] = (*EXTRAS["train"], *EXTRAS["mf4"], "cantools", "pynmea2")


def imported_late(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """Return a package's `__getattr__`, which imports each name from its module in `modules`."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{package}.{modules[name]}:{name}")

    return find


@contextlib.contextmanager
def needing_extra(job: str, extra: str) -> Iterator[None]:
    """Turn the failed import of one of an extra's modules into a message that begins with `job`."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in EXTRAS[extra]:
            raise
        raise InputError(
            f"{job} needs {module}. Install Limphome with its [{extra}] extra."
        ) from error
