"""Weibull margins joined by a t or Gaussian copula, compared by Monte-Carlo KL (Kwitt and Uhl 2009)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from gpuret.distances.copula import CopulaKL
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
        """Inference from margins."""
        shape, log_scale = weibull.fit(*batches)
        sizes = [len(y) for y in batches]
        shapes, log_scales = (value.to(batches[0].dtype)[..., None].split(sizes) for value in (shape, log_scale))
        sample = copula.Sample(*((y - m).mul_(k) for y, k, m in zip(batches, shapes, log_scales)))
        if self.gaussian:
            return margins(shape, log_scale) | {"correlation": copula.fit_gaussian(sample)}
        correlation, dof = copula.fit_student(sample)
        return margins(shape, log_scale) | {"correlation": correlation, "dof": dof}

    @property
    def distance(self) -> CopulaKL:
        return CopulaKL(len(self.levels), self.gaussian, self.samples, self.estimator, self.seed)


@dataclass(frozen=True)
class GaussianCopula(Copula):
    """`Copula` with a Gaussian copula, which has no `dof` and is quicker to fit."""

    name = "gaussian-copula"
    gaussian = True

    normalize: bool = False
