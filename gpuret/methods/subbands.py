"""What the statistical models of wavelet subbands share: their options and their view of the pixels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from gpuret.methods.base import Method
from gpuret.methods.faint import dither_scale
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features
from gpuret.transforms.dtcwt import dtcwt_log_magnitudes

_CACHED_VALUES = 1 << 20
_PERIOD = 256
_FLOOR = 1e-3  # gray levels: above the rounding noise of a flat region, far below any texture


@cache
def _pattern(device: torch.device) -> Tensor:
    noise = np.random.RandomState(0).uniform(-1, 1, (3, _PERIOD, _PERIOD))
    return torch.tensor(noise, dtype=torch.float32, device=device)


def dithered(pixels: Tensor, amplitude: float, scale: Tensor | None = None) -> Tensor:
    """Pixels (..., C, H, W) plus a fixed noise pattern, which keeps equal channels from being singular.

    `scale` broadcasts to the pixels, and multiplies the amplitude.
    """
    channels, height, width = pixels.shape[-3:]
    pattern = _pattern(pixels.device)[:channels]
    if max(height, width) > _PERIOD:
        pattern = pattern.repeat(1, -(-height // _PERIOD), -(-width // _PERIOD))
    if scale is None:
        return torch.add(pixels, pattern[:, :height, :width], alpha=amplitude)
    return torch.addcmul(pixels, pattern[:, :height, :width], scale, value=amplitude)


def pooled(subbands: Tensor) -> Tensor:
    """(B, windows, C, bands, h, w) -> (B, C * bands, n)."""
    return subbands.movedim(1, 3).flatten(3).flatten(1, 2)


@dataclass(frozen=True)
class SubbandModel(Method):
    """A method that fits a distribution to the coefficients of each wavelet level."""

    convolves = False
    earlier_options: ClassVar[dict[str, Any]] = {"faint": False}

    levels: tuple[Annotated[int, Meta(ge=1, le=8)], ...] = (2,)
    """The decomposition levels modelled. Their distances are summed."""
    normalize: bool = False
    """Scale each colour band to unit variance first."""
    dither: Annotated[float, Meta(ge=0, le=16)] = 0.5
    """Amplitude in gray levels of a fixed noise pattern that is added first."""
    faint: bool = field(default=True, kw_only=True)
    """Lower the dither for a picture whose detail is finer than a gray level."""

    def validate(self) -> None:
        distinct = 0 < len(self.levels) == len(set(self.levels))
        require(distinct, f"levels={self.levels} must name at least one level, each once")

    @property
    def min_side(self) -> int:
        return 8 << max(self.levels)

    def centred(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Dithered zero-mean pixels (B, windows, C, H, W), and the divisor (B, C) that normalisation asks for."""
        x = dithered(pixels, self.dither, dither_scale(pixels) if self.faint else None)
        x -= x.mean((1, 3, 4), keepdim=True)
        if not self.normalize:
            return x, x.new_ones((len(x), x.shape[2]))
        # Row by row, a norm needs no temporary and keeps the float32 sums short.
        variance = torch.linalg.vector_norm(x, dim=4).square_().mean((1, 3)).div_(x.shape[4])
        return x, variance.sqrt_().clamp_min_(_FLOOR)

    def coefficients(self, pixels: Tensor) -> list[Tensor]:
        """What is modelled at each level: by default the logarithms of the DT-CWT magnitudes, (B, 6 C, n)."""
        x, divisor = self.centred(pixels)
        offset = divisor.log().neg_()[:, None]
        return [pooled(dtcwt_log_magnitudes(x, level, floor=_FLOOR, offset=offset)) for level in self.levels]

    def _coefficients_in_parts(self, pixels: Tensor) -> list[Tensor]:
        """On a CPU, the pixels' temporaries are made for as many pictures at a time as stay in the cache."""
        parts = pixels.split(max(1, _CACHED_VALUES // pixels.shape[1:].numel())) if pixels.is_cpu else [pixels]
        if len(parts) == 1:
            return self.coefficients(pixels)
        return [torch.cat(level) for level in zip(*map(self.coefficients, parts))]

    @abstractmethod
    def fit(self, *batches: Tensor) -> Features:
        """One level's parameters, each (B, ...), for batches (b, p, n) of its coefficients whose n may differ."""

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """Float32 features, with a level axis after the first if there are several levels."""
        per_level = [self.fit(*level) for level in zip(*map(self._coefficients_in_parts, stacks))]
        stacked = {name: torch.stack([one[name] for one in per_level], 1).float() for name in per_level[0]}
        return stacked if len(self.levels) > 1 else {name: value[:, 0] for name, value in stacked.items()}
