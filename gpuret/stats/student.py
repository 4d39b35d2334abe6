"""Student t quantiles and probabilities as tables on the device.

Torch has neither function. Both are smooth in 1 / sqrt(nu), so SciPy evaluates them once at a few
Chebyshev nodes, and a model's own table is one matrix product away.

`z` is a standardised log Weibull value, with probability 1 - exp(-exp(z)). `t` is the Student score
divided by sqrt(nu). Where `dof` is None the Gaussian limit is meant, and `t` is the normal score.
"""

from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpuret.kernels import tables
from gpuret.kernels.tables import CELLS, MIN_DOF, Z_HIGH, Z_LOW

MAX_DOF = 200.0
NORMAL_LIMIT = 7.0

_NODES = 16
_ANGLES = (np.arange(_NODES) + 0.5) * np.pi / _NODES


@cache
def _series() -> dict[str, np.ndarray]:
    """Chebyshev coefficients over 1 / sqrt(nu) of three functions, each (_NODES, CELLS + 1)."""
    nu = MIN_DOF / ((np.cos(_ANGLES)[:, None] + 1) / 2) ** 2
    # "score" and "z" go through s = sign(t) sqrt(nu log(1 + t^2)), which is close to the normal score.
    hazard = np.exp(np.linspace(Z_HIGH, Z_LOW, CELLS + 1))
    lower, upper = -np.expm1(-hazard), np.exp(-hazard)
    quantile = special.stdtrit(nu, np.minimum(lower, upper))
    score = np.sign(lower - upper) * np.sqrt(nu * np.log1p(quantile**2 / nu))
    s = np.linspace(-NORMAL_LIMIT, NORMAL_LIMIT, CELLS + 1)
    tail = special.stdtr(nu, -np.sqrt(nu * np.expm1(s * s / nu)))
    z = np.log(np.where(s < 0, -np.log1p(-tail), -np.log(tail)))
    radius = np.log(special.chdtri(nu, special.ndtr(-s)) / nu)
    analysis = np.cos(np.arange(_NODES)[:, None] * _ANGLES) * 2 / _NODES
    analysis[0] /= 2
    return {"score": analysis @ score, "z": analysis @ z, "radius": analysis @ radius}


@cache
def _series_on(name: str, device: torch.device) -> Tensor:
    return torch.tensor(_series()[name], device=device)


def score_table(dof: Tensor | None, like: Tensor, counts: Tensor | None = None) -> Tensor:
    """The table (B, CELLS + 1, 2) from z to t for `dof` (B,), with the rows and dtype of `like`.

    If `counts` (B,) is given, the rows where it is 0 may hold anything.
    """
    return tables.score_table(like, _series_on("score", like.device), dof, counts)


def _at_normal(name: str, dof: Tensor | None, s: Tensor) -> Tensor:
    position = (s + NORMAL_LIMIT).mul_(CELLS / (2 * NORMAL_LIMIT))
    return tables.look_up(tables.series_table(s, _series_on(name, s.device), dof), *tables.locate(position))


def sample_z(correlated: Tensor, radial: Tensor, dof: Tensor | None) -> Tensor:
    """z of t samples made from correlated normals (B, p, n) and one more normal (n,) for the radius."""
    if dof is None:
        return _at_normal("z", None, correlated)
    nu = dof[:, None, None]
    chi_squared = _at_normal("radius", dof, radial.expand(len(dof), 1, -1)).exp_().mul_(nu)
    s = (correlated * correlated).div_(chi_squared).log1p_().mul_(nu).sqrt_().copysign_(correlated)
    return _at_normal("z", dof, s)
