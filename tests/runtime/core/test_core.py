import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from limphome.runtime.blocks import LinkEvent
from support.rigs import MS, frame, make_rig, run_core

END_MS = 4000
RIG = make_rig(
    {
        "text": {"link": "port", "rate_hz": 100, "signals": ["y", "x"], "frozen_s": 0.1},
        "one": {
            "link": "bus",
            "rate_hz": 100,
            "signals": ["FAST.b"],
            "window_s": 0.01,
            "frozen_s": 0.02,
        },
        "mixed": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a", "SLOW.c", "GEAR.gear"]},
    },
    messages={"SLOW": {"rate_hz": 25}, "GEAR": {"event": True}},
    regimes={"r": {"link": "bus", "signal": "SLOW.c", "edges": [30], "names": ["low", "high"]}},
)


def arrival_times(rng, period_ms):
    """Stretches that are healthy, silent, slow, fast or in bursts, on whole milliseconds so that
    ties occur.
    """
    times, now = [], 0
    while now < END_MS:
        factor, length = rng.choice([1, 1, 1, 1.4, 0.5, 30]), rng.choice([50, 300, 2000])
        stretch = np.arange(now, now + length, period_ms * factor)
        burst = rng.choice([1, 16])
        times += (np.ceil(stretch / burst) * burst).astype(int).tolist()
        now += length
    return sorted(t * MS for t in times if t < END_MS)


def troubled_drive(rng):
    lines = [
        (
            t,
            0,
            b"oops\n"
            if rng.random() < 0.03 or 3000 * MS < t < 3200 * MS
            else b"%d,%d\r\n" % (index, -index),
        )
        for index, t in enumerate(arrival_times(rng, 10))
    ]
    frames = [
        frame(t, 256, *rng.integers(60, size=rng.choice([1, 2], p=[0.05, 0.95])).tolist())
        for t in arrival_times(rng, 10)
    ]
    frames += [frame(t, 257, int(rng.integers(60))) for t in arrival_times(rng, 40)]
    frames += [frame(t * MS, 258, t % 5) for t in (20, 1500)]
    rng.shuffle(frames)
    events = [
        LinkEvent(int(t) * MS, str(rng.choice(["port", "bus"])), up=bool(rng.integers(2)))
        for t in np.sort(rng.integers(END_MS, size=6))
    ]
    return {"port": lines, "bus": sorted(frames, key=lambda packet: packet[0])}, events


def split_bytes(rng, packets):
    return [
        (t, 0, part)
        for t, _, data in packets
        for at in [rng.integers(len(data))]
        for part in (data[:at], data[at:])
        if part
    ]


def outcome(steps):
    found = {
        "states": np.concatenate([step.states for step in steps]).tolist(),
        "bands": np.concatenate([step.bands for step in steps]).tolist(),
        "changes": [change for step in steps for change in step.changes],
    }
    for index, sensor in enumerate(RIG.sensor_names):
        for field in ("row_ns", "rows", "rejected_ns"):
            found[sensor, field] = np.concatenate(
                [getattr(step.arrivals[index], field) for step in steps]
            ).tolist()
        found[sensor, "windows"] = np.concatenate(
            [step.windows[index].take(slice(None)) for step in steps]
        ).tobytes()
    return found


FAULTS = st.builds(
    "{}:{}{}".format,
    st.sampled_from(RIG.sensor_names),
    st.sampled_from(
        ["drop", "freeze", "noise=2", "bias=-1", "drift=3", "lose=0.2", "delay=0.25", "occlude=0.3"]
    ),
    st.sampled_from(["", "@0.5-2.2", "@1.9-"]),
)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    cuts=st.sampled_from([1, 5, 60, 600]),
    faults=st.lists(FAULTS, max_size=3),
)
def test_any_cutting_into_blocks_gives_the_same_rows_windows_and_decisions(seed, cuts, faults):
    rng = np.random.default_rng(seed)
    packets, events = troubled_drive(rng)
    # Some lines straddle two reads, and so two blocks.
    text = b"".join(data for _, _, data in packets["port"])
    ends = np.maximum.accumulate(
        np.cumsum([len(p[2]) for p in packets["port"]]) - rng.integers(4, size=len(packets["port"]))
    )
    packets["port"] = [
        (p[0], 0, text[a:b]) for p, a, b in zip(packets["port"], [0, *ends], ends, strict=False)
    ]
    options = {"ticks_ns": range(0, END_MS * MS, 7 * MS), "link_events": events, "faults": faults}
    whole = run_core(RIG, packets, END_MS * MS, **options)
    cuts_ns = (rng.integers(1, END_MS, size=cuts) * MS + rng.integers(-1, 2, size=cuts)).tolist()
    pieces = {**packets, "port": split_bytes(rng, packets["port"])}
    assert outcome(run_core(RIG, pieces, END_MS * MS, cuts_ns=cuts_ns, **options)) == outcome(whole)


def test_the_troubled_drives_reach_every_state():
    states = set()
    for seed in range(10):
        packets, events = troubled_drive(np.random.default_rng(seed))
        (step,) = run_core(
            RIG, packets, END_MS * MS, ticks_ns=range(0, END_MS * MS, MS), link_events=events
        )
        states.update(np.unique(step.states))
    assert len(states) == 8


def test_a_window_is_the_newest_rows_with_the_signals_in_the_sensors_order():
    packets = {"port": [(n * 10 * MS, 0, b"%d,%d\n" % (n, -n)) for n in range(50)]}
    (step,) = run_core(RIG, packets, 500 * MS, ticks_ns=[300 * MS])
    assert step.windows[0].one(0).tolist() == [[-n for n in range(21, 31)], list(range(21, 31))]
