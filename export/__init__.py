"""Training and export. docs/api.md describes the names below.

Each is imported when it is first used, since `export_onnx` needs only the `onnx` extra, and the
others need PyTorch.
"""

from typing import TYPE_CHECKING

from limphome.runtime.common.extras import imported_late

if TYPE_CHECKING:
    from limphome.export.from_onnx import export_onnx
    from limphome.export.from_torch import export, export_model
    from limphome.export.parts.augment import Spoiler, distillation_loss
    from limphome.export.parts.dropout import SubsetSampler, failure_rates
    from limphome.export.parts.fusion import AbsentEmbeddings, MaskedAttention
    from limphome.export.reference.recipe import Recipe
    from limphome.export.reference.training import train

_MODULES = {
    "AbsentEmbeddings": "parts.fusion",
    "MaskedAttention": "parts.fusion",
    "Recipe": "reference.recipe",
    "Spoiler": "parts.augment",
    "SubsetSampler": "parts.dropout",
    "distillation_loss": "parts.augment",
    "export": "from_torch",
    "export_model": "from_torch",
    "export_onnx": "from_onnx",
    "failure_rates": "parts.dropout",
    "train": "reference.training",
}

__all__ = [
    "AbsentEmbeddings",
    "MaskedAttention",
    "Recipe",
    "Spoiler",
    "SubsetSampler",
    "distillation_loss",
    "export",
    "export_model",
    "export_onnx",
    "failure_rates",
    "train",
]

__getattr__ = imported_late(__name__, _MODULES)
