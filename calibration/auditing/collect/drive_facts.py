"""What the audit says of a drive as a whole."""

from dataclasses import dataclass

from limphome.runtime.common.types import SECOND
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.bundle import Bundle


@dataclass(frozen=True)
class DriveFacts:
    named_group: str | None
    tags: dict[str, str]
    length_ns: int
    lost_s: float  # of which the recording has nothing at all
    other_model_ran: bool  # or the same with another calibration
    played_faults: tuple[str, ...]

    @classmethod
    def of(cls, drive: Drive, bundle: Bundle, length_ns: int, lost_ns: int) -> "DriveFacts":
        recording = drive.recording
        ran = recording.header.model if recording else None
        ours = bundle.graphs_hash, bundle.calibration
        return cls(
            drive.named_group,
            dict(drive.config.tags),
            length_ns,
            lost_ns / SECOND,
            other_model_ran=ran is not None and (ran.graphs_hash, ran.calibration) != ours,
            played_faults=recording.rig.played_faults if recording else (),
        )
