"""Searches that first give each row a list of candidates: a proxy's shortlist, or the rows that diffusion re-ranks."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpuret.search.codes import Found, distances_of, encode
from gpuret.search.diffusion import Diffusion
from gpuret.search.grid import Block, Grid, halves_of_range
from gpuret.search.neighbours import Neighbours
from gpuret.search.plan import Plan
from gpuret.search.scoring import LARGEST_SIDE, PAIR_BYTES

_CPU_STRIP = 1024


@dataclass(frozen=True)
class StripPlan(Plan):
    """A search whose blocks are strips of whole rows. `candidates` is the search, with k, that proposes columns."""

    candidates: Plan = field(kw_only=True)

    def __str__(self) -> str:
        return f"{self.candidates}, then {super().__str__()}"

    @abstractmethod
    def score(self, rows: range, distances: Tensor, columns: Tensor) -> Tensor:
        """The codes (rows, L) of a strip's candidates, given as `candidates` found them, (rows, L)."""

    @property
    def reach(self) -> int:
        return self.candidates.k or 0

    def grid(self) -> Grid:
        resources, columns = self.scorer.resources, len(self.scorer.b)
        ideal = _CPU_STRIP if resources.device.type == "cpu" else LARGEST_SIDE
        height = min(ideal, resources.count("block", 2 * PAIR_BYTES * self.reach))
        return Grid(len(self.scorer.a), columns, height, max(1, columns), False)

    def split(self, grid: Grid, block: Block) -> list[Block]:
        return [(half, block[1]) for half in halves_of_range(block[0])]

    def select(self, rows: np.ndarray) -> Self:
        return replace(super().select(rows), candidates=self.candidates.select(rows))

    def offer(self, into: Neighbours, block: Block) -> None:
        strip = block[0]
        found = self.candidates.strip(strip).complete(quiet=True)
        codes = self.score(strip, found.distances, found.columns)
        if self.radius is None:
            into.merge(strip, codes)
        else:
            i, rank = (distances_of(codes) <= self.radius).nonzero(as_tuple=True)
            into.add(Found(i + strip.start, codes[i, rank]))


@dataclass(frozen=True)
class ShortlistPlan(StripPlan):
    """A proxy picks the candidates, and only those are scored by the distance itself."""

    name = "shortlist"

    def score(self, rows: range, distances: Tensor, columns: Tensor) -> Tensor:
        numbers = torch.arange(rows.start, rows.stop, device=columns.device)[:, None].expand_as(columns)
        scores = self.scorer.pairs(numbers.flatten(), columns.flatten()).float().view_as(columns)
        if not self.block_scorer.rough:
            close = scores.abs() < self.scorer.distance.resolution
            scores[close] = self.scorer.precise(numbers[close], columns[close])
        return encode(scores, columns)


@dataclass(frozen=True)
class DiffusionPlan(StripPlan):
    """The re-ranking stage: each query's nearest columns are ranked again by diffusion over `graph`."""

    name = "diffusion"

    graph: Diffusion = field(kw_only=True)

    @property
    def spare(self) -> int:
        return 0

    def score(self, rows: range, distances: Tensor, columns: Tensor) -> Tensor:
        return self.graph.rerank(distances, columns)

    def rescore(self, rows: range, codes: Tensor) -> tuple[Tensor, None]:
        return codes, None
