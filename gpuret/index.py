"""The Index that users hold."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from gpuret.hits import Hits, graph_format
from gpuret.ingest.listing import Item
from gpuret.ingest.roots import Roots
from gpuret.ingest.sources import Images, items_of
from gpuret.ingest.thumbnails import Album
from gpuret.jobs import outputs
from gpuret.jobs.indexing import checked_chunks, nothing_indexable, reattacher, skipped_paths
from gpuret.jobs.pipeline import Stacked, settle_ranges
from gpuret.methods import Method
from gpuret.runtime.device import DeviceLike, Resources
from gpuret.runtime.errors import UsageError, require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.files import PathLike, atomic
from gpuret.runtime.progress import log
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import Features, join, take
from gpuret.search.engine import Engine, Request, Result
from gpuret.search.matrix import blocks, matrix
from gpuret.search.scoring import Scorer
from gpuret.store.catalog import slots_of
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.manifest import Manifest
from gpuret.store.merging import merge
from gpuret.store.settings import Settings, given_values

Memory = int | str | None
_KEPT_QUERIES = 64  # in-memory queries that a result holds on to, to show them


class Index:
    """Pictures as rows of feature tensors, with the settings that made them."""

    def __init__(self, collection: Collection, resources: Resources) -> None:
        self._collection, self._resources = collection, resources

    @classmethod
    def build(
        cls,
        images: Images,
        method: str | Method = "copula",
        *,
        keys: Sequence[str] | None = None,
        strict: bool = False,
        device: DeviceLike = "auto",
        memory: Memory = None,
        **rules: Any,
    ) -> "Index":
        """Index images in memory.

        `rules` are `tile`, `gray`, `max_side`, `value_range`, `bands`, `max_area` and `max_pixels`.
        A picture that cannot be used is listed in `skipped`, or if `strict` raises ImageError.
        """
        settings = Settings.from_values(given_values(rules | {"method": method}))
        index = cls(Collection(settings), Resources.choose(device, memory))
        if not len(index.add(images, keys=keys, strict=strict)):
            raise nothing_indexable(index.skipped)
        index.features  # noqa: B018
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto", memory: Memory = None) -> "Index":
        folder, resources = Folder(path), Resources.choose(device, memory)

        def read(manifest: Manifest) -> "Index":
            index = cls(Collection.open(folder, manifest), resources)
            index.features  # noqa: B018
            return index

        index = folder.consistently(read)
        if index._collection.manifest.unfinished:
            log.warning("%s is still being indexed, or its job was stopped; run that job again to finish it", path)
        return index

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write atomically. Saving back to where the index came from writes only what changed."""
        self._collection.save(path, overwrite)

    def __len__(self) -> int:
        return self._collection.catalog.rows

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} rows, method {self.method.name}, on {self.device}>"

    @property
    def settings(self) -> Settings:
        return self._collection.settings

    @property
    def method(self) -> Method:
        return self.settings.method

    @property
    def device(self) -> torch.device:
        return self._resources.device

    @property
    def skipped(self) -> dict[str, str]:
        return skipped_paths(self._collection)

    @property
    def sources(self) -> dict[str, str]:
        """Label -> folder. A file's key is its source's label and its path within that folder."""
        return dict(self._collection.roots.places)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The black and white values found for deep "integer" and "float" pictures."""
        return dict(self._collection.manifest.ranges)

    @cached_property
    def _order(self) -> tuple[list[str], Tensor]:
        pictures = self._collection.catalog.ordered()
        return [picture.name + tile for picture in pictures for tile in picture.tiles], slots_of(pictures)

    @property
    def keys(self) -> list[str]:
        return self._order[0]

    @property
    def pictures(self) -> list[str]:
        """For each row, the picture it came from: its key without a tile's corner."""
        return list(map(self._collection.catalog.name_of, self.keys))

    @cached_property
    def engine(self) -> Engine:
        return Engine(
            self.method.distance,
            FeatureTable.of(self._collection.features(self._order[1], self._resources)),
            self._resources,
        )

    @property
    def features(self) -> Features:
        return self.engine.features.take(range(len(self)))

    def _changed(self) -> "Index":
        for name in ("_order", "engine"):
            self.__dict__.pop(name, None)
        return self

    def to(self, device: DeviceLike, memory: Memory = None) -> "Index":
        """Move to another device. Features too large for a GPU stay on the host and stream through it."""
        self._resources = Resources.choose(device, memory)
        return self._changed()

    def add(self, images: Images, *, keys: Sequence[str] | None = None, strict: bool = False) -> "Index":
        """Append pictures. Of files already indexed, only changed ones are read; they keep their rows."""
        collection, settings, catalog = self._collection, self.settings, self._collection.catalog
        naming: dict[str, Any] = {"keys": keys, "taken": catalog.pictures, "first_number": len(catalog.pictures)}
        listed = items_of(
            images, collection.roots, banded=bool(settings.rules.bands), reattach=reattacher(collection), **naming
        )
        items: Iterable[Item] = (item for item in listed if not catalog.is_current(item.name, item.stamp))
        if _is_resident(images):
            items = list(items)
        items = settle_ranges(items, settings, ranges := dict(collection.manifest.ranges))
        if isinstance(images, np.ndarray | Tensor) and images.ndim == 4:
            items = Stacked(items, images)
        chunks = list(checked_chunks(items, settings, ranges, collection.roots, self._resources, strict=strict))
        collection.manifest.ranges, epoch = ranges, collection.next_epoch()
        for chunk in chunks:
            collection.record(catalog.addition(chunk, epoch), chunk.features)
        return self._changed()

    def remove(self, keys: str | Iterable[str]) -> "Index":
        """Drop rows. In a tiled index, a key without #top,left stands for all of a picture's tiles."""
        self._collection.record(self._collection.catalog.removal([keys] if isinstance(keys, str) else keys), {})
        return self._changed()

    def merge(self, other: "Index") -> "Index":
        """Append the rows of an index with the same settings."""
        merge(self._collection, other._collection)
        return self._changed()

    def relocate(self, source: str, folder: PathLike) -> None:
        """Say where a source's files are now."""
        self._collection.roots.relocate(source, folder)

    def search(
        self,
        queries: Images,
        k: int | None = None,
        *,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
    ) -> Hits:
        """The k nearest rows (16 by default) for each query, or all within `radius`.

        Against a tiled index, a larger query is cut into tiles and is as near as the nearest of them.
        """
        request, engine = Request.checked(k, radius, shortlist, rerank), self.engine
        roots, kept = Roots(self.sources), dict[str, Item]()

        def noting(items: Iterable[Item]) -> Iterator[Item]:
            for item in items:
                if item.path or len(kept) < _KEPT_QUERIES:
                    kept[item.name] = item
                yield item

        items = noting(items_of(queries, roots, banded=bool(self.settings.rules.bands), in_order=True))
        ranges = self._collection.manifest.ranges
        chunks = list(checked_chunks(items, self.settings, ranges, roots, self._resources, strict=True, query=True))
        pictures = [picture for chunk in chunks for picture in chunk.pictures]
        require(pictures, "there are no pictures among the queries")
        features = self._collection.project(join([chunk.features for chunk in chunks]))
        result = engine.search(features, [len(picture.tiles) for picture in pictures], request)
        return self._hits(result, [picture.name for picture in pictures], kept)

    def search_keys(
        self,
        keys: str | Iterable[str],
        k: int | None = None,
        *,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
    ) -> Hits:
        """Search with rows of the index itself, whose files need not be at hand."""
        request = Request.checked(k, radius, shortlist, rerank)
        keys = [keys] if isinstance(keys, str) else list(keys)
        wanted = set(keys)
        row_of = {key: row for row, key in enumerate(self.keys) if key in wanted}
        for key in keys:
            hint = "; add a tile's corner, as in #0,0" * (key in self._collection.catalog.pictures)
            require(key in row_of, f"key {key!r} is not in the index{hint}")
        rows = torch.tensor([row_of[key] for key in keys], dtype=torch.int64)
        return self._hits(self.engine.search(take(self.features, rows), [1] * len(rows), request), keys)

    def knn(
        self,
        k: int | None = None,
        *,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
    ) -> Hits:
        """The neighbours of every row, itself left out. The matrix is never held."""
        request = Request.checked(k, radius, shortlist, rerank)
        return self._hits(self.engine.knn(request), self.keys)

    def _hits(self, result: Result, queries: list[str], items: dict[str, Item] | None = None) -> Hits:
        shared = (self._collection.roots, self.settings.rules, self._collection.manifest.ranges, self._resources.memory)
        album = Album(*shared, self._collection.catalog.tiled)
        return Hits(*result, queries, self.keys, album if items is None else Album(*shared, False, items), album)

    def _scorer(self, other: "Index | None") -> Scorer:
        if other is None or other is self:
            return self.engine.scorer()
        free = ("tile", "max_side", "value_range", "bands", "max_area")
        if difference := self.settings.difference(other.settings, ignoring=free):
            raise UsageError(f"the indexes cannot be compared: the first has {difference}")
        engine, resources = self.engine, self._resources
        if self._collection.fit:
            columns = other._collection.features_for(self._collection, other._order[1], resources)
        else:
            columns = other.features
        return engine.scorer_to(FeatureTable.of(columns))

    def pairwise(self, other: "Index | None" = None) -> Tensor:
        """The (N, N) matrix of distances, or (N, M) to another index's rows."""
        return matrix(self._scorer(other))

    def pairwise_blocks(self, other: "Index | None" = None) -> Iterator[tuple[slice, slice, Tensor]]:
        """The same matrix as (rows, columns, block), each entry once, within the memory budget."""
        return blocks(self._scorer(other))

    def write_pairwise(self, path: PathLike, other: "Index | None" = None, *, team: Team | None = None) -> None:
        """Stream the matrix to FILE.npy and its keys to FILE.keys.json. An interrupted call resumes."""
        output, scorer = Path(path), self._scorer(other)
        require(output.suffix.lower() == ".npy", f"{path} must end in .npy")

        def write_keys() -> None:
            with atomic(output.with_suffix(".keys.json"), text=True) as file:
                json.dump({"rows": self.keys, "columns": (self if other is None else other).keys}, file, indent=0)

        outputs.write_matrix(scorer, output, team or Team(), write_keys)

    def write_knn(
        self,
        path: PathLike,
        k: int | None = None,
        *,
        radius: float | None = None,
        shortlist: int | None = None,
        rerank: str | None = None,
        team: Team | None = None,
    ) -> Hits | None:
        """`knn`, saved to FILE.npz or FILE.csv. An interrupted call resumes. Only a team's first rank gets hits."""
        graph_format(path)
        request, team = Request.checked(k, radius, shortlist, rerank), team or Team()
        hits = None

        def finish(found: Result) -> None:
            nonlocal hits
            hits = self._hits(found, self.keys)
            hits.save(path)

        outputs.write_knn(self.engine, request, Path(path), team, finish)
        return hits

    def export(self, path: PathLike) -> None:
        """Write `keys` and each feature as plain arrays in FILE.npz."""
        require(Path(path).suffix.lower() == ".npz", f"{path} must end in .npz")
        arrays: dict[str, Any] = {name: value.cpu().numpy() for name, value in self.features.items()}
        with atomic(path) as file:
            np.savez(file, keys=np.array(self.keys, dtype=str), **arrays)


def _is_resident(images: Images) -> bool:
    """Whether listing all the images first reads none of them."""
    if isinstance(images, list | tuple):
        return all(map(_is_resident, images))
    return isinstance(images, str | Path | np.ndarray | Tensor | Image)
