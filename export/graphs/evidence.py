"""What is known of a model beside its graph: how good it is, and what it has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from limphome.runtime.common.types import Floats, Ints
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.inference.confidence import Calibration
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig


@dataclass(frozen=True)
class HeldOut:
    """The windows that confidence is fitted on, with logits from a model that never saw them."""

    dataset: Dataset
    subsets: Sequence[int]
    logits: Floats  # [subsets, examples, classes]

    def logits_of(self, subset: int, examples: Ints) -> Floats:
        logits: Floats = self.logits[self.subsets.index(subset), examples]
        return logits


@dataclass(frozen=True)
class Evidence:
    calibration: Calibration
    held_out: HeldOut
    training_groups: list[str]
    training_drives: list[DriveFingerprint]
    profiles: list[SensorProfile]

    @property
    def rig(self) -> Rig:
        return self.held_out.dataset.rig
