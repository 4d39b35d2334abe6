"""Student t quantiles and probabilities as tables on the device.

Torch has neither function. Both are smooth in 1 / sqrt(nu), so SciPy evaluates them once at a few
Chebyshev nodes, and a model's own table is one matrix product away.

`z` is a standardised log Weibull value, with probability 1 - exp(-exp(z)). `t` is the Student score
divided by sqrt(nu). Where `dof` is None the Gaussian limit is meant, and `t` is the normal score.
"""

import math
from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpuret.kernels.tables import CELLS, Z_HIGH, Z_LOW, locate, look_up

MIN_DOF, MAX_DOF = 2.0, 200.0
NORMAL_LIMIT = 7.0

_NODES = 16
_ANGLES = (np.arange(_NODES) + 0.5) * np.pi / _NODES


@cache
def _series() -> dict[str, np.ndarray]:
    """Chebyshev coefficients over 1 / sqrt(nu) of three functions, each (_NODES, CELLS + 1)."""
    nu = MIN_DOF / ((np.cos(_ANGLES)[:, None] + 1) / 2) ** 2
    # "score" and "level" go through s = sign(t) sqrt(nu log(1 + t^2)), which is close to the normal score.
    hazard = np.exp(np.linspace(Z_HIGH, Z_LOW, CELLS + 1))
    lower, upper = -np.expm1(-hazard), np.exp(-hazard)
    quantile = special.stdtrit(nu, np.minimum(lower, upper))
    score = np.sign(lower - upper) * np.sqrt(nu * np.log1p(quantile**2 / nu))
    s = np.linspace(-NORMAL_LIMIT, NORMAL_LIMIT, CELLS + 1)
    tail = special.stdtr(nu, -np.sqrt(nu * np.expm1(s * s / nu)))
    level = np.log(np.where(s < 0, -np.log1p(-tail), -np.log(tail)))
    radius = np.log(special.chdtri(nu, special.ndtr(-s)) / nu)
    analysis = np.cos(np.arange(_NODES)[:, None] * _ANGLES) * 2 / _NODES
    analysis[0] /= 2
    return {"score": analysis @ score, "level": analysis @ level, "radius": analysis @ radius}


@cache
def _series_on(name: str, device: torch.device) -> Tensor:
    return torch.tensor(_series()[name], device=device)


def _nodes(name: str, dof: Tensor | None, like: Tensor) -> Tensor:
    """One function's values on its grid for each model, (B, CELLS + 1) in float64."""
    if dof is None:
        dof = like.new_full((len(like),), math.inf)
    angle = (2 * (MIN_DOF / dof.double()).sqrt() - 1).clamp(-1, 1).acos()
    return (angle[:, None] * torch.arange(_NODES, device=like.device)).cos() @ _series_on(name, like.device)


def _lines(nodes: Tensor, dtype: torch.dtype) -> Tensor:
    """Each cell's straight line as intercept and slope, (B, CELLS + 1, 2). The last cell is the end point alone."""
    slopes = nodes.diff(append=nodes[:, -1:])
    intercepts = torch.addcmul(nodes, slopes, torch.arange(CELLS + 1, dtype=nodes.dtype, device=nodes.device), value=-1)
    return torch.stack([intercepts.to(dtype), slopes.to(dtype)], 2)


def score_table(dof: Tensor | None, like: Tensor) -> Tensor:
    """The table from z to t, for as many models as `like` has rows, and in its dtype."""
    s = _nodes("score", dof, like)
    if dof is not None:
        s = (s * s).div_(dof[:, None]).expm1_().sqrt_().copysign_(s)
    return _lines(s, like.dtype)


def _at_normal(name: str, dof: Tensor | None, s: Tensor) -> Tensor:
    position = (s + NORMAL_LIMIT).mul_(CELLS / (2 * NORMAL_LIMIT))
    return look_up(_lines(_nodes(name, dof, s), s.dtype), *locate(position))


def sample_z(correlated: Tensor, radial: Tensor, dof: Tensor | None) -> Tensor:
    """z of t samples made from correlated normals (B, p, n) and one more normal (n,) for the radius."""
    if dof is None:
        return _at_normal("level", None, correlated)
    nu = dof[:, None, None]
    chi_squared = _at_normal("radius", dof, radial.expand(len(dof), 1, -1)).exp_().mul_(nu)
    s = (correlated * correlated).div_(chi_squared).log1p_().mul_(nu).sqrt_().copysign_(correlated)
    return _at_normal("level", dof, s)


def log_constant(dof: Tensor, dims: int) -> Tensor:
    """The t copula's normalising constant for an identity correlation."""
    nu = dof.double()
    return ((nu + dims) / 2).lgamma() + (dims - 1) * (nu / 2).lgamma() - dims * ((nu + 1) / 2).lgamma()
