"""Choosing what fits and what scores a target, by its kind."""

from collections.abc import Callable
from typing import Any

from limphome.calibration.kinds.base import Assessor, Fitter
from limphome.calibration.kinds.classes import ClassAssessor, ClassFitter
from limphome.calibration.kinds.numbers import NumberAssessor, NumberFitter
from limphome.calibration.kinds.tensors import TensorAssessor
from limphome.runtime.inference.calibration import AnyAnswerer, Fits
from limphome.runtime.rig.targets import Target

# A kind whose truth no drive can hold has no fitter.
FITTERS: dict[str, Callable[..., Fitter[Any]]] = {"class": ClassFitter, "number": NumberFitter}
ASSESSORS: dict[str, Callable[..., Assessor]] = {
    "class": ClassAssessor,
    "number": NumberAssessor,
    "tensor": TensorAssessor,
}


def fitter_of(target: Target, known: Fits | None = None) -> Fitter[Any]:
    """`known` are the fits in use, for a refit."""
    return FITTERS[target.kind](target, known)


def assessor_of(answerer: AnyAnswerer) -> Assessor:
    return ASSESSORS[answerer.target.kind](answerer.target, answerer)
