"""Fuzz each serial parser with damaged, spliced and random bytes: `make fuzz`, or with the seconds
for each.

It fails on an exception, on a slow call, on a row that depends on how the bytes were split, and on
memory that grows.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from limphome.runtime.blocks import Packets
from limphome.runtime.core.decoding import make_decoder
from limphome.runtime.decoders.checksums import CHECKSUMS, xor8
from support.serial import PROTOCOLS, cut, damaged, frames_for
from support.system import resident_mb

PARSERS = {
    "lines": ["lines"],
    "nmea": ["nmea"],
    "ubx": ["ubx", "ubx-raw", "ubx-meas"],
    "binary": ["witmotion", "tfmini", "vectornav"],
}
MAX_CALL_S = 2.0
MAX_GROWTH_MB = 20


def nasty(frames, protocol, rng):
    """Some damage is done before the checksum is made, so that it reaches what lies behind that
    check.
    """
    parts = []
    for frame in (frames[at] for at in rng.integers(len(frames), size=40)):
        choice = rng.integers(8)
        if choice == 0:
            frame = frame[: rng.integers(1, 9)] * int(rng.integers(300))
        elif choice == 1:
            frame = rng.bytes(1) * int(rng.integers(5000))
        elif choice < 4:
            frame = damaged(frame, rng)
        elif choice < 7:
            frame = resealed(frame, protocol, rng)
        parts.append(frame)
    return b"".join(parts)


def resealed(frame, protocol, rng):

    if protocol == "nmea":
        cells = frame[1:-5].split(b",")[: rng.integers(2, 20)]
        cells[rng.integers(1, len(cells))] = rng.choice(
            [b"", b"-", b"1e999", b"nan", b"9" * 300, b"N", b"6100.0"]
        )
        return b"$%s*%02X\r\n" % (text := b",".join(cells), xor8(text))
    if protocol.startswith("ubx"):
        size = len(frame) - 8 if rng.integers(2) else 4 * int(rng.integers(40))
        body = frame[2:4] + size.to_bytes(2, "little") + rng.bytes(size)
        return frame[:2] + body + CHECKSUMS["fletcher16"].of(body).to_bytes(2, "little")
    if protocol == "vectornav":
        body = frame[1:6] + rng.bytes(116)
        return frame[:1] + body + CHECKSUMS["crc16-xmodem"].of(body).to_bytes(2, "big")
    return (
        frame
        if protocol == "lines"
        else (body := frame[:2] + rng.bytes(len(frame) - 3)) + bytes([sum(body) % 256])
    )


def fuzz(parser, seconds, most_turns=10**9):
    rng, end, fed, turn, start_mb = np.random.default_rng(0), time.monotonic() + seconds, 0, 0, None
    made = {name: frames_for(name, 50, rng) for name in PARSERS[parser]}
    decoders = {
        name: [make_decoder(rig, "port") for _ in range(2)] for name, (rig, _, _) in made.items()
    }
    while time.monotonic() < end and (turn := turn + 1) <= most_turns:
        name = PARSERS[parser][turn % len(made)]
        stream, began, found = nasty(made[name][2], name, rng), time.process_time(), []
        for decoder, chunks in zip(decoders[name], ([stream], cut(stream, rng, 6)), strict=True):
            parts = [
                each.values
                for chunk in chunks
                for each in decoder.decode(Packets.of([(turn * 10**6, 0, chunk)]))
            ]
            rows = np.concatenate([np.empty((0, len(PROTOCOLS[name][1]))), *parts])
            found.append(rows[~np.isnan(rows).any(axis=1)])
        np.testing.assert_array_equal(*found)
        assert time.process_time() - began < MAX_CALL_S
        fed, start_mb = fed + len(stream), start_mb or resident_mb()
    grown_mb = resident_mb() - start_mb
    assert grown_mb < MAX_GROWTH_MB
    return f"{parser}: {fed / 1e6:.0f} MB in {turn} turns; memory grew by {grown_mb:.1f} MB"


if __name__ == "__main__":
    with ProcessPoolExecutor(len(PARSERS)) as pool:
        print(
            *pool.map(fuzz, PARSERS, [float((sys.argv[1:] or [600])[0])] * len(PARSERS)), sep="\n"
        )
