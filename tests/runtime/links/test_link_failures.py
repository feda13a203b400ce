"""A plug-in that fails or blocks, and a port that is busy, cost only their own link."""

import os
import sys
import threading
import time
import tty
import types

import numpy as np
import pytest
import serial
import tomli_w

from limphome.runtime import InputError, StreamProtocol, inspect, record
from limphome.runtime.decoders.serial.lines import Lines
from limphome.runtime.drives.drive import Drive
from limphome.runtime.links import source
from limphome.runtime.recording.storage import Storage
from limphome.runtime.rig.parse import stored_rig
from support.recordings import topics
from support.rigs import MS, changes_ms, frame, make_rig, run_core

SIGNALS = ("M.level", "M.spare")
MISHAPS = {
    250: lambda: 1 / 0,
    251: lambda: sys.exit(1),
    252: lambda: (1, SIGNALS, [1]),
    253: lambda: (1, SIGNALS, ["high", 0]),
    254: lambda: None,
    255: lambda: (1, ("M.other",), [1]),
}


class Fragile(StreamProtocol):
    """A byte is a level, or one of the mishaps. 249 gives readings without end."""

    KEYS = ("broken",)

    def __init__(self, section):
        super().__init__(section)
        self.broken = section.values.get("broken")
        self.messages = {"M": SIGNALS} if self.broken != "setup" else {}["M"]

    def reader(self, wanted):
        def read(data):
            for end, byte in enumerate(data, 1):
                while byte == 249:
                    yield end, (), ()
                yield MISHAPS[byte]() if byte in MISHAPS else (end, SIGNALS, [byte, 0])

        return read if self.broken != "reader" else int("no reader")


class FragileLines(Lines):
    def decoder(self, wanted, baud):
        decoder = super().decoder(wanted, baud)
        decode = decoder.decode
        decoder.decode = lambda packets: 1 / 0 if b"!" in packets.data else decode(packets)
        return decoder


@pytest.fixture(autouse=True)
def plug_ins(tmp_path, monkeypatch):
    """An installed package. A test gives it its `source`."""
    package = types.SimpleNamespace(Fragile=Fragile, FragileLines=FragileLines)
    monkeypatch.setitem(sys.modules, "own_plug_ins", package)
    (info := tmp_path / "site/own-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[limphome.protocols]\nfragile = own_plug_ins:Fragile\nfragile-lines = "
        "own_plug_ins:FragileLines\n"
        "[limphome.sources]\nown = own_plug_ins:source\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    return package


def fragile_rig(**link):
    sensors = {
        "own": {"link": "port", "rate_hz": 100, "signals": ["M.level"]},
        "other": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]},
    }
    return make_rig(sensors, port={"protocol": "fragile", **link}, bus={"interface": "virtual"})


def rows_of(steps, sensor):
    return [row for step in steps for row in step.arrivals[sensor].rows[:, 0].tolist()]


@pytest.mark.parametrize(
    ("mishap", "kept", "cause"),
    [
        (250, [1, 2, 4], "reading raised ZeroDivisionError"),
        (251, [1, 2, 4], "reading raised SystemExit"),
        (252, [1, 2, 3, 4], "one number for each of ['M.level', 'M.spare'], and gave [1]"),
        (253, [1, 2, 3, 4], "and gave ['high', 0]"),
        (254, [1, 2, 4], "reading raised TypeError"),
        (255, [1, 2, 3, 4], "the signals ['M.other'], which are not among its messages"),
        (249, [1, 2, 4], "readings from 3 bytes"),
    ],
)
def test_a_protocols_failure_costs_the_rest_of_one_packet_at_most(caplog, mishap, kept, cause):
    port = [(MS, 0, b"\1"), (2 * MS, 0, bytes([2, mishap, 3])), (3 * MS, 0, b"\4")]
    steps = run_core(fragile_rig(), {"port": port, "bus": [frame(2 * MS, 256, 9)]}, 5 * MS)
    assert (rows_of(steps, 0), rows_of(steps, 1)) == (kept, [9])
    (warning,) = caplog.records
    assert "The protocol Fragile of link port has failed" in warning.message
    assert cause in warning.message
    assert not warning.exc_info


def test_a_protocol_with_a_decoder_of_its_own_is_guarded_too(caplog):
    sensors = {"own": {"link": "port", "rate_hz": 100, "signals": ["y"]}}
    rig = make_rig(sensors, port={"protocol": "fragile-lines", "fields": ["x", "y"]})
    port = [(t * 100 * MS, 0, line) for t, line in enumerate([b"0,1\n", b"!\n", b"0,3\n"])]
    assert rows_of(run_core(rig, {"port": port}, 300 * MS), 0) == [1, 3]
    assert "ZeroDivisionError" in caplog.text


def test_a_reader_that_cannot_be_made_leaves_its_sensor_invalid_and_is_reported_ever_more_rarely(
    caplog,
):
    port = [(t * 10 * MS, 0, b"\1") for t in range(10_000)]
    steps = run_core(fragile_rig(broken="reader"), {"port": port}, 99_999 * MS)
    assert [change.state.word for change in steps[0].changes if change.sensor == "own"] == [
        "invalid"
    ]
    assert [line.partition(":")[0] for line in caplog.messages] == [
        "At 0.0 s",
        "At 10.0 s",
        "At 30.0 s",
        "At 70.0 s",
    ]
    assert "has failed 41 times so far: making its reader raised ValueError" in caplog.messages[1]


def test_a_protocol_that_cannot_be_set_up_is_bad_input():
    with pytest.raises(
        InputError, match=r"links\.port\.protocol: 'fragile' cannot be set up: KeyError"
    ):
        fragile_rig(broken="setup")


@pytest.mark.parametrize("seed", range(5))
def test_how_blocks_are_cut_changes_nothing_when_a_protocol_fails(caplog, seed):
    rng, rig = np.random.default_rng(seed), fragile_rig()
    lowest = np.repeat(rng.choice([0, 250], 15, p=[0.7, 0.3]), 20)  # spells of nothing but mishaps
    levels = [
        bytes(set(rng.integers(low, 256, rng.integers(1, 3)).tolist()) - {249}) or b"\0"
        for low in lowest
    ]
    port = [(t * 10 * MS, 0, data) for t, data in enumerate(levels)]
    results = []
    for cuts in (0, 7, 400):
        steps = run_core(
            rig, {"port": port}, 3000 * MS, cuts_ns=rng.integers(3000 * MS, size=cuts).tolist()
        )
        results.append((rows_of(steps, 0), changes_ms(steps), caplog.messages))
        caplog.clear()
    assert results[0] == results[1] == results[2]
    assert "invalid" in dict(results[0][1]).values()


@pytest.fixture
def terminal():
    master, slave = os.openpty()
    tty.setraw(slave)
    yield types.SimpleNamespace(master=master, port=os.ttyname(slave))
    os.close(master)
    os.close(slave)


def record_until(rig, out, is_done):
    """Record until `is_done`, which is shown each status, says so. Return the drive's folder."""
    stop = threading.Event()
    folder = record(
        rig, out, duration_s=30, stop=stop, on_status=lambda status: is_done(status) and stop.set()
    ).folder
    assert stop.is_set()
    return folder


def events(folder, name, *kinds):
    return [
        event
        for event in topics(folder)["/events"]
        if event["kind"] in kinds and event.get("name") == name
    ]


def test_a_run_outlives_its_protocols_failure_records_it_and_replays_the_same(
    terminal, tmp_path, caplog
):
    rig, script = fragile_rig(port=terminal.port), iter([b"\xfa" * 5, b"\xfa", b"\1\2\3"])

    def feed(status):
        os.write(terminal.master, next(script, b"\1"))
        return status.sensors["own"].age_s is not None

    folder = record_until(rig, tmp_path / "out", feed)
    (problem,) = events(folder, None, "problem")
    assert "link port has failed: reading raised ZeroDivisionError" in problem["detail"]
    assert caplog.text.count("ZeroDivisionError") == 1
    changes = [
        change
        for step in Drive(folder, rig).steps()[1]
        for change in step.changes
        if change.sensor == "own"
    ]
    live = [(event["t_ns"], event["detail"]) for event in events(folder, "own", "sensor")]
    assert [(change.t_ns, change.state.word) for change in changes] == live
    assert caplog.text.count("ZeroDivisionError") == 2


@pytest.mark.parametrize("numbered", [True, False])
def test_a_busy_port_is_down_until_it_is_free(terminal, tmp_path, numbered):
    holder = serial.Serial(terminal.port, exclusive=True)

    def free_it(status):
        holder.close()
        return not status.links_down

    folder = record_until(
        fragile_rig(port=terminal.port), Storage(tmp_path / "out", numbered=numbered), free_it
    )
    said = [event.get("detail") for event in events(folder, "port", "link_up", "link_down")]
    assert said == [f"{terminal.port} is in use by another program.", None]
    assert [event["kind"] for event in events(folder, "bus", "link_up", "link_down")] == ["link_up"]


@pytest.fixture
def pushed(monkeypatch):
    """A rig with a source, which is given up on quickly, and an event that ends the waits of
    blocked calls.
    """
    for name, value in {"BEGIN_S": 0.02, "MIN_BLOCKED_S": 0.3, "MIN_STARTING_S": 0.3}.items():
        monkeypatch.setattr(source, name, value)
    monkeypatch.setattr("limphome.runtime.links.supervisor.RETRY_NS", 10 * MS)
    monkeypatch.setattr("limphome.runtime.links.supervisor.RETRY_UNFIT_NS", 10 * MS)
    document = {
        "task": {"classes": ["p", "q"], "window_s": 0.02, "tick_hz": 50},
        "links": {"app": {"type": "push", "source": "own"}},
        "sensors": {"s": {"link": "app", "rate_hz": 100, "signals": ["call"]}},
    }
    release = threading.Event()
    yield stored_rig({"rig.toml": tomli_w.dumps(document).encode()}, "test"), release
    release.set()


def steadily(value):
    while True:
        yield "s", [value]
        time.sleep(0.01)


@pytest.mark.parametrize("arrays", [0, 3])
def test_a_source_that_blocks_is_called_again_and_feeds_nothing_when_it_wakes(
    plug_ins, pushed, tmp_path, arrays
):
    (rig, release), calls, dropped = pushed, [], threading.Event()

    def camera():
        calls.append(None)
        if len(calls) > 1:
            yield "s", [2]
            release.set()
            yield from steadily(2)
        try:
            yield from [("s", [1])] * arrays
            release.wait()
            yield from steadily(-1)
        finally:
            dropped.set()

    plug_ins.source = camera
    folder = record_until(
        rig, tmp_path / "out", lambda status: dropped.is_set() and not status.links_down
    )
    said = [event.get("detail") for event in events(folder, "app", "link_up", "link_down")]
    assert said[:3] == [None, "the source own has yielded nothing for 0.3 s.", None]
    rows = rows_of(Drive(folder, rig).steps()[1], 0)
    assert rows[:arrays] == [1] * arrays
    assert set(rows[arrays:]) == {2}


def test_a_source_that_takes_long_to_start_is_not_starved_by_being_called_again(
    plug_ins, pushed, tmp_path
):
    (rig, release), device = pushed, threading.Lock()

    def camera():
        if not device.acquire(blocking=False):
            release.set()
            raise OSError("busy")
        release.wait()
        yield "s", [-1]  # as old as the call
        yield from steadily(1)

    plug_ins.source = camera
    folder = record_until(
        rig, tmp_path / "out", lambda status: status.sensors["s"].age_s is not None
    )
    assert set(rows_of(Drive(folder, rig).steps()[1], 0)) == {1}


def test_only_so_many_calls_are_abandoned_and_the_run_ends_without_them(
    plug_ins, pushed, tmp_path, monkeypatch
):
    (rig, release), calls = pushed, []
    monkeypatch.setattr(source, "MAX_CALLS", 2)

    def camera():
        calls.append(threading.current_thread())
        yield "s", [1]
        release.wait()

    plug_ins.source = camera
    folder = record_until(
        rig, tmp_path / "out", lambda status: "blocked in 2 calls" in str(status.links_down)
    )
    assert [thread.is_alive() and thread.daemon for thread in calls] == [True, True]
    assert inspect(rig, folder).sensors["s"].outages


def test_a_source_whose_arrays_are_wrong_never_counts_as_up(
    plug_ins, pushed, tmp_path, monkeypatch
):
    monkeypatch.setattr(source, "BEGIN_S", 10)
    plug_ins.source = lambda: [("s", [1, 2])]
    with pytest.raises(
        InputError, match=r"Link app: the source own has failed: .*s takes float64 \[1\]"
    ):
        record(pushed[0], tmp_path / "out", duration_s=0.1)
