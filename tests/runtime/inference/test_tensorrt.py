"""What is particular to TensorRT.

Over the test double, but for the builds with the real compiler.
"""

import importlib.util
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from limphome.export import export
from limphome.runtime import CheckError, InputError, build_engines, check_replay, load_bundle, run
from limphome.runtime.inference.backends import offline_cores
from limphome.runtime.inference.backends.selection import open_backend, open_for_run
from limphome.runtime.inference.backends.tensorrt import discovery, engines
from limphome.runtime.inference.backends.tensorrt.backend import TensorRtBackend
from support.commands import limphome
from support.recordings import assert_no_tick_is_missing, topics
from support.tensorrt_double import MisuseError


@pytest.fixture
def own(bundle, copy):
    return load_bundle(copy(bundle))


@pytest.fixture
def window(windows):
    return [each[0] for each in windows]


def test_auto_takes_the_gpu_if_there_is_one_and_tensorrt_insists(own, double, monkeypatch):
    with open_backend(own) as backend:
        assert backend.description == "TensorRT 10.3.0 on Double Orin"
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with open_backend(own) as backend:
        assert backend.name == "onnxruntime"
    with pytest.raises(InputError, match=r"pycuda.* does not load"):
        open_backend(own, "tensorrt")


def test_jetpack_5_is_refused(own, use_double):
    use_double(version="8.5.2")
    with pytest.raises(InputError, match="too old"):
        build_engines(own)


@pytest.mark.parametrize(
    ("graphs", "mapped", "calls"),
    [
        (True, False, ["cuGraphLaunch", "synchronize"]),
        (
            False,
            False,
            ["memcpy_htod_async", "execute_async_v3", "memcpy_dtoh_async", "synchronize"],
        ),
        (False, True, ["execute_async_v3", "synchronize"]),
    ],
)
def test_a_steady_tick_and_a_switch_make_the_same_few_calls(
    own, use_double, window, graphs, mapped, calls
):
    gpu = use_double(graphs=graphs)
    with TensorRtBackend(own, mapped=mapped).checked() as backend, backend.held():
        assert len({tuple(inputs) for inputs in gpu.executed}) == 7  # every engine is warm
        # one scratch block, and the twins of two pinned buffers
        assert len(gpu.memory) == (1 if mapped else 3)
        for subset in (0b111, 0b111, 0b010, 0b101):
            gpu.calls.clear()
            backend.infer(subset, window)
            assert gpu.calls == calls
        assert gpu.executed[-1] == ["in_imu", "in_odometry"]
    assert gpu.leftovers() == []


@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiate"]
)
def test_a_failed_capture_leaves_a_working_path(own, double, call):
    double.failing.add(call)
    with open_backend(own) as backend:
        assert not backend.uses_graphs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("parse_from_file", "cannot read .*error 0 of the parser"),
        ("build_serialized_network", "could not build"),
        ("Stream", "could not be made ready"),
        ("mem_alloc", "could not be made ready"),
        ("execute_async_v3", "did not launch"),
        ("cuGraphLaunch", "cuGraphLaunch returned"),
    ],
)
def test_a_failure_at_the_start_is_named_and_leaves_nothing_behind(own, double, call, message):
    double.failing.add(call)
    with pytest.raises(CheckError, match=message):
        open_backend(own)
    assert double.leftovers() == []


def test_engines_are_built_once_each_from_the_timings_of_the_last(own, double):
    assert build_engines(own) == build_engines(own)
    assert double.builds == [b"." * count for count in range(7)]


def test_a_damaged_or_stale_engine_is_built_again_and_the_reason_given(own, use_double, caplog):
    caplog.set_level("INFO")
    gpu = use_double()
    plans = build_engines(own)
    plans[2].write_bytes(plans[2].read_bytes()[:-1] + b"?")
    plans[3].unlink()
    open_backend(own).close()
    assert "subset-101.plan is damaged, subset-011.plan is missing" in caplog.text
    engines._write_sealed(plans[0], b"whole, and from a TensorRT with the same version number")
    open_backend(own).close()
    assert "TensorRT refuses" in caplog.text
    assert len(gpu.builds) == 10
    gpu = use_double(version="10.13.3")
    open_backend(own).close()
    assert "stale (compiler was TensorRT 10.3.0 and is TensorRT 10.13.3)" in caplog.text
    assert len(gpu.builds) == 7


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda gpu: gpu.failing.add("synchronize"), "illegal memory access"),
        (lambda gpu: setattr(gpu, "spoil", lambda logits: logits * np.inf), "not finite"),
    ],
)
def test_a_run_goes_on_with_onnx_runtime_when_the_gpu_fails(
    own, double, bench, tmp_path, caplog, mishap, cause
):
    run(
        own,
        tmp_path / "out",
        rig=bench(),
        duration_s=2,
        on_prediction=lambda tick: tick.t > 1.3 and mishap(double),
    )
    recorded = topics(tmp_path / "out")
    (event,) = [each for each in recorded["/events"] if each["kind"] == "backend"]
    assert event["name"].startswith("ONNX Runtime")
    assert cause in event["detail"]
    assert event["t_ns"] > 1.3e9
    assert f"{event['detail']} The run goes on with ONNX Runtime" in caplog.text
    assert all(tick["label"] for tick in recorded["/predictions"] if tick["t"] > 1.2)
    assert_no_tick_is_missing(tmp_path / "out", 20)
    assert double.leftovers() == []
    assert check_replay(own, tmp_path / "out", backend="onnxruntime").passed


def test_an_engine_with_wrong_outputs_never_answers(own, double, bench, tmp_path):
    double.spoil, rig = lambda logits: logits + 0.1, bench()
    with pytest.raises(CheckError, match="known outputs"):
        run(own, tmp_path / "insisting", rig=rig, duration_s=1, backend="tensorrt")
    executed = len(double.executed)
    assert run(own, tmp_path / "out", rig=rig, duration_s=1.2).answered
    assert len(double.executed) == 2 * executed
    assert "known outputs" in topics(tmp_path / "out")["/events"][0]["detail"]


def test_the_double_fails_a_missing_synchronise(own, double, monkeypatch):
    with TensorRtBackend(own) as backend:
        monkeypatch.setattr(backend.cuda.Stream, "synchronize", lambda self: None)
        with pytest.raises(CheckError, match="known outputs"):
            backend.check_known()


def test_the_double_fails_a_use_after_free(own, double, window):
    backend = TensorRtBackend(own)
    backend._gpu.buffers._allocations.pop()
    with pytest.raises(MisuseError, match="were freed"), backend:
        backend.infer(1, window)


def test_the_double_fails_a_call_from_a_thread_with_no_context(own, double):
    with (
        TensorRtBackend(own) as backend,
        backend.held(),
        ThreadPoolExecutor() as pool,
        pytest.raises(MisuseError, match="no current context"),
    ):
        pool.submit(backend.cuda.mem_alloc, 4).result()


def test_the_double_fails_a_thread_that_ends_with_a_context_pushed(double):
    _, device = discovery.find_gpu()
    with ThreadPoolExecutor() as pool:
        pool.submit(device.retain_primary_context().push).result()
    assert double.leftovers() == ["pycuda aborts: a thread ended with a context pushed"]


def test_the_double_fails_a_release_out_of_order(own, double):
    with TensorRtBackend(own) as backend:
        kept = dict(backend.engines)
    assert len(double.leftovers()) == 7
    kept.clear()
    assert double.leftovers() == ["ICudaEngine was released with no current context"] * 7


def test_the_double_fails_an_unset_address(own, double, monkeypatch):
    trt = double.modules["tensorrt"]
    set_address = trt.IExecutionContext.set_tensor_address
    monkeypatch.setattr(
        trt.IExecutionContext,
        "set_tensor_address",
        lambda self, name, at: name == "in_imu" or set_address(self, name, at),
    )
    with pytest.raises(MisuseError, match=r"an address is not set: \{'in_imu'"):
        open_backend(own)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.long
def test_the_real_compiler_builds_both_layouts(
    need, bare_checkpoint, tmp_path, monkeypatch, precision
):
    need(
        any(map(importlib.util.find_spec, discovery.TENSORRT_MODULES)),
        "TensorRT, or TensorRT for RTX",
    )
    # only the builds are on trial here
    monkeypatch.setattr("limphome.export.graphs.lowering.MAX_LOSS", 1)
    plans = []
    for layout in ("per-subset", "masked"):
        folder = export(
            bare_checkpoint, tmp_path / layout, layout=layout, precision=precision
        ).folder
        assert any((folder / "engines").iterdir())
        if layout == "masked":  # so that both export and build are seen to compile
            shutil.rmtree(folder / "engines")
        plans += map(Path, limphome("build", folder).stdout.split())
    subsets = ("111", "110", "101", "011", "100", "010", "001")
    assert [plan.stem for plan in plans] == [*(f"subset-{digits}" for digits in subsets), "masked"]
    assert all(
        precision in plan.parent.name and plan.parent.parent.name == "engines" for plan in plans
    )
    assert len({plan.read_bytes() for plan in plans}) == 8
    assert all(plan.stat().st_size > 30_000 for plan in plans)


@pytest.mark.gpu
def test_a_live_run_on_a_real_gpu_replays_on_the_cpu(own, bench, tmp_path):
    arguments = "--rig", bench("imu:drop@1-2"), "--duration=3", "--backend=tensorrt"
    assert (
        "goes on with"
        not in limphome("run", own.folder, "--out", tmp_path / "out", *arguments).stderr
    )
    assert check_replay(own, tmp_path / "out", backend="tensorrt").largest_difference <= 1e-5
    assert check_replay(own, tmp_path / "out", backend="onnxruntime").passed


def test_a_gpu_that_is_not_there_for_an_installed_tensorrt_is_a_failure_to_record(
    own, double, monkeypatch
):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with open_for_run(own) as backend:
        assert backend.name == "onnxruntime"
        assert "does not load" in backend.take_failure()


def test_the_gpu_still_runs_where_nothing_can_stand_by(own, double, monkeypatch, caplog):
    monkeypatch.setattr(offline_cores, "onnx_runtime_problem", lambda: "ONNX Runtime crashes here")
    with open_for_run(own) as backend:
        assert backend.name == "tensorrt"
    assert "Nothing stands by" in caplog.text
