"""The oddest pictures: those farthest from their nearest neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gpuret.index import Index
from gpuret.ingest.objects import Images
from gpuret.ingest.rules import Box, Range
from gpuret.report.overlays import Outline, Overlay
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import check_count, require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.tasks.neighbours import mean_distance, nearest, nearest_apart, nearest_elsewhere
from gpuret.tasks.pictures import Pictures, enclosing

NEIGHBOURS = 5
ODDEST_SHOWN = 60
ORDINARY_SHOWN = 8


def outliers(
    index: Index,
    queries: Images | None = None,
    *,
    k: int = NEIGHBOURS,
    strict: bool = True,
    value_range: Range | None = None,
    workers: int | None = None,
) -> "Outliers":
    """Score the pictures of an index, or `queries` against an index of good ones.

    A row's score is its mean distance to its `k` nearest rows in other pictures, and a picture has the score of its
    oddest row. The tiles of an index's only picture are compared with those that they do not overlap.
    Raises UsageError if the index is empty, and ImageError for a query that cannot be used. Without `strict`, such
    a query is listed in the result's `skipped`, unless no other is left.
    """
    check_count("k", k)
    now = index.snapshot()
    pictures, everything = Pictures.of_index(now), np.arange(len(now.table))
    require(len(everything), "the index is empty; add pictures to it")
    k = min(k, len(everything))
    if queries is not None:
        pictures, found = Pictures.of_queries(now, queries, value_range, workers=workers, strict=strict)
    with true_float32():
        if queries is not None:
            distances, _ = nearest(now.engine, FeatureTable.of(found.features), everything, k)
        else:
            search = nearest_elsewhere if len(pictures) > 1 else nearest_apart
            distances, _ = search(now.engine, pictures, everything, everything, k)
        row_scores = mean_distance(distances).cpu()
        oddest_rows = np.lexsort((-row_scores.numpy(), pictures.of_row))[pictures.starts[:-1]]
        return Outliers(row_scores[torch.from_numpy(oddest_rows)], row_scores, oddest_rows, pictures)


@dataclass(eq=False, repr=False)
class Outliers(TableResult):
    """How odd each of P pictures is. The table lists them from the oddest down."""

    columns: ClassVar[dict[str, type]] = {
        "rank": int,
        "key": str,
        "score": float,
        "left": int,
        "top": int,
        "width": int,
        "height": int,
    }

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
        keys, scores = self.keys, self.scores.tolist()
        for rank, picture in enumerate(self.order, 1):
            yield rank, keys[picture], scores[picture], *(self.box(picture) or [None] * 4)

    def records(self) -> Iterator[dict[str, Any]]:
        for rank, key, score, *box in self.rows():
            yield {"rank": rank, "key": key, "score": score, "box": None if box[0] is None else box}

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        return self.header, islice(self.rows(), ODDEST_SHOWN)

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
