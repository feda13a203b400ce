"""A GPU that cannot start, wild inputs, and threads that come and go. Over the test double."""

import gc
import itertools
import threading

import numpy as np
import pytest

from limphome.calibration import audit, calibrate
from limphome.runtime import InputError, build_engines, load_bundle, replay, run
from limphome.runtime.inference.backends.base import ExecutionError
from limphome.runtime.inference.backends.selection import open_backend, open_for_run
from limphome.runtime.inference.backends.tensorrt.discovery import UnavailableError
from limphome.tools.device.doctor import doctor
from limphome.tools.device.selftest import selftest
from support.gpu_trials import in_new_thread

STARTS = ["Builder", "Runtime", "retain_primary_context"]
CANNOT_START = "cannot start"


@pytest.fixture
def own(masked_bundle, copy):
    return load_bundle(copy(masked_bundle))


@pytest.fixture
def window(windows):
    return [sensor[0] for sensor in windows]


@pytest.mark.parametrize("call", STARTS)
def test_where_cuda_cannot_start_auto_takes_the_cpu_and_says_so(own, double, caplog, call):
    double.failing.add(call)
    with open_backend(own) as backend:
        assert backend.name == "onnxruntime"
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert CANNOT_START in warning.getMessage()
    with open_for_run(own) as backend:
        assert backend.name == "onnxruntime"
        assert CANNOT_START in backend.take_failure()
    assert double.leftovers() == []


@pytest.mark.parametrize("call", STARTS)
def test_where_cuda_cannot_start_what_needs_the_gpu_names_the_cause(own, double, call):
    double.failing.add(call)
    with pytest.raises(InputError, match=CANNOT_START):
        open_for_run(own, "tensorrt")
    with pytest.raises(UnavailableError, match=CANNOT_START):  # which export passes over
        build_engines(own)
    assert CANNOT_START in selftest(own, backend="tensorrt").problem
    (finding,) = [finding for finding in doctor() if finding.topic == "GPU"]
    assert finding.status != "ok"
    assert CANNOT_START in finding.detail
    assert double.leftovers() == []


def test_replay_audit_and_calibrate_go_on_where_cuda_cannot_start(own, double, material):
    double.failing.add("Builder")
    drive = material.held_out[0]
    assert list(replay(own, drive)) == list(replay(own, drive, backend="onnxruntime"))
    assert audit(own, [drive]).backend.startswith("ONNX Runtime")
    calibrate(own.folder, material.held_out)
    assert double.executed == []


def test_a_wild_input_costs_only_its_tick(own, double, window):
    wild = [np.full_like(sensor, np.nan) for sensor in window]
    with open_for_run(own) as backend:
        expected = backend.infer(0b111, window)["logits"].tolist()
        assert not np.isfinite(backend.infer(0b111, wild)["logits"]).all()
        double.executed.clear()
        assert backend.infer(0b111, window)["logits"].tolist() == expected
        assert len(double.executed) == 1
        assert backend.name == "tensorrt"
        assert backend.take_failure() is None


def test_the_ticks_of_a_live_run_make_two_driver_calls(own, double, bench, tmp_path):
    ticks = []
    stop = threading.Event()

    def after_tick():
        if "cuGraphLaunch" in double.calls:
            ticks.append(double.calls.copy())
        double.calls.clear()
        if len(ticks) == 3:
            stop.set()

    run(own, tmp_path / "out", rig=bench(), duration_s=60, heartbeat=after_tick, stop=stop)
    assert ticks[1:3] == [["cuGraphLaunch", "synchronize"]] * 2
    assert double.leftovers() == []


def test_a_replay_may_be_advanced_by_threads_in_turn(own, double, material):
    expected = list(replay(own, material.held_out[0]))
    predictions = replay(own, material.held_out[0])
    first = in_new_thread(next, predictions)
    middle = list(itertools.islice(predictions, 100))
    assert [first, *middle, *in_new_thread(list, predictions)] == expected
    assert double.leftovers() == []


def test_a_replay_may_be_abandoned(own, double, material):
    predictions = replay(own, material.held_out[0])
    in_new_thread(next, predictions)
    del predictions
    assert double.leftovers() == []


def test_any_thread_may_use_and_close_a_back_end(own, double, window):
    backend = in_new_thread(open_backend, own)
    assert (
        in_new_thread(backend.infer, 1, window)["logits"].tolist()
        == backend.infer(1, window)["logits"].tolist()
    )
    in_new_thread(backend.close)
    assert double.leftovers() == []
    with pytest.raises(ExecutionError, match="is closed"):
        backend.infer(1, window)


def test_a_back_end_that_a_worker_keeps_is_released_when_the_worker_ends(own, double):
    kept = threading.local()
    in_new_thread(lambda: setattr(kept, "backend", open_backend(own)))
    gc.collect()
    assert double.executed
    assert double.leftovers() == []
