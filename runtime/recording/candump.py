"""A recording's CAN frames as `candump -l` writes them, for other CAN tools."""

from collections.abc import Iterator
from pathlib import Path

from limphome.runtime.blocks import DROPPED_ID, ERROR_FLAG, EXTENDED_FLAG, ID_MASK, REMOTE_FLAG
from limphome.runtime.common.types import SECOND, PathLike
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.storage import segments_in
from limphome.runtime.rig.spec import CanLink

SPAN_NS = 10 * SECOND


def candump(drive: PathLike, *, link: str | None = None) -> Iterator[str]:
    """Yield the log, many lines at a time.

    Each bus is named after its link, and times are on the drive's clock.
    """
    if not segments_in(Path(drive)):
        raise InputError(f"{drive} holds no recording.")
    recording = Recording(Path(drive))
    buses = [name for name, link in recording.rig.links.items() if isinstance(link, CanLink)]
    if link not in (None, *buses) or not buses:
        raise InputError(
            f"{drive} has no CAN link{f' {link!r}. {suggest(link, buses)}' if link else '.'}"
        )
    for block, _ in recording.spans(SPAN_NS):
        frames = [
            (
                t_ns,
                f"({t_ns // SECOND:010}.{t_ns % SECOND // 1000:06}) {bus} "
                f"{frame_text(number, payload)}\n",
            )
            for bus in buses
            if bus in block.packets and link in (None, bus)
            for t_ns, number, payload in block.packets[bus].each()
            if number != DROPPED_ID
        ]
        yield "".join(line for _, line in sorted(frames, key=lambda frame: frame[0]))


def frame_text(number: int, payload: bytes) -> str:
    name = (
        f"{number & (ID_MASK | ERROR_FLAG):0{8 if number & (EXTENDED_FLAG | ERROR_FLAG) else 3}X}"
    )
    return (
        f"{name}#R"
        if number & REMOTE_FLAG
        else f"{name}#{'#0' * (len(payload) > 8)}{payload.hex().upper()}"
    )
