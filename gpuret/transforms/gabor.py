"""The Gabor bank of Manjunath and Ma: real, even, zero-mean filters, applied by FFT."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.errors import require

_HALF_PEAK = 2 * math.log(2)
MAX_RADIUS = 1024


@dataclass(frozen=True)
class GaborBank:
    """Filters whose half-peak contours touch, from `high` down to `low` cycles a pixel.

    Raises UsageError if the options give no such filters, or huge ones.
    """

    scales: int = 3
    orientations: int = 4
    low: float = 0.05
    high: float = 0.49

    def __post_init__(self) -> None:
        require(self.scales >= 2, f"scales={self.scales} is too few; a Gabor bank needs at least 2 scales")
        require(self.low < self.high, f"a Gabor bank needs low below high, not low={self.low} and high={self.high}")
        require(
            self.ratio > 1 and self.radius(self.scales - 1) <= MAX_RADIUS,
            f"the Gabor filters of scales={self.scales}, orientations={self.orientations}, low={self.low} and "
            f"high={self.high} are over {2 * MAX_RADIUS} pixels wide; widen the band, or use fewer filters",
        )

    @property
    def ratio(self) -> float:
        """The ratio of the frequencies of neighbouring scales."""
        return float((self.high / self.low) ** (1 / (self.scales - 1)))

    @property
    def angles(self) -> list[float]:
        """The direction of each carrier in radians, from the x axis (columns) toward the y axis (rows)."""
        return [n * math.pi / self.orientations for n in range(self.orientations)]

    def sigmas(self) -> tuple[float, float]:
        """The finest envelope's standard deviations in pixels, along and across its carrier."""
        a, u = self.ratio, self.high
        sigma_u = (a - 1) * u / ((a + 1) * math.sqrt(_HALF_PEAK))
        width = (u - _HALF_PEAK * sigma_u**2 / u) / math.sqrt(_HALF_PEAK - (_HALF_PEAK * sigma_u / u) ** 2)
        sigma_v = math.tan(math.pi / (2 * self.orientations)) * width
        return 1 / (2 * math.pi * sigma_u), 1 / (2 * math.pi * sigma_v)

    def radius(self, scale: int) -> int:
        """How far a scale's kernels reach from their centre, in pixels."""
        return math.ceil(3 * max(self.sigmas()) * self.ratio**scale)

    def kernels(self, scale: int) -> np.ndarray:
        """(orientations, size, size). They are divided by ratio^scale, so that all scales have one gain."""
        radius, stretch = self.radius(scale), self.ratio**scale
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1] / stretch
        cos, sin = (f(self.angles)[:, None, None] for f in (np.cos, np.sin))
        along, across, (sigma_x, sigma_y) = x * cos + y * sin, y * cos - x * sin, self.sigmas()
        envelope = np.exp(-((along / sigma_x) ** 2 + (across / sigma_y) ** 2) / 2)
        kernels = envelope * np.cos(2 * np.pi * self.high * along) / (2 * np.pi * sigma_x * sigma_y * stretch**2)
        return kernels - kernels.mean(axis=(1, 2), keepdims=True)

    def responses(self, x: Tensor, scale: int) -> Tensor:
        """(B, H, W) -> (B, orientations, H, W), with the picture mirrored about its outermost pixels."""
        radius, (height, width) = self.radius(scale), x.shape[1:]
        size = _fast_length(height + 2 * radius), _fast_length(width + 2 * radius)
        rows, columns = (_mirrored(n, total, radius, x.device) for n, total in zip((height, width), size))
        spectrum = torch.view_as_real(torch.fft.rfft2(x.index_select(2, columns).index_select(1, rows)))
        # Large spectra are made again each time, on the device, rather than kept.
        gains = (_gains if size[0] * size[1] < 1 << 19 else _gains.__wrapped__)(self, scale, size, x.device, x.dtype)
        filtered = torch.view_as_complex(spectrum[:, None] * gains)
        return torch.fft.irfft2(filtered, size, norm="forward")[..., radius : radius + height, radius : radius + width]


def _fast_length(least: int) -> int:
    """A multiple of 16 with small prime factors. Few distinct lengths also mean few FFT plans."""
    return next(
        n
        for n in range(-(-least // 16) * 16, 2 * least + 16, 16)
        if (2**20 * 3**3 * 5**2 * 7) % n == 0 or n & n - 1 == 0
    )


@lru_cache(maxsize=2048)
@torch.inference_mode(False)  # a later backward pass must be able to save it
def _mirrored(length: int, total: int, radius: int, device: torch.device) -> Tensor:
    """The pixel (total,) that each position on an axis takes when it is extended by `radius` and more."""
    return torch.tensor(np.pad(np.arange(length), (radius, total - length - radius), "reflect"), device=device)


@lru_cache(maxsize=24)
def _kernels_on(bank: GaborBank, scale: int, device: torch.device) -> Tensor:
    return torch.tensor(bank.kernels(scale), device=device)


@lru_cache(maxsize=24)
@torch.inference_mode(False)
def _gains(bank: GaborBank, scale: int, size: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """The kernels' spectra, real because the kernels are even, once for each half of a complex number."""
    kernels = _kernels_on(bank, scale, device) / (size[0] * size[1])
    taps = torch.arange(kernels.shape[1], dtype=torch.float64, device=device) - bank.radius(scale)
    down, across = (
        2 * math.pi / n * torch.outer(torch.arange(count, dtype=taps.dtype, device=device), taps)
        for n, count in zip(size, (size[0], size[1] // 2 + 1))
    )
    left = torch.cat([down.cos() @ kernels, -down.sin() @ kernels], 2).to(dtype)
    right = torch.cat([across.cos(), across.sin()], 1).to(dtype).repeat_interleave(2, 0)
    return (left @ right.T).unflatten(2, (-1, 2))
