"""The back end on the real pycuda and cuda-bindings, over a mock driver: `make test-driver`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.driver

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("driver"), ROOT / "build/pycuda"
    # pycuda links to many functions that we never call. Each gets a weak stand-in that ends the
    # process.
    linked = subprocess.check_output(["nm", "-Du", *packages.glob("pycuda/_driver*.so")], text=True)
    stub = '__attribute__((weak)) void NAME(void) { errx(3, "the mock lacks NAME"); }\n'
    stubs = [stub.replace("NAME", name) for name in re.findall(r"U (cu\w+)", linked)]
    (folder / "stubs.c").write_text("#include <err.h>\n" + "".join(stubs))
    headers = ROOT / "build/cuda/targets/x86_64-linux/include"
    sources = [ROOT / "tests/support/mock_driver.c", folder / "stubs.c"]
    options = [
        "-shared",
        "-fPIC",
        f"-I{headers}",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        folder / "libcuda.so.1",
    ]
    subprocess.run(["cc", *options, *sources], check=True)
    return {
        **os.environ,
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": f"{packages}:{ROOT / 'tests'}",
    }


def trial(environment, *arguments, retained=0):
    """Return what a trial of over_mock_driver.py finds. Its process must leave nothing behind."""
    command = [sys.executable, "-m", "support.over_mock_driver", *arguments]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    complaints = [
        line
        for line in done.stderr.splitlines()
        if not line.startswith("TensorRT: CUDA initialization")
    ]
    assert (done.returncode, complaints) == (
        0,
        [f"mock driver: 0 objects left, {retained} contexts retained"],
    )
    return json.loads(done.stdout)


def test_threads_and_the_process_may_end_with_back_ends_open(
    environment, masked_bundle, copy, material
):
    """The daemon thread's frames are never freed, so they keep the context to the end."""
    assert (
        trial(environment, "threads", copy(masked_bundle), material.held_out[0], retained=1) is True
    )


@pytest.mark.parametrize("call", ["Builder", "Runtime"])
def test_auto_takes_the_cpu_where_tensorrt_cannot_start_cuda(
    environment, masked_bundle, copy, call
):
    name, failure = trial(environment, "no_start", copy(masked_bundle), call)
    assert name == "onnxruntime"
    assert "cannot start CUDA" in failure


@pytest.mark.parametrize(("mode", "copied_calls"), [("graphs", 2), ("plain", 4)])
def test_the_back_end_runs_fails_over_and_exits_cleanly(
    environment, masked_bundle, copy, mode, copied_calls
):
    found = trial(environment, "ticks", copy(masked_bundle), mode)
    assert "cuStreamSynchronize failed: an illegal memory access" in found.pop("failure")
    assert found == {
        "graphs": mode == "graphs",
        "copied calls": copied_calls,
        "mapped calls": 2,
        "other thread": True,
        "selftest": ["copied", "mapped"],
    }
