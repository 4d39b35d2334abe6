"""Weighted absolute differences of vectors: L1, or the relative distance d1.

sum_j w_j |a_j - b_j|        or        sum_j w_j |a_j - b_j| / (1 + a_j + b_j)
"""

import torch
from torch import Tensor

from gpuret.kernels import use_fused
from gpuret.tensors import cut, spans, working_elements


def terms(a: Tensor, b: Tensor, relative: bool) -> Tensor:
    """The unweighted terms, broadcasting a against b."""
    difference = (a - b).abs_()
    return difference.div_((a + 0.5) + (b + 0.5)) if relative else difference


def absolute_distances(a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Tensor:
    """(N, D) against (M, D) -> (N, M)."""
    if use_fused(a):
        from gpuret.kernels.fused import absolute

        return absolute.absolute_distances(a, b, weights, relative)
    out = a.new_empty((len(a), len(b)))
    pairs = working_elements(a.device) // len(weights)
    width = max(pairs // 32, pairs // max(1, len(a)))
    for columns in map(cut, spans(len(b), width)):
        for rows in map(cut, spans(len(a), pairs // len(b[columns]))):
            out[rows, columns] = torch.matmul(terms(a[rows, None], b[columns], relative), weights)
    return out
