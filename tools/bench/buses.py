"""Live CPU time with two full buses, each a socket pair in the place of SocketCAN.

The sender is a process apart.
"""

import multiprocessing
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from unittest import mock

import can
import tomli
import tomli_w
from can.interfaces.socketcan.socketcan import capture_message

from limphome.runtime import run
from limphome.runtime.links.socket_can import SO_TIMESTAMPNS
from limphome.runtime.recording.reader import Recording
from limphome.tools.bench.cases import Case, Frame
from limphome.tools.bench.glue import Glue
from limphome.tools.bench.timing import Row, agree, faster

FRAMES_PER_S = 4000  # on each bus
SETTLE_S = 0.5
OTHERS = (0x7F0, bytes(8))


def _schedule(minute: list[Frame], seconds: float) -> list[tuple[float, int, bytes]]:
    """The case's own traffic on the first bus, and frames of no interest to fill both."""
    own = [(t, 0, number, payload) for t, number, payload in minute if t < seconds]
    for bus, count in enumerate(
        (round(FRAMES_PER_S * seconds) - len(own), round(FRAMES_PER_S * seconds))
    ):
        own += [(seconds * (at + bus / 2) / count, bus, *OTHERS) for at in range(count)]
    return [
        (
            t,
            bus,
            struct.pack("=IB3x", number, len(data)) + data.ljust(64 if len(data) > 8 else 8, b"\0"),
        )
        for t, bus, number, data in sorted(own)
    ]


def _send(schedule: list[tuple[float, int, bytes]], ends: list[socket.socket], go: Event) -> None:
    """As on a bus, what finds no room is lost."""
    go.wait()
    began = time.monotonic()
    for t, bus, frame in schedule:
        time.sleep(max(0, began + t - time.monotonic()))
        try:
            ends[bus].send(frame, socket.MSG_DONTWAIT)
        except BlockingIOError:
            continue


def _cpu_s(
    case: Case, seconds: float, listen: Callable[[list[socket.socket], Callable[[], None]], int]
) -> tuple[float, int]:
    """`listen` gets ready, calls back, and returns how many frames it recorded."""
    ours, theirs = zip(
        *(socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)), strict=True
    )
    for end in theirs:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
    context = multiprocessing.get_context("fork")
    schedule = _schedule(case.traffic.minute, seconds)
    marks = []
    sender = context.Process(
        target=_send, args=(schedule, list(theirs), go := context.Event()), daemon=True
    )
    sender.start()

    def mark() -> None:
        marks.append(time.process_time())
        go.set()

    heard = listen(list(ours), mark)
    sender.join()
    for end in (*ours, *theirs):
        end.close()
    return marks[1] - marks[0], len(schedule) - heard


def live_cpu(case: Case, seconds: float, tick_hz: int) -> Iterator[Row]:
    folder = case.folder / f"live-{tick_hz}"
    folder.mkdir()

    def theirs(sockets: list[socket.socket], mark: Callable[[], None]) -> int:
        glue = Glue(case.bundle.folder)
        heard = 0
        for connection in sockets:
            connection.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        with can.Logger(folder / "glue.log") as logger:
            mark()
            due = began = time.monotonic()
            while (now := time.monotonic()) < began + seconds + SETTLE_S:
                if now >= due:
                    glue.answer()
                    due += 1 / tick_hz
                for ready in select.select(sockets, [], [], max(0, due - now))[0]:
                    frame = capture_message(ready)
                    if frame:
                        logger(frame)
                        heard += 1
                        for _, sensor, row in glue.rows([frame]):
                            glue.keep(sensor, row)
        mark()
        return heard

    def ours(sockets: list[socket.socket], mark: Callable[[], None]) -> int:
        rig = _two_buses(case, folder, tick_hz)
        begun = threading.Event()

        def begin() -> None:
            if not begun.is_set():
                begun.set()
                mark()

        with mock.patch("limphome.runtime.links.socket_can.open_socket", side_effect=sockets):
            run(
                case.bundle,
                folder / "drive",
                rig=rig,
                duration_s=seconds + SETTLE_S,
                backend="onnxruntime",
                heartbeat=begin,
            )
        mark()
        return sum(
            len(packets)
            for block, _ in Recording(folder / "drive").spans(10**10)
            for packets in block.packets.values()
        )

    (their_s, _) = _cpu_s(case, seconds, theirs)
    (our_s, lost) = _cpu_s(case, seconds, ours)
    agree(f"live buses, where {lost} frames were lost,", lost == 0)
    yield faster(
        f"live CPU for 8,000 frames and {tick_hz} ticks a second, against the glue",
        their_s,
        our_s,
        2,
    )


def _two_buses(case: Case, folder: Path, tick_hz: int) -> Path:
    rig = tomli.loads((case.folder / "rig.toml").read_text())
    rig["task"]["tick_hz"] = tick_hz
    rig["links"]["bus"]["dbc"] = str(case.folder / "bus.dbc")
    rig["links"]["other"] = rig["links"]["bus"] | {"channel": "can1"}
    (folder / "rig.toml").write_text(tomli_w.dumps(rig))
    return folder / "rig.toml"
