"""The result of a search."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from gpuret.ingest.thumbnails import Album
from gpuret.report.gallery import gallery
from gpuret.report.tables import write_csv
from gpuret.runtime.errors import require
from gpuret.runtime.files import PathLike, atomic

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

NOTEBOOK_QUERIES = 12


@dataclass(eq=False)
class Hits:
    """Each query's neighbours, nearest first.

    `distances` and `indices` are (Q, k). After a search by radius they are flat, and query i owns
    the entries from `indptr[i]` to `indptr[i + 1]`.
    """

    distances: Tensor
    indices: Tensor
    indptr: Tensor | None
    queries: list[str] = field(repr=False)
    index_keys: list[str] = field(repr=False)
    query_album: Album = field(repr=False)
    hit_album: Album = field(repr=False)

    def __len__(self) -> int:
        return len(self.queries)

    def _bounds(self) -> np.ndarray:
        if self.indptr is None:
            return np.arange(len(self) + 1) * self.indices.shape[1]
        return self.indptr.cpu().numpy()

    def __iter__(self) -> Iterator[tuple[str, list[tuple[str, float]]]]:
        """Each query's key, with its hits' keys and distances."""
        indices, distances = (values.flatten().cpu().numpy() for values in (self.indices, self.distances))
        bounds = self._bounds()
        for query, start, stop in zip(self.queries, bounds, bounds[1:]):
            keys = map(self.index_keys.__getitem__, indices[start:stop].tolist())
            yield query, list(zip(keys, distances[start:stop].tolist()))

    @cached_property
    def keys(self) -> list[list[str]]:
        return [[key for key, _ in hits] for _, hits in self]

    def to_sparse(self) -> "csr_matrix":
        """The (Q, N) graph that scikit-learn takes as precomputed: rows sorted by distance, zeros kept."""
        from scipy.sparse import csr_matrix

        parts = (values.flatten().cpu().numpy().copy() for values in (self.distances, self.indices))
        return csr_matrix((*parts, self._bounds()), shape=(len(self), len(self.index_keys)))

    def table(self) -> tuple[list[str], Iterator[tuple[str, int, str, str]]]:
        rows = ((q, rank, key, f"{d:.9g}") for q, hits in self for rank, (key, d) in enumerate(hits, 1))
        return ["query", "rank", "key", "distance"], rows

    def save(self, path: PathLike) -> None:
        """Write FILE.npz (`indices`, `distances`, `keys`, and `indptr` for a radius) or FILE.csv."""
        as_csv = graph_format(path) == ".csv"
        with atomic(path, text=as_csv) as file:
            if as_csv:
                write_csv(file, *self.table())  # type: ignore[arg-type]
                return
            tensors = {"indices": self.indices, "distances": self.distances, "indptr": self.indptr}
            arrays = {name: value.cpu().numpy() for name, value in tensors.items() if value is not None}
            np.savez(file, keys=np.array(self.index_keys, dtype=str), **arrays)  # type: ignore[arg-type]

    def quantiles(self, shares: tuple[float, ...] = (0.01, 0.1, 0.5, 0.9, 0.99)) -> dict[str, dict[float, float]]:
        """Quantiles of the distance to the nearest neighbour and to all neighbours, to help choose a radius."""
        distances, bounds = self.distances.flatten().cpu().numpy(), self._bounds()
        sets = {"nearest": distances[bounds[:-1][np.diff(bounds) > 0]], "all": distances}
        return {name: dict(zip(shares, np.quantile(d, shares).tolist())) for name, d in sets.items() if len(d)}

    def to_html(self, max_queries: int | None = None, page: bool = True) -> str:
        """A self-contained page with each query beside thumbnails of its hits."""
        return gallery(self, len(self), self.query_album, self.hit_album, max_queries, page)

    def save_html(self, path: PathLike) -> None:
        page = self.to_html()
        with atomic(path, text=True) as file:
            file.write(page)

    def _repr_html_(self) -> str:
        return self.to_html(NOTEBOOK_QUERIES, page=False)


def graph_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    require(suffix in (".npz", ".csv"), f"{path} must end in .npz or .csv")
    return suffix
