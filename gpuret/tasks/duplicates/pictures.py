"""Sources -> one thumbnail for each file, with what its path and its bytes say about it."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from gpuret.ingest.folders import Lister
from gpuret.ingest.listing import Listing, Member
from gpuret.ingest.objects import Images
from gpuret.ingest.ranges import ValueRanges
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Rules
from gpuret.ingest.sources import Naming, list_images
from gpuret.ingest.thumbnails import ThumbnailSource
from gpuret.jobs.chunks import Chunk, SkipReporter
from gpuret.jobs.extraction import Extraction
from gpuret.jobs.queries import KEPT_OBJECTS
from gpuret.report.views import Shown, WholeViews
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.tensors import Features, join, take
from gpuret.store.rows import RowTable
from gpuret.tasks.duplicates.thumbnails import Thumbnails

_AGAINST = 1 << 40  # added to the places of the pictures in `against`


class OnDisk(NamedTuple):
    """What the file system says of a picture."""

    identity: object
    """Equal for all paths to one file."""
    size: int = 0
    """In bytes, or 0 if unknown."""
    is_link: bool = False


@dataclass
class ThumbnailSet:
    """N pictures: the images in order, and then those in `against`. Tensors are on the CPU."""

    table: RowTable
    """A row for the first page of each."""
    features: Features
    """Those of `Thumbnails`."""
    has_more_pages: np.ndarray
    sources: list[Any]
    """As in a Listing, or None for an object that was not kept."""
    shown: Shown
    skipped: dict[str, str]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def is_against(self) -> np.ndarray:
        """(N,): whether each is in `against`."""
        return self.table.files["place"] >= _AGAINST

    @property
    def sizes(self) -> Tensor:
        """(N, 2): heights and widths, as floats."""
        return torch.from_numpy(self.table.rows["size"]).float()

    def path(self, number: int) -> str | None:
        """The path of a picture that is a file of its own."""
        return source if isinstance(source := self.sources[number], str) else None

    def on_disk(self, number: int) -> OnDisk:
        """What identifies a picture's file, and the bytes that it takes."""
        source = self.sources[number]
        if isinstance(source, Member):
            size = 0 if source.path.lower().endswith(".parquet") else source.locator[1]
            return OnDisk((source.stamp, source.locator), size)
        if isinstance(source, str):
            with suppress(OSError):
                size = os.stat(source).st_size
                return OnDisk(int(self.table.files["stamp"][number]), size, os.path.islink(source))
            return OnDisk(number, is_link=True)  # it has gone since it was read, so no real file gives way to it
        return OnDisk(number, len(source) if isinstance(source, bytes) else 0)

    def identical_sets(self) -> list[list[int]]:
        """All pictures, in sets that need no comparing: the same bytes, thumbnail or flat colour."""
        thumbnails, sizes = self.features["thumbnail"].numpy(), self.table.rows["size"].tolist()
        colours, flat = self.features["colour"].tolist(), self.features["is_flat"].tolist()
        sets: dict[object, list[int]] = {}
        by_digest: dict[int, list[int]] = {}
        for number, digest in enumerate(self.table.files["digest"].tolist()):
            if digest and digest in by_digest:
                by_digest[digest].append(number)
                continue
            if self.has_more_pages[number]:
                contents: object = "pages", number
            elif flat[number]:
                contents = colours[number]
            else:
                contents = xxhash.xxh3_128_intdigest(thumbnails[number].tobytes()), colours[number], *sizes[number]
            by_digest[digest] = sets.setdefault(contents, [])
            by_digest[digest].append(number)
        return list(sets.values())


def read_pictures(
    images: Images, against: Images | None, rules: Rules, resources: Resources, workers: int | None, strict: bool
) -> ThumbnailSet:
    """Decode each picture once. Raises GpuretError if either collection has none that can be used."""
    tables: list[RowTable] = []
    parts: list[Features] = []
    page_counts: list[np.ndarray] = []
    sources: dict[str, Any] = {}
    skipped: dict[str, str] = {}
    with closing(Extraction(Thumbnails(), rules, ValueRanges(rules.value_range), resources, workers)) as job:
        lister = Lister(Roots(), job.reader)
        reporter = SkipReporter(lister, strict)

        def listings(images: Images, first_place: int) -> Iterator[Listing]:
            for listing in list_images(images, lister, Naming(), bool(rules.bands), in_order=False):
                listing.facts["place"] += first_place
                if first_place and listing.in_memory:
                    listing.names = [f"against/{name}" for name in listing.names]
                kept = listing.names[: max(0, KEPT_OBJECTS - len(sources))] if listing.lent else listing.names
                sources.update((name, listing.source(position)) for position, name in enumerate(kept))
                yield listing

        def both() -> Iterator[Listing]:
            yield from listings(images, 0)
            if against is not None:
                yield from listings(against, _AGAINST)

        def collect(chunk: Chunk) -> None:
            skipped.update(reporter.report(chunk))
            if len(chunk.origins):
                table = chunk.table(tiled=False)
                firsts = table.first_rows[:-1]
                tables.append(table.take(firsts))
                parts.append(take(chunk.features, torch.from_numpy(firsts)))
                page_counts.append(np.diff(table.first_rows) + table.files["left_out"])

        job.run(both(), collect, stop_at_problem=strict)

    table = RowTable.join(tables or [RowTable.empty(tiled=False)])
    places, names = table.files["place"], table.names.strings()
    for what, is_there in (("images", places < _AGAINST), ("sources in against", places >= _AGAINST)):
        if not is_there.any() and (what == "images" or against is not None):
            cause = "; {}: {}".format(*next(iter(skipped.items()))) if skipped else ""
            raise GpuretError(f"found no usable picture among the {what}{cause}")
    order = np.array(sorted(range(len(names)), key=list(zip(places.tolist(), names)).__getitem__))
    features = join(parts)
    parts.clear()
    keys = [names[number] for number in order.tolist()]
    found = [sources.get(key) for key in keys]
    shown = Shown(keys, WholeViews(found), ThumbnailSource(rules, job.reader.plan.ranges))
    has_more_pages = np.concatenate(page_counts)[order] > 1
    return ThumbnailSet(
        table.take(order), take(features, torch.from_numpy(order)), has_more_pages, found, shown, skipped
    )
