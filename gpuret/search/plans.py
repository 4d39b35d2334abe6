"""Neighbour searches as numbered units of work, which can be shared between ranks and resumed."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.progress import log, progress
from gpuret.runtime.tensors import as_slice
from gpuret.search.grid import Grid
from gpuret.search.neighbours import Found, Neighbours, columns_of, concatenate, distances_of, encode
from gpuret.search.scoring import PreparedRows, Scorer

_LONG_SECONDS = 90


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


@dataclass
class Plan:
    """An exact search. In a symmetric one each unordered pair is scored once, and no row finds itself."""

    scorer: Scorer
    k: int | None
    radius: float | None
    grid: Grid

    def start(self) -> Neighbours:
        return Neighbours(len(self.scorer.a), self.k, self.radius, self.scorer.b.resources)

    def run(self, unit: int, into: Neighbours) -> None:
        own = 0 if self.scorer.symmetric else None
        self.scorer.visit(self.grid[unit], lambda rows, columns: into.offer(self.scorer, rows, columns, own))

    def advice(self) -> str:
        return "; --shortlist 128 finds nearly the same neighbours far sooner" if self.scorer.distance.proxy() else ""

    def perform(
        self, units: Iterable[int], into: Neighbours, done: Callable[[int], None], ranks: int, quiet: bool
    ) -> None:
        total = self.grid.pairs() // ranks
        began, timed_pairs, estimated = None, 0, quiet
        with progress("searching", total, "pairs", quiet) as bar:
            for unit in units:
                self.run(unit, into)
                done(unit)
                bar.update(pairs := self.grid.pairs(self.grid[unit]))
                if began is None:  # the first unit also prepares the rows, so it is not timed
                    began = time.monotonic()
                    continue
                timed_pairs += pairs
                if not estimated and (elapsed := time.monotonic() - began) > 1:
                    estimated, seconds = True, elapsed * total / timed_pairs
                    if seconds > _LONG_SECONDS:
                        log.warning("the whole search takes about %s%s", _duration(seconds), self.advice())

    def complete(self, quiet: bool = False) -> Neighbours:
        into = self.start()
        if self.k != 0:
            self.perform(range(len(self.grid)), into, lambda unit: None, 1, quiet)
        return into


@dataclass
class StripPlan(Plan):
    """A search whose units are strips of rows, each settled by `find`."""

    find: Callable[[range], Found]

    @classmethod
    def of(cls, exact: Plan, candidates: int, find: Callable[[range], Found]) -> "StripPlan":
        """`find` holds `candidates` columns for each row."""
        scorer = exact.scorer
        most = 1024 if scorer.device.type == "cpu" else 1 << 14
        height = max(1, min(most, scorer.memory // (1024 * candidates)))
        grid = replace(exact.grid, height=height, width=max(1, len(scorer.b)), symmetric=False)
        return cls(scorer, exact.k, exact.radius, grid, find)

    def advice(self) -> str:
        return ""

    def run(self, unit: int, into: Neighbours) -> None:
        rows, codes = self.find(self.grid[unit][0])
        keep = distances_of(codes) <= into.limits[rows]
        into.add(Found(rows[keep], codes[keep]))


def shortlisted(scorer: Scorer, proxy: PreparedRows, size: int, strip: range) -> Found:
    """The proxy picks `size` candidates for each row, and only those are scored exactly."""
    rough = Scorer(
        PreparedRows(
            proxy.distance, FeatureTable.of(scorer.a.features.take(strip)), proxy.resources, "prepared queries"
        ),
        proxy,
    )
    candidates = Neighbours(len(strip), size, None, proxy.resources)
    own = strip.start if scorer.symmetric else None
    for block in rough.grid():
        rough.visit(block, lambda rows, columns: candidates.offer(rough, rows, columns, own))
    chosen, parts = columns_of(candidates.nearest()), []

    def rescore(part: range, _: range) -> None:
        rows = torch.arange(part.start, part.stop, device=scorer.device).repeat_interleave(size) + strip.start
        columns = chosen[as_slice(part)].flatten()
        parts.append(Found(rows, encode(scorer.pairs(rows, columns), columns)))

    scorer.visit((range(len(strip)), range(-1, 0)), rescore)  # one dummy column: only the rows are halved
    return concatenate(parts)
