"""Groups of like rows: the communities that the Leiden algorithm finds in the neighbour graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from graspologic_native import leiden_csr
from scipy.sparse import csr_array

from gpuret.index import Index
from gpuret.report.hit_table import BOX_COLUMNS
from gpuret.report.page import Report, Section, cards
from gpuret.report.result import TableResult, counted
from gpuret.report.views import Shown
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import check_count, require
from gpuret.search.engine import Engine
from gpuret.search.results import Nearest
from gpuret.tasks.compactness import compacted, squared_lengths
from gpuret.tasks.neighbours import closeness, first_linked, narrowed, nearest_apart, nearest_elsewhere
from gpuret.tasks.pictures import Pictures, key_cells, with_box

NEIGHBOURS = 10
TYPICAL_SHOWN = 8
_FULL_WEIGHT = 3  # a row's edges to this many neighbours weigh 1, and the rest less as they lengthen
_LEAST_WEIGHT = 1e-6
_RESOLUTION_STEPS = 7
# Here and there a small class is as tight as near repeats are, so these count only where they are common.
# With a count they need not, since k-means takes over where they break the graph.
_REPEAT, _NEAR_REPEAT, _COMMON = 0.1, 0.4, 0.2
_MOST_REPEATS, _MOST_NEAR_REPEATS, _REPEATS_SHARE = 100, 7, 0.05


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
        search = partial(nearest_apart, now.engine, pictures)  # overlapping tiles are alike whatever they show
        found = search(rows, rows, NEIGHBOURS)
        firsts = _first_repeats(now.engine, found, _REPEAT, _MOST_REPEATS)
        near = _first_repeats(now.engine, found, _NEAR_REPEAT, _MOST_NEAR_REPEATS)
        if n is None and (near != rows).mean() >= _COMMON:
            firsts = near[firsts]
        if (firsts == rows).sum() < (n or 1):
            firsts = rows
        distinct = np.flatnonzero(firsts == rows)
        graph = _graph(narrowed(found, distinct, distinct, search), distinct)
        if n is None:
            labels = _communities(graph, resolution or 1, seed)
        else:
            labels = _merged(_at_least(graph, n, seed), n, graph, now.engine, pictures, distinct)
            labels = compacted(labels, graph, now.engine, distinct, now.table.tiled)
    nodes = np.searchsorted(distinct, firsts)
    strength, labels = _strength(graph, labels)[nodes], labels[nodes]
    labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    return Clusters(labels.tolist(), np.lexsort((-strength, firsts != rows, labels)), now.shown)


def _first_repeats(engine: Engine, found: Nearest, gap: float, most: int) -> np.ndarray:
    """For each of N rows the first row that it repeats, or itself. Repeats would have only each other as neighbours.

    They lie within `gap` of the way to the next row. More than `most`, or a large share of all, stay a cluster.
    """
    squared, columns = squared_lengths(engine, found.distances).cpu().numpy(), found.columns.cpu().numpy()
    is_gap = (squared[:, :-1] <= gap**2 * squared[:, 1:]) & np.isfinite(squared[:, 1:])
    is_repeat = np.logical_or.accumulate(is_gap[:, ::-1], 1)[:, ::-1]
    count = len(columns)
    firsts = first_linked((is_repeat.nonzero()[0], columns[:, :-1][is_repeat]), count)
    return np.where(np.bincount(firsts)[firsts] <= min(most, _REPEATS_SHARE * count), firsts, np.arange(count))


def _graph(found: Nearest, rows: np.ndarray) -> csr_array:
    """The symmetric (M, M) graph of some rows, from their neighbours among themselves."""
    distances, columns = found
    weights = closeness(distances, distances[:, _FULL_WEIGHT - 1, None], 2).clamp_min(_LEAST_WEIGHT)
    exists = distances.isfinite().cpu().numpy()
    edges = exists.nonzero()[0], np.searchsorted(rows, columns.cpu().numpy()[exists])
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


def _merged(
    labels: np.ndarray, n: int, graph: csr_array, engine: Engine, pictures: Pictures, rows: np.ndarray
) -> np.ndarray:
    """Join the communities whose most typical rows are nearest, until n are left. The graph need not connect them."""
    while (count := labels.max() + 1) > n:
        order = np.lexsort((-_strength(graph, labels), labels))
        typical = np.sort(order[np.searchsorted(labels[order], np.arange(count))])
        found = nearest_elsewhere(engine, pictures.as_rows(), rows[typical], rows[typical], 1, quiet=True)
        distances, others = (part[:, 0].cpu().numpy() for part in found)
        closest = np.argsort(distances, kind="stable")[: (count - n + 1) // 2]
        pairs = labels[typical[closest]], labels[np.searchsorted(rows, others[closest])]
        labels = np.unique(first_linked(pairs, count), return_inverse=True)[1][labels]
    return labels


def _strength(graph: csr_array, labels: np.ndarray) -> np.ndarray:
    """How typical each row is of its cluster: the weight of its edges into it."""
    edges = graph.tocoo()
    return np.bincount(edges.row, edges.data * (labels[edges.row] == labels[edges.col]), len(labels))


@dataclass(eq=False, repr=False)
class Clusters(TableResult):
    """The cluster of each of N rows. Cluster 0 is the largest."""

    columns: ClassVar[dict[str, type]] = {
        "key": str,
        "cluster": int,
        "typicality_rank": int,
        "path": str,
        **BOX_COLUMNS,
    }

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
        for (key, *where), label, rank in zip(
            key_cells(self._shown, np.arange(len(ranks))), self.labels, ranks.tolist()
        ):
            yield key, label, rank, *where

    def records(self) -> Iterator[dict[str, Any]]:
        return map(with_box, super().records())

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
