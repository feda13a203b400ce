"""The reference model's fixed front end: the statistics of a window."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from limphome.runtime.core.input_stats import SensorProfile
from limphome.runtime.rig.feeds import Sensor

MAX_DEVIATIONS = 30.0  # one wild value cannot overflow what follows
POWER_FLOOR = 1e-6  # as a share of the signal's variance in training
BAND_FLOOR = 1e-4  # as a share of the window's own power, above which rounding stays small
BANDS = 12
MAX_SEGMENT_ROWS = 256  # a longer window's spectrum is the mean of its segments'
MIN_SHAPE_ROWS = 4
MAX_SHAPE_ROWS = 256  # a longer window is averaged down
MAX_CORRELATED_SIGNALS = 16
# So few rows have little spectrum, and the values themselves say more.
MAX_HISTOGRAM_ROWS = 64
HISTOGRAM_STEPS = 32
FEATURE_STEPS = 6
CHUNK = 256  # windows that are described at once
MIN_STEP = 0.01
MIN_FEATURE_DEVIATION = 0.05


class Steps(nn.Module):
    """Spreads each value over ramps between its quantiles.

    A small network can then draw thresholds, as trees do.
    """

    starts: Tensor
    slopes: Tensor

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.register_buffer("starts", torch.zeros(width, steps))
        self.register_buffer("slopes", torch.ones(width, steps))

    def fit(self, values: Tensor, min_step: float) -> None:
        knots = torch.tensor(
            np.quantile(
                values.numpy(), np.linspace(0.005, 0.995, self.starts.shape[1] + 1), axis=0
            ).T
        )
        self.starts.copy_(knots[:, :-1])
        self.slopes.copy_(1 / (knots.diff() + min_step))

    def forward(self, values: Tensor) -> Tensor:
        return ((values[..., None] - self.starts) * self.slopes).clamp(0, 1)


def _spectrum(rows: int, count: int) -> tuple[Tensor, Tensor]:
    """Return a tapered Fourier basis, and the bands that pool its power. An FFT cannot export."""
    bins = rows // 2
    t = np.arange(rows)
    angles = 2 * np.pi * np.outer(t, np.arange(1, bins + 1)) / rows
    basis = (
        np.hstack([np.cos(angles), np.sin(angles)])
        * np.sin(np.pi * (t[:, None] + 1) / (rows + 1))
        / rows**0.5
    )
    even = np.linspace(0, bins, min(count, max(1, bins // 2)) + 1).round()
    edges = np.union1d(
        even, [even[1] // 2**octave for octave in range(1, 8) if even[1] >= 2 ** (octave + 1)]
    )
    bands = (edges[:-1] <= np.arange(bins)[:, None]) & (np.arange(bins)[:, None] < edges[1:])
    return torch.tensor(basis).float(), torch.tensor(
        np.tile(bands / bands.sum(axis=0), (2, 1))
    ).float()


def gain_of(features: Tensor) -> Tensor:
    """Return what evens out the deviations of these features."""
    return 1 / (features.std(dim=0, correction=0) + MIN_FEATURE_DEVIATION)


class Statistics(nn.Module):
    """Returns a window's statistics, and its shape: the window without level and spread."""

    centre: Tensor
    scale: Tensor
    basis: Tensor
    bands: Tensor
    feature_mean: Tensor
    feature_gain: Tensor

    def __init__(self, sensor: Sensor) -> None:
        super().__init__()
        self._signals, self.rows = signals, rows = sensor.shape
        self._segments = math.ceil(rows / MAX_SEGMENT_ROWS)
        self._pooled = math.ceil(rows / MAX_SHAPE_ROWS)
        self.shape_rows = rows // self._pooled if rows >= MIN_SHAPE_ROWS else 0
        self.register_buffer("centre", torch.zeros(signals, 1))
        self.register_buffer("scale", torch.ones(signals, 1))
        bands = BANDS * math.ceil(math.sqrt(self._segments))  # more segments steady finer bands
        for name, constant in zip(
            ("basis", "bands"), _spectrum(max(2, rows // self._segments), bands), strict=True
        ):
            self.register_buffer(name, constant, persistent=False)
        self.steps = Steps(signals * (1 if rows == 1 else 5 + self.bands.shape[1]), FEATURE_STEPS)
        self.histogram = Steps(signals, HISTOGRAM_STEPS) if rows <= MAX_HISTOGRAM_ROWS else None
        self.width = self.unstandardised(torch.zeros(1, signals, rows))[0].shape[1]
        self.register_buffer("feature_mean", torch.zeros(self.width))
        self.register_buffer("feature_gain", torch.ones(self.width))

    def fit(self, windows: Tensor, profile: SensorProfile) -> None:
        """Take the scales from a sample of training windows."""
        self.centre[:, 0] = torch.tensor(profile.mean)
        self.scale[:, 0] = torch.tensor(profile.deviation)
        scaled = self.scaled(windows)
        self.steps.fit(self._summaries(scaled)[0], MIN_STEP)
        if self.histogram:
            self.histogram.fit(scaled.transpose(1, 2).flatten(0, 1), MIN_STEP / 10)
        features = torch.cat([self.unstandardised(part)[0] for part in torch.split(scaled, CHUNK)])
        self.feature_mean.copy_(features.mean(dim=0))
        self.feature_gain.copy_(gain_of(features))

    def forward(self, window: Tensor) -> tuple[Tensor, Tensor]:
        features, shape = self.unstandardised(self.scaled(window))
        if self._pooled > 1:
            shape = nn.functional.avg_pool1d(shape, self._pooled)
        return (features - self.feature_mean) * self.feature_gain, shape

    def scaled(self, window: Tensor) -> Tensor:
        flat = window.reshape(-1, self._signals, self.rows)
        return ((flat - self.centre) / self.scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def _summaries(self, scaled: Tensor) -> tuple[Tensor, Tensor]:
        if self.rows == 1:
            return scaled.flatten(1), scaled
        # Exactly zero in a flat window, whichever way its mean is rounded.
        moved = scaled - scaled[:, :, :1]
        level = moved.mean(dim=2, keepdim=True)
        centred = moved - level
        power = centred.square().mean(dim=2, keepdim=True) + POWER_FLOOR
        shape = centred / power.sqrt()
        step = (scaled[:, :, 1:] - scaled[:, :, :-1]).abs().mean(
            dim=2, keepdim=True
        ) + POWER_FLOOR**0.5
        spectrum = self.spectrum(shape)
        sizes = torch.cat([power, step, (spectrum @ self.bands + BAND_FLOOR) * power], dim=2).log()
        extremes = shape.amax(dim=2, keepdim=True), shape.amin(dim=2, keepdim=True)
        return torch.cat([level + scaled[:, :, :1], sizes, *extremes], dim=2).flatten(1), shape

    def spectrum(self, shape: Tensor) -> Tensor:
        """Return the power of each frequency's cosine, and then of each one's sine."""
        if self._segments == 1:
            return (shape @ self.basis).square()
        whole = shape[:, :, : self._segments * len(self.basis)]
        return (torch.unflatten(whole, 2, (self._segments, -1)) @ self.basis).square().mean(dim=2)

    def unstandardised(self, scaled: Tensor, histogram: bool = True) -> tuple[Tensor, Tensor]:
        summaries, shape = self._summaries(scaled)
        parts = [self.steps(summaries)]
        if self.histogram and histogram:
            parts.append(self.histogram(scaled.transpose(1, 2)).mean(dim=1))
        if self.shape_rows and 1 < self._signals <= MAX_CORRELATED_SIGNALS:
            parts.append(shape @ shape.transpose(1, 2) / self.rows)
        return torch.cat([part.flatten(1) for part in parts], dim=1), shape
