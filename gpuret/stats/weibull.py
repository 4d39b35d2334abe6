"""The Weibull distribution, in terms of y = log x."""

import math

import torch
from torch import Tensor

EULER = 0.5772156649015329
MAX_SHAPE = 50.0  # a constant subband has no finite estimate
MAX_EXPONENT = 60.0


def fit(y: Tensor) -> tuple[Tensor, Tensor]:
    """Maximum-likelihood shape and log scale of log samples along the last axis."""
    top = y.amax(-1, keepdim=True)
    below = y - top
    mean = below.mean(-1, keepdim=True).double()
    weights = below * below
    variance = (weights.mean(-1, keepdim=True) - mean * mean).clamp_min(0)
    shape = (math.pi / (6 * variance).sqrt()).clamp_max(MAX_SHAPE)  # the Gumbel moment estimate

    def powers() -> Tensor:
        return torch.mul(below, (shape / math.log(2)).to(y.dtype), out=weights).exp2_()

    for _ in range(5):
        total = powers().sum(-1, keepdim=True).double()
        first = weights.mul_(below).sum(-1, keepdim=True) / total
        second = weights.mul_(below).sum(-1, keepdim=True) / total
        # Newton on log(shape * (weighted mean - mean)) = 0 in log shape, where it is nearly linear.
        lift = (first - mean).clamp_min(1e-12)
        slope = 1 + shape * (second - first * first).clamp_min(0) / lift
        shape = (shape * (-(shape * lift).log() / slope).exp()).clamp_max(MAX_SHAPE)
    log_scale = top + powers().mean(-1, keepdim=True).double().log() / shape
    return shape.squeeze(-1), log_scale.squeeze(-1)


def bounded_exp(x: Tensor) -> Tensor:
    """exp(x), continued as a straight line where float32 sums of it would overflow."""
    capped = x.clamp_max(MAX_EXPONENT)
    return (x - capped).add_(1).mul_(capped.exp_())


def symmetric_kl(shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor) -> Tensor:
    """(KL(a||b) + KL(b||a)) / 2, elementwise."""
    shift = log_scale_a - log_scale_b

    def one_way(ratio: Tensor, offset: Tensor) -> Tensor:
        return bounded_exp((ratio + 1).lgamma_().add_(offset)).sub_(offset).add_(ratio, alpha=EULER)

    both = one_way(shape_b / shape_a, shape_b * shift) + one_way(shape_a / shape_b, -shape_a * shift)
    return both.mul_(0.5).sub_(1 + EULER)
