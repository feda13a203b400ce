"""Training and export. This needs the `train` extra; docs/api.md describes the names below."""

from limphome.export.absence import AbsentEmbeddings, MaskedAttention
from limphome.export.dropout import SubsetSampler, failure_rates
from limphome.export.exporting import export, export_model
from limphome.export.recipe import Recipe
from limphome.export.robustness import Spoiler, distillation_loss
from limphome.export.training import train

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
