"""The Weibull distribution, in terms of y = log x."""

import math

import torch
from torch import Tensor

from gpuret.kernels.samples import Powers, join_samples
from gpuret.kernels.weibull import best_log_scale, fit_weibull, newton_step

_MAX_STEPS = 60


def fit(*batches: Tensor) -> tuple[Tensor, Tensor]:
    """Maximum-likelihood shape and log scale, (B, p), for batches of log samples (b, p, n) whose n may differ."""
    return fit_weibull(*join_samples(batches))


def fit_converged(y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same for one float64 batch whose rows are not constant, with no cap on the shape, to `dtype`'s precision.

    Unlike `fit`, this waits for the device. Powers of a Weibull variable are Weibull too, so it fits the power
    whose logarithms have a maximum of 0 and a mean of -1. The best shape of that lies between 1 and 1 + log n.
    """
    top = y.amax(-1, keepdim=True)
    below = y - top
    spread = -below.mean(-1, keepdim=True)
    samples = join_samples([below.div_(spread).to(dtype)])
    powers = Powers(*samples)
    mean = powers.plain_moments()[0]
    low, high = torch.full_like(top, 0.5), torch.full_like(top, 2 + math.log(y.shape[2]))
    shape = fit_weibull(*samples)[0][..., None].clamp(low, high)
    for _ in range(_MAX_STEPS):
        before, proposal = shape, newton_step(powers, mean, shape)
        low, high = torch.where(proposal > shape, shape, low), torch.where(proposal < shape, shape, high)
        shape = torch.where((low <= proposal) & (proposal <= high), proposal, (low * high).sqrt())
        if ((shape / before - 1).abs() < torch.finfo(dtype).eps ** 0.5).all():  # Newton's next step is its square
            break
    return (shape / spread).squeeze(-1), (top + best_log_scale(powers, shape) * spread).squeeze(-1)


def standardised(y: Tensor, shape: Tensor, log_scale: Tensor) -> Tensor:
    """Log samples y (..., n) under fitted margins (...) -> z, whose probability is 1 - exp(-exp(z)), in y's dtype."""
    return (y - log_scale.to(y.dtype)[..., None]).mul_(shape.to(y.dtype)[..., None])


def log_density(shape: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    """The log-density at x itself, not its logarithm, for arguments that broadcast. At 0 it is the limit from above."""
    log_scale, inside = scale.log(), x > 0
    y = torch.where(inside, x, 1).log() - log_scale
    at_zero = torch.where(shape == 1, -log_scale, (1 - shape.detach()) * math.inf)
    outside = torch.where(x == 0, at_zero, -math.inf)
    z = torch.where(inside, shape * y, 0)
    return torch.where(inside, shape.log() - log_scale - y + z - z.exp(), outside)
