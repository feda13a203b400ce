"""Choosing the reference model's parts by the kind of target."""

from limphome.export.reference.kinds.base import Kind
from limphome.export.reference.kinds.classes import ClassKind
from limphome.export.reference.kinds.numbers import NumberKind
from limphome.runtime.rig.spec import Rig

KINDS: dict[str, type[Kind]] = {"class": ClassKind, "number": NumberKind}


def kind_of(rig: Rig) -> Kind:
    (target,) = rig.targets
    return KINDS[target.kind](rig)
