"""The exact Euclidean search of many columns on a CPU, which never holds more than a cache's worth of products."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event

import torch

from gpuret.kernels.cpu_bounds import Groups
from gpuret.kernels.products import has_quick_bfloat16
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.codes import Found, columns_of, distances_of, encode, smallest
from gpuret.search.exact import WIDEST_BLOCK, EuclideanPlan, block_vectors
from gpuret.search.grid import Block, Grid
from gpuret.search.neighbours import Neighbours, at_most
from gpuret.search.plan import Plan
from gpuret.search.scoring import PAIR_BYTES

LEAST_COLUMNS = 400  # for each neighbour; with fewer, opening the groups costs more than it saves
_MOST_SYMMETRIC_DIMS = 128
_OPENING_COST = 60  # scoring a member again takes about as long as this many float32 products
_COPIED_BYTES = 30 << 20  # of columns that must be copied to make a block; the allocator reuses so much
_COPIED_A_ROW = 256  # a few rows are not worth copying many columns for
_GROUP_BYTES = 48  # its minimum, and the temporaries if it passes
_MEMBER_BYTES = 32


@dataclass(frozen=True)
class SmallGroupPlan(EuclideanPlan):
    """A first attempt in very wide blocks, of which only the minima of small groups of columns are kept.

    A row opens its best groups, which gives it a limit, and then every other group that could beat that limit.
    """

    name = "bounds by small groups"

    _too_near: Event = field(default_factory=Event, init=False, repr=False)
    """Set once a block has shown that the neighbours are too near each other for coarse bounds."""

    @cached_property
    def _dims(self) -> int:
        return block_vectors(self.scorer, (range(1), range(1)))[1].shape[1]

    @property
    def size(self) -> int:
        """The columns in a group. Larger groups leave fewer minima to look through, but take longer to open."""
        columns = len(self.scorer.b)
        return 16 if columns > 600 * self._dims else 8 if columns > 100 * self._dims else 4

    def pays(self) -> bool:
        """Whether this is quicker than `EuclideanPlan`, which scores each pair of a symmetric job only once."""
        if not self.kept or not len(self.scorer.a) or len(self.scorer.b) < LEAST_COLUMNS * self.kept:
            return False
        if self.scorer.symmetric and not (self._dims <= _MOST_SYMMETRIC_DIMS and has_quick_bfloat16()):
            return False
        return self.grid().width >= min(len(self.scorer.b), 4 * LEAST_COLUMNS * self.kept)

    def grid(self) -> Grid:
        rows, columns, resources = len(self.scorer.a), self.scorer.b, self.scorer.resources
        most = min(
            self.scorer.grid().height, resources.count("block", 2 * _MEMBER_BYTES * self.size * (self.kept or 1))
        )
        height = -(-rows // -(-rows // most))  # the same for all blocks
        width = min(len(columns), WIDEST_BLOCK, resources.count("block", _GROUP_BYTES * height // self.size))
        if (table := columns.table()) is None or not table.is_contiguous:
            copied = min(_COPIED_BYTES, resources.share("block rows") // 2) // columns.row_bytes
            width = min(width, copied, _COPIED_A_ROW * height)
        return Grid(rows, len(columns), height, max(1, width), False)

    def stricter(self) -> Plan:
        return EuclideanPlan(self.scorer, self.k, self.radius, self.own, self.attempt + 1)

    def offer(self, into: Neighbours, block: Block) -> None:
        (x, y), (rows, columns) = block_vectors(self.scorer, block), block
        coarse = not self._too_near.is_set()
        groups, opened = Groups.of(x, y, self.size, coarse), torch.empty((len(x), 0), dtype=torch.int64)
        if into.limits(rows).max() == math.inf:
            opened = groups.best(self.kept or 0)
            members, bounds = groups.members(torch.arange(len(x)), opened)
            best = smallest(bounds, self.kept or 0, stable=False)
            into.merge(rows, encode(distances_of(best), members.gather(1, columns_of(best)) + columns.start))
        limits = into.limits(rows).clone()
        i, group = at_most(groups.without(opened), groups.on_scale(limits))
        if coarse and len(i) * _OPENING_COST * self.size > len(x) * len(y):
            self._too_near.set()
            groups = Groups.of(x, y, self.size, coarse=False)
            i, group = at_most(groups.without(opened), groups.on_scale(limits))
        for span in map(as_slice, spans(len(i), self.scorer.resources.count("block", PAIR_BYTES * self.size))):
            members, bounds = groups.members(i[span], group[span, None])
            slot, member = at_most(bounds, limits[i[span]])
            codes = encode(bounds[slot, member], members[slot, member] + columns.start)
            into.add(Found(i[span][slot] + rows.start, codes))
