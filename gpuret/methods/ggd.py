"""Generalised Gaussian models of DWT subbands: independent (Do and Vetterli 2002), or joint over colours
and compared by geodesic distance (Verdoolaege, De Backer and Scheunders 2008)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from gpuret.methods.base import ClosedForm
from gpuret.methods.subbands import SubbandModel, pooled
from gpuret.methods.weibull import flat_margins, margins
from gpuret.stats import gengauss
from gpuret.stats.copula import cholesky, half_log_det, invert_lower
from gpuret.tensors import Features
from gpuret.transforms.dwt import dwt, wavelet_filters


@dataclass(frozen=True)
class _DwtModel(ClosedForm, SubbandModel):
    wavelet: str = "haar"

    def validate(self) -> None:
        super().validate()
        wavelet_filters(self.wavelet)

    def coefficients(self, pixels: Tensor) -> list[Tensor]:
        """For each level, the detail coefficients (B, 3 C, n)."""
        x, divisor = self.centred(pixels)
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
    name = "ggd"

    def fit(self, *batches: Tensor) -> Features:
        return margins(*gengauss.fit(*batches))

    def prepare(self, features: Features) -> Features:
        return flat_margins(features)

    def formula(self, a: Features, b: Features) -> Tensor:
        return gengauss.symmetric_kl(a["shape"], a["log_scale"], b["shape"], b["log_scale"]).sum(-1)


@dataclass(frozen=True)
class MGGD(_DwtModel):
    name = "mggd"

    beta: Annotated[float, Meta(ge=0.2, le=2)] = 0.5
    """The fixed shape: 1 is Gaussian, and 0.5 has Laplacian tails."""

    def fit(self, *batches: Tensor) -> Features:
        by_subband = (x.unflatten(1, (-1, 3)).transpose(1, 2).contiguous() for x in batches)
        return {"dispersion": gengauss.fit_dispersion(*by_subband, beta=self.beta)}

    def prepare(self, features: Features) -> Features:
        """In float64: nearly gray pictures make the traces differences of large numbers."""
        lower = cholesky(features["dispersion"].flatten(1, -3))
        half = half_log_det(lower)
        lower = lower * (-half / lower.shape[-1]).exp()[..., None, None]
        inverse = invert_lower(lower)
        return {
            "unit": (lower @ lower.mT).flatten(2),
            "inverse": (inverse.mT @ inverse).flatten(2),
            "log_det": 2 * half,
        }

    def formula(self, a: Features, b: Features) -> Tensor:
        forward, backward = (torch.einsum("...i,...i->...", x["inverse"], y["unit"]) for x, y in ((a, b), (b, a)))
        dims = 3 if a["unit"].shape[-1] == 9 else 1
        squares = gengauss.squared_geodesic(forward, backward, b["log_det"] - a["log_det"], dims, self.beta)
        return squares.sum(-1).clamp_min_(0).sqrt_()  # the subbands' manifolds form a product
