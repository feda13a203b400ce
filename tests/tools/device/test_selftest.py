import json
import os
import socket
import sys
import time

import pytest

from limphome.runtime import load_bundle
from limphome.runtime.inference.backends.selection import open_backend
from limphome.tools.device import selftest as module
from limphome.tools.device.selftest import selftest, selftest_text
from support.commands import limphome, start


@pytest.fixture
def no_waiting(monkeypatch):
    """Skip the time between ticks, and note how long it would have been."""
    waits = []
    monkeypatch.setattr(
        module,
        "time",
        type("Clock", (), {"sleep": waits.append, "perf_counter_ns": time.perf_counter_ns}),
    )
    return waits


def test_every_path_and_switch_is_timed_at_the_tick_rate_beside_the_plain_loop(
    bundle, copy, double, no_waiting
):
    double.integrated = False
    result = selftest(copy(bundle), duration_s=30)
    assert (result.passed, result.cuda_graphs, result.memory) == (True, True, {})
    assert len({(tuple(switch.before), tuple(switch.after)) for switch in result.switches}) == 7 * 6
    assert [(path.steady.ticks, path.plain_loop.ticks) for path in result.paths] == [(14, 14)] * 7
    assert len(no_waiting) == 294
    assert max(no_waiting) == 0.1
    assert "of the plain loop's time" in selftest_text(result)
    assert double.leftovers() == []


def test_the_plain_loop_does_the_same_work(mixed_bundle, copy, double, windows):
    with open_backend(load_bundle(copy(mixed_bundle))) as backend:
        plain, window = module.PlainLoop(backend), [window[0] for window in windows]
        for subset in range(1, 8):
            assert (
                plain.infer(subset, window)["logits"].tolist()
                == backend.infer(subset, window)["logits"].tolist()
            )
        plain.close()


@pytest.mark.parametrize(
    ("times_ms", "mapped"), [((1.0, 0.5), True), ((1.0, 2.0), False), ((1.0, 0.99), False)]
)
def test_mapped_memory_is_kept_for_runs_only_where_it_measures_faster(
    masked_bundle, copy, double, monkeypatch, times_ms, mapped
):
    monkeypatch.setattr(
        module,
        "_at_tick_rate",
        lambda _, calls: [times_ms[infer.__self__.__dict__.get("mapped", 0)] for infer, _ in calls],
    )
    folder = copy(masked_bundle)
    for _ in range(2):
        assert selftest(folder, duration_s=1).mapped_memory == mapped
        with open_backend(load_bundle(folder)) as backend:
            assert backend.mapped == mapped


def test_a_wrong_engine_fails_the_test(masked_bundle, copy, double):
    double.spoil = lambda logits: logits * 1.1
    result = selftest(copy(masked_bundle))
    assert not result.passed
    assert "known outputs" in result.problem


def test_there_is_a_result_even_with_no_gpu(masked_bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    assert "does not load" in selftest(masked_bundle, backend="tensorrt").problem


def test_a_path_slower_than_a_tick_fails_the_test(masked_bundle, monkeypatch):
    monkeypatch.setattr(module, "_at_tick_rate", lambda _, calls: [150.0] * len(calls))
    assert "longer than a tick" in selftest(masked_bundle, backend="onnxruntime").problem


def test_the_command_writes_a_result_that_can_be_sent(masked_bundle, tmp_path):
    shown = limphome(
        "selftest", masked_bundle, "--duration=0.5", "--backend=onnxruntime", cwd=tmp_path
    ).stdout
    assert "No GPU was used" in shown
    text = (tmp_path / "selftest.json").read_text()
    assert json.loads(text)["passed"]
    assert "/" not in text


@pytest.mark.gpu
def test_on_a_real_gpu(bundle, copy):
    result = selftest(copy(bundle), backend="tensorrt", duration_s=15)
    print(selftest_text(result))
    assert result.passed, result.problem


def test_a_service_numbers_its_drives_and_feeds_the_watchdog_while_it_ticks(
    bundle, bench, tmp_path, monkeypatch
):
    (tmp_path / "drives/00007").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0limphome-test-{os.getpid()}")
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", address.replace("\0", "@"))
        with start(
            "run", bundle, "--rig", bench(), "--under", tmp_path / "drives", "--duration=2.5"
        ) as process:
            assert [systemd.recv(100), systemd.recv(100)] == [b"READY=1\nWATCHDOG=1"] * 2
    assert process.returncode == 0
    assert (tmp_path / "drives/00008/segment-0000.mcap").is_file()
