"""Neighbours as codes: one int64 with the distance in its upper half and the column in its lower half.

Sorting codes sorts by distance, negative ones included, with ties to the lower column.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EMPTY = 0x7F800000 << 32 | 0xFFFFFFFF
"""No neighbour. It sorts behind every column at an infinite distance."""

UNSEEN = 0xFFFFFFFE
"""The column of a code that stands for all columns that were passed over. None is nearer than its distance."""

_LARGEST_GROUP = 32


class Found(NamedTuple):
    """Neighbours in any order: row `rows[i]` has the neighbour `codes[i]`. Both are (P,) int64."""

    rows: Tensor
    codes: Tensor


def _ordered_bits(bits: Tensor) -> Tensor:
    """A negative float's bits run backwards as an integer. This turns them round, and is its own inverse."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def encode(distances: Tensor, columns: Tensor | int) -> Tensor:
    """Codes shaped like the float32 `distances`, for columns that broadcast to them."""
    bits = (distances.float() + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    return _ordered_bits(bits).long().bitwise_left_shift_(32).bitwise_or_(columns)


def distances_of(codes: Tensor) -> Tensor:
    """The float32 distances in codes of any shape."""
    return _ordered_bits((codes >> 32).int()).view(torch.float32)


def columns_of(codes: Tensor) -> Tensor:
    """The int64 columns in codes of any shape."""
    return codes & 0xFFFFFFFF


def in_order(found: Found) -> Found:
    """The same neighbours by row, and within a row nearest first."""
    codes, order = found.codes.sort()
    rows, order = found.rows[order].sort(stable=True)
    return Found(rows, codes[order])


def concatenate(parts: list[Found]) -> Found:
    """The neighbours of all parts, of which there is at least one."""
    return Found(*map(torch.cat, zip(*parts)))


def without(codes: Tensor, own: Tensor) -> Tensor:
    """Sorted lists (N, L) -> (N, L - 1): row i loses column `own[i]` or, if that is not there, its last."""
    from_own_on = (columns_of(codes[:, :-1]) == own[:, None]).cumsum(1) > 0
    return torch.where(from_own_on, codes[:, 1:], codes[:, :-1])


def smallest(values: Tensor, count: int, stable: bool = True) -> Tensor:
    """The sorted codes of each row's smallest values: (N, M) -> (N, min(count, M)). It never waits for the device.

    Ties go to the lower column if `stable`, and else either way, which is quicker.
    """
    height, width = values.shape
    columns = torch.arange(width, device=values.device)
    if width >= 64 * count:
        # The smallest values lie in the groups with the smallest minima, so one cheap pass rules out most.
        size = min(_LARGEST_GROUP, 1 << int(math.log2(width / count) / 2))
        whole = width - width % size
        if values.stride(1) == 1:
            minima = values[:, :whole].unflatten(1, (-1, size)).amin(2)
        else:  # a reduction runs through memory in the order of its output, so a transpose is reduced as it lies
            minima = values.T[:whole].unflatten(0, (-1, size)).amin(1).T
        groups = columns_of(smallest(minima, count, stable))
        members = (groups[..., None] * size + columns[:size]).flatten(1)
        columns = torch.cat([members, columns[whole:].expand(height, -1)], 1) if whole < width else members
        values = values.gather(1, columns)
    if stable:
        return encode(values, columns).topk(min(count, width), largest=False).values
    least, chosen = values.topk(min(count, width), largest=False)
    return encode(least, columns.expand_as(values).gather(1, chosen))
