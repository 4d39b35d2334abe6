"""Quick lower bounds on squared distances for a CPU, and their minima over small groups of columns.

They are looser than those of `kernels.vectors`, so whatever they let through must be scored again.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels.products import has_quick_bfloat16, positive_product, product
from gpuret.kernels.vectors import (
    LARGEST_SQUARE,
    UNDERFLOW,
    bounds_from,
    centre_of,
    extended,
    float32_slack,
    squared_distances,
)
from gpuret.runtime.memory import working_bytes
from gpuret.runtime.tensors import as_slice, spans

_RUN = 16  # groups that are first compared as one
_TILE_BYTES = 8 << 20  # of products, or of columns: so much stays in the cache until it has been reduced
_NEAR_ORIGIN = 4  # vectors that are at most this many times as long as their spread
_SAMPLE = 16
_LEAST_ROWS_TO_ROUND = 128  # with fewer, rounding the columns to bfloat16 costs more than it saves
# Rounding moves each side by 2^-8 of its length, and so 2 x.y by 2^-7 (|x|^2 + |y|^2) and a little.
# The squared lengths travel as two numbers each, which hold them to 2^-16.
_BFLOAT16_SLACK = 2.0**-7 + 2.0**-14


def quick_bounds(x: Tensor, y: Tensor) -> Tensor:
    """Strict lower bounds on the squared distances of (N, D) against (M, D), (N, M)."""
    return _uncentred_bounds(x, y) if _needs_no_centre(x, y) else squared_distances(x, y, lower_bounds=True)


def _needs_no_centre(x: Tensor, y: Tensor) -> bool:
    """For few rows, centring the columns costs more than multiplying them. It gains little near the origin."""
    if not (0 < len(x) <= 2 * x.shape[1] and len(y) and x.dtype == y.dtype == torch.float32):
        return False
    sample = y[:: max(1, len(y) // _SAMPLE)]
    return bool(torch.linalg.vector_norm(sample) <= _NEAR_ORIGIN * torch.dist(sample, sample.mean(0)))


def _uncentred_bounds(x: Tensor, y: Tensor) -> Tensor:
    row_squares, column_squares = (torch.linalg.vector_norm(side, dim=1).square_() for side in (x, y))
    if not row_squares.max().item() + column_squares.max().item() < LARGEST_SQUARE:
        return squared_distances(x, y, lower_bounds=True)
    kept = 1 - float32_slack(x.shape[1])
    return product(-2 * x, y, column_squares.mul_(kept)).add_(row_squares.mul_(kept).sub_(UNDERFLOW)[:, None])


def _packed(x: Tensor, centre: Tensor, is_left: bool, rounded: bool) -> Tensor:
    """One side of the product that gives the bounds: (N, D + 2) in float32, or if `rounded` (N, D + 4) in bfloat16."""
    wide = extended(x, centre, float32_slack(x.shape[1] + 2) + rounded * _BFLOAT16_SLACK, is_left)
    if not rounded:
        return wide
    out = wide.new_empty((len(x), wide.shape[1] + 2), dtype=torch.bfloat16)
    out[:, :-2], out[:, -2:] = wide, 1
    length_at = -1 if is_left else -2
    out[:, length_at] = wide[:, length_at] - out[:, length_at - 2]  # what rounding took from the squared length
    return out


@dataclass(frozen=True)
class Groups:
    """For N rows, the least bound in each of G groups of M columns.

    The columns are cut into tiles of `size` * `stride`, and a group has every `stride`th column of one tile.
    """

    x: Tensor
    y: Tensor
    size: int
    stride: int
    minima: Tensor
    """(N, G) in float32, or as the int16 bits of bfloat16 values that are not negative. Both sort as the bounds do."""

    @classmethod
    def of(cls, x: Tensor, y: Tensor, size: int, coarse: bool) -> "Groups":
        """For x (N, D) against y (M, D). If `coarse`, the bounds are the quickest that this CPU can make.

        The groups are the same either way.
        """
        can_round = len(x) >= _LEAST_ROWS_TO_ROUND and has_quick_bfloat16()
        longest = min(_TILE_BYTES, working_bytes() // 4) // (4 * size * max(len(x) // (1 + can_round), x.shape[1]))
        tiles = -(-len(y) // (size * max(1, longest)))
        stride, rounded = -(-len(y) // (size * tiles)), coarse and can_round
        if coarse and not rounded and _needs_no_centre(x, y):
            bounds = partial(_uncentred_bounds, x)
        else:
            centre = centre_of(x)
            bounds = partial(_centred_bounds, _packed(x, centre, True, rounded), centre)
        parts = y.split(size * stride)
        minima = x.new_empty((len(x), len(parts), stride), dtype=torch.int16 if rounded else torch.float32)
        for number, part in enumerate(parts):
            values = bounds(part)
            if missing := size * stride - len(part):
                values = pad(values, (0, missing), value=torch.inf)
            torch.amin(values.view(minima.dtype).view(len(x), size, stride), 1, out=minima[:, number])
            del values  # so that the next tile gets the same memory, which is in the cache
        return cls(x, y, size, stride, minima.flatten(1))

    def best(self, count: int) -> Tensor:
        """For each row, different groups that are about its best, (N, min(count, G))."""
        whole = self.minima.shape[1] // _RUN
        if whole < 3 * count:
            return _roughly_least(self.minima, count)
        runs = _roughly_least(self.minima[:, : whole * _RUN].unflatten(1, (_RUN, whole)).amin(1), count)
        groups = (runs[..., None] + torch.arange(_RUN) * whole).flatten(1)
        return groups.gather(1, _roughly_least(self.minima.gather(1, groups), count))

    def on_scale(self, limits: Tensor) -> Tensor:
        """Float32 limits (N,) -> the limits on `minima` that let through every group with a bound within them."""
        limits = limits.clamp_max(LARGEST_SQUARE)  # no tight bound is larger
        if self.minima.dtype == torch.float32:
            return limits
        return (limits.clamp_min_(0).abs_().view(torch.int32) >> 16).add_(1).short()  # rounded up to bfloat16

    def without(self, groups: Tensor) -> Tensor:
        """`minima`, once each row's `groups` (N, P) have been put beyond all limits for good."""
        return self.minima.scatter_(1, groups, torch.inf if self.minima.is_floating_point() else 0x7FFF)

    def members(self, rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The columns of `groups` (P, g) and their tight bounds from the `rows` (P,), each (P, g * size).

        Columns past the last have infinite bounds.
        """
        firsts = groups // self.stride * (self.stride * (self.size - 1)) + groups
        columns = (firsts[..., None] + torch.arange(self.size) * self.stride).flatten(1)
        inside, out = columns.clamp_max(len(self.y) - 1), torch.empty(columns.shape, dtype=torch.float32)
        row_bytes = columns.shape[1] * self.y[0].nbytes
        for span in map(as_slice, spans(len(rows), min(_TILE_BYTES // 2, working_bytes()) // row_bytes)):
            members = self.y.index_select(0, inside[span].flatten()).unflatten(0, (-1, columns.shape[1]))
            out[span] = bounds_from(members.sub_(self.x.index_select(0, rows[span])[:, None]))
        return columns, out.masked_fill_(columns >= len(self.y), torch.inf)


def _centred_bounds(left: Tensor, centre: Tensor, y: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return product(left, _packed(y, centre, False, False))
    return positive_product(left, _packed(y, centre, False, True))


def _roughly_least(values: Tensor, count: int) -> Tensor:
    """The columns (N, count) of the least of (N, M), judged by their leading bits. This is far quicker than topk."""
    width = values.shape[1]
    mask = (1 << width.bit_length()) - 1  # the low bits of each key, which make room for its column
    bits = values.view(torch.int32) if values.is_floating_point() else values.int().bitwise_left_shift_(16)
    keys = bits & ~mask
    keys.bitwise_or_(torch.arange(width, dtype=torch.int32)).numpy().partition(min(count, width) - 1)
    return keys[:, :count].bitwise_and(mask).long()
