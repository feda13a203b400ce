"""Small rigs, and data for them."""

import numpy as np
import tomli_w

from limphome.runtime.blocks import Block, Packets
from limphome.runtime.core.faults import parse_faults
from limphome.runtime.core.pipeline import Core
from limphome.runtime.rig.parse import stored_rig

MS = 1_000_000

DBC = """\
BO_ 256 FAST: 8 A
 SG_ a : 0|16@1+ (1,0) [0|0] "" B
 SG_ b : 16|16@1- (0.5,0) [0|0] "" B

BO_ 257 SLOW: 2 A
 SG_ c : 0|16@1+ (1,0) [0|0] "" B

BO_ 258 GEAR: 1 A
 SG_ gear : 0|8@1+ (1,0) [0|0] "" B
"""


def make_rig(
    sensors,
    *,
    dbc=DBC,
    window_s=0.1,
    tick_hz=100,
    fields=("x", "y"),
    messages=None,
    port=None,
    bus=None,
    **tables,
):
    """Return a rig with the serial link `port` and the CAN link `bus`."""
    document = {
        "task": {"classes": ["p", "q"], "window_s": window_s, "tick_hz": tick_hz},
        "links": {
            "port": {"type": "serial", "port": "unused", **(port or {"fields": list(fields)})},
            "bus": {
                "type": "can",
                "channel": "unused",
                "dbc": "bus.dbc",
                "messages": messages or {},
                **(bus or {}),
            },
        },
        "sensors": sensors,
        **tables,
    }
    content = dbc if isinstance(dbc, bytes) else dbc.encode()
    return stored_rig({"rig.toml": tomli_w.dumps(document).encode(), "bus.dbc": content}, "test")


def serial_rig(rate_hz=100, window_s=0.1, **sensor):
    return make_rig(
        {"s": {"link": "port", "rate_hz": rate_hz, "signals": ["x", "y"], **sensor}},
        window_s=window_s,
    )


def lines_at(times_ns, line=b"1,2\n"):
    return [(int(t), 0, line) for t in times_ns]


def frame(t_ns, frame_id, *words):
    return t_ns, frame_id, b"".join(word.to_bytes(2, "little") for word in words)


def run_core(
    rig, packets, until_ns, *, ticks_ns=(), cuts_ns=(), link_events=(), stalls_ns=(), faults=()
):
    """Feed the core `packets`, by link, in blocks that end at `cuts_ns`. Return its steps."""
    core, steps, after = Core(rig, 0, parse_faults(faults, rig)), [], -1
    for until in sorted({*cuts_ns, until_ns}):
        block = Block(
            until,
            np.array([t for t in ticks_ns if after < t <= until], np.int64),
            {
                link: Packets.of([p for p in each if after < p[0] <= until])
                for link, each in packets.items()
            },
            link_events=[event for event in link_events if after < event.t_ns <= until],
            stalls_ns=[stall for stall in stalls_ns if after < stall[1] <= until],
        )
        steps.append(core.step(block))
        after = until
    return steps


def changes_ms(steps):
    return [(change.t_ns / MS, change.state.word) for step in steps for change in step.changes]
