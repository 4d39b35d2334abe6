"""What a search finds: for each of Q queries some columns and their float32 distances, nearest first."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.search.codes import Found, columns_of, distances_of, encode, in_order


class Nearest(NamedTuple):
    """The k nearest columns. Both tensors are (Q, k)."""

    distances: Tensor
    columns: Tensor

    @classmethod
    def of(cls, codes: Tensor) -> "Nearest":
        """From sorted codes (Q, k)."""
        return cls(distances_of(codes), columns_of(codes))


class WithinRadius(NamedTuple):
    """All columns within a radius, laid end to end. Query i has those from `offsets[i]` to `offsets[i + 1]`."""

    distances: Tensor
    columns: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, found: Found, count: int) -> "WithinRadius":
        """From the neighbours of `count` queries, as `in_order` gives them."""
        return cls(*Nearest.of(found.codes), _offsets(found, count))


Result = Nearest | WithinRadius


def joined(result: Result, starts: np.ndarray) -> Result:
    """Join the rows from `starts[i]` to `starts[i + 1]` into query i, with each column at its least distance."""
    count, device = len(starts) - 1, result.columns.device
    lengths = result.columns.shape[1] if isinstance(result, Nearest) else result.offsets.diff()
    queries = torch.from_numpy(np.repeat(np.arange(count), np.diff(starts))).to(device).repeat_interleave(lengths)
    pairs, which = (queries << 32 | result.columns.flatten()).unique(return_inverse=True)
    least = result.distances.new_zeros(len(pairs))
    least.scatter_reduce_(0, which, result.distances.flatten(), "amin", include_self=False)
    found = in_order(Found(pairs >> 32, encode(least, columns_of(pairs))))
    if isinstance(result, WithinRadius):
        return WithinRadius.of(found, count)
    ranks = torch.arange(result.columns.shape[1], device=device)
    return Nearest.of(found.codes[_offsets(found, count)[:-1, None] + ranks])


def _offsets(found: Found, count: int) -> Tensor:
    return torch.searchsorted(found.rows, torch.arange(count + 1, device=found.rows.device))
