"""Describing pictures, or taking in vectors, that are not added to an index."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Box, Rules
from gpuret.jobs.chunks import Chunk, SkipReporter
from gpuret.jobs.extraction import Extraction
from gpuret.methods.base import Extractor
from gpuret.methods.vectors import Vectors
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features, join, take
from gpuret.sources.folders import Lister
from gpuret.sources.key_lists import read_keys
from gpuret.sources.listing import Listing
from gpuret.sources.naming import Naming, list_images
from gpuret.sources.objects import Images
from gpuret.sources.roots import Roots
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
    sources: list[Any]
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


def describe(
    images: Images,
    extractor: Extractor,
    rules: Rules,
    ranges: ValueRanges,
    resources: Resources,
    *,
    workers: int | None = None,
    box: Box | None = None,
    strict: bool = True,
    roots: Roots | None = None,
    indexed: Names | None = None,
    convert: Callable[[Features], Features] = lambda features: features,
) -> Queries:
    """Extract and `convert` all pictures' features. Raises ImageError for the first that cannot be used.

    Without `strict`, such pictures are warned of and skipped, unless no other is left.
    Files are named as `roots` names them. Those among the `indexed` are taken to be in the index's value range.
    """
    tables: list[RowTable] = []
    features: list[Features] = []
    sources: dict[int, Any] = {}
    with_problems: list[Chunk] = []
    with closing(Extraction(extractor, rules, ranges, resources, workers, box)) as job:
        lister = Lister(Roots(roots.places if roots else None), job.reader)
        job.reader.are_indexed = indexed is not None

        def listings() -> Iterator[Listing]:
            for listing in list_images(images, lister, Naming(), bool(rules.bands), in_order=True):
                if job.reader.are_indexed and indexed is not None:
                    job.reader.are_indexed = not listing.in_memory and bool((indexed.find(listing.names) >= 0).all())
                kept = max(0, KEPT_OBJECTS - len(sources)) if listing.in_memory else len(listing)
                sources.update(
                    (place, listing.source(i)) for i, place in enumerate(listing.facts["place"][:kept].tolist())
                )
                yield listing

        def collect(chunk: Chunk) -> None:
            if strict:
                SkipReporter(lister, strict).report(chunk)
            elif any(chunk.pictures.sources):
                with_problems.append(replace(chunk, features={}))
            if chunk.features:
                tables.append(chunk.table(bool(rules.tile)))
                features.append(convert(chunk.features))

        job.run(listings(), collect, on_device=True, stop_at_problem=strict)
    reporter = SkipReporter(lister, strict=not tables)
    skipped = {key: reason for chunk in with_problems for key, reason in reporter.report(chunk).items()}
    require(tables, "there are no pictures among the queries")
    table, rows = RowTable.join(tables), join(features)
    if (np.diff(table.files["place"]) < 0).any():
        order = table.rows_of(np.argsort(table.files["place"]))
        table, rows = table.take(order), take(rows, torch.from_numpy(order))
    shown = [sources.get(place) for place in table.files["place"].tolist()]
    return Queries(table.with_slots(np.arange(len(table))), rows, shown, job.reader.plan.ranges, box, skipped)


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


def describe_queries(
    images: Images, collection: Collection, resources: Resources, value_range: Any = None, box: Any = None, **how: Any
) -> Queries:
    """Pictures, or the same `box` of each, by a collection's rules and in the space of its features.

    `how` may be `workers` and `strict`, as for `describe`.
    """
    settings, projection = collection.settings, collection.projection
    if isinstance(settings.method, Vectors):
        require(box is None, "a box takes part of a picture, and this index holds imported vectors; leave it out")
        return _vector_queries(images, settings.method, resources)
    ranges = collection.value_ranges(replace(settings.rules, value_range=value_range).value_range, query=True)
    how |= {
        "box": None if box is None else checked_box(box),
        "roots": collection.roots,
        "indexed": None if collection.manifest.has_stated_ranges else collection.table.names,
    }
    how |= {"convert": projection.project} if projection else {}
    return describe(images, settings.method, settings.rules, ranges, resources, **how)


def _vector_queries(vectors: Any, method: Vectors, resources: Resources) -> Queries:
    """Vectors (Q, D) as queries. They keep their own precision, and are named by their file's keys or by number."""
    matrix = Matrix.read(vectors, method.dims)
    dtype, numbers = matrix.method(method.metric).dtype, np.arange(len(matrix))
    matrix.check(method.metric, dtype)
    names = Naming().take(len(matrix)) if matrix.keys is None else read_keys(matrix.keys, len(matrix))
    table = RowTable.of(names, {}, {"file": numbers, "slot": numbers}, tiled=False)
    features = {"vector": torch.from_numpy(matrix.rows(numbers, dtype)).to(resources.device)}
    return Queries(table, features, [None] * len(matrix), ValueRanges())
