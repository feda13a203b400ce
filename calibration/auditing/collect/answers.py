"""All the answers that an audit compares, for the same ticks. Each kind of answer is a column."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from limphome.calibration.metrics import Answers
from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.core.windows import Windows
from limphome.runtime.inference.backends.base import Backend
from limphome.runtime.inference.backends.selection import open_baselines
from limphome.runtime.inference.confidence import Confidence, softmax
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


class SubsetScorer:
    def __init__(self, backend: Backend, subsets: Sequence[int]) -> None:
        self.bundle = bundle = backend.bundle
        self.subsets = subsets
        self.confidence = Confidence(bundle.calibration, bundle.rig.sensor_names)
        self.baselines = open_baselines(bundle)
        self.backend = backend

    def of_choices(self, choices: Ints, windows: Sequence[Windows]) -> list[Answers]:
        """Answer for each of some choices of a subset at each tick, given as [choices, ticks]."""
        pairs = zip(choices, self.backend.infer_many(choices, windows), strict=True)
        return [Answers.of(*self.confidence.apply(subsets, logits)) for subsets, logits in pairs]

    def of_subsets(
        self, present: Bools, windows: Sequence[Windows]
    ) -> tuple[Answers, dict[int, Answers]]:
        """Return the answers as driven, and each subset's wherever its sensors were present."""
        driven = subsets_of(present)
        listed = np.array(self.subsets)[:, None]
        first, *others = self.of_choices(
            np.vstack([driven, listed * (driven & listed == listed)]), windows
        )
        return first, dict(zip(self.subsets, others, strict=True))

    def of_singles(self, present: Bools, windows: Sequence[Windows]) -> Doubles:
        """Return [sensors, ticks, classes], from the baselines or else the bundle's own paths."""
        if self.baselines:
            probs = softmax(self.baselines.logits(windows, np.arange(len(present))), 1).swapaxes(
                0, 1
            )
            return np.where(present.T[:, :, None], probs, np.nan)
        choices = present.T * (1 << np.arange(len(windows)))[:, None]
        pairs = zip(choices, self.backend.infer_many(choices, windows), strict=True)
        return np.stack([self.confidence.apply(subsets, logits)[0] for subsets, logits in pairs])

    def columns(
        self, present: Bools, windows: Sequence[Windows], truth: Ints, floor: float
    ) -> dict[Column, Answers]:
        path, by_subset = self.of_subsets(present, windows)
        found: dict[Column, Answers] = {
            DRIVEN: path.only(~self.confidence.below(floor, subsets_of(present))),
            PATH: path,
        }
        found |= {("subset", subset): answers for subset, answers in by_subset.items()}
        probs = self.of_singles(present, windows)
        no_sets = np.zeros(probs.shape[1:], bool)
        heard = (~np.isnan(probs[:, :, :1])).sum(axis=0)
        singles = [Answers.of(single_probs, no_sets) for single_probs in probs]
        average = Answers.of(np.nansum(probs, axis=0) / np.where(heard, heard, np.nan), no_sets)
        any_right = np.any([single.right(truth) for single in singles], axis=0)
        # Where none is right, it names some other class than the true one.
        oracle = Answers(np.where(any_right, truth, truth == 0), average.confidence, no_sets).only(
            average.answered
        )
        return (
            found
            | {("single", at): single for at, single in enumerate(singles)}
            | {AVERAGE: average, ORACLE: oracle}
        )
