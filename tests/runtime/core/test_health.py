import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from limphome.runtime.blocks import LinkEvent
from support.rigs import MS, changes_ms, frame, lines_at, make_rig, run_core, serial_rig


def every(period_ms, start_ms, end_ms):
    return [round(t * MS) for t in np.arange(start_ms, end_ms, period_ms)]


def history(packets, until_ms, **options):
    """The changes of a 100 Hz sensor with a window of 100 rows."""
    return changes_ms(
        run_core(serial_rig(window_s=1), {"port": sorted(packets)}, until_ms * MS, **options)
    )


def test_a_sensor_is_present_once_its_window_is_full():
    assert history(lines_at(every(10, 0, 2000)), 2000) == [(990, "present")]


def test_a_short_gap_heals_at_once():
    assert history(lines_at(every(10, 0, 2000) + every(10, 2100, 4000)), 4000)[1:] == [
        (2030, "timeout"),
        (2100, "present"),
    ]


def test_a_long_gap_waits_for_the_window_to_refill():
    found = history(lines_at(every(10, 0, 2000) + every(10, 3000, 5000)), 5000)
    assert found[1:] == [(2030, "timeout"), (3000, "refilling"), (3990, "present")]


def test_a_sample_at_the_very_timeout_is_in_time():
    assert history(lines_at(every(10, 0, 2000) + every(10, 2030, 3000)), 3000) == [(990, "present")]


def test_a_sensor_that_never_speaks_times_out():
    assert history([], 3000) == [(1327, "timeout")]


def test_a_sensor_that_dies_while_starting_times_out_on_time():
    assert history(lines_at(every(10, 0, 500)), 3000) == [(530, "timeout")]


def test_garbage_is_invalid_and_silence_after_it_is_a_timeout():
    packets = lines_at(every(10, 0, 2000)) + lines_at(every(10, 2000, 2500), b"?\n")
    assert history(packets, 3000)[1:] == [(2030, "invalid"), (2530, "timeout")]


def test_a_lost_link_is_the_reason_for_as_long_as_it_is_down():
    events = [LinkEvent(1995 * MS, "port", up=False), LinkEvent(2500 * MS, "port", up=True)]
    assert history(lines_at(every(10, 0, 2000)), 3000, link_events=events)[1:] == [
        (2030, "link_down"),
        (2500, "timeout"),
    ]


def test_a_slow_sensor_leaves_and_does_not_flap_at_the_limit():
    times = (
        every(10, 0, 2000)
        + every(15, 2000, 5000)
        + every(12.9, 5000, 9000)
        + every(10, 9000, 11000)
    )
    (_, (left_ms, reason), (back_ms, state)) = history(lines_at(times), 11000)
    assert (reason, state) == ("rate", "present")
    assert 2000 < left_ms < 3500
    assert back_ms > 9000


def test_a_fast_sensor_leaves_and_returns():
    found = history(
        lines_at(every(10, 0, 2000) + every(5, 2000, 6000) + every(10, 6000, 9000)), 9000
    )
    assert found[1:] == [(3500, "rate"), (6500, "present")]


@pytest.mark.parametrize("stall_ms", [300, 2000, 10_000])
def test_the_backlog_after_a_stall_keeps_the_sensor_present(stall_ms):
    resumed_ms = 2000 + stall_ms
    times = [
        max(t, resumed_ms * MS) if t >= 2000 * MS else t for t in every(10, 0, resumed_ms + 5000)
    ]
    found = history(lines_at(times), resumed_ms + 5000, stalls_ns=[(1995 * MS, resumed_ms * MS)])
    assert [state for _, state in found] == ["present"]


def test_a_backlog_too_short_for_its_stall_is_stale():
    times = every(10, 0, 2000) + [7000 * MS] * 200 + every(10, 7010, 9000)
    found = history(lines_at(times), 9000, stalls_ns=[(1995 * MS, 7000 * MS)])
    assert found[1:] == [(2030, "timeout"), (7010, "refilling"), (8000, "present")]


@settings(max_examples=200)
@given(
    rate_hz=st.sampled_from([0.5, 1000])
    | st.floats(np.log(0.5), np.log(1000)).map(lambda x: float(np.exp(x))),
    window_s=st.sampled_from([0.001, 0.1, 1, 2, 5]),
    clock_error=st.floats(0.97, 1.03),
    delivery=st.sampled_from(["jitter", "bursts", "both"]),
    seed=st.integers(0, 2**32),
)
def test_a_healthy_sensor_of_any_rate_stays_present(rate_hz, window_s, clock_error, delivery, seed):
    rng, period_s = np.random.default_rng(seed), clock_error / rate_hz
    times_s = np.arange(max(150, int(8 * rate_hz))) * period_s
    if delivery != "bursts":
        times_s += rng.uniform(0, max(0.9 * period_s, 0.01), len(times_s))
    if delivery != "jitter":
        burst_s = max(0.016, period_s * (2 if delivery == "bursts" else 0.9))
        times_s = np.ceil(times_s / burst_s) * burst_s
    times_ns = np.rint(np.sort(times_s) * 1e9).astype(np.int64)
    rig = serial_rig(rate_hz, window_s)
    steps = run_core(rig, {"port": lines_at(times_ns)}, int(times_ns[-1]))
    assert changes_ms(steps) == [(times_ns[rig.sensors[0].window_rows - 1] / MS, "present")]


@given(
    st.lists(
        st.sampled_from([0, 5, 10, 10, 12, 13, 20, 39, 40, 41, 60, 200]), min_size=20, max_size=120
    ),
    st.integers(1, 12),
)
def test_presence_equals_the_rule_followed_millisecond_by_millisecond(gaps_ms, rows):
    times_ms = np.cumsum(gaps_ms).tolist()[:60]  # too few to be judged too fast
    end_ms, span_ms = times_ms[-1] + 100, (rows - 1) * 10
    expected, seen, present = [], [], False
    for now in range(end_ms):
        if present and (now - seen[-1] > 40 or now - seen[-rows] > 1.3 * span_ms + 40):
            present = False
        seen += [t for t in times_ms if t == now]
        if now in times_ms and len(seen) >= rows and now - seen[-rows] <= 1.2 * span_ms + 40:
            present = True
        expected.append(present and now - seen[-1] < 40)
        # The rule holds between milliseconds too: a limit that is reached now is passed before the
        # next.
        present = present and now - seen[-rows] + 1 <= 1.3 * span_ms + 40
    packets = {"port": lines_at(t * MS for t in times_ms)}
    (step,) = run_core(
        serial_rig(window_s=rows / 100), packets, end_ms * MS, ticks_ns=range(0, end_ms * MS, MS)
    )
    assert step.present[:, 0].tolist() == expected


TWO_MESSAGES = {"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a", "SLOW.c", "GEAR.gear"]}}
TIMING = {"SLOW": {"rate_hz": 10}, "GEAR": {"event": True}}


def test_other_signals_hold_the_value_that_arrived_last():
    packets = [
        frame(0, 256, 1),
        frame(1, 258, 3),
        frame(2, 257, 10),
        frame(5, 256, 2),
        frame(5, 257, 20),
        frame(5, 256, 3),
    ]
    (step,) = run_core(make_rig(TWO_MESSAGES, messages=TIMING), {"bus": packets}, 10)
    assert step.arrivals[0].rows.tolist() == [[2, 10, 3], [3, 20, 3]]


def test_each_message_has_its_own_timeout_and_a_stale_value_enters_no_window():
    slow = [frame(t, 257, 1) for t in every(100, 0, 1000)] + [
        frame(t, 257, 2) for t in every(100, 2000, 3000)
    ]
    packets = sorted([frame(0, 258, 3), *slow, *(frame(t, 256, 1) for t in every(10, 5, 3000))])
    rig = make_rig(TWO_MESSAGES, messages=TIMING)
    (step,) = run_core(rig, {"bus": packets}, 3000 * MS, ticks_ns=[2095 * MS])
    assert changes_ms([step]) == [
        (95, "present"),
        (1200, "timeout"),
        (2000, "refilling"),
        (2095, "present"),
    ]
    assert step.windows[0].one(0)[1].tolist() == [2] * 10


def test_a_regime_is_unknown_while_its_signal_is_stale():
    regime = {
        "link": "bus",
        "signal": "SLOW.c",
        "edges": [5],
        "names": ["low", "high"],
        "rate_hz": 10,
    }
    rig = make_rig({"s": {"link": "port", "rate_hz": 1, "signals": ["x"]}}, regimes={"r": regime})
    packets = {"bus": [frame(100 * MS, 257, 4), frame(200 * MS, 257, 5)]}
    (step,) = run_core(rig, packets, 900 * MS, ticks_ns=[t * MS for t in (50, 100, 200, 499, 500)])
    assert step.bands[:, 0].tolist() == [-1, 0, 1, 1, -1]
