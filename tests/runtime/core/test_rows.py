"""Arrays keep their type, and flags beside them tell which were rejected or not recorded."""

import zlib

import numpy as np
import pytest

from limphome.runtime import Inlet
from limphome.runtime.blocks import OMITTED_FLAG, Block, Packets, Samples
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.core.health.frozen import Repeats
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Core
from limphome.runtime.decoders.push import PushDecoder, packet_id
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.fingerprints import Fingerprinter
from support.logs import push_rig

PERIOD_NS = 10**7
LEFT_OUT = "left out"
REJECTED = "rejected"
DTYPES = ["uint8", "int8", "uint16", "int16", "int32", "float16", "float32", "float64"]


def packets_of(rows, dtype):
    packets = []
    for number, row in enumerate(rows, 1):
        flag = OMITTED_FLAG if row is LEFT_OUT else 0
        payload = b"" if isinstance(row, str) else np.array(row, dtype).tobytes()
        packets.append((number * PERIOD_NS, packet_id("s") | flag, payload))
    return Packets.of(packets)


def step_of(rig, packets, *faults):
    """Return the core's step, with one tick just after the last packet."""
    end_ns = int(packets.t_ns[-1]) + 1
    core = Core(rig, 0, parse_faults(faults, rig))
    return core.step(Block(end_ns, np.array([end_ns]), {"app": packets}))


def arrivals_of(rows, dtype, *faults):
    rig = push_rig(shape=[2], dtype=dtype)
    return step_of(rig, packets_of(rows, dtype), *faults).arrivals[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pushed_array_keeps_its_type_beside_those_that_are_flagged(dtype):
    rig = push_rig(shape=[2], dtype=dtype)
    packets = packets_of([[1, 2], REJECTED, LEFT_OUT, [0, 127]], dtype)
    (samples,) = PushDecoder(rig.links["app"].arrays).decode(packets)
    assert samples.values.dtype == dtype
    assert samples.rejected.tolist() == [False, True, False, False]
    assert samples.unrecorded.tolist() == [False, False, True, False]
    step = step_of(rig, packets)
    (arrivals,) = step.arrivals
    assert arrivals.rows.dtype == dtype
    assert arrivals.rejected_ns.tolist() == [2 * PERIOD_NS]
    assert arrivals.unrecorded.tolist() == [False, True, False]
    window = step.windows[0].one(0)
    assert window.dtype == np.float32
    np.testing.assert_array_equal(window.T[-3:], [[1, 2], [np.nan, np.nan], [0, 127]])


def test_sound_arrays_carry_no_flags():
    arrays = push_rig(shape=[2], dtype="uint8").links["app"].arrays
    (samples,) = PushDecoder(arrays).decode(packets_of([[1, 2]], "uint8"))
    assert samples.rejected is samples.unrecorded is None
    assert arrivals_of([[1, 2], REJECTED], "uint8").unrecorded is None


def test_the_lowest_float32_is_an_ordinary_value():
    rig = push_rig(shape=[2])
    lowest = np.finfo(np.float32).min
    inlet = Inlet(rig)
    for number in range(20):
        inlet.push("s", np.array([number, lowest], np.float32))
    packets = Packets.of(inlet.take(rig.links["app"]))
    packets.t_ns = np.arange(1, 21) * PERIOD_NS
    step = step_of(rig, packets)
    assert step.states.tolist() == [[State.PRESENT]]
    assert step.windows[0].one(0)[1].tolist() == [lowest] * 10


def test_an_infinite_float16_is_rejected():
    arrivals = arrivals_of([[1, 2], [1, np.inf]], "float16")
    assert arrivals.rejected_ns.tolist() == [2 * PERIOD_NS]


def test_an_unrecorded_row_is_not_held_to_the_ranges():
    rig = push_rig(signals=["x", "y"], ranges={"x": [5, 9]})
    (arrivals,) = step_of(rig, packets_of([[6, 0], LEFT_OUT, [0, 0]], "float64")).arrivals
    assert arrivals.unrecorded.tolist() == [False, True]
    assert arrivals.rejected_ns.tolist() == [3 * PERIOD_NS]


def test_flags_follow_their_samples_through_a_join_and_a_cut():
    times = np.arange(2)
    plain = Samples(("s",), times, times, np.ones((2, 1)))
    flagged = Samples(("s",), times, times, np.ones((2, 1)), unrecorded=times == 0)
    (joined,) = Samples.by_message([plain, flagged])
    assert joined[1:].unrecorded.tolist() == [False, True, False]
    assert joined.rejected is None


@pytest.mark.parametrize(
    ("stored", "read"), [("u1", "u1"), (">i2", "i2"), ("f2", "f2"), ("?", "f4"), ("i8", "f8")]
)
def test_an_npz_keeps_its_type_if_that_has_up_to_32_bits(tmp_path, stored, read):
    values = np.arange(40).reshape(20, 2).astype(stored)
    np.savez(tmp_path / "s.npz", time=np.arange(20) / 100, values=values)
    (step,) = Drive(tmp_path, push_rig(shape=[2], dtype="uint8")).steps()[1]
    assert step.arrivals[0].rows.dtype == read
    assert step.arrivals[0].rows.tolist() == values.tolist()


def test_a_fill_that_float16_cannot_hold_is_kept(tmp_path):
    np.savez(tmp_path / "s.npz", time=[0], values=np.array([[1, np.inf]], np.float16))
    (step,) = Drive(tmp_path, push_rig(shape=[2], fill=1e6)).steps()[1]
    assert step.arrivals[0].rows.tolist() == [[1, 1e6]]


@pytest.mark.parametrize("cut", range(6))
def test_an_unrecorded_row_is_no_repeat_of_a_black_frame(cut):
    rows = np.zeros((6, 2), np.uint8)
    unrecorded = np.array([False, False, True, True, False, False])
    repeats = Repeats(at_zero=True)
    runs = []
    for part in (slice(cut), slice(cut, None)):
        found = repeats.of(rows[part], unrecorded[part])
        runs += [1] * len(rows[part]) if found is None else found.tolist()
    assert runs == [1, 2, 1, 1, 1, 2]


@pytest.mark.parametrize(("dtype", "value", "run"), [("int8", -128, 3), ("float16", 0, 1)])
def test_rest_is_told_in_a_narrow_type(dtype, value, run):
    assert Repeats(at_zero=False).of(np.full((3, 2), value, dtype))[-1] == run


@pytest.mark.parametrize(
    "fault", ["bias=300", "bias=-0.5", "drift=-900", "noise=50", "freeze@0.025-", "occlude=0.5"]
)
def test_a_fault_does_to_uint8_what_it_does_to_float32(fault):
    rows = [[0, 255], [250, 3], REJECTED, [7, 200]]
    narrow = arrivals_of(rows, "uint8", f"s:{fault}")
    wide = arrivals_of(rows, "float32", f"s:{fault}")
    assert narrow.rows.tolist() == wide.rows.tolist() != arrivals_of(rows, "uint8").rows.tolist()
    assert narrow.rejected_ns.tolist() == [3 * PERIOD_NS]


@pytest.mark.parametrize(
    ("fault", "unrecorded"),
    [
        ("noise=1", [False, True, False, True]),
        ("delay=0.001@0-0.045", [False, True, False, True]),
        ("occlude=0.5", [False, True, False, True]),
        ("occlude=1@0.015-0.025", [False, False, False, True]),
        ("freeze@0.015-0.025", [False, False, False, True]),
        ("freeze@0.025-", [False, True, True, True]),
    ],
)
def test_a_row_stays_unrecorded_unless_a_fault_decides_all_of_it(fault, unrecorded):
    arrivals = arrivals_of([[1, 2], LEFT_OUT, [3, 4], LEFT_OUT, REJECTED], "uint8", f"s:{fault}")
    assert arrivals.unrecorded.tolist() == unrecorded


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fingerprint_is_the_one_that_released_bundles_hold(dtype):
    rows = [LEFT_OUT if number % 20 == 0 else [number, number * 7 % 128] for number in range(100)]
    rig = push_rig(shape=[2], dtype=dtype)
    fingerprinter = Fingerprinter(rig)
    fingerprinter.add(step_of(rig, packets_of(rows, dtype)))
    assert zlib.crc32(fingerprinter.fingerprint("", "").marks["s"]) == 2114037619
