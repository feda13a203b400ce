"""A model's calibration: for each target, a fit for each subset."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from limphome.runtime.inference.kinds.base import Answerer, Fraction, named
from limphome.runtime.inference.kinds.classes import ClassAnswerer, ClassFits, SubsetFit
from limphome.runtime.inference.kinds.numbers import NumberAnswerer, NumberFits
from limphome.runtime.inference.kinds.tensors import TensorAnswerer, TensorFits
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target

log = logging.getLogger(__name__)

Fits = ClassFits | NumberFits | TensorFits
AnyAnswerer = Answerer[Any, Any]

# For each kind of target: how its fits are stored, and what applies them.
KINDS: dict[str, tuple[type[Fits], Callable[..., AnyAnswerer]]] = {
    "class": (ClassFits, ClassAnswerer),
    "number": (NumberFits, NumberAnswerer),
    "tensor": (TensorFits, TensorAnswerer),
}


class Calibration(msgspec.Struct, frozen=True, omit_defaults=True):
    coverage: Fraction  # the share of label sets and intervals that is meant to hold the truth
    groups: list[str]
    subsets: list[SubsetFit]  # of `[task] classes`
    targets: dict[str, Fits] = {}  # of the others

    @classmethod
    def of(cls, coverage: float, groups: list[str], fits: Mapping[Target, Fits]) -> "Calibration":
        subsets: list[SubsetFit] = []
        targets = {}
        for target, own in fits.items():
            if target.short and isinstance(own, ClassFits):
                subsets = own.subsets
            else:
                targets[target.name] = own
        return cls(coverage, groups, subsets, targets)

    def fits_of(self, target: Target) -> Fits:
        """Raises KeyError if it has none for a target of this name and kind."""
        fits = ClassFits(self.subsets) if target.short else self.targets[target.name]
        if not isinstance(fits, KINDS[target.kind][0]):
            raise KeyError(target.name)
        return fits

    def answerers(self, rig: Rig) -> list[AnyAnswerer]:
        """Return one for each of the rig's targets."""
        return [
            answerer_of(target, rig.sensor_names, self.fits_of(target), self.coverage)
            for target in rig.targets
        ]


def answerer_of(target: Target, sensors: Sequence[str], fits: Fits, coverage: float) -> AnyAnswerer:
    return KINDS[target.kind][1](target, sensors, fits, coverage)


def warn_of_weak_subsets(calibration: Calibration, rig: Rig) -> None:
    """Say which subsets know nothing, and which are expected to fall short of the rig's floor."""
    for answerer in calibration.answerers(rig):
        of_target = "" if answerer.target.short else f" of {answerer.target.name}"
        fits = list(answerer.fits.values())
        ignorant = [fit for fit in fits if fit.knows_nothing]
        if ignorant:
            log.warning(
                "These subsets know nothing%s, and will answer with %s: %s. Either their sensors "
                "do not tell it, or the model was not trained with the others absent.",
                of_target,
                answerer.blind_answer,
                named(ignorant),
            )
        silent = list(filter(answerer.is_too_poor, fits))
        if silent:
            log.warning(
                "%s: expected %s, and so to give no answer%s.",
                "Every subset" if len(silent) == len(fits) else named(silent),
                answerer.floor_words,
                of_target.replace(" of ", " for ", 1),
            )
