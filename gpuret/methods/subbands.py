"""What the statistical models of wavelet subbands share: their options and their view of the pixels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from gpuret.methods.base import Method
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features
from gpuret.transforms.dtcwt import dtcwt_power

_PERIOD = 256
_FLOOR = 1e-3  # gray levels: above the rounding noise of a flat region, far below any texture


@cache
def _pattern(device: torch.device) -> Tensor:
    noise = np.random.RandomState(0).uniform(-1, 1, (3, _PERIOD, _PERIOD))
    return torch.tensor(noise, dtype=torch.float32, device=device)


def dithered(pixels: Tensor, amplitude: float) -> Tensor:
    """Add a fixed noise pattern, different in each channel, so that equal channels are not singular."""
    channels, height, width = pixels.shape[-3:]
    pattern = _pattern(pixels.device)[:channels]
    if max(height, width) > _PERIOD:
        pattern = pattern.repeat(1, -(-height // _PERIOD), -(-width // _PERIOD))
    return torch.add(pixels, pattern[:, :height, :width], alpha=amplitude)


def pooled(subbands: Tensor) -> Tensor:
    """(B, windows, C, bands, h, w) -> (B, C * bands, n)."""
    return subbands.movedim(1, 3).flatten(3).flatten(1, 2)


@dataclass(frozen=True)
class SubbandModel(Method):
    levels: tuple[Annotated[int, Meta(ge=1, le=8)], ...] = (2,)
    """The decomposition levels modelled. Their distances are summed."""
    normalize: bool = False
    """Scale each colour band to unit variance first."""
    dither: Annotated[float, Meta(ge=0, le=16)] = 0.5
    """Amplitude in gray levels of a fixed noise pattern that is added first."""

    def validate(self) -> None:
        distinct = 0 < len(self.levels) == len(set(self.levels))
        require(distinct, f"levels={self.levels} must name at least one level, each once")

    @property
    def min_side(self) -> int:
        return 8 << max(self.levels)

    def centred(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Dithered zero-mean pixels, and the (B, C) divisor that normalisation asks for."""
        x = dithered(pixels, self.dither)
        x -= x.mean((1, 3, 4), keepdim=True)
        if not self.normalize:
            return x, x.new_ones((len(x), x.shape[2]))
        return x, (x * x).mean((1, 3, 4)).sqrt_().clamp_min_(_FLOOR)

    def coefficients(self, pixels: Tensor) -> list[Tensor]:
        """What is modelled at each level: by default the logarithms of the DT-CWT magnitudes, (B, 6 C, n)."""
        x, divisor = self.centred(pixels)
        shift = divisor.log().repeat_interleave(6, 1)[..., None]
        powers = (pooled(dtcwt_power(x, level)) for level in self.levels)
        return [power.clamp_min_(_FLOOR**2).log_().mul_(0.5).sub_(shift) for power in powers]

    @abstractmethod
    def fit(self, *batches: Tensor) -> Features:
        """One level's parameters, for batches of its coefficients whose n may differ."""

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """Float32 features, with a level axis after the first if there are several levels."""
        per_level = [self.fit(*level) for level in zip(*map(self.coefficients, stacks))]
        stacked = {name: torch.stack([one[name] for one in per_level], 1).float() for name in per_level[0]}
        return stacked if len(self.levels) > 1 else {name: value[:, 0] for name, value in stacked.items()}
