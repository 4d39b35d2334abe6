"""Distances between fitted subband models that have a closed form."""

from dataclasses import dataclass

from torch import Tensor

from gpuret.distances.base import ClosedForm
from gpuret.kernels.closed_form import geodesic, geodesic_matrix, ggd_kl, margins_kl_matrix, weibull_kl
from gpuret.kernels.matrices import cholesky, half_log_det, invert_lower
from gpuret.runtime.tensors import Features


def _margins(a: Features, b: Features) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return a["shape"], a["log_scale"], b["shape"], b["log_scale"]


@dataclass(frozen=True)
class _MarginsKL(ClosedForm):
    non_negative = True

    def prepare(self, features: Features) -> Features:
        return {"shape": features["shape"].flatten(1), "log_scale": features["scale"].flatten(1).log()}

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        # A copula's prepared rows also hold its tables and samples, which must not be copied for every pair.
        a, b = ({name: side[name] for name in ("shape", "log_scale")} for side in (a, b))
        return super().score_pairs(a, b, rows, columns)


@dataclass(frozen=True)
class WeibullKL(_MarginsKL):
    """The symmetrised KL divergence of Weibull margins `shape` and `scale`, (N, ...), summed over all of them."""

    def formula(self, a: Features, b: Features) -> Tensor:
        return weibull_kl(*_margins(a, b))

    def score(self, a: Features, b: Features) -> Tensor:
        return margins_kl_matrix(*_margins(a, b), weibull=True)


@dataclass(frozen=True)
class GGDKL(_MarginsKL):
    """The same for generalised Gaussian margins."""

    def formula(self, a: Features, b: Features) -> Tensor:
        return ggd_kl(*_margins(a, b))

    def score(self, a: Features, b: Features) -> Tensor:
        return margins_kl_matrix(*_margins(a, b), weibull=False)


def _dispersions(a: Features, b: Features) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return a["log_det"], a["unit"], a["inverse"], b["log_det"], b["unit"], b["inverse"]


@dataclass(frozen=True)
class MGGDGeodesic(ClosedForm):
    """The geodesic distance of multivariate generalised Gaussians of shape `beta`, by `dispersion` (N, ..., C, C)."""

    non_negative = True

    beta: float

    def prepare(self, features: Features) -> Features:
        """The matrices stay in float64: nearly gray pictures make their traces differences of large numbers."""
        lower = cholesky(features["dispersion"].flatten(1, -3))
        half = half_log_det(lower)
        lower = lower * (-half / lower.shape[-1]).exp()[..., None, None]
        inverse = invert_lower(lower)
        return {
            "log_det": (2 * half).to(features["dispersion"].dtype),
            "unit": (lower @ lower.mT).flatten(2),
            "inverse": (inverse.mT @ inverse).flatten(2),
        }

    def formula(self, a: Features, b: Features) -> Tensor:
        return geodesic(*_dispersions(a, b), self.beta)

    def score(self, a: Features, b: Features) -> Tensor:
        return geodesic_matrix(*_dispersions(a, b), self.beta)
