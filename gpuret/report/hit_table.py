"""The table of a search, with a row for each hit. It may have many millions, so each name is prepared only once."""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from gpuret.report.tables import arrow_array, csv_cell, csv_line
from gpuret.report.views import Shown
from gpuret.runtime.tensors import as_slice, spans

if TYPE_CHECKING:
    import pyarrow as pa

BOX_COLUMNS: dict[str, type] = dict.fromkeys(("left", "top", "width", "height"), int)
"""The columns of a box in any table."""
_HITS_AT_ONCE = 1 << 17


class HitTable:
    """Query i has the `hits` and `distances` from `bounds[i]` to `bounds[i + 1]`. Hits are positions in `rows`."""

    def __init__(self, queries: Shown, rows: Shown, bounds: np.ndarray, hits: np.ndarray, distances: np.ndarray):
        if len(hits) >= len(rows):
            named = np.arange(len(rows))
        else:
            named, hits = np.unique(hits, return_inverse=True)
        self._keys, self._paths, self._boxes = rows.keys_at(named), rows.paths_at(named), rows.boxes_at(named)
        if queries is rows and len(named) == len(rows):
            self._queries, self._query_paths = self._keys, self._paths
        else:
            self._queries, self._query_paths = list(queries.keys), queries.paths_at(np.arange(len(queries)))
        self._bounds, self._hits, self._distances = bounds, hits, distances
        box = () if self._boxes is None else BOX_COLUMNS
        self.header = ("query", "rank", "key", "distance", *box, "query_path", "path")

    def _parts(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """The queries, ranks, hits and distances of some rows at a time. There is a part even if there is no row."""
        for span in list(spans(len(self._hits), _HITS_AT_ONCE)) or [range(0)]:
            numbers = np.arange(span.start, span.stop)
            queries, part = np.searchsorted(self._bounds, numbers, "right") - 1, as_slice(span)
            yield queries, numbers - self._bounds[queries] + 1, self._hits[part], self._distances[part]

    def _box_list(self) -> list[list[int] | None]:
        return [] if self._boxes is None else [None if box[0] < 0 else box for box in self._boxes.tolist()]

    def write_csv(self, file: IO[str]) -> None:
        """As `tables.write_csv` would."""
        keys, paths = (list(map(csv_cell, names)) for names in (self._keys, self._paths))
        names, homes = keys, paths
        if self._queries is not self._keys:
            names, homes = (list(map(csv_cell, names)) for names in (self._queries, self._query_paths))
        boxes = ["{},{},{},{},".format(*box) if box else ",,,," for box in self._box_list()] or [""] * len(keys)
        file.write(csv_line(self.header))
        for part in self._parts():
            lines = (
                f"{names[query]},{rank},{keys[hit]},{distance:.9g},{boxes[hit]}{homes[query]},{paths[hit]}\r\n"
                for query, rank, hit, distance in zip(*(column.tolist() for column in part))
            )
            file.write("".join(lines))

    def records(self) -> Iterator[dict[str, Any]]:
        """The items of the JSON list: each query with its hits."""
        boxes = self._box_list()
        for query, path, (start, stop) in zip(self._queries, self._query_paths, pairwise(self._bounds.tolist())):
            hits = [
                {"key": self._keys[hit], "distance": distance}
                | ({"box": boxes[hit]} if boxes else {})
                | {"path": self._paths[hit]}
                for hit, distance in zip(self._hits[start:stop].tolist(), self._distances[start:stop].tolist())
            ]
            yield {"query": query, "hits": hits, "query_path": path}

    def batches(self) -> Iterator["pa.RecordBatch"]:
        """The table in one or more parts."""
        import pyarrow as pa

        def lookup(names: list[Any]) -> "pa.Array":
            """With 64-bit offsets, since the names together may pass 2 GiB."""
            parts = (arrow_array(names[as_slice(span)], str) for span in spans(len(names), _HITS_AT_ONCE))
            return pa.chunked_array(parts, "string").cast("large_string").combine_chunks()

        keys, paths = lookup(self._keys), lookup(self._paths)
        names, homes = lookup(self._queries), lookup(self._query_paths)
        for queries, ranks, hits, distances in self._parts():
            query, key, query_path, path = (
                column.take(which).cast("string")
                for column, which in ((names, queries), (keys, hits), (homes, queries), (paths, hits))
            )
            box = () if self._boxes is None else (pa.array(side, mask=side < 0) for side in self._boxes[hits].T)
            yield pa.record_batch([query, ranks, key, distances, *box, query_path, path], list(self.header))
