"""Twins: pictures with the same file contents or the same features. One is no evidence about the other."""

import numpy as np

from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.results import Nearest
from gpuret.snapshot import Snapshot
from gpuret.sources.digests import WHOLE
from gpuret.store.keys import picture_names
from gpuret.tasks.neighbours import Asked, first_linked
from gpuret.tasks.pictures import Pictures

_BYTES_AT_ONCE = 32 << 20
_ROUNDING = 2e-5  # of a row's largest value: a network's sums depend on the batch that a picture came in


def own_pictures(now: Snapshot, indexed: Pictures, queries: Pictures, features: FeatureTable, found: Nearest) -> Asked:
    """The Q rows of some queries, each with the indexed picture that its page is, or -1. `found` is their search."""
    pages = queries.as_pages()
    page, picture = _pairs(now, indexed, pages, features, found)
    names = picture_names(pages.table, pages.starts[page]), picture_names(indexed.table, indexed.starts[picture])
    order = np.lexsort(([one != other for one, other in zip(*names)], page))  # of several twins, its namesake
    known, firsts = np.unique(page[order], return_index=True)
    owners = np.full(len(pages), -1)
    owners[known] = picture[order[firsts]]
    return Asked(features, owners[pages.of_row], pages.corners)


def first_twins(now: Snapshot, indexed: Pictures, found: Nearest) -> np.ndarray:
    """For each of an index's N rows, that row of its picture's first twin, or itself. `found` is their search."""
    pairs, sizes = _pairs(now, indexed, indexed, now.engine.features, found), np.diff(indexed.starts)
    firsts = first_linked(tuple(pairs[:, sizes[pairs[0]] == sizes[pairs[1]]]), len(indexed))
    return np.arange(len(now.table)) + (indexed.starts[firsts] - indexed.starts[:-1])[indexed.of_row]


def _pairs(now: Snapshot, indexed: Pictures, asking: Pictures, features: FeatureTable, found: Nearest) -> np.ndarray:
    """(2, T): asking pictures, and their twins among the indexed pictures that their rows found."""
    digests = [one.table.files["digest"][one.table.rows["file"]] for one in (asking, indexed)]

    def are_same(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        a, b = asking.table.rows, indexed.table.rows
        is_same_file = (digests[0][mine] == digests[1][theirs]) & (digests[0][mine] >= WHOLE)
        fits = ((a["size"][mine] == b["size"][theirs]) | (b["size"][theirs] == 0)).all(1)
        is_same_part = (a["page"][mine] == b["page"][theirs]) & (a["box"][mine] == b["box"][theirs]).all(1)
        return (is_same_file & is_same_part) | (fits & _are_alike(now, features, mine, theirs))

    exists = found.distances.isfinite().cpu().numpy()
    mine, theirs = exists.nonzero()[0], found.columns.cpu().numpy()[exists]
    hits = np.stack([asking.of_row[mine], indexed.of_row[theirs]])[:, are_same(mine, theirs)]
    pairs = np.unique(hits, axis=1)
    if not indexed.table.tiled:
        return pairs
    # One tile may be the same by chance, as blank ones are. A twin has all the indexed picture's tiles in their places.
    theirs, pair = indexed.rows_of(pairs[1]), np.repeat(np.arange(pairs.shape[1]), np.diff(indexed.starts)[pairs[1]])
    corners = np.rec.fromarrays([asking.of_row, *asking.corners.T[::-1]])
    wanted = np.rec.fromarrays([pairs[0][pair], *indexed.corners[theirs].T[::-1]])
    mine = np.searchsorted(corners, wanted).clip(max=len(corners) - 1)
    return np.delete(pairs, pair[(corners[mine] != wanted) | ~are_same(mine, theirs)], 1)


def _are_alike(now: Snapshot, features: FeatureTable, mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Whether each of P rows has the features of its counterpart in the index, (P,)."""
    rounding = 0 if now.collection.settings.input == "vectors" else _ROUNDING
    room = min(_BYTES_AT_ONCE, now.engine.resources.share("block"))
    are_alike, step = np.ones(len(mine), bool), max(1, room // (8 * features.row_bytes))
    for span in map(as_slice, spans(len(mine), step)):
        asking = features.take(mine[span])
        for name, value in now.engine.features.take(theirs[span]).items():
            a, b = (x.reshape(len(x), -1).double() for x in (asking[name].to(value), value))
            are_alike[span] &= ((a - b).abs().amax(1) <= rounding * b.abs().amax(1)).cpu().numpy()
    return are_alike
