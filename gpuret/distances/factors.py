"""Triangular factors of many small matrices, in batches that a GPU's solvers are known to take."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuret.stats import copula

LARGEST_BATCH = 8192  # cuSOLVER's batched routines can fail on some tens of thousands of matrices


def _in_batches(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    if matrices.shape[:-2].numel() <= LARGEST_BATCH:
        return function(matrices)
    batches = matrices.flatten(0, -3).split(LARGEST_BATCH)
    return torch.cat([function(batch) for batch in batches]).view(matrices.shape)


def cholesky(matrices: Tensor) -> Tensor:
    """The lower Cholesky factors of (..., p, p), in float64."""
    return _in_batches(copula.cholesky, matrices)


def invert_lower(lower: Tensor) -> Tensor:
    """The inverses of lower triangular matrices (..., p, p)."""
    return _in_batches(copula.invert_lower, lower)
