"""Training and export. This needs the `train` extra; docs/api.md describes the names below."""

from limphome.export.from_torch import export, export_model
from limphome.export.parts.augment import Spoiler, distillation_loss
from limphome.export.parts.dropout import SubsetSampler, failure_rates
from limphome.export.parts.fusion import AbsentEmbeddings, MaskedAttention
from limphome.export.reference.recipe import Recipe
from limphome.export.reference.training import train

__all__ = [
    "AbsentEmbeddings",
    "MaskedAttention",
    "Recipe",
    "Spoiler",
    "SubsetSampler",
    "distillation_loss",
    "export",
    "export_model",
    "failure_rates",
    "train",
]
