"""What is known of a model beside its graph: how good it is, and what it has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from limphome.runtime.common.types import Ints
from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.inference.bundle import Outputs
from limphome.runtime.inference.calibration import Calibration
from limphome.runtime.inference.fingerprints import DriveFingerprint
from limphome.runtime.offline.dataset import Dataset
from limphome.runtime.rig.spec import Rig


@dataclass(frozen=True)
class HeldOut:
    """The windows that confidence is fitted on, with outputs of a model that never saw them."""

    dataset: Dataset
    subsets: Sequence[int]
    outputs: Outputs  # each [subsets, examples, ...], for the targets that are fitted

    def outputs_of(self, subset: int, examples: Ints) -> Outputs:
        place = self.subsets.index(subset)
        return {name: values[place, examples] for name, values in self.outputs.items()}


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
