"""The job that adds pictures to an index. `Index.add` runs it in memory, and `index_into` on a folder."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Range, Rules
from gpuret.jobs.absence import Absence
from gpuret.jobs.chunks import Chunk, SkipReporter
from gpuret.jobs.extraction import Extraction
from gpuret.jobs.fingerprints import Fingerprinter
from gpuret.jobs.moves import Reattacher, follow_files
from gpuret.jobs.selection import Selection
from gpuret.methods.vectors import NO_PICTURES, Vectors
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import require
from gpuret.runtime.ranks import Team
from gpuret.sources.digests import ABSENT
from gpuret.sources.folders import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.naming import list_images
from gpuret.sources.objects import Images
from gpuret.sources.roots import Roots
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.rows import Change, RowTable, apply_changes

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
        self._collection, self._strict, self._folder = collection, strict, folder
        self.table = collection.table
        """The rows as the job found them, but with the files that have moved under their new names."""
        self._moves: list[Change] = []
        self._recording = threading.Lock()
        ranges = collection.value_ranges(value_range and Rules(value_range=value_range).value_range)
        self._extraction = Extraction(settings.method, settings.rules, ranges, resources, workers)
        self._fingerprints = Fingerprinter(self._extraction.reader)
        self.lister = Lister(collection.roots, self._extraction.reader, Reattacher(collection, self._fingerprints))
        self._left_unfinished = collection.manifest.unfinished_sources
        self.selection = Selection(collection, folder)
        self._reporter = SkipReporter(self.lister, strict)

    def close(self) -> None:
        """End the workers."""
        self._extraction.close()

    def listings(self, images: Images, keys: Sequence[str] | None) -> Iterator[Listing]:
        """What there is to read. Files that have moved get their new names, and the sources count as unfinished."""
        if keys is not None:
            self.lister.roots, self.lister.reattach = Roots(), None  # such files belong to no source
        naming = self.selection.naming(keys)
        banded = bool(self._collection.settings.rules.bands)
        manifest, selection, first_key, named = self._collection.manifest, self.selection, list[str](), None
        was_checked, held = bool(self._folder) and manifest.ranges_checked, list[Listing]()

        def ready(todo: Listing) -> Listing:
            # What a stopped job found of its value range holds only for its own sources.
            is_resumed = was_checked and self._left_unfinished in ([], manifest.unfinished_sources)
            # A few new files in an indexed source are no sample of their own, and may all be dark.
            are_few = 10 * selection.new <= selection.unchanged + selection.moved
            self._extraction.reader.are_indexed = is_resumed or are_few or bool(self._collection.damaged)
            return todo

        for listing in list_images(images, self.lister, naming, banded, in_order=False):
            has_no_source = listing.in_memory or keys is not None
            first_key = first_key or (listing.names[:1] if has_no_source else [])
            if self._folder and named != (now := first_key + (self.lister.named if keys is None else [])):
                manifest.unfinished_sources, named = list(dict.fromkeys(self._left_unfinished + now)), now
            todo = selection(listing)
            if has_no_source or not (len(todo) and len(self.table)):
                yield ready(todo)
            else:
                held.append(todo)  # whether a file has moved shows only when all are listed
        if held:
            change, held = follow_files(
                held, selection, self._absence(), self._fingerprints, self._collection.first_place
            )
            with self._recording:
                self._collection.record(change)
                self._take_moves([change])
            yield from map(ready, held)

    def _take_moves(self, moves: list[Change]) -> None:
        self._moves, self.table = moves, apply_changes(Change(self.table), moves).added

    def _absence(self) -> Absence:
        return Absence(self.lister, self.selection, self._collection.manifest.mounts)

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

        def plan() -> tuple[list[Listing], ValueRanges, Any, list[Change]]:
            todo = [listing for listing in listings if len(listing)]
            ranges = replace(reader.settle_ranges(todo), is_final=True)
            if todo:
                self._note_ranges()
                collection.commit_manifest()
            return todo, ranges, collection.described(), self._moves

        todo, ranges, manifest, moves = team.broadcast_from_first(plan)
        if not team.is_first:
            collection.manifest, collection.roots = manifest, Roots(manifest.sources)
            self.lister.roots = collection.roots
            self._take_moves(moves)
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
        with self._recording:
            self._record_alone(chunk)

    def _record_alone(self, chunk: Chunk) -> None:
        table, collection, pictures = self.table, self._collection, chunk.pictures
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
        """Forget the skips and stopped jobs that no longer count, and note which files are gone and what is mounted.

        If `prune`, the files that are gone lose their rows. Returns how many.
        """
        collection, table, manifest = self._collection, self.selection.table, self._collection.manifest
        if self.lister.roots is not collection.roots:  # files that were given keys speak for no source
            self.lister = Lister(collection.roots, self.lister.reader)
        absence = self._absence()
        gone = absence.gone(prune)
        forgotten = self.selection.stale_skips(self.lister)
        if prune:
            forgotten += self.selection.skipped.keys() & table.names.strings(gone)
            change = Change(RowTable.empty(table.tiled), table.slots[table.rows_of(gone)], dict.fromkeys(forgotten))
        else:
            marked = gone[table.files["stamp"][gone] > ABSENT]
            kept = table.take(table.rows_of(marked)).with_files(stamp=np.full(len(marked), ABSENT))
            change = Change(kept, skipped=dict.fromkeys(forgotten))
        collection.record(change)
        manifest.mounts = dict.fromkeys(absence.mount_points(), manifest.epoch) | manifest.mounts
        undone = (name for name in self._left_unfinished if name in self.selection.unlisted)
        manifest.leave_unfinished([name for name in undone if not absence.has_covered(name)])
        return len(gone) * prune


def add_pictures(
    collection: Collection, resources: Resources, images: Images, keys: Sequence[str] | None, **how: Any
) -> None:
    """Run the whole job on a collection in memory. `how` is the `strict`, `workers` and `value_range` of `Adding`."""
    with closing(Adding(collection, resources, **how)) as job:
        collection.begin_epoch()
        job.run(job.listings(images, keys))
        job.tidy(prune=False)
