"""What only a real driver can show: graph capture, mapped memory, threads, a spoilt context, and
the exit.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from limphome.runtime import load_bundle
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend
from support.gpu_trials import in_new_thread

pytestmark = pytest.mark.gpu


def trial(*arguments):
    """Return what a trial of gpu_trials.py finds, and its messages."""
    folders = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-m", "support.gpu_trials", *arguments]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("graphs", [False, True])
def test_every_kind_of_tick_gives_the_known_outputs_in_any_thread(
    mixed_bundle, copy, monkeypatch, graphs, mapped
):
    if graphs:
        pytest.importorskip("cuda.bindings.driver")
    else:
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with TensorRtBackend(load_bundle(copy(mixed_bundle)), mapped=mapped) as backend:
        assert backend.uses_graphs == graphs
        assert in_new_thread(backend.check_known) == backend.check_known() < 1e-4


def test_threads_and_the_process_may_end_with_back_ends_open(masked_bundle, copy, material):
    assert trial("threads", copy(masked_bundle), material.held_out[0]) == (True, "")


@pytest.mark.parametrize("mode", ["graphs", "plain"])
def test_after_an_illegal_access_the_cpu_answers_and_the_process_ends_cleanly(
    masked_bundle, copy, mode
):
    found, messages = trial("illegal_access", copy(masked_bundle), mode)
    assert "illegal" in found.pop("failure").lower()
    assert found == {"answers": "onnxruntime", "next run": "onnxruntime"}
    assert "Traceback" not in messages
