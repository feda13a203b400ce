"""The reference model.

For each target, each sensor votes by itself, others vote on all that are present, and the votes
are weighed.
"""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from limphome.export.reference.features import Statistics
from limphome.export.reference.kinds.base import Baselines
from limphome.export.reference.kinds.table import kind_of
from limphome.export.reference.recipe import Design
from limphome.runtime.rig.spec import Rig
from limphome.runtime.rig.targets import Target

DEFAULT_DESIGN = Design()


class FusionModel(nn.Module):
    """The model for a rig with one target."""

    def __init__(
        self, rig: Rig, design: Design = DEFAULT_DESIGN, fronts: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        kind = kind_of(rig)
        fronts = fronts or fronts_of(rig, list(map(Statistics, rig.sensors)))
        self.fronts = nn.ModuleList(fronts)
        self.learner = kind.learner(fronts, design)
        self.trust = kind.trust(design)

    def forward(self, *inputs: Tensor) -> Tensor:
        *windows, present = inputs
        tokens, own = self.learner.encode(
            [front(window) for front, window in zip(self.fronts, windows, strict=True)]
        )
        joint = self.learner.joint_vote(tokens, present)
        output: Tensor = self.trust(own, joint, present) if self.trust else joint
        return output


class _ByTarget(nn.Module):
    def __init__(self, rig: Rig, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        # A ModuleDict would refuse a target with a name such as "type".
        self._names = [target.name for target in rig.targets]
        self.targets = nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        named = zip(self._names, self.targets, strict=True)
        return {name: module(*inputs) for name, module in named}


def by_target(rig: Rig, modules: Sequence[nn.Module]) -> nn.Module:
    """Join each target's module into one that returns a dict, or a bare tensor for one target."""
    return modules[0] if len(modules) == 1 else _ByTarget(rig, modules)


def rig_of_target(rig: Rig, target: Target) -> Rig:
    return dataclasses.replace(rig, targets=(target,))


def fronts_of(rig: Rig, statistics: Sequence[Statistics]) -> list[nn.Module]:
    return list(map(kind_of(rig).front, statistics))


def untrained_baselines(rig: Rig, design: Design, statistics: Sequence[Statistics]) -> Baselines:
    singles = [
        FusionModel(dataclasses.replace(rig, sensors=(sensor,)), design, [front])
        for sensor, front in zip(rig.sensors, fronts_of(rig, statistics), strict=True)
    ]
    return kind_of(rig).baselines(singles)
