"""The searches that can be asked of one set of features."""

import math
from functools import cached_property, partial
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import Features
from gpuret.search import diffusion
from gpuret.search.diffusion import Diffusion
from gpuret.search.neighbours import Found, Neighbours, columns_of, distances_of, encode, in_order
from gpuret.search.plans import Plan, StripPlan, shortlisted
from gpuret.search.scoring import PreparedRows, Scorer

DEFAULT_K = 16

Result = tuple[Tensor, Tensor, Tensor | None]
"""Distances, columns, and for a search by radius the CSR offsets."""


class Request(NamedTuple):
    k: int | None
    radius: float | None
    shortlist: int | None
    rerank: str | None

    @classmethod
    def checked(cls, k: int | None, radius: float | None, shortlist: int | None, rerank: str | None) -> "Request":
        require(k is None or radius is None, "give k or radius, not both")
        for name, value in (("k", k), ("shortlist", shortlist)):
            require(value is None or (isinstance(value, Integral) and value >= 1), f"{name}={value} must be 1 or more")
        require(radius is None or (isinstance(radius, Real) and radius >= 0), f"radius={radius} must be 0 or more")
        require(rerank in (None, "diffusion"), f"rerank={rerank!r} is unknown; use 'diffusion'")
        require(radius is None or rerank is None, "diffusion changes the distances, so it needs k, not a radius")
        k = int(k or DEFAULT_K) if radius is None else None
        require((shortlist or math.inf) >= (k or 0), f"shortlist={shortlist} must be at least k={k}")
        return cls(k, radius, shortlist, rerank)


class Engine:
    """Holds what searches of the same features share: prepared rows, the proxy's, and the graph."""

    def __init__(self, distance: Distance, features: FeatureTable, resources: Resources) -> None:
        self.distance, self.features, self.resources = distance, features, resources
        self.side = PreparedRows(distance, features, resources, "prepared rows")
        self._graphs: dict[int | None, Diffusion] = {}

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def _proxy(self) -> PreparedRows:
        proxy = self.distance.proxy()
        require(proxy, "a shortlist helps only the copula methods; leave it out")
        assert proxy
        side = PreparedRows(proxy, self.features, self.resources, "prepared rows")
        if len(self) and (size := len(self) * side.row_bytes) <= side.room:
            self.side.room -= size
        return side

    def scorer(self, queries: Features | None = None) -> Scorer:
        """From queries to these rows, or among these rows."""
        return Scorer(
            self.side
            if queries is None
            else PreparedRows(self.distance, FeatureTable.of(queries), self.resources, "prepared queries"),
            self.side,
        )

    def updated(self, features: FeatureTable, earlier_rows: np.ndarray) -> "Engine":
        """An engine for changed rows. Row i is this engine's row `earlier_rows[i]`, or new where that is -1."""
        return Engine(self.distance, features, self.resources)

    def knn(self, request: Request) -> Result:
        """The neighbours of every row among the others."""
        return result_of(self.plan(None, request).complete())

    def scorer_to(self, columns: FeatureTable) -> Scorer:
        """From these rows to other ones."""
        rows = PreparedRows(self.distance, self.features, self.resources, "prepared queries")
        return Scorer(rows, PreparedRows(self.distance, columns, self.resources, "prepared rows"))

    def among(self, rows: list[int]) -> Scorer:
        chosen = self.features.take(torch.tensor(rows, dtype=torch.int64))
        return Engine(self.distance, FeatureTable.of(chosen), self.resources).scorer()

    def plan(self, queries: Features | None, request: Request) -> Plan:
        """The search of queries, or with None that of every row among the others."""
        scorer = self.scorer(queries)
        most = max(0, len(self) - scorer.symmetric)
        plan = Plan(scorer, request.k and min(request.k, most), request.radius, scorer.grid())
        if request.rerank:
            k = (plan.k or 0) + 1  # each row will find itself
            longer = request._replace(k=k, shortlist=request.shortlist and max(request.shortlist, k))
            self._graphs[longer.shortlist] = self.graph(request)
            return StripPlan.of(plan, max(k, diffusion.REACH), partial(self._reranked_strip, longer))
        if request.shortlist and self._proxy is not None and request.shortlist < most:
            return StripPlan.of(plan, request.shortlist, partial(shortlisted, scorer, self._proxy, request.shortlist))
        return plan

    def graph_plan(self, request: Request) -> Plan:
        size = request.shortlist and max(request.shortlist, diffusion.DEGREE)
        return self.plan(None, Request(diffusion.DEGREE, None, size, None))

    def graph(self, request: Request, codes: Tensor | None = None) -> Diffusion:
        """The graph for diffusion, made on first use: from `codes`, if `graph_plan` has been run elsewhere."""
        if request.shortlist not in self._graphs:
            codes = self.graph_plan(request).complete().nearest() if codes is None else codes.to(self.resources.device)
            self._graphs[request.shortlist] = Diffusion(distances_of(codes), columns_of(codes))
        return self._graphs[request.shortlist]

    def search(self, queries: Features, sizes: list[int], request: Request, quiet: bool = False) -> Result:
        """Query i has `sizes[i]` rows, and is as near to a column as the nearest of them."""
        plain = request._replace(rerank=None)
        if request.rerank and request.k:
            plain = plain._replace(k=min(max(request.k, diffusion.REACH), request.shortlist or len(self) + 1))
        found = self.plan(queries, plain).complete(quiet)
        if max(sizes, default=1) > 1:
            rows, codes = found.found()
            owners = torch.repeat_interleave(torch.tensor(sizes)).to(rows.device)
            found = Neighbours(len(sizes), found.k, request.radius, self.resources)
            found.add(_least_per_pair(Found(owners[rows], codes)))
        distances, columns, bounds = result_of(found)
        if request.rerank:
            distances, columns = (part[:, : request.k] for part in self.graph(request).rerank(distances, columns))
        return distances, columns, bounds

    def _reranked_strip(self, request: Request, strip: range) -> Found:
        distances, columns, _ = self.search(self.features.take(strip), [1] * len(strip), request, quiet=True)
        rows = torch.arange(strip.start, strip.stop, device=columns.device)[:, None].expand_as(columns)
        others = rows != columns
        return Found(rows[others], encode(distances[others], columns[others]))


def _least_per_pair(found: Found) -> Found:
    pairs, which = (found.rows << 32 | columns_of(found.codes)).unique(return_inverse=True)
    distances = distances_of(found.codes)
    least = distances.new_zeros(len(pairs)).scatter_reduce_(0, which, distances, "amin", include_self=False)
    return Found(pairs >> 32, encode(least, columns_of(pairs)))


def result_of(found: Neighbours) -> Result:
    if found.k is not None:
        return distances_of(found.nearest()), columns_of(found.nearest()), None
    rows, codes = in_order(found.found())
    bounds = torch.searchsorted(rows, torch.arange(found.count + 1, device=rows.device))
    return distances_of(codes), columns_of(codes), bounds
