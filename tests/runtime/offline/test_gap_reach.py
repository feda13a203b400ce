"""After a gap, the check excuses all that the gap can change, and nothing else."""

import numpy as np
import pytest

from limphome.runtime import check_replay
from limphome.runtime.blocks import Block, Packets
from limphome.runtime.core.health import machine, rate
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Core
from limphome.runtime.offline.gap_reach import SensorReach
from limphome.runtime.recording import segment
from limphome.runtime.recording.storage import segments_in
from support.recordings import simulated_run
from support.rigs import MS, lines_at, serial_rig

SECONDS = 20
GAP_SECOND = 5
TICKS_NS = np.arange(20, 1001, 20) * MS


def blocks_of(rows_ns):
    for second in range(SECONDS):
        start_ns = second * 1000 * MS
        own_ns = rows_ns[(rows_ns > start_ns) & (rows_ns <= start_ns + 1000 * MS)]
        yield Block(
            start_ns + 1000 * MS, start_ns + TICKS_NS, {"port": Packets.of(lines_at(own_ns))}
        )


def compare(rig, rows_ns):
    """Yield, for each tick after the gap: its time, the states with and without the gap, and the
    check's excuse.
    """
    run, replay, reach = Core(rig), Core(rig), SensorReach(rig, rig.sensors[0])
    for second, block in enumerate(blocks_of(rows_ns)):
        ran = run.step(block)
        replayed = replay.step(Block(block.until_ns, gap=True) if second == GAP_SECOND else block)
        reach.add(replayed)
        for t_ns, before, now in zip(
            block.ticks_ns, ran.states[:, 0], replayed.states[:, 0], strict=False
        ):
            yield t_ns, State(before), State(now), reach.may_differ(t_ns, State(before), State(now))


def wandering_rows_ns(rng):
    """A sensor of 100 Hz whose rate changes now and then, mostly to one near a limit, and which
    sometimes pauses.
    """
    periods_ms = []
    while sum(periods_ms) < SECONDS * 1000:
        rate_hz = rng.choice([70, 76, 79, 100, 118, 122, 126, 129, 131, 150])
        periods_ms += [
            *rng.normal(1000 / rate_hz, 0.5, rng.integers(30, 900)),
            rng.choice([10, 10, 10, 300]),
        ]
    return (np.cumsum(periods_ms) * MS).astype(np.int64)


def test_every_difference_that_a_gap_makes_is_excused():
    rig = serial_rig(window_s=1.0)
    late_differences = set()
    for seed in range(60):
        for t_ns, before, now, excused in compare(
            rig, wandering_rows_ns(np.random.default_rng(seed))
        ):
            assert before == now or excused, (seed, t_ns, before, now)
            if before != now and t_ns > (GAP_SECOND + 5) * 1000 * MS:
                late_differences.add((before, now))
    assert late_differences >= {(State.RATE, State.PRESENT), (State.PRESENT, State.RATE)}


@pytest.mark.parametrize("rate_hz", [60, 100, 160])
def test_no_wrong_state_is_excused_for_long_at_a_rate_that_is_clear_of_the_limits(rate_hz):
    rig = serial_rig(window_s=1.0)
    core, reach = Core(rig), SensorReach(rig, rig.sensors[0])
    rows_ns = np.arange(1, SECONDS * rate_hz) * 1000 * MS // rate_hz
    excused_ns = []
    for second, block in enumerate(blocks_of(rows_ns)):
        step = core.step(Block(block.until_ns, gap=True) if second == GAP_SECOND else block)
        reach.add(step)
        for t_ns, now in zip(step.block.ticks_ns, step.states[:, 0], strict=True):
            excused_ns += [
                t_ns for wrong in set(State) - {now} if reach.may_differ(t_ns, wrong, State(now))
            ]
    assert (
        (GAP_SECOND + 1) * 1000 * MS
        < min(excused_ns)
        < max(excused_ns)
        < (GAP_SECOND + 1 + 2.5) * 1000 * MS
    )


@pytest.mark.parametrize("broken", ["always too fast", "a wrong limit"])
def test_the_check_fails_on_a_broken_rate_rule_after_a_gap(
    masked_bundle, tmp_path, monkeypatch, broken
):
    monkeypatch.setattr(segment, "SEGMENT_NS", 2 * 10**9)
    drive = simulated_run(masked_bundle, tmp_path / "drive", 12).folder
    segments_in(drive)[0].unlink()
    sound = check_replay(masked_bundle, drive)
    assert sound.passed
    assert sound.ticks > 2 * sound.in_gaps
    if broken == "always too fast":
        monkeypatch.setattr(
            rate.RateJudge, "too_fast", lambda _, rows_ns: np.ones(len(rows_ns) + 1, bool)
        )
    else:
        monkeypatch.setattr(rate, "LEAVE_FACTOR", 0.5)
        monkeypatch.setattr(machine, "LEAVE_FACTOR", 0.5)
    check = check_replay(masked_bundle, drive)
    assert "imu was present and is now rate" in check.first_disagreement
    assert check.disagreements > sound.ticks / 2
