"""How far a fitted t copula is from the likelihood's maximum, by SciPy's optimisers and SciPy's densities."""

from dataclasses import replace

import numpy as np
import torch
from scipy import optimize, stats

from bench.reference import CLAMP, Model


def _best_correlation(x: np.ndarray, start: Model, dof: float) -> np.ndarray:
    """L-BFGS over the Cholesky factor, in the start's whitened axes. Torch only supplies the gradient."""
    uniform = np.clip(stats.weibull_min.cdf(x, start.shape, scale=start.scale), CLAMP, 1 - CLAMP)
    scores, base = (torch.tensor(stats.t.ppf(uniform, dof).T), torch.tensor(np.linalg.cholesky(start.correlation)))
    dims, count = scores.shape

    def factor(free: torch.Tensor) -> torch.Tensor:
        lower = base @ free.view(dims, dims).tril()
        return lower / lower.norm(dim=1, keepdim=True)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        free = torch.tensor(point, requires_grad=True)
        lower = factor(free)
        radius = torch.linalg.solve_triangular(lower, scores, upper=False).square().sum(0)
        value = count * lower.diagonal().abs().log().sum() + (dof + dims) / 2 * (radius / dof).log1p().sum()
        return value.item(), torch.autograd.grad(value, free)[0].numpy()

    best = optimize.minimize(loss, np.eye(dims).ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-12})
    lower = factor(torch.tensor(best.x)).numpy()
    return lower @ lower.T


def likelihood_gap(x: np.ndarray, fitted: Model) -> float:
    """Nats by which the optimum beats `fitted`, for magnitudes (n, p) and the same margins."""

    def loss(inv_sqrt_dof: float) -> float:
        dof = inv_sqrt_dof**-2
        model = replace(fitted, dof=dof, correlation=_best_correlation(x, fitted, dof))
        return -float(model.copula_log_density(x).sum())

    best = optimize.minimize_scalar(loss, bounds=(200**-0.5, 2**-0.5), options={"xatol": 2e-4})
    return float(-best.fun - fitted.copula_log_density(x).sum())
