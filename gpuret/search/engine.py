"""The searches that can be asked of one set of features."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import UsageError, require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import Features
from gpuret.search import diffusion
from gpuret.search.choice import exact_plan
from gpuret.search.copies import Copies, Thinning, find_copies
from gpuret.search.diffusion import Diffusion
from gpuret.search.neighbours import check_radius_result
from gpuret.search.plan import Plan
from gpuret.search.prepared import PreparedRows
from gpuret.search.results import Result
from gpuret.search.scoring import Scorer
from gpuret.search.strips import DiffusionPlan, ShortlistPlan

DEFAULT_K = 16
MANY_QUERIES = 512  # with this many, looking for identical rows costs little beside the search


class Request(NamedTuple):
    """What a search asks for: `k` neighbours or all within `radius`, among a `shortlist`, and how to `rerank`."""

    k: int | None = None
    radius: float | None = None
    shortlist: int | None = None
    rerank: str | None = None

    @classmethod
    def checked(
        cls, k: int | None = None, radius: float | None = None, shortlist: int | None = None, rerank: str | None = None
    ) -> "Request":
        """A user's request, with the default k if there is no radius. Raises UsageError."""
        require(k is None or radius is None, "give k or radius, not both")
        for name, value in (("k", k), ("shortlist", shortlist)):
            require(value is None or (isinstance(value, Integral) and value >= 1), f"{name}={value} must be 1 or more")
        require(radius is None or (isinstance(radius, Real) and radius >= 0), f"radius={radius} must be 0 or more")
        require(rerank in (None, "diffusion"), f"rerank={rerank!r} is unknown; use 'diffusion'")
        require(radius is None or rerank is None, "diffusion changes the distances, so it needs k, not a radius")
        k = int(k or DEFAULT_K) if radius is None else None
        require((shortlist or math.inf) >= (k or 0), f"shortlist={shortlist} must be at least k={k}")
        return cls(k, None if radius is None else float(radius), shortlist and int(shortlist), rerank)


class Engine:
    """Searches N rows of features. It holds what searches share: prepared rows, the proxy's, and the graph.

    Its rows never change, and several threads may search it at once.
    """

    def __init__(self, distance: Distance, features: FeatureTable, resources: Resources) -> None:
        self.distance, self.features, self.resources = distance, features, resources
        self._lock = threading.RLock()
        self._rows = PreparedRows(distance, features, resources, resources.share("prepared rows"))
        self._proxy_rows: PreparedRows | None = None
        self._has_searched = False
        self._copies: Copies | None = None
        self._graphs: dict[int | None, Diffusion] = {}

    def __len__(self) -> int:
        return len(self.features)

    def updated(self, features: FeatureTable, earlier_rows: np.ndarray) -> "Engine":
        """An engine for changed rows. Row i is this engine's row `earlier_rows[i]`, or new where that is -1.

        The two share the rows that are prepared already, and this engine stays as it is.
        """
        engine, room = Engine(self.distance, features, self.resources), self.resources.share("prepared rows")
        if self._proxy_rows is not None:
            engine._proxy_rows = self._proxy_rows.updated(features, earlier_rows, room)
            room -= engine._proxy_rows.kept_bytes
        engine._has_searched = self._has_searched
        engine._rows = self._rows.updated(features, earlier_rows, room)
        return engine

    def scorer(self, queries: Features | None = None) -> Scorer:
        """From Q queries to these rows, (Q, N), or among these rows, (N, N)."""
        rows = self._rows if queries is None else self._as_queries(self.distance, FeatureTable.of(queries))
        return Scorer(rows, self._rows)

    def scorer_to(self, columns: FeatureTable) -> Scorer:
        """From these rows to M other ones, (N, M)."""
        others = PreparedRows(self.distance, columns, self.resources, self.resources.share("prepared rows"))
        return Scorer(self._as_queries(self.distance, self.features), others)

    def among(self, rows: list[int]) -> Scorer:
        """Among the M rows numbered `rows`, (M, M)."""
        return Engine(self.distance, self.features.select(np.array(rows, np.int64)), self.resources).scorer()

    def search(
        self, queries: FeatureTable | None, request: Request, sizes: Sequence[int] = (), quiet: bool = False
    ) -> Result:
        """The result of `plan`. A first search of few queries, such as one command's, keeps no rows that are cheap."""
        is_first, self._has_searched = not (self._has_searched or self._rows.holds_any), True
        is_small = queries is not None and len(queries) < MANY_QUERIES
        keep_rows = not (is_first and is_small and self.distance.cheap_to_prepare)
        return self.plan(queries, request, sizes, keep_rows).complete(quiet)

    def plan(
        self, queries: FeatureTable | None, request: Request, sizes: Sequence[int] = (), keep_rows: bool = True
    ) -> Plan:
        """The search of `queries` among these rows, or with None that of every row among the others.

        Query i has `sizes[i]` rows, by default one, and is as near to a column as the nearest of them.
        Without `keep_rows`, the rows are prepared block by block even if all would fit. `str` lists the stages.
        """
        request = request._replace(k=request.k and min(request.k, max(0, len(self) - (queries is None))))
        if request.rerank:
            return self._diffusion_plan(queries, request, sizes)
        k, radius, shortlist, _ = request
        proxy_rows = self._proxy() if shortlist else None
        thinning = self._thinning(queries, request)

        def scorer_on(rows: PreparedRows) -> Scorer:
            columns = rows if thinning is None else rows.select(thinning.kept)
            return Scorer(columns if queries is None else self._as_queries(rows.distance, queries), columns)

        scorer = scorer_on(self._rows if keep_rows else PreparedRows(self.distance, self.features, self.resources, 0))
        own = self._numbers(len(scorer.b)) if queries is None else None
        if shortlist and proxy_rows is not None and shortlist < len(scorer.b) - (queries is None):
            candidates = exact_plan(scorer_on(proxy_rows), shortlist, None, own)
            plan: Plan = ShortlistPlan(scorer, k, radius, None, candidates=candidates)
        else:
            plan = exact_plan(scorer, k, radius, own)
        return replace(plan, thinning=thinning, starts=np.cumsum([0, *sizes]) if max(sizes, default=1) > 1 else None)

    def graph_plan(self, shortlist: int | None) -> Plan:
        """The search whose result is the graph for diffusion."""
        return self.plan(None, Request(diffusion.DEGREE, shortlist=shortlist and max(shortlist, diffusion.DEGREE)))

    def graph(self, shortlist: int | None = None, found: Result | None = None) -> Diffusion:
        """The graph for diffusion, made on first use: from `found`, if `graph_plan` has been run elsewhere."""
        with self._lock:
            if shortlist not in self._graphs:
                found = found or self.graph_plan(shortlist).complete()
                self._graphs[shortlist] = Diffusion(*(part.to(self.resources.device) for part in found))
            return self._graphs[shortlist]

    def _diffusion_plan(self, queries: FeatureTable | None, request: Request, sizes: Sequence[int]) -> Plan:
        """The plain search for a longer list, and then its re-ranking."""
        graph, own, least = self.graph(request.shortlist), None, request.k or 0
        if queries is None:  # a row seeds its own diffusion, so its list has room for itself
            queries, own, least = self.features, self._numbers(len(self)), least + 1
        shortlist = request.shortlist and max(request.shortlist, least)
        reach = max(least, min(diffusion.REACH, shortlist or diffusion.REACH))
        candidates = self.plan(queries, Request(reach, shortlist=shortlist), sizes)
        one_row_each = queries if candidates.starts is None else queries.select(candidates.starts[:-1])
        scorer = Scorer(self._as_queries(self.distance, one_row_each), self._rows)
        return DiffusionPlan(scorer, request.k, None, own, candidates=candidates, graph=graph)

    def _thinning(self, queries: FeatureTable | None, request: Request) -> Thinning | None:
        """The copies that a large search can leave out. Raises GpuretError if they alone overfill a radius."""
        if len(self if queries is None else queries) < MANY_QUERIES or not len(self):
            return None
        with self._lock:
            if self._copies is None:
                self._copies = find_copies(self.features, self.resources.share("block"))
        if request.k:
            return self._copies.thinning(len(self), (request.shortlist or request.k) + 1, rows_too=queries is None)
        if queries is None and self.distance.non_negative and not request.shortlist:
            check_radius_result(self._copies.pairs, self.resources)
        return None

    def _proxy(self) -> PreparedRows:
        """The rows as the distance's proxy wants them. They come first in the share for prepared rows."""
        with self._lock:
            if self._proxy_rows is None:
                proxy = self.distance.proxy()
                if proxy is None:
                    raise UsageError("a shortlist helps only the copula methods; leave it out")
                rows = PreparedRows(proxy, self.features, self.resources, self.resources.share("prepared rows"))
                self._rows.room -= rows.kept_bytes
                self._proxy_rows = rows
            return self._proxy_rows

    def _as_queries(self, distance: Distance, queries: FeatureTable) -> PreparedRows:
        return PreparedRows(distance, queries, self.resources, self.resources.share("prepared queries"))

    def _numbers(self, count: int) -> Tensor:
        return torch.arange(count, device=self.resources.device)
