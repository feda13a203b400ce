import math

import cantools
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from limphome.runtime.blocks import ERROR_FLAG, EXTENDED_FLAG, REMOTE_FLAG, LinkEvent, Packets
from limphome.runtime.decoders.can.dbc import parse_dbc
from limphome.runtime.decoders.can.decoder import CanDecoder
from limphome.tools.player.wire import encode_frame
from support.rigs import DBC, MS, frame, run_core, serial_rig


def decode(dbc, packets):
    """Return {signal: {arrival time: value}}."""
    return {
        name: dict(zip(samples.t_ns.tolist(), column.tolist(), strict=True))
        for samples in CanDecoder(parse_dbc(dbc)).decode(Packets.of(packets))
        for name, column in zip(samples.signals, samples.values.T, strict=True)
    }


@st.composite
def layouts(draw):
    length = draw(st.sampled_from([8, 12, 64]))
    floating = draw(st.integers(0, 4)) == 0
    size = draw(st.sampled_from([32, 64]) if floating else st.integers(1, 64) | st.integers(58, 64))
    start, big = draw(st.integers(0, 8 * length - size)), draw(st.booleans())
    start = start // 8 * 8 + 7 - start % 8 if big else start
    scale = draw(st.sampled_from(["1,0", "0.25,-40", "-2,7"]))
    sign = draw(st.sampled_from("+-"))
    dbc = (
        f'BO_ 5 M: {length} A\n SG_ s : {start}|{size}@{int(not big)}{sign} ({scale}) [0|0] "" B\n'
    )
    if floating:
        dbc += f"\nSIG_VALTYPE_ 5 s : {size // 32};\n"
    return dbc, draw(st.lists(st.binary(min_size=length, max_size=length), min_size=1, max_size=3))


@settings(max_examples=400)
@given(layouts())
def test_any_signal_layout_decodes_as_cantools_does(layout):
    dbc, payloads = layout
    oracle = cantools.database.load_string(dbc, "dbc")
    expected = [float(oracle.decode_message(5, payload)["s"]) for payload in payloads]
    found = decode(dbc.encode(), [(t, 5, payload) for t, payload in enumerate(payloads)])
    np.testing.assert_allclose(list(found["M.s"].values()), expected, rtol=1e-14)


@given(layouts(), st.integers(0, 2**40))
def test_the_player_encodes_what_cantools_decodes(layout, number):
    signal = parse_dbc(layout[0].encode())["M.s"]
    field = signal.field
    raw = number % 2 ** min(field.size, 20) - (
        2 ** (min(field.size, 20) - 1) if field.signed else 0
    )
    value = raw * field.factor + field.offset
    payload = encode_frame(signal.message, [field], [value])
    assert cantools.database.load_string(layout[0], "dbc").decode_message(5, payload)["s"] == value


@pytest.mark.parametrize(
    "name", ["multiplex_2", "issue_184_extended_mux_cascaded", "abs", "signed", "floating_point"]
)
def test_real_dbcs_decode_as_cantools_does(data, name):
    path, rng, compared = data / f"wire/dbc/{name}.dbc", np.random.default_rng(0), 0
    for message in cantools.database.load_file(path).messages:
        frame_id = message.frame_id | EXTENDED_FLAG * message.is_extended_frame
        # small ones, so that multiplexers often pick something
        values = [0, 1, 2, 3, 5, 0x20, 0x93, 0xFF]
        packets = [
            (t, frame_id, bytes(rng.choice(values, message.length).tolist())) for t in range(300)
        ]
        found = decode(path.read_bytes(), packets)
        for t, _, payload in packets:
            try:
                expected = message.decode(payload, decode_choices=False)
            except cantools.database.DecodeError:
                continue
            ours = {signal.partition(".")[2]: at[t] for signal, at in found.items() if t in at}
            assert ours == pytest.approx(expected, nan_ok=True)
            compared += 1
    assert compared > 20


def test_a_short_frame_gives_the_signals_that_it_holds():
    found = decode(DBC.encode(), [frame(1, 256, 7), frame(2, 256, 8, 4)])
    assert found["FAST.a"] == {1: 7, 2: 8}
    assert math.isnan(found["FAST.b"][1])


@pytest.mark.parametrize("flag", [EXTENDED_FLAG, REMOTE_FLAG, ERROR_FLAG])
def test_a_frame_of_another_kind_with_the_same_number_is_not_the_message(flag):
    assert decode(DBC.encode(), [frame(1, 256 | flag, 1, 2)]) == {}


def read_lines(chunks, **options):
    packets = [(t_ms * MS, 0, chunk) for t_ms, chunk in chunks]
    (step,) = run_core(serial_rig(), {"port": packets}, 10_000 * MS, **options)
    return step.arrivals[0].rows.tolist(), len(step.arrivals[0].rejected_ns)


@pytest.mark.parametrize(
    "line", [b"1", b"1,2,3", b"1,x", b"1,", b"nan,1", b"1,inf", b"1e39,1", b"1_0,2", b"\xff\x00,1"]
)
def test_a_bad_line_is_counted_and_costs_only_itself(line):
    assert read_lines([(1, b"1, 2\r\n" + line + b"\n\n-3e1,.5\r")]) == ([[1, 2], [-30, 0.5]], 1)


def test_an_endless_line_is_one_reject():
    assert read_lines([*((t, b"7" * 3000) for t in range(9)), (9, b",1\n1,2\n")]) == ([[1, 2]], 1)


def test_a_line_under_way_when_the_port_opens_is_not_believed():
    opened = [LinkEvent(0, "port", up=True), LinkEvent(900 * MS, "port", up=True)]
    assert read_lines([(1, b"25,2\n0.25,3\n0."), (901, b"75,4\n0.75,5\n")], link_events=opened)[
        0
    ] == [
        [0.25, 3],
        [0.75, 5],
    ]
    assert read_lines([(200, b"25,2\n")], link_events=opened)[0] == [[25, 2]]


def test_the_halves_of_two_lines_are_not_joined_across_a_silence():
    assert read_lines([(1, b"1,2"), (3000, b"99\n3,4\n")]) == ([[3, 4]], 1)
