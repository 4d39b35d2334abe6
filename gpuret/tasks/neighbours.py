"""Searches among some of an index's rows, in which a tile is not its own picture's neighbour.

The columns found are the index's rows. Where there are fewer than k, the rest have an infinite distance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpuret.runtime.feature_table import FeatureTable
from gpuret.search.engine import Engine, Request
from gpuret.search.results import Nearest
from gpuret.tasks.pictures import Pictures

_FEW_TILES = 64  # up to this many, it is quicker to find a picture's own tiles and drop them than to search around them
_TINY = 1e-30


class Asked(NamedTuple):
    """Q rows that look for neighbours."""

    features: FeatureTable
    owners: np.ndarray
    """(Q,): the indexed picture that each is part of, or -1."""
    corners: np.ndarray
    """(Q, 2): where in that picture. Without tiles it is (Q, 0)."""
    rows: np.ndarray | None = None
    """(Q,), if they are the index's own."""

    @classmethod
    def of(cls, engine: Engine, pictures: Pictures, rows: "np.ndarray | Asked") -> "Asked":
        """Some of an index's rows, given by number or as they are."""
        if isinstance(rows, Asked):
            return rows
        return cls(engine.features.select(rows), pictures.of_row[rows], pictures.corners[rows], rows)

    def take(self, which: np.ndarray) -> "Asked":
        """Those at some positions."""
        rows = None if self.rows is None else self.rows[which]
        return Asked(self.features.select(which), self.owners[which], self.corners[which], rows)


def nearest(engine: Engine, queries: FeatureTable, among: np.ndarray, k: int, quiet: bool = False) -> Nearest:
    """For each query, the k nearest of the rows `among`, which are in order."""
    return _best(*_search(engine, queries, among, k, quiet), k)


def nearest_elsewhere(
    engine: Engine, pictures: Pictures, asked: np.ndarray | Asked, among: np.ndarray, k: int, quiet: bool = False
) -> Nearest:
    """For each of the rows `asked`, the k nearest of the rows `among`, which are in order, in other pictures."""
    asked = Asked.of(engine, pictures, asked)
    owners, asking = pictures.of_row[among], np.unique(asked.owners)
    most_tiles = int((np.searchsorted(owners, asking, "right") - np.searchsorted(owners, asking)).max())
    if most_tiles <= _FEW_TILES:
        return _without(
            engine, asked, among, k, most_tiles, lambda rows: asked.owners[:, None] == pictures.of_row[rows], quiet
        )
    # Each half of the pictures searches all rows outside it, and then within itself. Every pair is scored once.
    parts, positions = [], []
    for half in np.array_split(asking, min(2, len(asking))):
        positions.append(np.flatnonzero(np.isin(asked.owners, half)))
        some, is_inside = asked.take(positions[-1]), np.isin(owners, half)
        found = [nearest(engine, some.features, among[~is_inside], k, quiet)]
        if len(half) > 1:
            found.append(nearest_elsewhere(engine, pictures, some, among[is_inside], k, quiet=True))
        distances, columns = (torch.cat(part, 1) for part in zip(*found))
        parts.append(_best(distances, columns, k))
    return taken(Nearest(*map(torch.cat, zip(*parts))), np.argsort(np.concatenate(positions)))


def nearest_apart(
    engine: Engine, pictures: Pictures, asked: np.ndarray | Asked, among: np.ndarray, k: int, quiet: bool = False
) -> Nearest:
    """As `nearest_elsewhere`, but tiles of a row's own picture count if they share no pixel with it."""
    tile, asked = pictures.rules.tile, Asked.of(engine, pictures, asked)
    if not tile:
        return nearest_elsewhere(engine, pictures, asked, among, k, quiet)

    def overlaps(rows: np.ndarray) -> np.ndarray:
        is_close = (abs(asked.corners[:, None] - pictures.corners[rows]) < tile).all(-1)
        return is_close & (asked.owners[:, None] == pictures.of_row[rows])

    stride = pictures.rules.stride
    # The tile at the edge is off the grid. A query has one even if the index has none.
    across = 2 * -(-tile // stride) + 1 if stride else 1 + (pictures.rules.edges or asked.rows is None)
    return _without(engine, asked, among, k, across**2, overlaps, quiet)


def taken(found: Nearest, positions: np.ndarray) -> Nearest:
    """The neighbours of the queries at some positions."""
    where = _on_device(positions, found.columns)
    return Nearest(found.distances[where], found.columns[where])


def searched_again(found: Nearest, is_stale: np.ndarray, search: Callable[[np.ndarray], Nearest]) -> Nearest:
    """`found`, in which each query that `is_stale`, (Q,), has what `search` gives for its position."""
    if not is_stale.any():
        return found
    where, (distances, rows) = _on_device(is_stale, found.columns), search(np.flatnonzero(is_stale))
    return Nearest(found.distances.index_put((where,), distances), found.columns.index_put((where,), rows))


def narrowed(found: Nearest, asked: np.ndarray, among: np.ndarray, search: Callable[..., Nearest]) -> Nearest:
    """From a search of all rows among all, that of the rows `asked` among fewer. Only lists that change cost time."""
    found = taken(found, asked)
    is_gone = ~np.isin(found.columns.cpu().numpy(), among) & found.distances.isfinite().cpu().numpy()
    return searched_again(found, is_gone.any(1), lambda stale: search(asked[stale], among, found.columns.shape[1]))


def first_linked(edges: tuple[np.ndarray, np.ndarray], count: int) -> np.ndarray:
    """For each of `count` nodes, the first node of its connected component. The edges' ends are each (E,)."""
    components = connected_components(csr_array((np.ones(len(edges[0])), edges), (count, count)), directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def mean_distance(distances: Tensor) -> Tensor:
    """(Q, k) -> (Q,), over the neighbours that there are. It is 0 where there are none."""
    exists = distances.isfinite()
    return distances.where(exists, 0).sum(1) / exists.sum(1).clamp_min(1)


def closeness(distances: Tensor, reference: Tensor, power: float) -> Tensor:
    """`(reference / distances) ** power`, at most 1. Being a ratio, it means the same for any method's distances."""
    return (reference.clamp_min(_TINY) / distances.clamp_min(_TINY)).nan_to_num(0).clamp_max(1) ** power


def _without(
    engine: Engine,
    asked: Asked,
    among: np.ndarray,
    k: int,
    most_barred: int,
    is_barred: Callable[[np.ndarray], np.ndarray],
    quiet: bool,
) -> Nearest:
    """Search for enough neighbours that k are left when the barred ones, which include the row itself, are dropped."""
    if asked.rows is not None and np.array_equal(asked.rows, among):  # scoring each pair once halves the work
        distances, rows = _search(engine, None, among, k + most_barred - 1, quiet)
    else:
        distances, rows = nearest(engine, asked.features, among, k + most_barred, quiet)
    barred = _on_device(is_barred(rows.cpu().numpy()), rows)
    return _best(distances.masked_fill(barred, torch.inf), rows, k)


def _search(engine: Engine, queries: FeatureTable | None, among: np.ndarray, k: int, quiet: bool) -> Nearest:
    part = engine if len(among) == len(engine) else engine.updated(engine.features.select(among), among)
    found = part.search(queries, Request(k), quiet=quiet)
    return Nearest(found.distances, _on_device(among, found.columns)[found.columns])


def _on_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device)


def _best(distances: Tensor, rows: Tensor, k: int) -> Nearest:
    """The k nearest of any number of candidates."""
    missing = (0, max(0, k - distances.shape[1]))
    distances, order = torch.nn.functional.pad(distances, missing, value=torch.inf).sort(dim=1, stable=True)
    return Nearest(distances[:, :k], torch.nn.functional.pad(rows, missing).gather(1, order[:, :k]))
