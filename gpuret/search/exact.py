"""Searches that consider every column: by blocks of scores, or for vectors by bounds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuret.distances.base import VectorDistance
from gpuret.distances.euclidean import Euclidean
from gpuret.kernels.cpu_bounds import quick_bounds
from gpuret.kernels.vectors import GROUP, exact_distances, group_members, group_minima, squared_distances
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.codes import UNSEEN, Found, columns_of, distances_of, encode, smallest
from gpuret.search.grid import Block, Grid
from gpuret.search.neighbours import Neighbours, at_most, check_radius_result
from gpuret.search.plan import Plan
from gpuret.search.scoring import LARGEST_SIDE, PAIR_BYTES, Scorer

WIDEST_BLOCK = 1 << 20  # columns whose groups compete with each other
_MEMBER_BYTES = 16  # a chosen group's member, with the temporaries of choosing among them
_LAST_ATTEMPT = 2


def _has_mirror(scorer: Scorer, block: Block) -> bool:
    return scorer.symmetric and block[0] != block[1]


def block_vectors(scorer: Scorer, block: Block) -> tuple[Tensor, Tensor]:
    """The two sides of a block as the matrices to compare."""
    assert isinstance(scorer.distance, VectorDistance)
    return scorer.distance.vectors(*scorer.prepared(*block))


@dataclass(frozen=True)
class BlockPlan(Plan):
    """Any distance: every pair is scored, and in a symmetric job each unordered pair once."""

    name = "all pairs"

    def offer(self, into: Neighbours, block: Block) -> None:
        scores = self.block_scorer.block(*block)
        if not self.scorer.distance.non_negative:  # a pair that a user's distance cannot score comes last
            scores.nan_to_num_(math.inf, math.inf, -math.inf)
        into.offer(scores, block, _has_mirror(self.scorer, block))

    @property
    def advice(self) -> str:
        return "; --shortlist 128 finds nearly the same neighbours far sooner" if self.scorer.distance.proxy() else ""


@dataclass(frozen=True)
class GroupPlan(Plan):
    """A matrix product on a GPU, with no block of scores: only each group of columns' least value is formed.

    A row's k least values lie in the k groups with the least minima, so only those groups are opened.
    """

    name = "products by groups"

    @property
    def picks(self) -> int:
        """The groups of a block that each row opens."""
        return self.kept or 0

    def grid(self) -> Grid:
        rows, columns, resources = len(self.scorer.a), len(self.scorer.b), self.scorer.resources
        row_bytes = self.scorer.b.row_bytes
        longest = resources.count("block rows", 3 * row_bytes)  # the columns, their packed copy, and the rows
        width = max(1, min(columns, WIDEST_BLOCK, longest))
        bytes_a_row = 8 * width // GROUP + _MEMBER_BYTES * min(width, GROUP * self.picks) + 4 * row_bytes
        return Grid(rows, columns, min(LARGEST_SIDE, longest, resources.count("block", bytes_a_row)), width, False)

    def offer(self, into: Neighbours, block: Block) -> None:
        into.merge(block[0], self._best_in(block, squares=False))

    def _best_in(self, block: Block, squares: bool) -> Tensor:
        """The codes of each row's best columns. With `squares`, one more code bounds the groups left closed."""
        (x, y), count = block_vectors(self.scorer, block), -(-len(block[1]) // GROUP)
        stable, closed = not squares, []  # a tie among bounds is settled by the proof
        if self.picks < count:
            best_groups = smallest(group_minima(x, y, squares, not self.attempt), self.picks + 1, stable)
            groups = columns_of(best_groups[:, :-1]).sort(1).values
            if squares:
                closed = [encode(distances_of(best_groups[:, -1:]), UNSEEN)]
        else:
            groups = torch.arange(count, device=x.device).expand(len(x), -1)
        rows = torch.arange(len(x), device=x.device)[:, None].expand_as(groups)
        members = group_members(x, y, rows.flatten(), groups.flatten(), squares).view(len(x), -1)
        best = smallest(members, min(self.kept or 0, len(y)), stable)
        slots = columns_of(best)
        columns = groups.gather(1, slots // GROUP) * GROUP + slots % GROUP + block[1].start
        return torch.cat([best - slots + columns, *closed], 1)


@dataclass(frozen=True)
class EuclideanPlan(Plan):
    """Euclidean neighbours, exact by proof.

    The running best holds lower bounds on squared distances, from a matrix product. No column outside a row's
    list is nearer than the list's last bound, so the row is proven if its k-th distance in float64 is below that.
    An unproven row gets a longer list, and after that every distance from its differences.
    """

    name = "bounds"

    @property
    def distance(self) -> Euclidean:
        """What compares the rows."""
        assert isinstance(self.scorer.distance, Euclidean)
        return self.scorer.distance

    @property
    def spare(self) -> int:
        return (128 if self.attempt == 1 else 3) + (self.k or 0) // 16

    def offer(self, into: Neighbours, block: Block) -> None:
        x, y = block_vectors(self.scorer, block)
        mirror = _has_mirror(self.scorer, block)
        if self.radius is not None:
            i, j = at_most(squared_distances(x, y, lower_bounds=True), self._squared_radius(x))
            found = self._within_radius(block, i, j)
            mirrored = Found(columns_of(found.codes), encode(distances_of(found.codes), found.rows))
            into.add(*([found, mirrored] if mirror else [found]))
        elif not self.attempt:
            into.offer(quick_bounds(x, y), block, mirror, stable=False)
        elif self.attempt < _LAST_ATTEMPT:
            into.offer(squared_distances(x, y, lower_bounds=True), block, mirror, stable=False)
        else:
            into.offer(exact_distances(x, y), block, mirror)

    def rescore(self, rows: range, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        columns = columns_of(codes).sort(1).values
        unseen = columns >= len(self.scorer.b)
        numbers = torch.arange(rows.start, rows.stop, device=codes.device)[:, None].expand_as(columns)
        exact = self.scorer.pairs(numbers.flatten(), columns.masked_fill(unseen, 0).flatten()).view_as(columns)
        exact.masked_fill_(unseen, math.inf)
        # The last bits follow the order of a sum, which must not decide between two copies.
        order = (exact.view(torch.int64) >> 10).sort(dim=1, stable=True).indices
        exact = exact.gather(1, order)
        ranked = encode(exact.float(), columns.gather(1, order))
        if self.attempt == _LAST_ATTEMPT:
            return ranked, None
        bound = distances_of(torch.where(columns_of(codes) == UNSEEN, codes, codes[:, -1:]).amin(1))
        return ranked, self.distance.to_length(exact[:, (self.k or 0) - 1]).square() <= bound

    def _squared_radius(self, x: Tensor) -> Tensor:
        """The limit on each row's bounds, (N,). Their slack covers its rounding."""
        return x.new_full((len(x),), min(self.distance.to_length(self.radius or 0.0), 1e19) ** 2, dtype=torch.float32)

    def _within_radius(self, block: Block, i: Tensor, j: Tensor) -> Found:
        """Those of the pairs (i, j) of a block that lie within the radius."""
        distances = self.distance.score_pairs(*self.scorer.prepared(*block), i, j).float()
        inside = (distances <= (self.radius or 0)).nonzero()[:, 0]
        return Found(i[inside] + block[0].start, encode(distances[inside], j[inside] + block[1].start))


@dataclass(frozen=True)
class EuclideanGroupPlan(EuclideanPlan, GroupPlan):
    """The same proof on a GPU. The first attempt picks its groups in float16, whose error the bounds cover."""

    name = "bounds by groups"

    @property
    def picks(self) -> int:
        return 0 if self.kept is None else self.kept + max(12, self.kept // 4)

    def stricter(self) -> Plan:
        kind = EuclideanPlan if self.attempt + 1 == _LAST_ATTEMPT else EuclideanGroupPlan
        return kind(self.scorer, self.k, self.radius, self.own, self.attempt + 1)

    def offer(self, into: Neighbours, block: Block) -> None:
        if self.radius is None:
            into.merge(block[0], self._best_in(block, squares=True))
            return
        x, y = block_vectors(self.scorer, block)
        limits, found = self._squared_radius(x), []
        rows, groups = at_most(group_minima(x, y, True, True), limits)
        for span in map(as_slice, spans(len(rows), self.scorer.resources.count("block", PAIR_BYTES * GROUP))):
            members = group_members(x, y, rows[span], groups[span], True)
            slot, member = at_most(members, limits[rows[span]])
            found.append(self._within_radius(block, rows[span][slot], groups[span][slot] * GROUP + member))
            check_radius_result(sum(len(part.rows) for part in found), self.scorer.resources)
        into.add(*found)
