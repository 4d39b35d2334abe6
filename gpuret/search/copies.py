"""Rows with identical features. Ties go to the lower row, so all but the first few copies are nobody's neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import Features, as_slice, spans

_ELEMENTS_AT_ONCE = 1 << 20


class Thinning(NamedTuple):
    """A search among the `kept` columns only, (M,), and how its result becomes that of the whole search.

    In a search of rows among themselves, row i has the neighbours of the kept row at `places[i]`, (N,).
    """

    kept: np.ndarray
    places: np.ndarray | None

    def restore(self, distances: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The whole search's distances and columns, from those of the thinned one."""
        columns = torch.from_numpy(self.kept).to(columns.device)[columns]
        if self.places is None:
            return distances, columns
        places = torch.from_numpy(self.places).to(columns.device)
        return distances[places], columns[places]


class Copies(NamedTuple):
    """Sets of identical rows laid end to end, each in rising order: `rows[i]` has `ranks[i]` copies before it."""

    rows: np.ndarray
    ranks: np.ndarray

    @property
    def pairs(self) -> int:
        """The ordered pairs of different rows that are identical."""
        return 2 * int(self.ranks.sum())

    def thinning(self, count: int, most: int, rows_too: bool) -> Thinning | None:
        """Of `count` columns, keep the first `most` of each set. None if that drops nothing.

        With `rows_too`, a dropped row takes the neighbours of its last kept copy, whose list has only earlier ones.
        """
        surplus = np.flatnonzero(self.ranks >= most)
        if not len(surplus):
            return None
        kept = np.ones(count, bool)
        kept[self.rows[surplus]] = False
        places = kept.cumsum() - 1
        places[self.rows[surplus]] = places[self.rows[surplus - self.ranks[surplus] + most - 1]]
        return Thinning(np.flatnonzero(kept), places if rows_too else None)


def _flat(value: Tensor) -> Tensor:
    return value.reshape(len(value), -1)


def _hashes(table: FeatureTable, step: int) -> np.ndarray:
    """A random linear hash of each row's float32 bits, (N,) int64."""
    out, weights = np.empty(len(table), np.int64), None
    for span in spans(len(table), step):
        bits = torch.cat([_flat(value).float() for _, value in sorted(table.take(span).items())], 1).view(torch.int32)
        if weights is None:
            drawn = np.random.default_rng(0).integers(1 << 63, size=bits.shape[1])
            weights = torch.from_numpy(drawn).to(bits.device)
        out[as_slice(span)] = (bits * weights).sum(1).cpu().numpy()
    return out


def identical(a: Features, b: Features) -> Tensor:
    """Whether each of P rows equals its counterpart in every feature, (P,)."""
    return torch.stack([_flat(a[name] == b[name]).all(1) for name in a]).all(0)


def find_copies(table: FeatureTable, room: int) -> Copies:
    """All sets of identical rows, with temporaries of `room` bytes beside a hash for each row.

    Rows with equal hashes are compared, so a collision can only split a set.
    """
    step = max(1, min(room // 8, 4 * _ELEMENTS_AT_ONCE) // max(1, table.row_bytes))
    hashes = _hashes(table, step)
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1]) + 1  # the places in `order` that repeat the one before
    follows = np.zeros(len(order) + 1, bool)
    for span in spans(len(repeats), step):
        places = repeats[as_slice(span)]
        follows[places] = identical(table.take(order[places]), table.take(order[places - 1])).cpu().numpy()
    members = np.flatnonzero(follows[:-1] | follows[1:])
    firsts = np.maximum.accumulate(np.where(follows[members], 0, members))
    return Copies(order[members], members - firsts)
