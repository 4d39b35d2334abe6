"""A second opinion on a graph's clusters, from how far rows lie from their clusters' centres.

A centre is never formed. A row's squared distance from it follows from its distances to the cluster's members, as in
kernel k-means, so every method is served. A sample of the rows stands for the members.
"""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform
from torch import Tensor

from gpuret.distances.euclidean import Euclidean
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.engine import Engine
from gpuret.search.matrix import matrix

_SAMPLE = 1024
_LEAST_MEMBERS = 8  # of the sample, for the average cluster
_STEPS = 10
_NEARLY = 0.9  # of the variance that k-means explains. Good clusters that are not round explain a little less


def squared_lengths(engine: Engine, distances: Tensor) -> Tensor:
    """An engine's distances as squares of lengths. Divergences and the cosine distance are such squares already."""
    return distances.double().clamp_min(0) ** (2 if type(engine.distance) is Euclidean else 1)


def compacted(labels: np.ndarray, graph: csr_array, engine: Engine, rows: np.ndarray, tiled: bool) -> np.ndarray:
    """The `labels` that a graph gave some rows, (M,), or as many clusters from k-means if those are clearly tighter.

    The graph follows clusters of any shape, but spends whole clusters on its islands. It also gives a tile that
    straddles two textures to either by chance, so such a tile goes to the nearer centre.
    """
    count = labels.max() + 1
    sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:_SAMPLE])
    if count == 1 or count * _LEAST_MEMBERS > len(sample):
        return labels
    squares = squared_lengths(engine, matrix(engine.among(rows[sample].tolist()), quiet=True)).cpu().numpy()
    means = fcluster(linkage(squareform(squares, checks=False) ** 0.5, "ward"), count, "maxclust") - 1
    for _ in range(_STEPS):
        means = _to_centres(squares, squares, means, count).argmin(1)
    is_loose = _explained(squares, labels[sample], count) < _NEARLY * _explained(squares, means, count)
    if not (is_loose or tiled):
        return labels

    members = means if is_loose else labels[sample]
    costs = np.empty((len(rows), count), np.float32)
    to_sample = engine.scorer_to(engine.features.select(rows[sample]))
    for span in map(as_slice, spans(len(rows), engine.resources.count("matrix to rank", 32 * len(sample)))):
        some = squares[span]
        if len(sample) < len(rows):
            some = squared_lengths(engine, matrix(to_sample.select(rows[span]), quiet=True)).cpu().numpy()
        costs[span] = _to_centres(some, squares, members, count)
    moved = costs.argmin(1) if is_loose else _settled(labels, graph, costs)
    return moved if len(np.unique(moved)) == count else labels  # a cluster that the sample missed has no centre


def _settled(labels: np.ndarray, graph: csr_array, costs: np.ndarray) -> np.ndarray:
    """Move rows to the nearest centre, by `costs` (M, count), among the clusters that their neighbours are in."""
    for _ in range(_STEPS):
        members = _one_hot(labels, costs.shape[1])
        is_open = (graph @ members + members).astype(bool).toarray()
        labels = np.where(is_open, costs, np.inf).argmin(1)
    return labels


def _one_hot(labels: np.ndarray, count: int) -> csr_array:
    return csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)), (len(labels), count))


def _to_centres(some: np.ndarray, squares: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Q rows' squared distances to the sample (Q, S) -> those to its clusters' centres, (Q, count).

    `squares` (S, S) are those within the sample, and `labels` (S,) its clusters. An empty one is infinitely far.
    """
    sizes = np.bincount(labels, minlength=count)
    mean = _one_hot(labels, count).toarray() / sizes.clip(1)
    spreads = (mean * (squares @ mean)).sum(0) / 2
    return np.where(sizes > 0, some @ mean - spreads, np.inf)


def _explained(squares: np.ndarray, labels: np.ndarray, count: int) -> float:
    """The variance between the sample's clusters."""
    within = _to_centres(squares, squares, labels, count)[np.arange(len(labels)), labels]
    return float(squares.mean() / 2 - within.mean())
