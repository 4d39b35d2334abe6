"""A running best for every row, kept while blocks of distances go by.

A neighbour is one int64: the distance's bits, which order like the non-negative float, above the
column. Sorting these sorts by distance, with ties to the lower column.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.runtime.device import Resources, free_memory
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import size_text
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.scoring import Scorer

EMPTY = 0x7F800000 << 32 | 0xFFFFFFFF  # an infinite distance
_GROUP = 32


class Found(NamedTuple):
    """Neighbours in any order."""

    rows: Tensor
    codes: Tensor


def encode(distances: Tensor, columns: Tensor) -> Tensor:
    return (distances.clamp_min(0) + 0.0).view(torch.int32).long() << 32 | columns


def distances_of(codes: Tensor) -> Tensor:
    return (codes >> 32).int().view(torch.float32)


def columns_of(codes: Tensor) -> Tensor:
    return codes & 0xFFFFFFFF


def in_order(found: Found) -> Found:
    codes, order = found.codes.sort()
    rows, order = found.rows[order].sort(stable=True)
    return Found(rows, codes[order])


def concatenate(parts: list[Found]) -> Found:
    return Found(*map(torch.cat, zip(*parts)))


def _at_most(values: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Where values[i, j] <= limits[i]. One fast pass of group minima rules most entries out."""
    count, width = values.shape
    if width % _GROUP or width < 8 * _GROUP:
        return (values <= limits[:, None]).nonzero(as_tuple=True)  # type: ignore[return-value]
    groups = width // _GROUP
    # Reduce over a strided axis, so that the pass is vectorised along the contiguous one.
    if values.is_contiguous():
        grouped = values.view(count, _GROUP, groups)
        i, group = (grouped.amin(1) <= limits[:, None]).nonzero(as_tuple=True)
        hit, member = (grouped[i, :, group] <= limits[i, None]).nonzero(as_tuple=True)
        return i[hit], member * groups + group[hit]
    grouped = values.T.unflatten(0, (groups, _GROUP))
    group, i = (grouped.amin(1) <= limits).nonzero(as_tuple=True)
    hit, member = (grouped[group, :, i] <= limits[i, None]).nonzero(as_tuple=True)
    return i[hit], group[hit] * _GROUP + member


class Neighbours:
    """The k nearest columns of each row, or with `k` None all within `radius`."""

    def __init__(self, count: int, k: int | None, radius: float | None, resources: Resources) -> None:
        self.count, self.k, self.device = count, k, resources.device
        if (size := 20 * count * (k or 0)) > free_memory(self.device):
            raise GpuretError(f"{k} neighbours of {count:,} images take {size_text(size)}; lower k, or use pairwise")
        self.limits = torch.full((count,), math.inf if radius is None else radius, dtype=torch.float32).to(self.device)
        self.best = torch.full((count, k or 0), EMPTY, dtype=torch.int64, device=self.device)
        nothing = self.best.new_empty(0)
        self._waiting, self._waiting_size = [Found(nothing, nothing)], 0
        self._most_waiting = max(1 << 10, min(resources.memory >> 10, max(1 << 16, count * (k or 0) // 2)))

    def add(self, *found: Found) -> None:
        """Take in candidates: all of them or, if memory runs out, none."""
        if self._waiting_size > self._most_waiting:
            self._absorb()
        self._waiting += found
        self._waiting_size += sum(len(part.rows) for part in found)

    def _absorb(self) -> None:
        if self.k is None:
            if (size := 64 * self._waiting_size) > free_memory(self.device):
                raise GpuretError(f"the radius matches too many pairs, over {size_text(size)}; lower it, or use k")
            self._most_waiting = 2 * self._waiting_size
            return
        rows, codes = in_order(concatenate(self._waiting))
        touched, which, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        rank = torch.arange(len(rows), device=self.device) - (counts.cumsum(0) - counts)[which]
        fresh = self.best.new_full((len(touched), self.k + 1), EMPTY)
        fresh[which, rank.clamp_max_(self.k)] = codes  # the last column swallows the surplus
        for span in map(as_slice, spans(len(touched), self._most_waiting // max(1, self.k))):
            both = torch.cat([self.best[touched[span]], fresh[span, : self.k]], 1)
            fresh[span, : self.k] = both.sort(1).values[:, : self.k]
        limits = torch.minimum(self.limits[touched], distances_of(fresh[:, self.k - 1]))
        self.best[touched], self.limits[touched] = fresh[:, : self.k], limits
        self._waiting, self._waiting_size = [Found(rows[:0], codes[:0])], 0

    def nearest(self) -> Tensor:
        """Sorted codes, (count, k)."""
        if self.k and self._waiting_size:
            self._absorb()
        return self.best

    def found(self) -> Found:
        if self.k is None:
            return concatenate(self._waiting)
        rows, ranks = (self.nearest() != EMPTY).nonzero(as_tuple=True)
        return Found(rows, self.best[rows, ranks])

    def offer(self, scorer: Scorer, rows: range, columns: range, own: int | None) -> None:
        """Score a block and keep its winners, for its mirror image too. Row i is column i + `own`, and left out."""
        bounds = scorer.distance.screen(*(prepared := scorer.prepared(rows, columns)))
        values = scorer.block(rows, columns, prepared) if bounds is None else bounds

        def winners(mirrored: bool) -> Found:
            view, mine, theirs = (values.T, columns, rows) if mirrored else (values, rows, columns)

            def exact(i: Tensor, j: Tensor) -> Tensor:
                if bounds is None:
                    return view[i, j]
                return scorer.distance.score_pairs(*(prepared[::-1] if mirrored else prepared), i, j)

            limits = self.limits[as_slice(mine)]
            enough = (self.k or 0) + (own is not None)
            if self.k and enough < len(theirs) and limits.isinf().any():
                j = view.topk(enough, 1, largest=False, sorted=False).indices
                i = torch.arange(len(mine), device=self.device)[:, None].expand_as(j)
                limits.clamp_max_(exact(i.flatten(), j.flatten()).view_as(j).amax(1).clamp_min_(0))
            i, j = _at_most(view, limits if bounds is None else limits * limits)
            distances = exact(i, j)
            keep = distances <= limits[i]
            i, j = i + mine.start, j + theirs.start
            if own is not None:
                keep &= i + own != j
            return Found(i[keep], encode(distances[keep], j[keep]))

        self.add(*map(winners, (False, True) if scorer.symmetric and rows != columns else (False,)))
