"""Finding a recording's header and rig, and checking that all its segments are of one run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from mcap.records import Message

from limphome.runtime.common.versions import decode_versioned
from limphome.runtime.errors import InputError
from limphome.runtime.recording.attachments import attachments_at, find_attachments
from limphome.runtime.recording.records import (
    HEADER_NAME,
    RECORDING_VERSION,
    TICKS_CHANNEL,
    Header,
    TickRecord,
)
from limphome.runtime.recording.salvage import chunks_in, first_chunk_at
from limphome.runtime.rig.parse import stored_rig
from limphome.runtime.rig.spec import Rig

UNKNOWN_DEVICE = "unknown"
UNKNOWN_DATE = "1970-01-01T00:00:00+00:00"

FROM_COPY = "The header and rig are read from a sound copy, so that costs no data."
REPAIRED = "One flipped bit was put right by its CRC, so that costs no data."
HEADER_LOST = (
    "The rig and the data are read, but the run's device, date, group and model are lost. "
    "Give its `group` in a drive.toml, and its labels in seconds."
)


@dataclass(frozen=True)
class Setting:
    header: Header
    rig: Rig
    remedy: str  # what was done about damage at the start of the first segment, if it has any


@dataclass(frozen=True)
class _Copy:
    segment: Path
    header: Header
    files: dict[str, bytes]
    remedy: str


def read_setting(segments: Sequence[Path]) -> Setting:
    problem = InputError(
        f"{segments[0]} is empty, is damaged at its start, or is no Limphome recording."
    )
    for copy in _copies(segments):
        try:
            return Setting(copy.header, stored_rig(copy.files, str(copy.segment)), copy.remedy)
        except InputError as error:
            problem = error
    raise problem


def require_one_run(folder: Path) -> None:
    """Refuse segments of several runs, also under such names as `segment-0000 (1).mcap`.

    A segment is a run's if it begins with that run's header and ticks. What a power cut has left of
    a deleted run, further on in a file, does not count.
    """
    runs: dict[int, list[Path]] = {}
    dates: dict[int, str] = {}
    for path in sorted(filter(Path.is_file, folder.glob("segment-*"))):
        for copy in _copy_at(path, None, ""):
            header = copy.header
            runs.setdefault(header.start_monotonic_ns, []).append(path)
            dates[header.start_monotonic_ns] = header.started[:19].replace("T", " ")
    if len(runs) < 2:
        return
    found = [
        f"{', '.join(path.name for path in paths)} (started {dates[run]})"
        for run, paths in runs.items()
        if any(_first_run_in(path) == run for path in paths)
    ]
    if len(found) > 1:
        raise InputError(
            f"{folder} holds segments of {len(found)} runs: {'; '.join(found)}. "
            "A drive is one run, so move each run's segments into a folder of its own."
        )


def _copies(segments: Sequence[Path]) -> Iterator[_Copy]:
    """Yield the most trustworthy first.

    Nothing past the very first is looked for unless that is damaged.
    """
    for segment in segments:
        yield from _copy_at(segment, None, "" if segment == segments[0] else FROM_COPY)
        yield from _later_copies(segment)
    for segment in segments:
        yield from _copy_at(segment, None, REPAIRED)
    for segment in segments:
        yield from _rig_alone(segment)


def _copy_at(segment: Path, start: int | None, remedy: str) -> Iterator[_Copy]:
    files = attachments_at(segment, start, repair=remedy == REPAIRED)
    if HEADER_NAME in files:
        header = decode_versioned(files[HEADER_NAME], Header, str(segment), RECORDING_VERSION)
        yield _Copy(segment, header, files, remedy)


def _later_copies(segment: Path) -> Iterator[_Copy]:
    """Yield the copies that are of the same run as the first tick.

    A file may end in the disk blocks of a deleted run.
    """
    run = _first_run_in(segment)
    for start, name in find_attachments(segment):
        if name == HEADER_NAME:
            for copy in _copy_at(segment, start, FROM_COPY):
                if copy.header.start_monotonic_ns == run:
                    yield copy


def _rig_alone(segment: Path) -> Iterator[_Copy]:
    """Yield the rig's files, with a blank header, from a segment that has lost its header."""
    run = _first_run_in(segment)
    if run is None:
        return
    data_at = first_chunk_at(segment)
    header = Header(RECORDING_VERSION, UNKNOWN_DEVICE, UNKNOWN_DATE, run, None, None)
    for start, _ in find_attachments(segment):
        if start > data_at:
            return
        files = attachments_at(segment, start)
        if files and HEADER_NAME not in files:
            yield _Copy(segment, header, files, HEADER_LOST)


def _first_run_in(segment: Path) -> int | None:
    """Return the run that the segment's first sound tick belongs to."""
    for chunk in chunks_in(segment):
        for record in chunk:
            if isinstance(record, Message) and record.channel_id == TICKS_CHANNEL:
                try:
                    return msgspec.json.decode(record.data, type=TickRecord).run
                except (msgspec.DecodeError, UnicodeDecodeError):  # someone else's MCAP file
                    return None
    return None
