"""Algebra on batches of small symmetric matrices (..., p, p), without waiting for the device."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gpuret.kernels import twinned

SOLVER_BATCH = 8192  # matrices in one call of cuSOLVER, whose batched routines can fail on some tens of thousands
_LOADING = threading.Lock()

# The logarithm as a sum of shifted inverses. The shifts are exp(k * SHIFT_SPACING - SHIFT_MARGIN) for k = 0, 1, ...
SHIFT_SPACING, SHIFT_MARGIN = 1.25, 1.5
MIN_TERMS, MAX_TERMS = 5, 40  # the most terms cover eigenvalues up to 7e19 times the ridge


def identity(like: Tensor) -> Tensor:
    """The identity matrix (p, p) for matrices (..., p, p)."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def unit_diagonal(matrix: Tensor) -> Tensor:
    """Covariances (..., p, p) -> correlations."""
    scale = matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    return matrix * scale[..., None] * scale[..., None, :]


@cache
def _load_solvers(device: torch.device) -> None:
    torch.linalg.cholesky_ex(torch.ones((1, 1), dtype=torch.float32, device=device))


def _solved(solver: Callable[..., Sequence[Tensor]], *matrices: Tensor) -> Sequence[Tensor]:
    """The results of one of torch's solvers, for matrices (..., p, any) with the same leading axes."""
    if matrices[0].is_cuda:
        with _LOADING:  # torch loads CUDA's solvers on first use, and fails if two threads get there together
            _load_solvers(matrices[0].device)
    batch = matrices[0].shape[:-2]
    if batch.numel() <= SOLVER_BATCH:
        return solver(*matrices)
    parts = map(solver, *(matrix.flatten(0, -3).split(SOLVER_BATCH) for matrix in matrices))
    return [torch.cat(results).unflatten(0, batch) for results in zip(*parts)]


def cholesky(matrix: Tensor) -> Tensor:
    """The lower Cholesky factors (..., p, p), in float64. It does not check that they exist."""
    return _solved(torch.linalg.cholesky_ex, matrix.double())[0]


def positive_definite(matrix: Tensor) -> Tensor:
    """(..., p, p) -> booleans (...)."""
    return _solved(torch.linalg.cholesky_ex, matrix)[1] == 0


def solve(matrix: Tensor, sides: Tensor) -> Tensor:
    """The solutions x (..., p, k) of matrix x = sides. It does not check that they exist."""
    return _solved(torch.linalg.solve_ex, matrix, sides)[0]


def solve_triangular(triangle: Tensor, sides: Tensor, upper: bool = False) -> Tensor:
    """The same for triangular matrices (..., p, p)."""
    return _solved(lambda a, b: [torch.linalg.solve_triangular(a, b, upper=upper)], triangle, sides)[0]


def invert_lower(lower: Tensor) -> Tensor:
    """The inverses of lower triangular matrices (..., p, p)."""
    return solve_triangular(lower, identity(lower).expand_as(lower))


def half_log_det(lower: Tensor) -> Tensor:
    """Half the log determinants (...) of the matrices whose Cholesky factors are `lower` (..., p, p)."""
    return lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)


@cache
def logarithm_rules() -> tuple[np.ndarray, np.ndarray]:
    """Shifts s (MAX_TERMS,) and weights w (MAX_TERMS + 1, MAX_TERMS + 1), fitted by least squares.

    With T terms, log x = w[T, -1] + sum over k < T of w[T, k] / (x + s[k]), to within 1e-4, for x from 1 up to
    s[T - 1] / exp(SHIFT_MARGIN). Rows below MIN_TERMS are empty.
    """
    shifts = np.exp(np.arange(MAX_TERMS) * SHIFT_SPACING - SHIFT_MARGIN)
    weights = np.zeros((MAX_TERMS + 1, MAX_TERMS + 1))
    for terms in range(MIN_TERMS, MAX_TERMS + 1):
        used = shifts[:terms]
        x = np.geomspace(1, used[-1] / math.exp(SHIFT_MARGIN), 16 * terms)
        basis = np.column_stack([used / (x[:, None] + used), np.ones_like(x)])
        fit = np.linalg.lstsq(basis, np.log(x))[0]
        weights[terms, :terms], weights[terms, -1] = fit[:-1] * used, fit[-1]
    return shifts, weights


def _logarithm_by_eigenvalues(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp_min_(1).log_()[..., None, :]) @ vectors.mT


def _logarithm_by_inverses(matrix: Tensor) -> Tensor:
    shifts, weights = logarithm_rules()
    eye = identity(matrix)
    # Rounding can leave a huge, singular covariance indefinite. A slightly larger diagonal repairs it.
    matrix = torch.where(positive_definite(matrix - eye / 2)[..., None, None], matrix, matrix * (1 + 1e-4 * eye))
    total = (weights[-1, -1] * eye).expand_as(matrix).contiguous()
    for shift, weight in zip(shifts.tolist(), weights[-1].tolist()):
        inverse = invert_lower(cholesky(matrix.add(eye, alpha=shift)))
        total.baddbmm_(inverse.mT, inverse, alpha=weight)
    return total


@twinned
def log_triangle(covariance: Tensor, ridge: float) -> Tensor:
    """The matrix logarithm of covariance + ridge I, as a vector of the same norm: (N, p, p) -> (N, p (p + 1) / 2).

    The vector is the upper triangle, row by row, with the entries off the diagonal multiplied by sqrt(2).
    """
    dims = covariance.shape[-1]
    scaled = covariance.double() / ridge
    scaled.diagonal(dim1=-2, dim2=-1).add_(1)
    # On CUDA, eigh waits for the device, and fails on large batches.
    logarithm = (_logarithm_by_eigenvalues if scaled.is_cpu else _logarithm_by_inverses)(scaled)
    logarithm.diagonal(dim1=-2, dim2=-1).add_(math.log(ridge)).div_(math.sqrt(2))
    i, j = torch.triu_indices(dims, dims, device=scaled.device)
    return logarithm[:, i, j].mul_(math.sqrt(2)).to(covariance.dtype)
