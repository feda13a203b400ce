"""A drive's blocks, each in the three ways that the audit looks at it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from limphome.calibration.auditing.collect.recorded_answers import with_recorded_regimes
from limphome.runtime.blocks import Block
from limphome.runtime.core.faults import Fault
from limphome.runtime.core.pipeline import Step
from limphome.runtime.drives.as_run import RunReplay
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.calibration import AnyAnswerer
from limphome.runtime.recording.reader import RecordedSpan


@dataclass(frozen=True)
class Part:
    replayed: Step  # with the audit's faults
    as_run: Step  # the same, with the run's own states where the recording lacks a sensor's data
    faultless: Step  # as run, and without the audit's faults
    span: RecordedSpan | None  # of a recording


def parts_of(
    drive: Drive, faults: Sequence[Fault], answerers: Sequence[AnyAnswerer] = ()
) -> tuple[int, Iterator[Part]]:
    """Return the time at which the drive starts, and its parts.

    The `answerers` read the truth that a run noted in a gap.
    """
    start_ns, blocks = drive.read_with_records()
    faulty_run = RunReplay(drive.core(start_ns, faults), drive.rig, drive.recording)
    faultless_run = RunReplay(drive.core(start_ns), drive.rig, drive.recording)

    def part_of(block: Block, span: RecordedSpan | None) -> Part:
        replayed, as_run = faulty_run.step(block, span)
        if block.gap and span and drive.recording:
            as_run = with_recorded_regimes(as_run, span, answerers, drive.rig, drive.recording.rig)
        faultless = faultless_run.step(block, span)[1] if faults else as_run
        return Part(replayed, as_run, faultless, span)

    return start_ns, itertools.starmap(part_of, blocks)
