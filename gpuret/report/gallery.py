"""The page of a search: each query beside its hits."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gpuret.report.page import MAX_PICTURES, Card, Report, Section, cards, render
from gpuret.report.views import Shown

SHOWN_WHOLE = 50_000
"""A search with up to this many pictures is shown whole. Of a larger one, the page shows the start."""


def gallery(
    queries: Shown, rows: Shown, bounds: np.ndarray, hits: np.ndarray, distances: np.ndarray, page: bool
) -> str:
    """The first queries, of which query i has the `hits` and `distances` from `bounds[i]` to `bounds[i + 1]`."""

    def sections() -> Iterator[Section]:
        for query, (start, stop) in enumerate(pairwise(bounds)):
            notes = (f"{rank} · distance {value:.3g}" for rank, value in enumerate(distances[start:stop], 1))
            text = "No hits." if start == stop else ""
            yield Section("", cards(rows, hits[start:stop], notes), stop - start, text, Card(queries, query, "Query"))

    pictures = len(bounds) - 1 + int(bounds[-1])
    report = Report("Search results", "Each query's hits, nearest first.", sections(), len(queries), "queries")
    return render([report], pictures if pictures <= SHOWN_WHOLE else MAX_PICTURES, page)
