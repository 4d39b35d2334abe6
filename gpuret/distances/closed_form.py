"""Distances between fitted subband models that have a closed form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuret.distances.base import ClosedForm
from gpuret.runtime.tensors import Features
from gpuret.stats import gengauss, weibull
from gpuret.stats.copula import cholesky, half_log_det, invert_lower


@dataclass(frozen=True)
class _MarginsKL(ClosedForm):
    def prepare(self, features: Features) -> Features:
        return {"shape": features["shape"].flatten(1), "log_scale": features["scale"].flatten(1).log()}


@dataclass(frozen=True)
class WeibullKL(_MarginsKL):
    """The symmetrised KL divergence of Weibull margins `shape` and `scale`, (N, ...), summed over all of them."""

    def formula(self, a: Features, b: Features) -> Tensor:
        return weibull.symmetric_kl(a["shape"], a["log_scale"], b["shape"], b["log_scale"]).sum(-1)


@dataclass(frozen=True)
class GGDKL(_MarginsKL):
    """The same for generalised Gaussian margins."""

    def formula(self, a: Features, b: Features) -> Tensor:
        return gengauss.symmetric_kl(a["shape"], a["log_scale"], b["shape"], b["log_scale"]).sum(-1)


@dataclass(frozen=True)
class MGGDGeodesic(ClosedForm):
    """The geodesic distance of multivariate generalised Gaussians of shape `beta`, by `dispersion` (N, ..., C, C)."""

    beta: float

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
