"""Weibull margins joined by a t or Gaussian copula, compared by Monte-Carlo KL (Kwitt and Uhl 2009)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from gpuret.distances.copula import CopulaKL
from gpuret.kernels.samples import join_samples
from gpuret.kernels.weibull import fit_weibull
from gpuret.methods.subbands import SubbandModel
from gpuret.methods.weibull import margins
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features
from gpuret.stats import copula, weibull


@dataclass(frozen=True)
class Copula(SubbandModel):
    """Weibull margins of the p = 6 C DT-CWT subbands, joined by a Student t copula.

    Its features are `shape` and `scale` (N, p), `correlation` (N, p, p) and `dof` (N,).
    """

    name = "copula"
    cpu_batch_pixels = 3 << 19  # its fit takes thousands of small operations
    gaussian: ClassVar[bool] = False

    normalize: bool = True
    samples: Annotated[int, Meta(ge=1, le=1 << 21)] = 128
    """Monte-Carlo samples drawn from each model."""
    estimator: Literal["sobol", "random"] = "sobol"
    """Whitened Sobol points, or pseudo-random draws as in the paper."""
    seed: Annotated[int, Meta(ge=0, lt=1 << 32)] = 9
    """Chooses the base points that all models share. The default was the most accurate of 16 tried."""

    def validate(self) -> None:
        super().validate()
        enough = self.estimator == "random" or self.samples >= 32
        require(enough, f"samples={self.samples} is too few to whiten Sobol points; use at least 32")

    def fit(self, *batches: Tensor) -> Features:
        """Fit the margins of log magnitudes (b, p, n), and then the copula with the margins held fixed."""
        y, lengths = join_samples(batches)
        shape, log_scale = fit_weibull(y, lengths)
        sample = copula.Sample(weibull.standardised(y, shape, log_scale), lengths)
        return margins(shape, log_scale) | copula.fit(sample, self.gaussian)

    @property
    def distance(self) -> CopulaKL:
        return CopulaKL(len(self.levels), self.gaussian, self.samples, self.estimator, self.seed)


@dataclass(frozen=True)
class GaussianCopula(Copula):
    """`Copula` with a Gaussian copula, which has no `dof` and is quicker to fit."""

    name = "gaussian-copula"
    gaussian = True
    cpu_batch_pixels = 1 << 20

    normalize: bool = False
