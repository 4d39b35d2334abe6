"""The Triton kernel of `kernels.matrices.log_triangle`: a sum of shifted inverses, one warp for each matrix.

A matrix takes only as many terms as its trace asks for, since the trace bounds its largest eigenvalue.
"""

import math
from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from gpuret.kernels import matrices
from gpuret.kernels.fused import warp_matrix
from gpuret.kernels.fused.launch import any_size, on

SHIFT_SPACING = tl.constexpr(matrices.SHIFT_SPACING)
SHIFT_MARGIN = tl.constexpr(matrices.SHIFT_MARGIN)
MIN_TERMS = tl.constexpr(matrices.MIN_TERMS)
MAX_TERMS = tl.constexpr(matrices.MAX_TERMS)
SQRT_2 = tl.constexpr(math.sqrt(2))
RESOLUTION = tl.constexpr(5e-7)  # a smaller share of a diagonal entry is lost in float32's rounding


@any_size("covariances")
def logarithm_kernel(
    covariances: tl.tensor, shifts: tl.tensor, weights: tl.tensor, out: tl.tensor, ridge: tl.float32, P: tl.constexpr
) -> None:
    """covariances (N, P, P) -> out (N, P (P + 1) / 2). Shifts and weights are those of `logarithm_rules`."""
    number, j = tl.program_id(0).to(tl.int64), warp_matrix.lanes()
    covariance = warp_matrix.load(covariances + number * (P * P), P)
    variances = warp_matrix.diagonal(covariance, P)
    log_range = tl.log(tl.maximum(tl.sum(variances) / ridge + 1, 1.0))
    terms = ((log_range + 2 * SHIFT_MARGIN) / SHIFT_SPACING + 2).to(tl.int32)
    terms = tl.minimum(tl.maximum(terms, MIN_TERMS), MAX_TERMS)
    weights += terms * (MAX_TERMS + 1)

    constant = tl.load(weights + MAX_TERMS) + tl.log(ridge)
    total = warp_matrix.from_diagonal(tl.zeros((32,), tl.float32) + constant, P)
    for term in range(terms):
        added = tl.maximum(ridge * (1 + tl.load(shifts + term)), variances * RESOLUTION)
        inverse = warp_matrix.invert(warp_matrix.add_diagonal(covariance, added, P), added, P)
        total = warp_matrix.add_scaled(total, ridge * tl.load(weights + term), inverse, P)

    out += number * (P * (P + 1) // 2)
    for i in tl.static_range(P):
        row_start = i * P - i * (i + 1) // 2
        tl.store(out + row_start + j, tl.where(j == i, total[i], total[i] * SQRT_2), mask=(j >= i) & (j < P))


@cache
def _rules(device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.tensor(values, dtype=torch.float32, device=device) for values in matrices.logarithm_rules())


def log_triangle(covariance: Tensor, ridge: float) -> Tensor:
    """(N, p, p) -> (N, p (p + 1) / 2), for p up to 32."""
    count, dims = covariance.shape[:2]
    out = covariance.new_empty((count, dims * (dims + 1) // 2))
    with on(out):
        logarithm_kernel[(count,)](covariance.contiguous(), *_rules(out.device), out, ridge, dims, num_warps=1)
    return out
