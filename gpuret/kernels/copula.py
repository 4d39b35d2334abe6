"""The steps from which the fit of a t or Gaussian copula is built, for B pictures with n samples of p margins.

A picture whose count of samples is 0 is left out: the Triton kernels skip it, and its results may hold anything.
"""

from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.kernels import tables, twinned
from gpuret.kernels.matrices import (
    cholesky,
    half_log_det,
    identity,
    invert_lower,
    positive_definite,
    solve_triangular,
    unit_diagonal,
)
from gpuret.kernels.samples import Lengths
from gpuret.runtime.memory import Workspace

RIDGE = 4e-7  # keeps a singular correlation positive definite after rounding to float32
FIRST_RIDGE = 30 * RIDGE  # also covers the float32 rounding of a scatter that was not whitened
PRECISE_RIDGE = 1e-13  # in place of RIDGE, where nothing is rounded to float32
MAX_BOOST = 0.3
MAX_FUSED_MARGINS = 18  # with more, the kernels' matrices spill out of the registers, and take long to compile


class Positions:
    """Samples as `values` (B, p, n) on the score table's grid, with their `lengths`.

    If `precise`, they are float64, and are to be looked up in precise tables.
    """

    def __init__(self, values: Tensor, lengths: Lengths, precise: bool = False) -> None:
        self.values, self.lengths, self.precise = values.contiguous(), lengths, precise
        self.work = Workspace()
        self._cells: Tensor | None = None
        self._latest: tuple[Tensor, Tensor] | None = None

    def picked(self, rows: Tensor) -> "Positions":
        """Copies of the pictures numbered in `rows` (b,)."""
        counts, mask = self.lengths
        return Positions(self.values[rows], Lengths(counts[rows], None if mask is None else mask[rows]), self.precise)

    def masked(self, wanted: Tensor) -> "Positions":
        """All pictures, with a count of 0 where `wanted` (B,) is false. It takes over this one's scratch memory."""
        self._latest = None
        out = copy(self)
        out.lengths = self.lengths._replace(counts=self.lengths.counts * wanted)
        return out

    def look_up(self, table: Tensor) -> Tensor:
        """The scores (B, p, n) in a table (B, CELLS + 1, 2), valid until another table is looked up.

        Padding gets scores of exactly 0, which add nothing to any sum of the fit. Triton kernels never call
        this: they look scores up as they go.
        """
        if self._cells is None:
            self._cells = self.values.long()
        if self._latest is None or self._latest[0] is not table:
            t = tables.look_up(table, self._cells, self.values, self.work)
            self._latest = table, t if self.lengths.mask is None else t.mul_(self.lengths.mask)
        return self._latest[1]


class Scores(NamedTuple):
    """Samples under given degrees of freedom."""

    table: Tensor  # (B, CELLS + 1, 2)
    dof: Tensor | None  # (B,) in float64, or None for the Gaussian copula
    positions: Positions

    @property
    def t(self) -> Tensor:
        """(B, p, n): Student scores divided by sqrt(nu), or normal scores."""
        return self.positions.look_up(self.table)

    @property
    def counts(self) -> Tensor:
        """(B,) in float64: the real samples of each picture."""
        return self.positions.lengths.counts


class Factor(NamedTuple):
    """A correlation matrix R = L L^T."""

    whiten: Tensor  # (B, p, p): the inverse of L, in the samples' dtype
    lower: Tensor  # (B, p, p): L, in float64

    @classmethod
    def of(cls, lower: Tensor, dtype: torch.dtype) -> "Factor":
        """From L (B, p, p), for samples of `dtype`."""
        return cls(invert_lower(lower).to(dtype), lower)


@twinned
def first_factor(scores: Scores) -> Factor:
    """A start for the correlation, from the scores' plain scatter."""
    t = scores.t
    scatter = (t @ t.mT).double()
    eye = identity(scatter)
    return Factor.of(cholesky(unit_diagonal(scatter + 1e-9 * eye) + FIRST_RIDGE * eye), t.dtype)


def _whitened(factor: Factor, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
    """The whitened scores (B, p, n), their squared lengths (B, n), and a spare tensor (B, p, n)."""
    t = scores.t
    white, spare = (scores.positions.work.get(name, t.shape, t) for name in ("white", "spare"))
    torch.bmm(factor.whiten, t, out=white)
    return white, torch.mul(white, white, out=spare).sum(1), spare


def _white_scatter(factor: Factor, scores: Scores) -> Tensor:
    """The weighted scatter (B, p, p). It is summed in whitened axes, where float32 resolves every eigenvalue."""
    counts = scores.counts[:, None, None]
    if scores.dof is None:
        white = factor.whiten @ scores.t
        return (white @ white.mT) / counts
    white, radius, spare = _whitened(factor, scores)
    weighted = torch.mul(white, radius.add_(1).reciprocal_()[:, None], out=spare)
    sums = (weighted @ white.mT).double()  # rounding leaves them not quite symmetric
    return (sums + sums.mT).mul_((scores.dof[:, None, None] + white.shape[1]) / (2 * counts))


@twinned
def scoring_step(factor: Factor, scores: Scores) -> Factor:
    """One Fisher-scoring step on the correlation R, constrained to a unit diagonal.

    With S the weighted scatter, the step is (S - R + R diag(l) R + b tau R) / (1 - 2 b). The multipliers
    l keep the diagonal; b = 1 / (nu + p + 2) and tau, the step's trace in whitened axes, speed up the
    overall scale, along which a heavy-tailed likelihood is nearly flat. Their product is the boost.
    """
    lower, dims = factor.lower, factor.lower.shape[1]
    ridge = (PRECISE_RIDGE if scores.positions.precise else RIDGE) * identity(lower)
    b = lower.new_zeros(()) if scores.dof is None else (scores.dof[:, None, None] + (dims + 2)).reciprocal_()
    white_scatter = _white_scatter(factor, scores)
    scatter, current = torch.baddbmm(ridge, lower @ white_scatter, lower.mT), lower @ lower.mT

    # The multipliers solve (R * R) l = 1 - diag(S) - boost, so they are plain - boost * response.
    excess = 1 - scatter.diagonal(dim1=-2, dim2=-1)
    system, sides = cholesky(current * current), torch.stack([excess, torch.ones_like(excess)], -1)
    halfway = solve_triangular(system, sides)
    plain, response = solve_triangular(system.mT, halfway, upper=True).split(1, -1)
    gain = (white_scatter.diagonal(dim1=-2, dim2=-1)[..., None] - 1 + plain).sum(1, True)
    boost = (b * gain / (1 - b * (dims + 2 - response.sum(1, True)))).clamp(-MAX_BOOST, MAX_BOOST)
    step = torch.addcmul(scatter, boost - 1, current).baddbmm_(current, (plain - boost * response) * current)
    proposal = torch.addcdiv(current, step, 1 - 2 * b)

    usable = positive_definite(proposal.sub(ridge, alpha=0.75))
    rescaled = unit_diagonal(unit_diagonal(scatter) + ridge)
    return Factor.of(cholesky(torch.where(usable[:, None, None], proposal, rescaled)), factor.whiten.dtype)


def log_normaliser(lower: Tensor, dof: Tensor | None) -> Tensor:
    """The constant term (...) of a copula's log-density, for L (..., p, p) and `dof` (...), or None if Gaussian."""
    if dof is None:
        return -half_log_det(lower)
    return _student_normaliser(lower, dof, (dof + 1) / 2, (dof + lower.shape[-1]) / 2)


def _student_normaliser(lower: Tensor, dof: Tensor, margin_power: Tensor, joint_power: Tensor) -> Tensor:
    dims = lower.shape[-1]
    return joint_power.lgamma() + (dims - 1) * (dof / 2).lgamma() - dims * margin_power.lgamma() - half_log_det(lower)


@twinned
def log_likelihood(factor: Factor, scores: Scores) -> Tensor:
    """The copula's log-likelihood, (B,) in float64."""
    t, dof, dims = scores.t, scores.dof, factor.lower.shape[1]
    _, radius, spare = _whitened(factor, scores)
    if dof is None:
        return ((t * t).sum(1) - radius).double().sum(-1) / 2 - scores.counts * half_log_det(factor.lower)
    margins, joint = tables.sum_log1p_squares(t, spare).double().sum(-1), radius.log1p_().double().sum(-1)
    margin_power, joint_power = (dof + 1) / 2, (dof + dims) / 2
    constant = _student_normaliser(factor.lower, dof, margin_power, joint_power)
    return scores.counts * constant + margin_power * margins - joint_power * joint
