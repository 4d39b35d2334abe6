"""A search as numbered blocks of work, which can be shared between ranks and resumed.

Every search is one line: the candidates in each block are scored and the best are kept. When all blocks are
done, each row's short list is scored precisely and sorted. A row whose list cannot be proven to hold its
neighbours is searched once more, more carefully.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.progress import log, progress
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.codes import Found, columns_of, distances_of, encode, in_order, without
from gpuret.search.copies import Thinning
from gpuret.search.grid import Block, Grid, halves, halves_of_range
from gpuret.search.neighbours import Neighbours
from gpuret.search.results import Nearest, Result, WithinRadius, joined
from gpuret.search.scoring import PAIR_BYTES, Scorer

_SPARE = 8  # neighbours kept beyond k, so that a few near-duplicates can swap ranks
_ROUGH_ERROR = 0.1  # the most that rounding moves a near-duplicate's score, as a share of the resolution
_LONG_SECONDS = 90


@dataclass(frozen=True)
class Plan(ABC):
    """The search for the `k` nearest columns of each row of `scorer`, or with `k` None for all within `radius`.

    Row i never finds column `own[i]`, (Q,) int64. `k` is at most the number of columns that a row can find.
    `attempt` counts the earlier searches that left these rows unproven. With `thinning`, the scorer holds
    only some of the columns, and the result is numbered as if it held all. With `starts`, the result is that of
    queries of several rows each: see `joined`.
    """

    name: ClassVar[str]
    """What the algorithm is called where a plan is printed."""

    scorer: Scorer
    k: int | None
    radius: float | None
    own: Tensor | None
    attempt: int = 0
    thinning: Thinning | None = None
    starts: np.ndarray | None = None

    def __str__(self) -> str:
        return f"{self.name} (radius={self.radius:g})" if self.k is None else f"{self.name} (k={self.k})"

    def grid(self) -> Grid:
        """The blocks of work."""
        return self.scorer.grid()

    @abstractmethod
    def offer(self, into: Neighbours, block: Block) -> None:
        """Score the candidates in one block, and keep the best."""

    def split(self, grid: Grid, block: Block) -> list[Block]:
        """The parts to try when a block is too large for the device."""
        return halves(block, grid.symmetric)

    @property
    def spare(self) -> int:
        """How many neighbours beyond k the running best keeps."""
        return _SPARE if self.scorer.distance.resolution and not self.attempt else 0

    @property
    def reach(self) -> int:
        """How many columns each row is offered."""
        return len(self.scorer.b)

    @property
    def kept(self) -> int | None:
        """The length of each row's list, which holds its own column too. None in a search by radius."""
        return self.k and min(self.k + self.spare + (self.own is not None), self.reach)

    @property
    def block_scorer(self) -> Scorer:
        """What scores the blocks. Near-duplicates are left for `rescore` where they can be."""
        return replace(self.scorer, rough=self.k is not None and not self.attempt)

    def rescore(self, rows: range, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        """Score the lists (rows, L) precisely and sort them again.

        Also returns whether the first k of each are proven to be the nearest, (rows,), or None if all are.
        """
        resolution = self.scorer.distance.resolution
        if not resolution or self.attempt:
            return codes, None
        rough, columns = distances_of(codes), columns_of(codes)
        i, rank = (rough.abs() < resolution).nonzero(as_tuple=True)
        if not len(i):
            return codes, None
        distances = rough.index_put((i, rank), self.scorer.precise(i + rows.start, columns[i, rank]))
        codes, last = encode(distances, columns).sort(1).values, rough[:, -1]
        kth = distances_of(codes[:, (self.k or 0) - 1])
        return codes, (last.abs() >= resolution) | (kth < last - _ROUGH_ERROR * resolution)

    def select(self, rows: np.ndarray) -> Self:
        """The same search for the rows numbered `rows`, (M,) int64."""
        own = None if self.own is None else self.own[torch.from_numpy(rows).to(self.own.device, non_blocking=True)]
        return replace(self, scorer=self.scorer.select(rows), own=own, starts=None)

    def strip(self, queries: range) -> Self:
        """The same search for some consecutive queries."""
        if self.starts is None:
            return self.select(np.arange(queries.start, queries.stop))
        starts = self.starts[queries.start : queries.stop + 1]
        return replace(self.select(np.arange(starts[0], starts[-1])), starts=starts - starts[0])

    def stricter(self) -> "Plan":
        """The search to run for rows that this one leaves unproven."""
        return replace(self, attempt=self.attempt + 1, thinning=None)

    @property
    def advice(self) -> str:
        """What to tell the user if the search will take long."""
        return ""

    def start(self) -> Neighbours:
        """An empty running best."""
        return Neighbours(len(self.scorer.a), self.kept, self.radius, self.scorer.resources)

    def perform(
        self, grid: Grid, units: Iterable[int], into: Neighbours, done: Callable[[int], None], ranks: int, quiet: bool
    ) -> None:
        """Work through the blocks numbered `units`, one of `ranks` shares of the grid, and call `done` after each."""
        log.debug("searching %d x %d rows by %s", grid.rows, grid.columns, self)
        total, work = grid.pairs() // ranks, partial(self.offer, into)
        began, timed_pairs, estimated = None, 0, quiet
        with progress("searching", total, "pairs", quiet) as bar:
            for unit in units:
                self.scorer.run(work, grid[unit], partial(self.split, grid))
                done(unit)
                bar.update(pairs := grid.pairs(grid[unit]))
                if began is None:  # the first unit also prepares the rows, so it is not timed
                    began = time.monotonic()
                    continue
                timed_pairs += pairs
                if not estimated and (elapsed := time.monotonic() - began) > 1:
                    estimated, seconds = True, elapsed * total / timed_pairs
                    if seconds > _LONG_SECONDS:
                        log.warning("the whole search takes about %s%s", _duration(seconds), self.advice)

    def finish(self, found: Neighbours) -> Result:
        """The result, from the running best of all blocks."""
        result = self._finish_radius(found.found()) if self.k is None else self._finish_nearest(found.nearest(), self.k)
        return result if self.starts is None else joined(result, self.starts)

    def complete(self, quiet: bool = False) -> Result:
        """Run the whole search in this process."""
        found, grid = self.start(), self.grid()
        if self.k != 0:
            self.perform(grid, range(len(grid)), found, lambda unit: None, 1, quiet)
        return self.finish(found)

    def _finish_radius(self, found: Found) -> WithinRadius:
        found = in_order(found)
        if self.own is not None:
            others = columns_of(found.codes) != self.own[found.rows]
            found = Found(found.rows[others], found.codes[others])
        return WithinRadius.of(found, len(self.scorer.a))

    def _finish_nearest(self, lists: Tensor, k: int) -> Nearest:
        distances, columns = lists.new_empty((len(lists), k), dtype=torch.float32), lists.new_empty((len(lists), k))
        if k:
            unproven = self._rescore_all(lists, distances, columns)
            stricter = self.stricter()
            for span in spans(len(unproven), self._rows_at_once(stricter.kept or 1)):
                rows = unproven[as_slice(span)]
                again = stricter.select(rows.cpu().numpy()).complete(quiet=True)
                distances[rows], columns[rows] = again.distances, again.columns
        result = Nearest(distances, columns)
        return result if self.thinning is None else self.thinning.restore(result)

    def _rows_at_once(self, length: int) -> int:
        return self.scorer.resources.count("block", PAIR_BYTES * length)

    def _rescore_all(self, lists: Tensor, distances: Tensor, columns: Tensor) -> Tensor:
        """Fill the result (Q, k) from the lists (Q, kept), and return the numbers of the unproven rows."""
        unproven, holds_every_column = [columns.new_empty(0)], self.kept == self.reach

        def work(span: range) -> None:
            rows = as_slice(span)
            codes = lists[rows] if self.own is None else without(lists[rows], self.own[rows])
            codes, proven = self.rescore(span, codes)
            distances[rows], columns[rows] = Nearest.of(codes[:, : self.k])
            if proven is not None and not holds_every_column:
                unproven.append((~proven).nonzero()[:, 0] + rows.start)

        for span in spans(len(lists), self._rows_at_once(lists.shape[1])):
            self.scorer.run(work, span, halves_of_range)
        return torch.cat(unproven)


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
