"""The features of pictures, or vectors, that are not added to an index."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Box, Rules
from gpuret.methods.base import Extractor
from gpuret.methods.vectors import Vectors
from gpuret.pipeline.assembly import SkipReporter
from gpuret.pipeline.extract import extract
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features, join, take
from gpuret.sources.lister import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.naming import Naming
from gpuret.sources.objects import Images
from gpuret.sources.roots import Roots
from gpuret.sources.source import Source
from gpuret.sources.vectors import Matrix
from gpuret.store.collection import Collection
from gpuret.store.names import Names
from gpuret.store.rows import RowTable

KEPT_OBJECTS = 64  # queries in memory that a result holds on to, to show them


@dataclass
class Queries:
    """Q pictures in the order given, with their N rows on the device."""

    table: RowTable
    """A file for each query. Names may repeat."""
    features: Features
    sources: list[Source | None]
    """For each query what a thumbnail is drawn from, or None."""
    ranges: ValueRanges
    box: Box | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    """Key -> why that query cannot be used, and is not among the Q."""

    @property
    def names(self) -> list[str]:
        """The key of each query."""
        return self.table.names.strings()

    @property
    def sizes(self) -> list[int]:
        """The number of rows of each query."""
        return np.diff(self.table.first_rows).tolist()


def extract_in_order(
    images: Images,
    extractor: Extractor,
    ranges: ValueRanges,
    resources: Resources,
    *,
    strict: bool = True,
    roots: Roots | None = None,
    indexed: Names | None = None,
    convert: Callable[[Features], Features] = lambda features: features,
    **how: Any,
) -> Queries:
    """Extract and `convert` all pictures' features. Raises ImageError for the first that cannot be used.

    Without `strict`, such pictures are warned of and skipped, unless no other is left.
    Files are named as `roots` names them. Those among the `indexed` are taken to be in the index's value range.
    `how` are further keywords of `extract`.
    """
    lister, sources = Lister(Roots(roots.folders if roots else None), in_order=True), dict[int, Source | None]()

    def noting_sources(listings: Iterator[Listing]) -> Iterator[Listing]:
        for listing in listings:
            if indexed is not None and not listing.in_memory:
                listing.facts["is_in_range"] = indexed.find(listing.names) >= 0
            kept = max(0, KEPT_OBJECTS - len(sources)) if listing.in_memory else len(listing)
            sources.update(zip(listing.facts["place"][:kept].tolist(), listing.sources))
            yield listing

    tables, features, skipped = list[RowTable](), list[Features](), dict[str, str]()
    how |= {"lister": lister, "select": noting_sources, "strict": strict, "warn": False, "on_device": True}
    with closing(extract(images, extractor, ranges.rules, resources, ranges=ranges, **how)) as batches:
        for batch in batches:
            ranges, skipped = batch.ranges, skipped | batch.errors
            if batch.features:
                tables.append(RowTable.of_batch(batch, bool(ranges.rules.tile) or extractor.gives_boxes))
                with true_float32():
                    features.append(convert(batch.features))
    SkipReporter(lister.roots, strict=not tables).report(skipped)
    require(tables, "there are no pictures among the queries")
    table, rows = RowTable.join(tables), join(features)
    if (np.diff(table.files["place"]) < 0).any():
        order = table.rows_of(np.argsort(table.files["place"]))
        table, rows = table.take(order), take(rows, torch.from_numpy(order))
    shown = [sources.get(place) for place in table.files["place"].tolist()]
    return Queries(table.with_slots(np.arange(len(table))), rows, shown, ranges, how.get("box"), skipped)


def checked_box(box: Any) -> Box:
    """A user's box as four ints. Raises UsageError. Whether it fits a picture is seen when that is read."""
    values = box.tolist() if hasattr(box, "tolist") else box
    is_four = isinstance(values, list | tuple) and len(values) == 4
    is_whole = is_four and all(isinstance(v, Integral) or (isinstance(v, float) and v.is_integer()) for v in values)
    require(is_whole, f"box={box!r} must be four whole numbers: left, top, width and height")
    left, top, width, height = map(int, values)
    require(min(left, top) >= 0, f"the box {left},{top},{width},{height} starts outside the picture")
    require(min(width, height) > 0, f"the box {left},{top},{width},{height} needs a width and a height of 1 or more")
    return left, top, width, height


def extract_queries(
    images: Images, collection: Collection, resources: Resources, value_range: Any = None, box: Any = None, **how: Any
) -> Queries:
    """Pictures, or the same `box` of each, by a collection's rules and in the space of its features.

    `how` may be `workers` and `strict`, as for `extract_in_order`.
    """
    settings, projection = collection.settings, collection.projection
    if settings.input == "vectors":
        require(box is None, "a box takes part of a picture, and this index holds imported vectors; leave it out")
        return _vector_queries(images, settings.vectors, resources)
    how |= {
        "box": None if box is None else checked_box(box),
        "is_query": True,
        "roots": collection.roots,
        "indexed": None if collection.manifest.has_stated_ranges else collection.table.names,
    }
    how |= {"convert": projection.project} if projection else {}
    return extract_in_order(images, settings.extractor, collection.value_ranges(value_range), resources, **how)


def _vector_queries(vectors: Any, method: Vectors, resources: Resources) -> Queries:
    """Vectors (Q, D) as queries. They keep their own precision, and are named by their file's keys or by number."""
    matrix = Matrix.read(vectors, method.dims)
    dtype, numbers = matrix.method(method.metric).dtype, np.arange(len(matrix))
    rows = np.concatenate(list(matrix.checked(method.metric, dtype)))
    names = matrix.keys or Naming().take(len(matrix))
    table = RowTable.of(names, {}, {"file": numbers, "slot": numbers}, tiled=False)
    features = {"vector": torch.from_numpy(rows).to(resources.device)}
    return Queries(table, features, [None] * len(matrix), ValueRanges(Rules()))
