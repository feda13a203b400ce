"""The fixed front end for a number: a window's statistics, and its trends up to the newest row."""

import math

import torch
from torch import Tensor, nn

from limphome.export.reference.features import CHUNK, Statistics, gain_of

# Whitening raises a component by at most the inverse of this, since the faintest are mostly noise.
WHITENING_FLOOR = 0.3
# Over more rows, the shares of a histogram say little that the trends do not, at a high cost.
HISTOGRAM_ROWS = range(2, 17)
MIN_PEAK_ROWS = 65  # with fewer, the bands are about as fine as the spectrum
PEAK_RANGE = 8.0  # what the highest frequency becomes, in size like a level in deviations
PEAK_FLOOR = 1e-6  # gives a flat window a peak frequency of zero


def _span_means(rows: int) -> Tensor:
    """Return [rows, spans], which averages the newest 1, 2, 4 and so on, and last all rows."""
    lengths = (2 ** torch.arange(math.ceil(math.log2(rows)) + 1)).clamp(max=rows)
    ages = torch.arange(rows).flip(0)
    return (ages[:, None] < lengths) / lengths


def _peak_frequencies(spectrum: Tensor) -> Tensor:
    """Return each signal's mean frequency, weighted by the square of its power.

    That follows a tone within a band, as one that rises with speed.
    """
    weights = torch.unflatten(spectrum, 2, (2, -1)).sum(dim=2).square()
    bins = weights.shape[2]
    frequencies = torch.arange(1, bins + 1, device=weights.device)[:, None] * (PEAK_RANGE / bins)
    return weights @ frequencies / (weights.sum(dim=2, keepdim=True) + PEAK_FLOOR)


class Trends(nn.Module):
    """Returns a window's statistics, and its trends.

    Those are the whitened principal components of its levels: each signal's means over spans that
    grow back from the newest row and, in a long window, its peak frequency.
    """

    spans: Tensor
    components: Tensor
    offsets: Tensor
    factors: Tensor  # [signals, trends], which gives back the recent level of each signal
    feature_mean: Tensor
    feature_gain: Tensor

    def __init__(self, statistics: Statistics, max_width: int) -> None:
        super().__init__()
        self.statistics = statistics
        self.register_buffer("spans", _span_means(statistics.rows), persistent=False)
        features, levels = self._describe(torch.zeros(1, len(statistics.centre), statistics.rows))
        self.statistics_width = features.shape[1]
        self.width = min(levels.shape[1], max_width)
        self.register_buffer("feature_mean", torch.zeros(self.statistics_width))
        self.register_buffer("feature_gain", torch.ones(self.statistics_width))
        self.register_buffer("components", torch.eye(self.width, levels.shape[1]))
        self.register_buffer("offsets", torch.zeros(self.width))
        factors = torch.zeros(len(statistics.centre), self.width)
        self.register_buffer("factors", factors, persistent=False)

    def fit(self, windows: Tensor) -> None:
        """Take the scales from a sample of training windows, once `statistics` has its own."""
        described = zip(*map(self._describe, torch.split(windows, CHUNK)), strict=True)
        features, levels = map(torch.cat, described)
        self.feature_mean.copy_(features.mean(dim=0))
        self.feature_gain.copy_(gain_of(features))
        centre = levels.mean(dim=0)
        _, sizes, directions = torch.linalg.svd(levels - centre, full_matrices=False)
        deviations = sizes[:, None] / math.sqrt(len(levels))
        whitening = (directions / (deviations + WHITENING_FLOOR))[: self.width]
        self.components.zero_()
        self.components[: len(whitening)] = whitening
        self.offsets.copy_(-self.components @ centre)
        loadings = torch.zeros_like(self.components)
        loadings[: len(whitening)] = (directions * (deviations + WHITENING_FLOOR))[: self.width]
        by_signal = torch.unflatten(loadings, 1, (len(self.factors), -1))
        self.factors.copy_(by_signal[:, :, : self.spans.shape[1]].mean(dim=2).T)

    def forward(self, window: Tensor) -> tuple[Tensor, Tensor]:
        features, levels = self._describe(window)
        trends = nn.functional.linear(levels, self.components, self.offsets)
        return (features - self.feature_mean) * self.feature_gain, trends

    def _describe(self, window: Tensor) -> tuple[Tensor, Tensor]:
        statistics = self.statistics
        scaled = statistics.scaled(window)
        features, shape = statistics.unstandardised(scaled, statistics.rows in HISTOGRAM_ROWS)
        levels = scaled @ self.spans
        if statistics.rows >= MIN_PEAK_ROWS:
            levels = torch.cat([levels, _peak_frequencies(statistics.spectrum(shape))], dim=2)
        return features, levels.flatten(1)
