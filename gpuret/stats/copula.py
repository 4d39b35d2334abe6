"""Fitting Student t and Gaussian copulas to standardised margins z, shaped (B, p, n).

Step counts are fixed, so no image affects another, and a batch waits for the device once at most.
"""

from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.kernels import tables
from gpuret.runtime.memory import Workspace
from gpuret.runtime.tensors import padded
from gpuret.stats import student

RIDGE = 4e-7  # keeps a singular correlation positive definite after rounding to float32


class Scores(NamedTuple):
    t: Tensor  # (B, p, n)
    dof: Tensor | None  # (B,), or None for the Gaussian copula
    counts: Tensor  # (B,)


class Sample:
    """Batches of standardised margins whose n may differ.

    Shorter ones are padded with scores of exactly 0, which add nothing to any sum of the fit.
    """

    def __init__(self, *batches: Tensor) -> None:
        z, self.counts = padded(batches)
        self._real = None
        if len(batches) > 1:
            self._real = (torch.arange(z.shape[2], device=z.device) < self.counts[:, None, None]).to(z.dtype)
        self._cell, self._position = tables.locate_z(z)
        self._work = Workspace()

    def subset(self, rows: Tensor) -> "Sample":
        part = copy(self)
        part.counts, part._cell, part._position = self.counts[rows], self._cell[rows], self._position[rows]
        part._real = None if self._real is None else self._real[rows]
        return part

    def scores(self, dof: Tensor | None) -> Scores:
        """Valid until the next call."""
        t = tables.look_up(student.score_table(dof, self._position), self._cell, self._position, self._work)
        return Scores(t if self._real is None else t.mul_(self._real), dof, self.counts)


def _eye(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _unit_diagonal(matrix: Tensor) -> Tensor:
    scale = matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    return matrix * scale[..., None] * scale[..., None, :]


def cholesky(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(matrix.double()).L


def invert_lower(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, _eye(lower).expand_as(lower), upper=False)


def half_log_det(lower: Tensor) -> Tensor:
    return lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _first_factor(t: Tensor) -> Tensor:
    """A start from the scores' plain scatter; the larger ridge covers its float32 rounding."""
    scatter = (t @ t.mT).double()
    return cholesky(_unit_diagonal(scatter + 1e-9 * _eye(scatter)) + 30 * RIDGE * _eye(scatter))


def _improve(lower: Tensor, scores: Scores) -> Tensor:
    """One Fisher-scoring step on the correlation R = L L^T, constrained to a unit diagonal.

    With S the weighted scatter, the step is (S - R + R diag(l) R + b tau R) / (1 - 2 b). The multipliers
    l keep the diagonal; b = 1 / (nu + p + 2) and tau, the step's trace in whitened axes, speed up the
    overall scale, along which a heavy-tailed likelihood is nearly flat.
    """
    t, dof, counts = scores
    dims, eye = t.shape[1], _eye(lower)
    weighted = white = invert_lower(lower).to(t.dtype) @ t
    b = lower.new_zeros(())
    if dof is not None:
        total = dof[:, None, None] + dims
        weighted, b = white * (total.to(t.dtype) / (1 + (white * white).sum(1, True))), 1 / (total + 2)
    # The scatter is summed in whitened axes, where float32 resolves the smallest eigenvalues too.
    white_scatter = (weighted @ white.mT).double() / counts[:, None, None]
    scatter, current = lower @ white_scatter @ lower.mT + RIDGE * eye, lower @ lower.mT
    system = cholesky(current * current)
    excess = 1 - scatter.diagonal(dim1=-2, dim2=-1)
    sides = torch.stack([excess, torch.ones_like(excess)], -1)
    halfway = torch.linalg.solve_triangular(system, sides, upper=False)
    plain, response = torch.linalg.solve_triangular(system.mT, halfway, upper=True).split(1, -1)
    gain = (white_scatter.diagonal(dim1=-2, dim2=-1)[..., None] - 1 + plain).sum(1, True)
    boost = (b * gain / (1 - b * (dims + 2 - response.sum(1, True)))).clamp(-0.3, 0.3)
    step = scatter + (boost - 1) * current + current @ ((plain - boost * response) * current)
    proposal = current + step / (1 - 2 * b)
    failed = torch.linalg.cholesky_ex(proposal - 0.75 * RIDGE * eye).info != 0
    rescaled = _unit_diagonal(_unit_diagonal(scatter) + RIDGE * eye)
    return cholesky(torch.where(failed[:, None, None], rescaled, proposal))


def log_likelihood(lower: Tensor, scores: Scores) -> Tensor:
    """The copula's log-likelihood, (B,) in float64."""
    t, dof, counts = scores
    white = invert_lower(lower).to(t.dtype) @ t
    radius = white.mul_(white).sum(1)
    if dof is None:
        return ((t * t).sum(1) - radius).double().sum(-1) / 2 - counts * half_log_det(lower)
    margins, joint = tables.sum_log1p_squares(t, white).double().sum(-1), radius.log1p_().double().sum(-1)
    constant = student.log_constant(dof, t.shape[1]) - half_log_det(lower)
    return counts * constant + (dof + 1) / 2 * margins - (dof + t.shape[1]) / 2 * joint


def fit_gaussian(sample: Sample) -> Tensor:
    """The maximum-likelihood correlation matrix of a Gaussian copula."""
    scores = sample.scores(None)
    lower = _first_factor(scores.t)
    for _ in range(5):
        lower = _improve(lower, scores)
    return _unit_diagonal(lower @ lower.mT)


Rounds = tuple[tuple[float, int, int], ...]
"""For each round: the spacing of its three points, and the scoring steps at the middle one and at the others."""

_QUICK: Rounds = ((0.13, 2, 2), (0.05, 2, 1), (0.015, 2, 1))
_THOROUGH: Rounds = ((0.05, 8, 6), (0.02, 8, 6), (0.01, 8, 6))


def _climb(sample: Sample, root: Tensor, lower: Tensor | None, rounds: Rounds) -> tuple[Tensor, Tensor, Tensor]:
    """The best 1 / sqrt(nu) and Cholesky factor, and an estimate in nats of what is left to gain.

    The profile likelihood is close to a parabola in 1 / sqrt(nu): each round fits one through three
    points and moves to its top.
    """
    low, high = student.MAX_DOF**-0.5, student.MIN_DOF**-0.5

    def profile(root: Tensor, lower: Tensor | None, steps: int) -> tuple[Tensor, Scores]:
        scores = sample.scores(root**-2)
        if lower is None:
            lower = _improve(_first_factor(scores.t), scores)
        for _ in range(steps):
            lower = _improve(lower, scores)
        return lower, scores

    for spacing, steps, side_steps in rounds:
        before, root = root, root.clamp(low + spacing, high - spacing)
        centre = profile(root, lower, steps)
        lower, middle = centre[0], log_likelihood(*centre)
        left, right = (log_likelihood(*profile(root + side * spacing, lower, side_steps)) for side in (-1, 1))
        bend = (2 * middle - left - right).clamp_min(1e-9)
        root = (root + spacing * ((right - left) / (2 * bend)).clamp(-3, 3)).clamp(low, high)
    lower, scores = profile(root, lower, steps - 1)
    final = _improve(lower, scores)
    change = torch.linalg.solve_triangular(lower, final, upper=False)
    last_step = sample.counts / 4 * (change @ change.mT - _eye(final)).square().sum((1, 2))
    last_move = bend / 2 * ((root - before) / spacing) ** 2
    return root, final, last_step + last_move / 100  # a parabola takes nearly all there is


def unsettled(nats: Tensor) -> Tensor:
    return (nats > 0.02).nonzero()[:, 0]


def fit_student(sample: Sample) -> tuple[Tensor, Tensor]:
    """The maximum-likelihood correlation matrix and degrees of freedom of a t copula."""
    root, lower, nats = _climb(sample, torch.full_like(sample.counts, 0.26), None, _QUICK)
    if len(rows := unsettled(nats)):  # pictures far from the model, such as half-blank ones, converge slowly
        root[rows], lower[rows], _ = _climb(sample.subset(rows), root[rows], lower[rows], _THOROUGH)
    return _unit_diagonal(lower @ lower.mT), root**-2
