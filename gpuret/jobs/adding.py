"""The job that adds pictures to an index. `Index.add` runs it in memory, and `index_into` on a folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpuret.ingest.folders import Lister
from gpuret.ingest.listing import Listing
from gpuret.ingest.objects import Images
from gpuret.ingest.ranges import ValueRanges
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Range, Rules
from gpuret.ingest.sources import list_images
from gpuret.jobs.chunks import Chunk, SkipReporter
from gpuret.jobs.extraction import Extraction
from gpuret.jobs.selection import Reattacher, Selection
from gpuret.methods.vectors import NO_PICTURES, Vectors
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import require
from gpuret.runtime.ranks import Team
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.rows import Change, RowTable

_LONGEST_LOT = 2048


class Adding:
    """Lists images, reads those that the collection lacks, and records their rows in it. It must be closed.

    `value_range` is that of these pictures, whatever the index's is. `folder` is where the collection is stored.
    """

    def __init__(
        self,
        collection: Collection,
        resources: Resources,
        *,
        strict: bool,
        workers: int | None,
        value_range: Range | None,
        folder: Folder | None = None,
    ) -> None:
        settings = collection.settings
        require(not isinstance(settings.method, Vectors), f"{NO_PICTURES}, to gpuret import")
        self._collection, self._strict, self._folder, self._table = collection, strict, folder, collection.table
        ranges = collection.value_ranges(value_range and Rules(value_range=value_range).value_range)
        self._extraction = Extraction(settings.method, settings.rules, ranges, resources, workers)
        self.lister = Lister(collection.roots, self._extraction.reader, Reattacher(collection))
        self.selection = Selection(collection, folder)
        self._reporter = SkipReporter(self.lister, strict)

    def close(self) -> None:
        """End the workers."""
        self._extraction.close()

    def listings(self, images: Images, keys: Sequence[str] | None) -> Iterator[Listing]:
        """What there is to read."""
        if keys is not None:
            self.lister.roots, self.lister.reattach = Roots(), None  # such files belong to no source
        naming = self.selection.naming(keys)
        banded = bool(self._collection.settings.rules.bands)
        selection, is_resumed = self.selection, bool(self._folder) and self._collection.manifest.ranges_checked
        for listing in list_images(images, self.lister, naming, banded, in_order=False):
            todo = selection(listing)
            # A few new files in an indexed source are no sample of their own, and may all be dark.
            are_few = 10 * selection.new <= selection.unchanged
            self._extraction.reader.are_indexed = is_resumed or are_few or bool(self._collection.damaged)
            yield todo

    def run(self, listings: Iterable[Listing], team: Team | None = None) -> None:
        """Read and record. The ranks of a `team` share the first rank's listings."""
        how: dict[str, Any] = {"timed": bool(self._folder), "stop_at_problem": self._strict}
        if team and team.size > 1:
            listings, share = self._shared(listings, team)
            how |= {"share": share, "quiet": not team.is_first}
        self._extraction.run(listings, self._record, **how)

    def _shared(self, listings: Iterable[Listing], team: Team) -> tuple[Iterator[Listing], int]:
        """This rank's lots, claimed one at a time so that even a few large files are shared; and their likely size."""
        reader, collection = self._extraction.reader, self._collection

        def plan() -> tuple[list[Listing], ValueRanges, Any]:
            todo = [listing for listing in listings if len(listing)]
            ranges = replace(reader.settle_ranges(todo), is_final=True)
            if todo:
                self._note_ranges()
                collection.commit_manifest()
            return todo, ranges, collection.described()

        todo, ranges, manifest = team.broadcast_from_first(plan)
        if not team.is_first:
            collection.manifest, collection.roots = manifest, Roots(manifest.sources)
            self.lister.roots = collection.roots
        reader.plan = replace(reader.plan, ranges=ranges)
        total = sum(map(len, todo))
        step = max(1, min(_LONGEST_LOT, total // (32 * team.size)))
        # A compressed archive is shared only if there are too few to go round.
        is_whole = [listing.sequential and len(todo) >= 4 * team.size for listing in todo]
        lots = [
            (listing, slice(None) if whole else slice(start, start + step))
            for listing, whole in zip(todo, is_whole)
            for start in ([0] if whole else range(0, len(listing), step))
        ]
        return (lots[lot][0][lots[lot][1]] for lot in team.claim_work(len(lots))), total // team.size

    def _note_ranges(self) -> None:
        ranges, manifest = self._extraction.reader.plan.ranges, self._collection.manifest
        manifest.ranges, manifest.whites = ranges.found, ranges.whites
        manifest.ranges_checked |= bool(self._folder and ranges.sampled)
        manifest.has_stated_ranges |= ranges.stated not in (None, ranges.rule)

    def _record(self, chunk: Chunk) -> None:
        table, collection, pictures = self._table, self._collection, chunk.pictures
        facts, problems = pictures.facts, self._reporter.report(chunk)
        self._note_ranges()
        files = table.names.find(pictures.names)
        same = facts["is_same"]
        if same.any():  # only their stamps have changed
            kept = table.take(table.rows_of(files[same])).with_files(
                stamp=facts["stamp"][same], digest=facts["digest"][same]
            )
            collection.record(Change(kept))
        # A file keeps its rows while it is out of reach, and loses them once its contents are known to differ.
        earlier = table.files["digest"][files] if len(table.names) else 0
        is_usable = np.array([reason is None for reason in pictures.sources])
        is_replaced = (files >= 0) & ~same & (is_usable | ((facts["digest"] != earlier) & (facts["digest"] != 0)))
        skipped: dict[str, str | None] = {n: why for n, why in problems.items() if self.selection.skipped.get(n) != why}
        dropped = table.slots[table.rows_of(files[is_replaced])]
        collection.record(Change(chunk.table(table.tiled), dropped, skipped), chunk.features)

    def tidy(self, prune: bool) -> int:
        """Forget the skips that no longer hold, and if `prune` drop the files that are gone. Returns how many."""
        table = self._table
        gone = self.selection.gone(self.lister) if prune else np.empty(0, np.int64)
        forgotten = [
            *self.selection.stale_skips(self.lister),
            *self.selection.skipped.keys() & table.names.strings(gone),
        ]
        self._collection.record(
            Change(RowTable.empty(table.tiled), table.slots[table.rows_of(gone)], dict.fromkeys(forgotten))
        )
        return len(gone)


def add_pictures(
    collection: Collection, resources: Resources, images: Images, keys: Sequence[str] | None, **how: Any
) -> None:
    """Run the whole job on a collection in memory. `how` is the `strict`, `workers` and `value_range` of `Adding`."""
    with closing(Adding(collection, resources, **how)) as job:
        collection.begin_epoch()
        job.run(job.listings(images, keys))
        job.tidy(prune=False)
