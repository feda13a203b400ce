"""Two ways to fuse the sensors that are present.

Both take `tokens` [batch, sensors, width] and `present`.

Each returns [batch, out_features], which ends with the presence mask so that a head sees it.
"""

import torch
from torch import Tensor, nn

# Finite, as TensorRT needs, and so low that its weight after a softmax is exactly zero.
MASKED_SCORE = -1e4


class AbsentEmbeddings(nn.Module):
    """Lays the tokens side by side, with a learned one in the place of each absent sensor's."""

    def __init__(self, sensors: int, width: int) -> None:
        super().__init__()
        self.absent = nn.Parameter(torch.zeros(sensors, width))
        self.out_features = sensors * (width + 1)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return torch.cat(
            [torch.where(present[:, :, None] > 0.5, tokens, self.absent).flatten(1), present], dim=1
        )


class MaskedAttention(nn.Module):
    """Learned queries attend to the tokens of the present sensors.

    The output does not widen with more sensors.
    """

    def __init__(self, sensors: int, width: int, queries: int = 4) -> None:
        super().__init__()
        self.identity = nn.Parameter(0.1 * torch.randn(sensors, width))
        self.queries = nn.Linear(width, queries, bias=False)
        self.out_features = queries * width + sensors

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        here = present[:, :, None] > 0.5
        tokens = torch.where(here, tokens + self.identity, 0)
        weights = (
            torch.where(here, self.queries(tokens), MASKED_SCORE).transpose(1, 2).softmax(dim=2)
        )
        return torch.cat([(weights @ tokens).flatten(1), present], dim=1)


FUSIONS: dict[str, type[AbsentEmbeddings | MaskedAttention]] = {
    "embeddings": AbsentEmbeddings,
    "attention": MaskedAttention,
}
