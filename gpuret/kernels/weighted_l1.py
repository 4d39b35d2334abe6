"""Weighted absolute differences of vectors: L1, or the relative distance d1.

sum_j w_j |a_j - b_j|        or        sum_j w_j |a_j - b_j| / (1 + a_j + b_j)
"""

import torch
from torch import Tensor

from gpuret.kernels import twinned
from gpuret.runtime.memory import Workspace, cache_blocks


@twinned
def weighted_l1(a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Tensor:
    """(N, D) against (M, D) -> (N, M)."""
    weighted_a, weighted_b = a * weights, b * weights
    if not relative:
        return torch.cdist(weighted_a, weighted_b, 1)
    out, work, a, b = a.new_empty((len(a), len(b))), Workspace(), a + 0.5, b + 0.5
    for rows, columns in cache_blocks(out, len(weights)):
        shape = (*out[rows, columns].shape, len(weights))
        terms = torch.sub(weighted_a[rows, None], weighted_b[columns], out=work.get("terms", shape, a)).abs_()
        out[rows, columns] = terms.div_(torch.add(a[rows, None], b[columns], out=work.get("sums", shape, a))).sum(2)
    return out
