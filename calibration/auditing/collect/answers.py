"""All the answers that an audit compares, for the same ticks. Each kind of answer is a column."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from limphome.calibration.kinds.base import Assessor
from limphome.calibration.kinds.table import assessor_of
from limphome.calibration.kinds.tensors import TensorAssessor, TensorScore
from limphome.calibration.metrics import Outcomes, Truth
from limphome.runtime.common.types import Bools, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_baselines
from limphome.runtime.inference.bundle import Outputs
from limphome.runtime.inference.kinds.base import Estimates
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import subsets_of

# With a subset or a sensor's position. "ours" and "theirs" are two bundles on the ticks that both
# could answer.
Column = tuple[
    Literal["subset", "path", "driven", "single", "average", "oracle", "ours", "theirs"], int
]
PATH: Column = ("path", 0)  # for the sensors that were there
DRIVEN: Column = ("driven", 0)  # the same, unless the floor forbids an answer
AVERAGE: Column = ("average", 0)
ORACLE: Column = ("oracle", 0)


@dataclass(frozen=True)
class Inferred:
    """The model's outputs for some choices of a subset at each tick."""

    choices: Ints  # [choices, ticks]
    outputs: Outputs

    def estimates(self, assessor: Assessor) -> list[Estimates]:
        pairs = zip(self.choices, self.outputs[assessor.target.output], strict=True)
        return [assessor.answerer.estimate(subsets, outputs) for subsets, outputs in pairs]

    def outcomes(self, assessor: Assessor, truth: Truth) -> list[Outcomes]:
        return [assessor.outcomes(estimates, truth) for estimates in self.estimates(assessor)]


class SubsetScorer:
    """Runs a bundle once for all its targets, whose `assessors` then score the outputs."""

    def __init__(
        self,
        backend: Backend,
        subsets: Sequence[int],
        scores: Mapping[str, TensorScore],
        rig: Rig | None = None,
    ) -> None:
        """`rig` gives the floors, where it is not the bundle's own."""
        self.bundle = bundle = backend.bundle
        self.subsets = subsets
        self.baselines = open_baselines(bundle)
        self.backend = backend
        answerers = bundle.calibration.answerers(rig or bundle.rig)
        self.assessors = {own.target.name: assessor_of(own) for own in answerers}
        for name, assessor in self.assessors.items():
            if isinstance(assessor, TensorAssessor):
                assessor.own_score = scores.get(name)

    def infer(self, choices: Ints, windows: Sequence[Windows]) -> Inferred:
        return Inferred(choices, self.backend.infer_many(choices, windows))

    def of_subsets(self, present: Bools, windows: Sequence[Windows]) -> Inferred:
        """Run the path as driven, and then each subset wherever its sensors were present."""
        driven = subsets_of(present)
        listed = np.array(self.subsets)[:, None]
        return self.infer(np.vstack([driven, listed * (driven & listed == listed)]), windows)

    def of_singles(self, present: Bools, windows: Sequence[Windows]) -> dict[str, list[Estimates]]:
        """Return each sensor's by target, from the baselines or else the bundle's own paths."""
        if not self.baselines:
            inferred = self.infer(present.T * (1 << np.arange(len(windows)))[:, None], windows)
            return {name: inferred.estimates(own) for name, own in self.assessors.items()}
        outputs = self.baselines.outputs(windows, np.arange(len(present)))
        singles = {}
        for name, assessor in self.assessors.items():
            by_sensor = outputs[assessor.target.output]
            by_sensor[~present] = np.nan
            values = map(assessor.baseline_values, by_sensor.swapaxes(0, 1))
            singles[name] = [Estimates(own, None) for own in values]
        return singles

    def columns(
        self, assessor: Assessor, inferred: Inferred, singles: Sequence[Estimates], truth: Truth
    ) -> dict[Column, Outcomes]:
        """`inferred` is from `of_subsets`."""
        path, *by_subset = inferred.outcomes(assessor, truth)
        found = {DRIVEN: path.only(~assessor.answerer.withheld(inferred.choices[0])), PATH: path}
        for subset, outcomes in zip(self.subsets, by_subset, strict=True):
            found["subset", subset] = outcomes
        alone = [assessor.outcomes(single, truth) for single in singles]
        for index, outcomes in enumerate(alone):
            found["single", index] = outcomes
        found[AVERAGE] = assessor.outcomes(_mean_of(singles), truth)
        # The oracle takes, at each tick, the single sensor that turns out best.
        best = np.fmin if assessor.measure.is_error else np.fmax
        scores = best.reduce([outcomes.score for outcomes in alone])
        found[ORACLE] = dataclasses.replace(found[AVERAGE], score=scores)
        return found


def _mean_of(singles: Sequence[Estimates]) -> Estimates:
    values = np.stack([single.values for single in singles])
    heard = np.count_nonzero(~np.isnan(values), axis=0)
    mean = np.nansum(values, axis=0) / np.where(heard, heard, np.nan)
    return Estimates(mean.astype(values.dtype), None)
