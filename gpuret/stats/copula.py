"""Fitting Student t and Gaussian copulas to standardised margins z, shaped (B, p, n).

A picture's steps depend on that picture alone, so no picture affects another. With Triton, a fit never waits.
A precise fit is the exception to both: it goes on until the whole batch has converged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.kernels import copula as steps
from gpuret.kernels import tables
from gpuret.kernels.copula import Factor, Positions, Scores
from gpuret.kernels.matrices import identity, solve_triangular, unit_diagonal
from gpuret.kernels.samples import Lengths, join_samples
from gpuret.runtime.tensors import Features
from gpuret.stats import student


class Round(NamedTuple):
    """One move of 1 / sqrt(nu) to the top of the parabola through three points of the profile likelihood."""

    spacing: float  # between the points
    middle_steps: int  # scoring steps at the middle point
    side_steps: int  # and at each of the others


_QUICK = (Round(0.13, 2, 2), Round(0.05, 2, 1), Round(0.015, 2, 1))
_THOROUGH = (Round(0.05, 8, 6), Round(0.02, 8, 6), Round(0.01, 8, 6))
_SETTLED_NATS = 0.02  # a picture with more than this left to gain after the quick rounds gets the thorough ones
_FIRST_INV_SQRT_DOF = 0.26
_GAUSSIAN_STEPS = 5
_PRECISE_SPACINGS = (1e-2, 1e-3, 1e-4)
_PRECISE_MAX_ROUNDS, _PRECISE_MAX_STEPS = 20, 500


class Sample:
    """Standardised margins z (B, p, n), ready for fitting. `lengths` says which are padding; by default none is.

    If `precise`, z must be float64, and fits use the precise tables and go on until they converge.
    """

    def __init__(self, z: Tensor, lengths: Lengths | None = None, precise: bool = False) -> None:
        self.positions = Positions(tables.grid_position(z), lengths or join_samples([z])[1], precise)

    def scores(self, dof: Tensor | None) -> Scores:
        """The sample under degrees of freedom (B,), or under the Gaussian copula for None."""
        return _scores(self.positions, None if dof is None else dof.double().contiguous())


def _scores(positions: Positions, dof: Tensor | None) -> Scores:
    table = student.score_table(dof, positions.values, positions.lengths.counts, positions.precise)
    return Scores(table, dof, positions)


def _after_steps(factor: Factor, scores: Scores, count: int) -> Factor:
    for _ in range(count):
        factor = steps.scoring_step(factor, scores)
    return factor


def _converged(factor: Factor, scores: Scores) -> Factor:
    """Take scoring steps until the factor stops moving."""
    for _ in range(_PRECISE_MAX_STEPS):
        before, factor = factor, steps.scoring_step(factor, scores)
        if not ((factor.lower - before.lower).abs() > 1e-12).any():
            break
    return factor


def _correlation(lower: Tensor) -> Tensor:
    return unit_diagonal(lower @ lower.mT)


def log_likelihood(lower: Tensor, scores: Scores) -> Tensor:
    """The copula's log-likelihood, (B,) in float64, for the float64 Cholesky factor (B, p, p) of its correlation."""
    return steps.log_likelihood(Factor.of(lower, scores.table.dtype), scores)


def fit_gaussian(sample: Sample) -> Tensor:
    """The maximum-likelihood correlation matrix of a Gaussian copula, (B, p, p) in float64."""
    scores = sample.scores(None)
    factor = _after_steps(steps.first_factor(scores), scores, _GAUSSIAN_STEPS)
    return _correlation((_converged(factor, scores) if sample.positions.precise else factor).lower)


class _Estimate(NamedTuple):
    inv_sqrt_dof: Tensor  # (B,)
    factor: Factor
    nats_left: Tensor  # (B,): roughly what more steps would add to the log-likelihood
    is_fused: bool  # whether Triton took the steps


def _fit_dof(positions: Positions, inv_sqrt_dof: Tensor, factor: Factor | None, rounds: Sequence[Round]) -> _Estimate:
    """Maximise the profile likelihood, which is close to a parabola in 1 / sqrt(nu), from a start (B,)."""
    low, high = student.MAX_DOF**-0.5, tables.MIN_DOF**-0.5

    def profile(at: Tensor, factor: Factor | None, count: int) -> tuple[Factor, Scores]:
        scores = _scores(positions, at**-2)
        if factor is None:
            factor, count = steps.first_factor(scores), count + 1
        return _after_steps(factor, scores, count), scores

    for spacing, middle_steps, side_steps in rounds:
        before, centre = inv_sqrt_dof, inv_sqrt_dof.clamp(low + spacing, high - spacing)
        factor, scores = profile(centre, factor, middle_steps)
        middle = steps.log_likelihood(factor, scores)
        left = steps.log_likelihood(*profile(centre - spacing, factor, side_steps))
        right = steps.log_likelihood(*profile(centre + spacing, factor, side_steps))
        bend = (left + right).sub_(middle, alpha=2).clamp_max_(-1e-9)
        half_spacings = (left - right).div_(bend).clamp_(-6, 6)
        inv_sqrt_dof = centre.add(half_spacings, alpha=spacing / 2).clamp_(low, high)

    factor, scores = profile(inv_sqrt_dof, factor, middle_steps - 1)
    final = steps.scoring_step(factor, scores)
    change = solve_triangular(factor.lower, final.lower)
    last_step = scores.counts / 4 * (change @ change.mT - identity(change)).square().sum((1, 2))
    last_move = bend / -2 * ((inv_sqrt_dof - before) / spacing) ** 2
    nats_left = last_step + last_move / 100  # a parabola takes nearly all there is
    return _Estimate(inv_sqrt_dof, final, nats_left, steps.scoring_step.is_fused(factor, scores))


def _refit_rows(positions: Positions, quick: _Estimate, slow: Tensor) -> tuple[Tensor, Tensor]:
    """Give the pictures marked in `slow` (B,) the thorough rounds, as a smaller batch. This reads `slow`."""
    inv_sqrt_dof, lower, rows = quick.inv_sqrt_dof, quick.factor.lower, slow.nonzero()[:, 0]
    if len(rows):
        start = Factor(quick.factor.whiten[rows], lower[rows])
        thorough = _fit_dof(positions.picked(rows), inv_sqrt_dof[rows], start, _THOROUGH)
        inv_sqrt_dof[rows], lower[rows] = thorough.inv_sqrt_dof, thorough.factor.lower
    return inv_sqrt_dof, lower


def _refit_masked(positions: Positions, quick: _Estimate, slow: Tensor) -> tuple[Tensor, Tensor]:
    """The same without reading `slow`: the other pictures get a count of 0, so the kernels skip them."""
    thorough = _fit_dof(positions.masked(slow), quick.inv_sqrt_dof, quick.factor, _THOROUGH)
    inv_sqrt_dof = torch.where(slow, thorough.inv_sqrt_dof, quick.inv_sqrt_dof)
    return inv_sqrt_dof, torch.where(slow[:, None, None], thorough.factor.lower, quick.factor.lower)


def _refit_precisely(positions: Positions, estimate: _Estimate) -> tuple[Tensor, Tensor]:
    """Go on with ever closer points. The top of a parabola through them is off by about their spacing squared."""
    for spacing in _PRECISE_SPACINGS:
        for _ in range(_PRECISE_MAX_ROUNDS):
            before = estimate.inv_sqrt_dof
            estimate = _fit_dof(positions, before, estimate.factor, [Round(spacing, 4, 3)])
            if not ((estimate.inv_sqrt_dof - before).abs() > 10 * spacing**2).any():
                break
    return estimate.inv_sqrt_dof, _converged(estimate.factor, _scores(positions, estimate.inv_sqrt_dof**-2)).lower


def fit_student(sample: Sample) -> tuple[Tensor, Tensor]:
    """The maximum-likelihood correlation matrix (B, p, p) and degrees of freedom (B,) of a t copula, in float64."""
    positions = sample.positions
    quick = _fit_dof(positions, torch.full_like(positions.lengths.counts, _FIRST_INV_SQRT_DOF), None, _QUICK)
    if positions.precise:
        inv_sqrt_dof, lower = _refit_precisely(positions, quick)
    else:
        slow = quick.nats_left > _SETTLED_NATS  # pictures far from the model, such as half-blank ones
        # Only the Triton kernels skip masked pictures. Without them, one wait costs less than refitting every picture.
        refit = _refit_masked if quick.is_fused or slow.is_meta else _refit_rows
        inv_sqrt_dof, lower = refit(positions, quick, slow)
    return _correlation(lower), inv_sqrt_dof**-2


def fit(sample: Sample, gaussian: bool) -> Features:
    """The `correlation` and, unless `gaussian`, the `dof` of either copula."""
    return {"correlation": fit_gaussian(sample)} if gaussian else dict(zip(("correlation", "dof"), fit_student(sample)))
