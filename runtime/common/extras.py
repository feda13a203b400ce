"""Telling the user which of Limphome's extras a job needs."""

import contextlib
from collections.abc import Iterator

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
