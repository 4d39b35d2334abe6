"""The Index that users hold."""

import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuret.decode.rules import Box, Range, Rules
from gpuret.hits import Hits, graph_format
from gpuret.jobs import outputs
from gpuret.jobs.adding import add_pictures
from gpuret.jobs.exporting import write_arrays
from gpuret.jobs.importing import add_vectors
from gpuret.jobs.indexing import nothing_indexable
from gpuret.jobs.merging import merge
from gpuret.jobs.upkeep import drop_keys
from gpuret.methods import Method, Vectors
from gpuret.report.outputs import check_output, output_file, output_suffix
from gpuret.runtime.device import DeviceLike, Resources, cpu_by_default, true_float32
from gpuret.runtime.errors import UsageError, require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.files import PathLike
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import Features, take
from gpuret.search.engine import Engine, Request
from gpuret.search.matrix import blocks, matrix
from gpuret.search.results import Result
from gpuret.snapshot import Snapshot
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs
from gpuret.sources.urls import is_url
from gpuret.sources.vectors import Matrix
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder, check_outside_indexes
from gpuret.store.manifest import Manifest
from gpuret.store.settings import Settings, given_values

Memory = int | str | None


class Index:
    """Pictures as N rows of feature tensors, with the settings that made them.

    Make one with `Index.build`, `Index.from_vectors` or `Index.load`. Threads may change and search one index
    at the same time: a search sees the rows as they were when it began. An index can be pickled.
    """

    def __init__(self, collection: Collection, resources: Resources) -> None:
        self._collection, self._resources = collection, resources
        self._snapshot: Snapshot | None = None
        self._change_lock, self._snapshot_lock = threading.RLock(), threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        with self._snapshot_lock:
            return type(self), (self._collection.copy(), self._resources)

    @classmethod
    def build(
        cls,
        images: Images,
        method: str | Method = "copula",
        *,
        keys: Sequence[str] | None = None,
        include: Globs = None,
        exclude: Globs = None,
        tile: int | None = None,
        stride: int | None = None,
        edges: bool = True,
        gray: bool = False,
        max_side: int | None = None,
        value_range: Range | None = None,
        no_data: float | None = None,
        bands: int | Sequence[int] | None = None,
        pages: str = "all",
        max_area: int | None = None,
        max_pixels: int | None = None,
        strict: bool = False,
        device: DeviceLike = "auto",
        memory: Memory = None,
        workers: int | None = None,
        **options: Any,
    ) -> "Index":
        """Index images in memory.

        `images` are paths, URLs, folders, archives, PIL images, encoded bytes, arrays (H, W) or (H, W, C), tensors
        (C, H, W), batches of either, or any iterable of these, such as a Dataset or DataLoader. `keys` names them.
        `include` and `exclude` are patterns such as "*_mask.png" that choose among files and members of archives.
        `method` is a name or an object, and `options` are its own. The keywords from `tile` to `max_pixels` are
        the picture rules of docs/inputs.md. `memory` is the working memory, such as "2G", and `workers` the
        number of decoding processes.

        A picture that cannot be used is listed in `skipped`, or if `strict` raises ImageError.
        Raises UsageError for a wrong argument, and GpuretError if no picture can be used.
        """
        cutting = {"tile": tile, "stride": stride, "edges": edges, "max_side": max_side, "pages": pages}
        values = {
            "gray": gray,
            "value_range": value_range,
            "no_data": no_data,
            "bands": bands,
            "max_area": max_area,
            "max_pixels": max_pixels,
        }
        settings = Settings.from_values(given_values(options | cutting | values | {"method": method}))
        resources = Resources.choose(device, memory)
        index = cls(Collection(settings.pinned()), resources)
        index.add(
            images, keys=keys, include=include, exclude=exclude, strict=strict, workers=workers, value_range=value_range
        )
        if not len(index):
            raise nothing_indexable(index.skipped)
        index.snapshot()
        return index

    @classmethod
    def from_vectors(
        cls,
        x: Any,
        keys: Any = None,
        distance: str = "euclidean",
        *,
        device: DeviceLike = "auto",
        memory: Memory = None,
    ) -> "Index":
        """Index N vectors that were made elsewhere. They are copied, and stay float64 if float32 would round them.

        `x` is an array or a tensor (N, D), or files or folders of them. `keys` has a text for each vector, or is a file
        or a folder of lists; by default they come with the files, or are "0", "1" and so on. `distance` is "euclidean",
        or "cosine" for 1 minus the cosine. Where other indexes take pictures, this one takes vectors.

        Raises UsageError for a wrong shape or key, a value that is not finite, or under "cosine" a vector of zeros.
        """
        resources, matrix = Resources.choose(device, memory), Matrix.read(x, keys=keys)
        collection = Collection(Settings(matrix.method(distance), Rules()))
        add_vectors(collection, matrix)
        index = cls(collection, resources)
        index.snapshot()
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto", memory: Memory = None) -> "Index":
        """Open a stored index. Its features are verified and memory-mapped.

        Raises StoreError if it is damaged, or its method is not installed.
        """
        folder, resources = Folder(path), Resources.choose(device, memory)

        def read(manifest: Manifest) -> "Index":
            index = cls(Collection.open(folder, manifest), resources)
            index.snapshot()
            return index

        index = folder.consistently(read)
        folder.warn_if_unfinished(index._collection.manifest)
        return index

    @cpu_by_default()
    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write atomically. Saving back to where the index came from writes only what changed.

        Raises StoreError if the folder holds another index, or this one has changed there, unless `overwrite`.
        """
        check_outside_indexes(path)
        folder = Folder(path)
        with self._change_lock, folder.writing():
            with self._snapshot_lock:
                before, collection = self._collection, self._collection.copy()
            collection.write(folder, overwrite=overwrite, device=self.device)
            with self._snapshot_lock:
                is_current = self._snapshot and self._snapshot.collection is before
                self._snapshot = self._snapshot.of_same_rows(collection) if self._snapshot and is_current else None
                self._collection = collection

    @cpu_by_default()
    def snapshot(self) -> Snapshot:
        """The rows as they are now, calibrated and ready for search. Later changes do not touch it."""
        with self._snapshot_lock:
            if not self._snapshot or self._snapshot.collection is not self._collection:
                self._snapshot = Snapshot.of(self._collection, self._resources, self._snapshot)
            return self._snapshot

    @contextmanager
    def _changing(self) -> Iterator[Collection]:
        """A copy of the contents, which takes their place if no error is raised."""
        with self._change_lock:
            with self._snapshot_lock:
                collection = self._collection.copy()
            yield collection
            with self._snapshot_lock:
                self._collection = collection

    def __len__(self) -> int:
        with self._snapshot_lock:
            return len(self._collection.table)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} rows, method {self.method.name}, on {self.device}>"

    @property
    def settings(self) -> Settings:
        """The method and the picture rules."""
        return self._collection.settings

    @property
    def method(self) -> Method | Vectors:
        """The method, whose fields are its options."""
        return self.settings.method

    @property
    def device(self) -> torch.device:
        """Where searches run."""
        return self._resources.device

    @property
    def skipped(self) -> dict[str, str]:
        """Path -> why that picture has no rows."""
        with self._snapshot_lock:
            return self._collection.skipped_paths()

    @property
    def sources(self) -> dict[str, str]:
        """Label -> folder. A file's key is its source's label and its path within that folder."""
        return dict(self._collection.roots.folders)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The black and white values found for deep "integer" and "float" pictures."""
        return dict(self._collection.manifest.ranges)

    @property
    def keys(self) -> list[str]:
        """The key of each row. The list is made when it is first asked for; searching does not need it."""
        return self.snapshot().key_list

    @property
    def pictures(self) -> list[str]:
        """For each row, the picture it came from: its key without a tile's corner."""
        return self.snapshot().picture_list()

    @property
    def features(self) -> Features:
        """One tensor for each feature, (N, ...), on the index's device if they fit there."""
        return self.snapshot().whole_features

    @property
    def engine(self) -> Engine:
        """What searches the rows as they are now."""
        return self.snapshot().engine

    def to(self, device: DeviceLike, memory: Memory = None) -> "Index":
        """Move to another device. Features too large for a GPU stay on the host and stream through it."""
        with self._snapshot_lock:
            self._resources, self._snapshot = Resources.choose(device, memory), None
        return self

    def add(
        self,
        images: Images,
        *,
        keys: Sequence[str] | None = None,
        include: Globs = None,
        exclude: Globs = None,
        strict: bool = False,
        workers: int | None = None,
        value_range: Range | None = None,
    ) -> "Index":
        """Append pictures, as `build` takes them. Of files already indexed, only changed ones are read.

        `value_range` states the black and white of these pictures, if they are not in the index's range.
        An index of imported vectors takes more vectors. If an error is raised, nothing is added.
        """
        with self._changing() as collection:
            if self.settings.input == "vectors":
                collection.begin_epoch()
                add_vectors(collection, Matrix.read(images, self.settings.vectors.dims, keys=keys))
            else:
                add_pictures(
                    collection,
                    self._resources,
                    images,
                    keys,
                    include=include,
                    exclude=exclude,
                    strict=strict,
                    workers=workers,
                    value_range=value_range,
                )
        return self

    def remove(self, keys: str | Iterable[str]) -> "Index":
        """Drop rows. The name of a file, a page or a folder/ stands for all its rows.

        Raises UsageError for an unknown key.
        """
        with self._changing() as collection:
            drop_keys(collection, keys)
        return self

    @cpu_by_default()
    def merge(self, other: "Index") -> "Index":
        """Append the rows of an index with the same settings. Raises StoreError if they cannot be merged."""
        with other._snapshot_lock:
            theirs = other._collection.copy()
        with self._changing() as collection:
            merge(collection, theirs)
        return self

    def relocate(self, source: str, folder: PathLike) -> None:
        """Say where the files of the source with that label are now."""
        with self._changing() as collection:
            collection.roots.relocate(source, folder)

    def transform(self, images: Images, *, value_range: Range | None = None, workers: int | None = None) -> Features:
        """The features of new pictures in this index's own space, each (M, ...) on its device. Nothing is added.

        They compare with `features`. The pictures keep the order given, and in a tiled index each has the rows that
        `add` would give it: its tiles, row by row. Raises ImageError for a picture that cannot be used.
        """
        found, rules = self.snapshot().extract(images, value_range, workers=workers), self.settings.rules
        if rules.edges:
            return found.features
        corners = found.table.rows["box"][:, :2]
        is_on_grid = (corners % (rules.stride or rules.tile) == 0).all(1)  # a query is always covered to its edges
        return take(found.features, torch.from_numpy(np.flatnonzero(is_on_grid)))

    def search(
        self,
        queries: Images,
        k: int | None = None,
        *,
        box: Box | None = None,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
        strict: bool = True,
        value_range: Range | None = None,
        workers: int | None = None,
    ) -> Hits:
        """The k nearest rows (16 by default) for each of Q queries, or all within `radius`.

        `box` is the part of each query to use: (left, top, width, height) in its upright pixels.
        Against a tiled index, a larger query is cut into tiles and is as near as the nearest of them.
        An index of imported vectors takes vectors, (Q, D) or (D,), or a file of them.
        `shortlist` scores only that many candidates exactly, and `rerank` may be "diffusion".
        Raises ImageError for a query that cannot be used. Without `strict`, such a query is listed in the result's
        `skipped`, unless no other is left.
        """
        request, now = Request.checked(k, radius, shortlist, rerank), self.snapshot()
        for query in queries if isinstance(queries, list | tuple) else [queries]:
            if (
                isinstance(query, str)
                and not (is_url(query) or os.path.lexists(query))
                and now.keys.find([query])[0] >= 0
            ):
                raise UsageError(f"{query} is a key and not a file; search for it with --key, or search_keys")
        found = now.extract(queries, value_range, box=box, workers=workers, strict=strict)
        with true_float32():
            result = now.engine.search(FeatureTable.of(found.features), request, found.sizes)
        return Hits(now.shown_queries(found), now.shown, *result, skipped=found.skipped)

    def search_keys(
        self,
        keys: str | Iterable[str],
        k: int | None = None,
        *,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
    ) -> Hits:
        """`search` with rows of the index itself, whose files need not be at hand."""
        request, now = Request.checked(k, radius, shortlist, rerank), self.snapshot()
        rows = now.keys.rows([keys] if isinstance(keys, str) else list(keys))
        with true_float32():
            result = now.engine.search(FeatureTable.of(now.engine.features.take(rows)), request)
        return Hits(now.shown.subset(rows), now.shown, *result)

    def knn(
        self,
        k: int | None = None,
        *,
        other: "Index | None" = None,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
    ) -> Hits:
        """The neighbours of every row among the rest, or among an `other` index's rows. The matrix is never held.

        Raises UsageError if the other index has another method.
        """
        request, (now, columns) = _knn_request(k, radius, shortlist, rerank), self._with(other)
        with true_float32():
            result = columns.engine.search(columns.queries_from(now), request)
        return Hits(now.shown, columns.shown, *result, leaves_self_out=columns is now)

    def _with(self, other: "Index | None") -> tuple[Snapshot, Snapshot]:
        now = self.snapshot()
        return now, now if other is None or other is self else other.snapshot()

    def pairwise(self, other: "Index | None" = None) -> Tensor:
        """The (N, N) matrix of distances, or (N, M) to another index's rows."""
        now, columns = self._with(other)
        with true_float32():
            return matrix(now.scorer_to(columns))

    def pairwise_blocks(self, other: "Index | None" = None) -> Iterator[tuple[slice, slice, Tensor]]:
        """The same matrix as (rows, columns, block), each entry once, within the memory budget."""
        now, columns = self._with(other)
        parts = blocks(now.scorer_to(columns))
        return iter(true_float32()(lambda: next(parts, None)), None)

    def write_pairwise(
        self, path: PathLike, other: "Index | None" = None, *, team: Team | None = None, overwrite: bool = False
    ) -> None:
        """Stream the matrix to FILE.npy and its keys to FILE.keys.json. An interrupted call resumes.

        Raises StoreError rather than replace a file that is not an earlier output, unless `overwrite`.
        """
        output_suffix(path, ".npy")
        keys_path = check_output(Path(path).with_suffix(".keys.json"), overwrite=overwrite)
        output, (now, columns) = check_output(path, overwrite=overwrite), self._with(other)

        def write_keys() -> None:
            with output_file(keys_path, text=True, overwrite=overwrite) as file:
                json.dump({"rows": now.key_list, "columns": columns.key_list}, file, indent=0)
                # An older matrix must never lie beside the new keys.
                check_output(output, overwrite=overwrite).unlink(missing_ok=True)

        with true_float32():
            outputs.write_matrix(now.scorer_to(columns), output, team or Team(), write_keys)

    def write_knn(
        self,
        path: PathLike,
        k: int | None = None,
        *,
        other: "Index | None" = None,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
        team: Team | None = None,
        overwrite: bool = False,
    ) -> Hits | None:
        """`knn`, saved as by `Hits.save`. An interrupted call resumes. Only a team's first rank gets hits."""
        graph_format(path)
        check_output(path, overwrite=overwrite)
        request, (now, columns) = _knn_request(k, radius, shortlist, rerank), self._with(other)
        hits = None

        def finish(result: Result) -> None:
            nonlocal hits
            hits = Hits(now.shown, columns.shown, *result, leaves_self_out=columns is now)
            hits.save(path, overwrite)

        with true_float32():
            outputs.write_knn(columns.engine, request, Path(path), team or Team(), finish, columns.queries_from(now))
        return hits

    def export(self, path: PathLike, overwrite: bool = False) -> None:
        """Write `keys` (N,) and each feature (N, ...) as plain arrays in FILE.npz."""
        now = self.snapshot()
        write_arrays(path, now.keys, now.engine.features, overwrite)


def _knn_request(k: int | None, radius: float | None, shortlist: int | None, rerank: str | None) -> Request:
    require(not isinstance(k, Index), "give the second index by name, as in knn(8, other=index)")
    return Request.checked(k, radius, shortlist, rerank)
