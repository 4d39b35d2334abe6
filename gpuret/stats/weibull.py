"""The Weibull distribution, in terms of y = log x."""

from torch import Tensor

from gpuret.kernels.samples import join_samples
from gpuret.kernels.weibull import fit_weibull


def fit(*batches: Tensor) -> tuple[Tensor, Tensor]:
    """Maximum-likelihood shape and log scale, (B, p), for batches of log samples (b, p, n) whose n may differ."""
    return fit_weibull(*join_samples(batches))
