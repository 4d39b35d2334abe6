"""The Weibull distribution, in terms of y = log x."""

from torch import Tensor

from gpuret.kernels.samples import join_samples
from gpuret.kernels.tables import bounded_exp
from gpuret.kernels.weibull import fit_weibull

EULER = 0.5772156649015329


def fit(*batches: Tensor) -> tuple[Tensor, Tensor]:
    """Maximum-likelihood shape and log scale, (B, p), for batches of log samples (b, p, n) whose n may differ."""
    return fit_weibull(*join_samples(batches))


def symmetric_kl(shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor) -> Tensor:
    """(KL(a||b) + KL(b||a)) / 2, elementwise."""
    shift = log_scale_a - log_scale_b

    def one_way(ratio: Tensor, offset: Tensor) -> Tensor:
        return bounded_exp((ratio + 1).lgamma_().add_(offset)).sub_(offset).add_(ratio, alpha=EULER)

    both = one_way(shape_b / shape_a, shape_b * shift) + one_way(shape_a / shape_b, -shape_a * shift)
    return both.mul_(0.5).sub_(1 + EULER)
