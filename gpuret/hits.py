"""The result of a search."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gpuret.report.gallery import gallery
from gpuret.report.hit_table import HitTable
from gpuret.report.outputs import check_output, output_file, output_suffix
from gpuret.report.page import save_page
from gpuret.report.result import TABLE_SUFFIXES, counted
from gpuret.report.tables import write_json, write_parquet
from gpuret.report.views import Shown
from gpuret.runtime.files import PathLike
from gpuret.runtime.tensors import spans

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_matrix

NOTEBOOK_QUERIES = 12
_KEYS_AT_ONCE = 1 << 16


@dataclass(eq=False)
class Hits:
    """Each query's neighbours, nearest first.

    `distances` and `indices` are (Q, k). After a search by radius they are flat, and query i owns
    the entries from `indptr[i]` to `indptr[i + 1]`.
    """

    shown_queries: Shown = field(repr=False)
    shown_rows: Shown = field(repr=False)
    distances: Tensor
    indices: Tensor
    indptr: Tensor | None = None
    _: KW_ONLY
    leaves_self_out: bool = field(default=False, repr=False)
    """Whether query i is row i, and is not among its own hits."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Key -> why that query cannot be used, and is not among the Q."""

    def __len__(self) -> int:
        return len(self.shown_queries)

    @cached_property
    def queries(self) -> list[str]:
        """The key of each query."""
        return list(self.shown_queries.keys)

    def _flat(self) -> tuple[np.ndarray, np.ndarray]:
        return self.indices.flatten().cpu().numpy(), self.distances.flatten().cpu().numpy()

    def _bounds(self) -> np.ndarray:
        if self.indptr is None:
            return np.arange(len(self) + 1) * self.indices.shape[1]
        return self.indptr.cpu().numpy()

    def __iter__(self) -> Iterator[tuple[str, list[tuple[str, float]]]]:
        """Each query's key, with its hits' keys and distances."""
        (indices, distances), bounds = self._flat(), self._bounds()
        for span in spans(len(self), _KEYS_AT_ONCE * len(self) // max(1, len(indices))):
            part = slice(bounds[span.start], bounds[span.stop])
            hits = list(zip(self.shown_rows.keys_at(indices[part]), distances[part].tolist()))
            ends = (bounds[span.start : span.stop + 1] - part.start).tolist()
            for query, start, stop in zip(self.shown_queries.keys_at(np.array(span)), ends, ends[1:]):
                yield query, hits[start:stop]

    @cached_property
    def keys(self) -> list[list[str]]:
        """For each query, the keys of its hits."""
        return [[key for key, _ in hits] for _, hits in self]

    def to_sparse(self) -> "csr_matrix":
        """The (Q, N) graph that scikit-learn takes as precomputed: rows sorted by distance, zeros kept.

        In a `knn` graph each row also lists itself, at distance 0, as scikit-learn expects.
        """
        from scipy.sparse import csr_matrix

        (indices, distances), bounds = self._flat(), self._bounds()
        if self.leaves_self_out:
            indices, distances = (
                np.insert(indices, bounds[:-1], np.arange(len(self))),
                np.insert(distances, bounds[:-1], 0),
            )
            bounds = bounds + np.arange(len(bounds))
        return csr_matrix((distances, indices, bounds), shape=(len(self), len(self.shown_rows)), copy=True)

    def _table(self) -> HitTable:
        return HitTable(self.shown_queries, self.shown_rows, self._bounds(), *self._flat())

    def to_arrow(self) -> "pa.Table":
        """A row for each hit: `query`, `rank`, `key`, `distance`, a tile's box on disk, `query_path` and `path`."""
        import pyarrow as pa

        return pa.Table.from_batches(self._table().batches())

    def write(self, file: IO[str], format: str) -> None:
        """Write "csv" or "json" to an open text file."""
        if format == "json":
            write_json(file, self._table().records())
        else:
            self._table().write_csv(file)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write FILE.csv, FILE.json, FILE.parquet or FILE.npz.

        The arrays in the last are `indices`, `distances` and `keys`, with `indptr` for a radius, and `queries` unless
        these are the rows themselves. Raises StoreError rather than replace a file that is not an earlier output,
        unless `overwrite`.
        """
        format = graph_format(path)
        with output_file(path, format in ("csv", "json"), overwrite) as file:
            if format == "npz":
                np.savez(file, **self._arrays())
            elif format == "parquet":
                write_parquet(file, self._table().batches())
            else:
                self.write(file, format)

    def _arrays(self) -> dict[str, Any]:
        tensors = {"indices": self.indices, "distances": self.distances, "indptr": self.indptr}
        arrays = {name: value.cpu().numpy() for name, value in tensors.items() if value is not None}
        if not self.leaves_self_out:
            arrays["queries"] = np.array(self.queries, dtype=str)
        return {"keys": np.array(list(self.shown_rows.keys), dtype=str), **arrays}

    def summary(self) -> str:
        """What was found, in a sentence."""
        return f"{counted(self.indices.numel(), 'hit')} for {counted(len(self), 'query', 'queries')}."

    def quantiles(self, shares: tuple[float, ...] = (0.01, 0.1, 0.5, 0.9, 0.99)) -> dict[str, dict[float, float]]:
        """Quantiles of the distance to the nearest neighbour and to all neighbours, to help choose a radius."""
        distances, bounds = self.distances.flatten().cpu().numpy(), self._bounds()
        sets = {"nearest": distances[bounds[:-1][np.diff(bounds) > 0]], "all": distances}
        return {name: dict(zip(shares, np.quantile(d, shares).tolist())) for name, d in sets.items() if len(d)}

    def to_html(self, max_queries: int | None = None, page: bool = True) -> str:
        """A self-contained page with each query beside thumbnails of its hits."""
        bounds = self._bounds()[: None if max_queries is None else max_queries + 1]
        return gallery(self.shown_queries, self.shown_rows, bounds, *self._flat(), page)

    def save_html(self, path: PathLike, overwrite: bool = False) -> None:
        """Write that page."""
        check_output(path, overwrite=overwrite)
        save_page(path, self.to_html(), overwrite)

    def _repr_html_(self) -> str:
        return self.to_html(NOTEBOOK_QUERIES, page=False)


def graph_format(path: PathLike) -> str:
    """The format that a path's suffix asks for: "npz" or that of a table. Raises UsageError for another suffix."""
    return output_suffix(path, ".npz", *TABLE_SUFFIXES)[1:]
