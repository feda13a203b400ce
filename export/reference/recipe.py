"""The choices in training the reference model. The defaults are meant for any rig."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from limphome.calibration.fit import COVERAGE, check_coverage
from limphome.export.parts.dropout import DROP_RATE
from limphome.export.parts.fusion import FUSIONS
from limphome.runtime.errors import InputError, suggest

PARTS = ("distillation", "noise", "votes", "shapes", "smoothing", "baselines")


class Design(msgspec.Struct, frozen=True):
    """The choices that decide the model's layers."""

    absence: str = "embeddings"
    votes: bool = True
    shapes: bool = True


@dataclass(frozen=True, kw_only=True)
class Recipe:
    absence: str = "embeddings"
    drop_rate: float | Mapping[str, float] = DROP_RATE
    # Weights by names such as "imu+current". They replace `drop_rate`.
    subset_weights: Mapping[str, float] | None = None
    coverage: float = COVERAGE
    without: Collection[str] = ()  # some of PARTS

    def __post_init__(self) -> None:
        check_coverage(self.coverage)
        if self.absence not in FUSIONS:
            raise InputError(
                f"Absence cannot be shown by {self.absence!r}. {suggest(self.absence, FUSIONS)}"
            )
        for part in self.without:
            if part not in PARTS:
                raise InputError(f"Training has no part {part!r}. {suggest(part, PARTS)}")

    def uses(self, part: str) -> bool:
        return part not in self.without

    @property
    def design(self) -> Design:
        return Design(self.absence, self.uses("votes"), self.uses("shapes"))
