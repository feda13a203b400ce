"""Training against degraded and absent sensors, in parts that fit any training loop."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from limphome.runtime.common.types import Floats
from limphome.runtime.offline.dataset import Dataset

SPOILT_SHARE = 0.15
MAX_SEVERITY = 2.0  # in deviations of the signal
DISTILLATION_TEMPERATURE = 2.0


class Spoiler:
    """Adds noise or a bias to some windows, so that a model learns to discount a bad sensor."""

    def __init__(self, dataset: Dataset, share: float = SPOILT_SHARE) -> None:
        self._deviations = [
            np.array(profile.deviation, np.float32)[:, None] for profile in dataset.profiles
        ]
        self._share = share

    def spoil(self, windows: Sequence[Floats], rng: np.random.Generator) -> list[Floats]:
        """Return copies of a batch's windows. Each sensor is spoilt in examples of its own."""
        copies = [window.copy() for window in windows]
        for copy, deviation in zip(copies, self._deviations, strict=True):
            flat = copy.reshape(len(copy), len(deviation), -1)
            which = np.flatnonzero(rng.random(len(flat)) < self._share)
            errors = rng.standard_normal(flat[which].shape, np.float32)
            errors[1::3] = errors[1::3, :, :1]  # a bias
            flat[which] += (
                MAX_SEVERITY * rng.random((len(which), 1, 1), np.float32) ** 2 * deviation * errors
            )
        return copies


def distillation_loss(
    student: Tensor, teacher: Tensor, temperature: float = DISTILLATION_TEMPERATURE
) -> Tensor:
    """Return how far the logits of a reduced subset are from the teacher's.

    No gradient reaches the teacher.
    """
    ours, theirs = (
        (logits / temperature).log_softmax(dim=1) for logits in (student, teacher.detach())
    )
    return temperature**2 * nn.functional.kl_div(
        ours, theirs, reduction="batchmean", log_target=True
    )
