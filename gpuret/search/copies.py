"""Rows with identical features. Ties go to the lower row, so all but the first few copies are nobody's neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import Features, as_slice, spans
from gpuret.search.results import Nearest

_ELEMENTS_AT_ONCE = 1 << 20


class Thinning(NamedTuple):
    """A search among the `kept` columns only, (M,), and how its result becomes that of the whole search.

    In a search of rows among themselves, row i has the neighbours of the kept row at `stand_ins[i]`, (N,).
    """

    kept: np.ndarray
    stand_ins: np.ndarray | None

    def restore(self, thinned: Nearest) -> Nearest:
        """The result of the whole search."""
        device = thinned.columns.device
        columns = torch.from_numpy(self.kept).to(device)[thinned.columns]
        if self.stand_ins is None:
            return Nearest(thinned.distances, columns)
        stand_ins = torch.from_numpy(self.stand_ins).to(device)
        return Nearest(thinned.distances[stand_ins], columns[stand_ins])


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
        stand_ins = kept.cumsum() - 1
        stand_ins[self.rows[surplus]] = stand_ins[self.rows[surplus - self.ranks[surplus] + most - 1]]
        return Thinning(np.flatnonzero(kept), stand_ins if rows_too else None)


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
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1]) + 1  # the positions in `order` that repeat the one before
    follows = np.zeros(len(order) + 1, bool)
    for span in spans(len(repeats), step):
        some = repeats[as_slice(span)]
        follows[some] = identical(table.take(order[some]), table.take(order[some - 1])).cpu().numpy()
    members = np.flatnonzero(follows[:-1] | follows[1:])
    firsts = np.maximum.accumulate(np.where(follows[members], 0, members))
    return Copies(order[members], members - firsts)
