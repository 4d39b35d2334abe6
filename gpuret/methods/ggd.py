"""Generalised Gaussian models of DWT subbands: independent (Do and Vetterli 2002), or joint over colours
and compared by geodesic distance (Verdoolaege, De Backer and Scheunders 2008)."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.distances.closed_form import GGDKL, MGGDGeodesic
from gpuret.methods.subbands import SubbandModel, pooled
from gpuret.methods.weibull import margins
from gpuret.runtime.tensors import Features
from gpuret.stats import gengauss
from gpuret.transforms.dwt import dwt, wavelet_filters


@dataclass(frozen=True)
class _DwtModel(SubbandModel):
    wavelet: str = "haar"

    def validate(self) -> None:
        super().validate()
        wavelet_filters(self.wavelet)

    def coefficients(self, pixels: Tensor) -> list[Tensor]:
        """Pixels (B, windows, C, H, W) -> for each level, the detail coefficients (B, 3 C, n)."""
        x, divisor = self.centred(pixels)
        if self.normalize:
            x /= divisor[:, None, :, None, None]
        return [pooled(self._inner(x, level)) for level in self.levels]

    def _inner(self, x: Tensor, level: int) -> Tensor:
        """Without the coefficients that the extension adds. Some are exactly 0, which would pass for a sharp peak."""
        details = dwt(x, self.wavelet, level)
        for axis in (-2, -1):
            count = x.shape[axis] >> level
            details = details.narrow(axis, (details.shape[axis] - count) // 2, count)
        return details


@dataclass(frozen=True)
class GGD(_DwtModel):
    """A generalised Gaussian for each DWT subband and colour: `shape` and `scale`, (N, 3 C), compared by KL."""

    name = "ggd"

    def fit(self, *batches: Tensor) -> Features:
        """Coefficients (b, 3 C, n) -> `shape` and `scale`, (B, 3 C)."""
        return margins(*gengauss.fit(*batches))

    @property
    def distance(self) -> Distance:
        return GGDKL()


@dataclass(frozen=True)
class MGGD(_DwtModel):
    """One generalised Gaussian over the colours of each DWT subband: `dispersion` (N, 3, C, C), by geodesic."""

    name = "mggd"

    beta: Annotated[float, Meta(ge=0.2, le=2)] = 0.5
    """The fixed shape: 1 is Gaussian, and 0.5 has Laplacian tails."""

    def fit(self, *batches: Tensor) -> Features:
        """Coefficients (b, 3 C, n) -> `dispersion` (B, 3, C, C)."""
        by_subband = (x.unflatten(1, (-1, 3)).transpose(1, 2).contiguous() for x in batches)
        return {"dispersion": gengauss.fit_dispersion(*by_subband, beta=self.beta)}

    @property
    def distance(self) -> Distance:
        return MGGDGeodesic(self.beta)
