"""The Weibull distribution, in terms of y = log x."""

import math

import torch
from torch import Tensor

from gpuret.kernels.tables import bounded_exp
from gpuret.stats.powers import Powers

EULER = 0.5772156649015329
MAX_SHAPE = 50.0  # a constant subband has no finite estimate


def fit(*batches: Tensor) -> tuple[Tensor, Tensor]:
    """Maximum-likelihood shape and log scale, (B, p), for batches of log samples (B, p, n)."""
    powers = Powers(*batches)
    mean = torch.cat([y.mean(-1, keepdim=True) for y in powers.below]).double()
    variance = torch.cat([(y * y).mean(-1, keepdim=True) for y in powers.below]) - mean * mean
    shape = (math.pi / (6 * variance.clamp_min(0)).sqrt()).clamp_max(MAX_SHAPE)  # the Gumbel moment estimate
    for _ in range(5):
        _, weighted_mean, weighted_variance = powers.moments(shape)
        # Newton on log(shape * (weighted mean - mean)) = 0 in log shape, where it is nearly linear.
        lift = (weighted_mean - mean).clamp_min(1e-12)
        shape = (shape * (-(shape * lift).log() / (1 + shape * weighted_variance / lift)).exp()).clamp_max(MAX_SHAPE)
    return shape.squeeze(-1), (powers.top + powers.mean(shape).log() / shape).squeeze(-1)


def symmetric_kl(shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor) -> Tensor:
    """(KL(a||b) + KL(b||a)) / 2, elementwise."""
    shift = log_scale_a - log_scale_b

    def one_way(ratio: Tensor, offset: Tensor) -> Tensor:
        return bounded_exp((ratio + 1).lgamma_().add_(offset)).sub_(offset).add_(ratio, alpha=EULER)

    both = one_way(shape_b / shape_a, shape_b * shift) + one_way(shape_a / shape_b, -shape_a * shift)
    return both.mul_(0.5).sub_(1 + EULER)
