"""Piecewise-linear tables of the Student t functions, and the sums that the copula's likelihood takes of them.

`z` is a standardised log Weibull value, with probability 1 - exp(-exp(z)). A table is (B, CELLS + 1, 2): for
each of B models, the intercept and slope of every cell. It is filled from a series (terms, CELLS + 1),
the float64 Chebyshev coefficients of each grid point's value in 1 / sqrt(nu), which `stats.student` supplies.
"""

import math

import torch
from torch import Tensor

from gpuret.kernels import twinned
from gpuret.runtime.memory import Workspace

CELLS = 1024
# Probabilities are clamped to [1e-12, 1 - 1e-12]. The grid runs down from Z_HIGH, so that common
# values have small positions, which float32 resolves best.
Z_LOW, Z_HIGH = math.log(1e-12), math.log(-math.log(1e-12))
CELLS_PER_Z = CELLS / (Z_HIGH - Z_LOW)
MAX_EXPONENT = 60.0
MIN_DOF = 2.0  # a series covers the degrees of freedom from here to infinity


def _grid_values(like: Tensor, series: Tensor, dof: Tensor | None) -> Tensor:
    """Each model's values at the grid points, (B, CELLS + 1) in float64."""
    if dof is None:
        dof = like.new_full((len(like),), math.inf)
    angle = (2 * (MIN_DOF / dof.double()).sqrt() - 1).clamp(-1, 1).acos()
    return (angle[:, None] * torch.arange(len(series), device=like.device)).cos() @ series


def _lines(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The table through values (B, CELLS + 1). The last cell is the end point alone."""
    slopes = values.diff(append=values[:, -1:])
    cells = torch.arange(CELLS + 1, dtype=values.dtype, device=values.device)
    return torch.stack([torch.addcmul(values, slopes, cells, value=-1).to(dtype), slopes.to(dtype)], 2)


def series_table(like: Tensor, series: Tensor, dof: Tensor | None) -> Tensor:
    """The table of a series at `dof` (B,), with the rows and dtype of `like`. None is the Gaussian limit."""
    return _lines(_grid_values(like, series, dof), like.dtype)


@twinned
def score_table(like: Tensor, series: Tensor, dof: Tensor | None, counts: Tensor | None) -> Tensor:
    """The same for the score t, from the series of s = sign(t) sqrt(nu log(1 + t^2)). In the Gaussian limit t is s.

    If `counts` (B,) is given, the rows where it is 0 are not needed and may hold anything.
    """
    s = _grid_values(like, series, dof)
    if dof is not None:
        s = (s * s).div_(dof[:, None]).expm1_().sqrt_().copysign_(s)
    return _lines(s, like.dtype)


def locate(position: Tensor, work: Workspace | None = None) -> tuple[Tensor, Tensor]:
    """The cells of positions on a table's grid, and the positions, which are clamped in place."""
    cell = (work or Workspace()).get("cell", position.shape, position, torch.int64)
    return cell.copy_(position.clamp_(0, CELLS)), position


def grid_position(z: Tensor) -> Tensor:
    """Where values z of any shape lie on the score table's grid, from 0 to CELLS."""
    return (Z_HIGH - z).mul_(CELLS_PER_Z).clamp_(0, CELLS)


def look_up(table: Tensor, cell: Tensor, position: Tensor, work: Workspace | None = None) -> Tensor:
    """Interpolate table (B, CELLS + 1, 2) at located positions (B, ...)."""
    flat, work = cell.flatten(1), work or Workspace()
    packed = torch.view_as_complex(table)  # so that one gather fetches both numbers
    lines = torch.gather(packed, 1, flat, out=work.get("lines", flat.shape, packed)).view_as(cell)
    return torch.addcmul(lines.real, lines.imag, position, out=work.get("scores", cell.shape, table))


def sum_log1p_squares(t: Tensor, scratch: Tensor | None = None) -> Tensor:
    """sum over axis 1 of log(1 + t^2), for t (B, p, n)."""
    terms = torch.addcmul(t.new_ones(()), t, t, out=scratch)
    if t.is_cpu:  # one log of the product is faster, and checking it for overflow needs no device sync
        product = terms.prod(1)
        if product.sum().isfinite():
            return product.log_()
    first, second, third = terms.unflatten(1, (3, -1)).unbind(1)  # three factors always fit float32
    return (first * second).mul_(third).log_().sum(1)


def bounded_exp(x: Tensor) -> Tensor:
    """exp(x), continued as a straight line where float32 sums of it would overflow."""
    capped = x.clamp_max(MAX_EXPONENT)
    return (x - capped).add_(1).mul_(capped.exp_())
