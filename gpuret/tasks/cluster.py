"""Groups of like rows: the communities that the Leiden algorithm finds in the neighbour graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from graspologic_native import leiden_csr
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from gpuret.index import Index
from gpuret.report.page import Report, Section, cards
from gpuret.report.result import TableResult, counted
from gpuret.report.views import Shown
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import check_count, require
from gpuret.search.engine import Engine
from gpuret.tasks.neighbours import closeness, nearest_apart, nearest_elsewhere
from gpuret.tasks.pictures import Pictures

NEIGHBOURS = 10
TYPICAL_SHOWN = 8
_FULL_WEIGHT = 3  # a row's edges to this many neighbours weigh 1, and the rest less as they lengthen
_LEAST_WEIGHT = 1e-6
_RESOLUTION_STEPS = 7


def cluster(index: Index, n: int | None = None, *, resolution: float | None = None, seed: int = 0) -> "Clusters":
    """Divide the rows of an index into exactly `n` clusters, or into as many as its neighbour graph suggests.

    Without `n`, a `resolution` below 1 gives fewer clusters, and one above 1 more. The same `seed` gives the same
    clusters. Raises UsageError if there are fewer than `n` rows.
    """
    now = index.snapshot()
    pictures, rows = Pictures.of_index(now), np.arange(len(now.table))
    require(len(rows), "the index is empty; add pictures to it")
    check_count("seed", seed, least=0)
    if n is not None:
        check_count("n", n)
        require(n <= len(rows), f"n={n} is more than the index's {counted(len(rows), 'row')}; ask for fewer clusters")
    if resolution is not None:
        require(n is None, "give n or resolution, not both")
        require(isinstance(resolution, Real) and 0 < resolution < math.inf, f"resolution={resolution} must be above 0")
    with true_float32():
        graph = _graph(now.engine, pictures)
        if n is None:
            labels = _communities(graph, resolution or 1, seed)
        else:
            labels = _merged(_at_least(graph, n, seed), n, graph, now.engine, pictures)
    by_size = np.argsort(-np.bincount(labels), kind="stable")
    labels = np.argsort(by_size)[labels]
    return Clusters(labels.tolist(), _typical_first(graph, labels), now.shown)


def _graph(engine: Engine, pictures: Pictures) -> csr_array:
    """The symmetric (N, N) graph. Overlapping tiles are not joined, since they are alike whatever they show."""
    rows = np.arange(len(engine))
    distances, columns = nearest_apart(engine, pictures, rows, rows, NEIGHBOURS)
    weights = closeness(distances, distances[:, _FULL_WEIGHT - 1, None], 2).clamp_min(_LEAST_WEIGHT)
    exists = distances.isfinite().cpu().numpy()
    edges = exists.nonzero()[0], columns.cpu().numpy()[exists]
    graph = csr_array((weights.double().cpu().numpy()[exists], edges), shape=(len(rows), len(rows)))
    return graph + graph.T


def _communities(graph: csr_array, resolution: float, seed: int) -> np.ndarray:
    """Each row's community, (N,), numbered from 0 without gaps."""
    count = graph.shape[0]
    if not graph.nnz:
        return np.zeros(count, np.int64)
    parts = graph.indptr.astype(np.int64), graph.indices.astype(np.int32), graph.data
    _, found = leiden_csr(*parts, count, resolution=float(resolution), iterations=2, seed=int(seed) % 2**64)
    return np.unique([found[row] for row in range(count)], return_inverse=True)[1]


def _at_least(graph: csr_array, n: int, seed: int) -> np.ndarray:
    """The fewest communities that a search over resolutions finds, but no fewer than n."""
    best = np.arange(graph.shape[0])
    low, high, resolution, steps = 0.0, math.inf, 1.0, 0
    while best.max() + 1 > n and steps < _RESOLUTION_STEPS and resolution < 16 * len(best):
        labels = _communities(graph, resolution, seed)
        if labels.max() + 1 < n:
            low = resolution
        else:
            high, best = resolution, min(best, labels, key=np.max)
        steps += high < math.inf
        resolution = 4 * low if high == math.inf else math.sqrt(low * high) or high / 4
    return best


def _merged(labels: np.ndarray, n: int, graph: csr_array, engine: Engine, pictures: Pictures) -> np.ndarray:
    """Join the communities whose most typical rows are nearest, until n are left. The graph need not connect them."""
    while (count := labels.max() + 1) > n:
        order = _typical_first(graph, labels)
        typical = np.sort(order[np.searchsorted(labels[order], np.arange(count))])
        found = nearest_elsewhere(engine, pictures.as_rows(), typical, typical, 1, quiet=True)
        distances, others = (part[:, 0].cpu().numpy() for part in found)
        closest = np.argsort(distances, kind="stable")[: (count - n + 1) // 2]
        joins = csr_array((np.ones(len(closest)), (labels[typical[closest]], labels[others[closest]])), (count, count))
        labels = connected_components(joins, directed=False)[1][labels]
    return labels


def _typical_first(graph: csr_array, labels: np.ndarray) -> np.ndarray:
    """The rows by cluster, and within each by the weight of their edges into it, (N,)."""
    edges = graph.tocoo()
    strength = np.bincount(edges.row, edges.data * (labels[edges.row] == labels[edges.col]), len(labels))
    return np.lexsort((-strength, labels))


@dataclass(eq=False, repr=False)
class Clusters(TableResult):
    """The cluster of each of N rows. Cluster 0 is the largest."""

    columns: ClassVar[dict[str, type]] = {"key": str, "cluster": int, "typicality_rank": int}

    labels: list[int]
    """One for each row, in the order of `keys`."""
    _order: np.ndarray
    _shown: Shown

    @cached_property
    def keys(self) -> list[str]:
        """The key of each row."""
        return list(self._shown.keys)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The rows of each cluster, most typical first."""
        return np.split(self._order, np.bincount(self.labels).cumsum()[:-1])

    def rows(self) -> Iterator[Sequence[Any]]:
        ranks = np.empty_like(self._order)
        ranks[self._order] = np.concatenate([np.arange(1, len(rows) + 1) for rows in self.members])
        return zip(self.keys, self.labels, ranks.tolist())

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        typical = self._shown.keys_at(np.array([rows[0] for rows in self.members]))
        return ("cluster", "rows", "most typical"), zip(range(len(typical)), map(len, self.members), typical)

    def summary(self) -> str:
        text = f"{counted(len(self.labels), 'row')} in {counted(len(self.members), 'cluster')}."
        return f"{text} The largest has {len(self.members[0]):,}, and the smallest {len(self.members[-1]):,}."

    def report(self) -> Report:
        sections = (
            Section(
                f"Cluster {number} · {counted(len(rows), 'row')}", cards(self._shown, rows[:TYPICAL_SHOWN]), len(rows)
            )
            for number, rows in enumerate(self.members)
        )
        summary = f"{self.summary()} The most typical members come first."
        return Report("Clusters", summary, sections, len(self.members), "clusters")
