"""The oddest pictures: those farthest from their nearest neighbours."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gpuret.decode.rules import Box, Range
from gpuret.index import Index
from gpuret.report.overlays import Outline, Overlay
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import check_count, require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.sources.objects import Images
from gpuret.tasks.neighbours import Nearest, mean_distance, nearest, nearest_apart, nearest_elsewhere, searched_again
from gpuret.tasks.pictures import BOX_COLUMNS, Pictures, enclosing, with_box
from gpuret.tasks.twins import own_pictures

NEIGHBOURS = 5
ODDEST_SHOWN = 60
ORDINARY_SHOWN = 8
_KIND = 0.01  # the largest share of a collection that cannot hide itself
_BEYOND = 2.0  # leaves room for two kinds that resemble each other, or for a sample's error
_SAMPLE = 2048
_ROWS_AT_ONCE = 1 << 15


def outliers(
    index: Index,
    queries: Images | None = None,
    *,
    k: int | None = None,
    strict: bool = True,
    value_range: Range | None = None,
    workers: int | None = None,
) -> "Outliers":
    """Score the pictures of an index, or `queries` against an index of good ones.

    A row's score is its mean distance to its `k` nearest rows in other pictures, and a picture has the score of its
    oddest row. A query that is in the index is scored without its own rows. The tiles of an index's only picture are
    compared with those that they do not overlap. Without `k` it is 5, and among an index's own pictures the score
    also rises for a small group that keeps to itself, so that odd pictures of one kind do not hide each other.

    Raises UsageError if the index is empty, and ImageError for a query that cannot be used. Without `strict`, such
    a query is listed in the result's `skipped`, unless no other is left.
    """
    if k is not None:
        check_count("k", k)
    now = index.snapshot()
    indexed = pictures = Pictures.of_index(now)
    everything = np.arange(len(now.table))
    require(len(everything), "the index is empty; add pictures to it")
    count = min(k or NEIGHBOURS, len(everything))
    search = partial(nearest_elsewhere if len(indexed) > 1 else nearest_apart, now.engine, indexed)
    if queries is not None:
        pictures, described = Pictures.of_queries(now, queries, value_range, workers=workers, strict=strict)
    with true_float32():
        if queries is not None:
            features = FeatureTable.of(described.features)
            found = nearest(now.engine, features, everything, count)
            own = own_pictures(now, indexed, pictures, features, found)
            found = searched_again(found, own.owners >= 0, lambda which: search(own.take(which), everything, count))
            row_scores = mean_distance(found[0]).cpu()
        elif k is None and len(everything) * _KIND >= 2:
            row_scores = _unhidden(*_near_and_far(indexed, search))
        else:
            row_scores = mean_distance(search(everything, everything, count)[0]).cpu()
        oddest_rows = np.lexsort((-row_scores.numpy(), pictures.of_row))[pictures.starts[:-1]]
        return Outliers(row_scores[torch.from_numpy(oddest_rows)], row_scores, oddest_rows, pictures)


def _near_and_far(pictures: Pictures, search: Callable[..., Nearest]) -> tuple[Tensor, Tensor]:
    """Each row's mean distance to its nearest, and its distance to a row too far down its list to be of a rare kind.

    Both are (N,) on the CPU. In a large index, a sample of the rows stands in for the long lists.
    """
    rows, sizes = np.arange(len(pictures.table)), np.sort(np.diff(pictures.starts))[::-1]
    largest_kind = max(_KIND, sizes[: int(_KIND * len(sizes))].sum() / len(rows))  # its pictures may be the largest
    share = min(_BEYOND * largest_kind, 0.25)

    def farthest(distances: Tensor) -> Tensor:
        return distances.where(distances.isfinite(), -torch.inf).amax(1).cpu()

    if len(rows) <= 4 * _SAMPLE:
        distances, _ = search(rows, rows, max(NEIGHBOURS, math.ceil(share * len(rows))))
        return mean_distance(distances[:, :NEIGHBOURS]).cpu(), farthest(distances)
    near = mean_distance(search(rows, rows, NEIGHBOURS)[0]).cpu()
    bounds = np.linspace(0, len(rows), _SAMPLE + 1).astype(np.int64)
    sample, rank = np.random.default_rng(0).integers(bounds[:-1], bounds[1:]), math.ceil(share * _SAMPLE)
    parts = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
    return near, torch.cat([farthest(search(part, sample, rank, quiet=True)[0]) for part in parts])


def _unhidden(near: Tensor, far: Tensor) -> Tensor:
    """`near` where it is at least the usual share of `far`. As it falls from there to 0, the score rises to `far`."""
    usual_ratio = (far / near).where(near > 0, torch.nan).nanmedian().nan_to_num(1, 1, 1).clamp_min(1)
    return torch.maximum(near, far - (usual_ratio - 1) * near)


@dataclass(eq=False, repr=False)
class Outliers(TableResult):
    """How odd each of P pictures is. The table lists them from the oddest down."""

    columns: ClassVar[dict[str, type]] = {"rank": int, "key": str, "score": float, **BOX_COLUMNS, "path": str}

    scores: Tensor
    """(P,) on the CPU, in the order of `keys`. Higher is odder."""
    row_scores: Tensor
    """(N,), for each tile."""
    _oddest_rows: np.ndarray
    _pictures: Pictures

    @property
    def skipped(self) -> dict[str, str]:
        """Key -> why that query cannot be used, and has no result."""
        return self._pictures.skipped

    @property
    def keys(self) -> list[str]:
        """The key of each picture."""
        return self._pictures.keys

    @property
    def order(self) -> list[int]:
        """The pictures' numbers, oddest first."""
        return np.argsort(-self.scores.numpy(), kind="stable").tolist()

    def box(self, picture: int) -> Box | None:
        """The oddest tile of the picture with that number, or None if the index has no tiles."""
        boxes = self._pictures.boxes(self._oddest_rows[[picture]]) if self._pictures.table.tiled else None
        return None if boxes is None else enclosing(boxes)

    def rows(self) -> Iterator[Sequence[Any]]:
        keys, scores, order = self.keys, self.scores.tolist(), self.order
        paths = self._pictures.shown.paths_at(self._oddest_rows[order])
        for rank, (picture, path) in enumerate(zip(order, paths), 1):
            yield rank, keys[picture], scores[picture], *(self.box(picture) or [None] * 4), path

    def records(self) -> Iterator[dict[str, Any]]:
        return map(with_box, super().records())

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        return self.header[:-1], (row[:-1] for row in islice(self.rows(), ODDEST_SHOWN))

    def summary(self) -> str:
        scores = self.scores.numpy()
        text = f"{counted(len(scores), 'picture')} scored. The oddest has {scores.max():.3g}"
        return f"{text}, and the median is {np.median(scores):.3g}."

    def report(self) -> Report:
        order, row_scores = self.order, self.row_scores.numpy()
        usual, highest = np.median(row_scores), row_scores.max()

        def card(rank: int) -> Card:
            row, box = int(self._oddest_rows[order[rank]]), self.box(order[rank])
            heat = (row_scores[self._pictures.page_rows(row)] - usual) / (highest - usual or 1)
            overlay = Overlay(outlines=[Outline(box)], heat=heat.clip(0)) if box else None
            return self._pictures.card(row, f"{rank + 1:,} · score {row_scores[row]:.3g}", overlay=overlay)

        text = "The box is the oddest tile. Point at a picture to see it bare." if self._pictures.table.tiled else ""
        sections = [Section("Oddest first", map(card, range(len(order))[:ODDEST_SHOWN]), len(order), text)]
        if len(order) > 2 * ODDEST_SHOWN:
            middle = range(len(order) // 2, len(order))[:ORDINARY_SHOWN]
            sections.append(Section("Ordinary pictures, for comparison", map(card, middle)))
        return Report("Outliers", self.summary(), sections)
