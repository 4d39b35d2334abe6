"""A closed-form stand-in for the copula distance, used to shortlist candidates."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from gpuret.distances.base import VectorDistance
from gpuret.kernels.matrices import cholesky, invert_lower
from gpuret.kernels.products import product
from gpuret.runtime.tensors import Features

POWER = 0.3
_OPPONENT = [[3**-0.5] * 3, [2**-0.5, 0, -(2**-0.5)], [6**-0.5, -2 * 6**-0.5, 6**-0.5]]


@cache
def _to_opponent_colours(device: torch.device) -> Tensor:
    colours = torch.tensor(_OPPONENT, dtype=torch.float64, device=device)
    return torch.kron(colours, torch.eye(6, dtype=torch.float64, device=device))


@dataclass(frozen=True)
class GaussianProxy(VectorDistance):
    """The symmetric KL between Gaussians matched to the magnitudes raised to POWER: one matrix product.

    With mean m, covariance S and P = S^-1, let A = [S + m m^T, m, 1] and B = [P, -2 P m, m^T P m].
    Four times the divergence is A_1 . B_2 + B_1 . A_2 - 2 p. Its terms cancel, so it needs all of float32.
    """

    def prepare(self, features: Features) -> Features:
        shape, scale = features["shape"].double(), features["scale"].double()
        dims = shape.shape[-1]
        first, second = ((1 + n * POWER / shape).lgamma().exp() for n in (1, 2))
        mean = (scale**POWER * first)[..., None]
        lower = (scale**POWER * (second - first * first).sqrt())[..., None] * cholesky(features["correlation"])
        inverse = invert_lower(lower)
        if dims == 18:
            # The divergence is the same in any axes. In opponent colours large entries of P meet small
            # entries of S, so float32 has far less to cancel.
            turn = _to_opponent_colours(shape.device)
            mean, lower, inverse = turn @ mean, turn @ lower, inverse @ turn.T
        precision = inverse.mT @ inverse
        pull = precision @ mean
        i, j = torch.triu_indices(dims, dims, device=shape.device)
        moments = (lower @ lower.mT + mean @ mean.mT)[..., i, j] * (2 - (i == j).double())
        constant = (pull * mean).sum(-2) - dims
        a = torch.cat([moments, mean[..., 0], torch.ones_like(constant)], -1)
        b = torch.cat([precision[..., i, j], -2 * pull[..., 0], constant], -1)
        return {"halves": torch.stack([a.flatten(1), b.flatten(1)], 1).mul_(0.5).float()}

    def vectors(self, a: Features, b: Features) -> tuple[Tensor, Tensor]:
        return a["halves"].flip(1).flatten(1), b["halves"].flatten(1)

    def score(self, a: Features, b: Features) -> Tensor:
        return product(*self.vectors(a, b))
