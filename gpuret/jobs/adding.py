"""The job that adds pictures to an index. `Index.add` runs it in memory, and `index_into` on a folder."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from gpuret.decode.rules import Range
from gpuret.jobs.absence import Absence
from gpuret.jobs.fingerprints import Fingerprinter
from gpuret.jobs.moves import Reattacher, follow_files
from gpuret.jobs.selection import Selection
from gpuret.pipeline.assembly import Batch
from gpuret.pipeline.extract import extract
from gpuret.pipeline.scheduler import Scheduler
from gpuret.runtime.device import Resources
from gpuret.runtime.ranks import Team
from gpuret.runtime.threads import single_core_pool
from gpuret.sources.digests import ABSENT
from gpuret.sources.lister import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs, Patterns
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.manifest import Manifest
from gpuret.store.rows import Change, RowTable, apply_changes


class Adding:
    """Lists images, reads those that the collection lacks, and records their rows in it.

    `folder` is where the collection is stored. The ranks of a `team` share the first rank's listings.
    """

    def __init__(self, collection: Collection, folder: Folder | None = None, team: Team | None = None) -> None:
        self._collection, self._folder, self._team = collection, folder, team or Team()
        self._table = collection.table
        """The rows as the job found them, but with the files that have moved under their new names."""
        self._moves: list[Change] = []
        self._writing: Future[None] | None = None
        self._left_unfinished = collection.manifest.unfinished_sources
        self.selection = Selection(collection, folder)
        self.lister = Lister(collection.roots)

    def run(
        self,
        images: Images,
        resources: Resources,
        keys: Sequence[str] | None = None,
        *,
        include: Globs = None,
        exclude: Globs = None,
        strict: bool = False,
        workers: int | None = None,
        value_range: Range | None = None,
    ) -> None:
        """Read and record. The arguments are those of `Index.add`."""
        collection, settings = self._collection, self._collection.settings
        with closing(Scheduler(settings.extractor, resources, workers)) as scheduler:
            fingerprints = Fingerprinter([self._table], scheduler)
            self.lister.reattach = Reattacher(collection, fingerprints)
            self.lister.has_archive = self.selection.has_archive
            lister = self.lister if keys is None else Lister()  # files that are given keys belong to no source
            lister.naming, lister.patterns = self.selection.naming(keys), Patterns(include, exclude)
            batches = extract(
                images,
                settings.extractor,
                settings.rules,
                resources,
                ranges=collection.value_ranges(value_range),
                workers=scheduler,
                lister=lister,
                select=partial(self._select, has_keys=keys is not None, fingerprints=fingerprints),
                team=self._team,
                strict=strict,
                timed=bool(self._folder),
            )
            try:
                for batch in batches:  # one is written while the next is made
                    self._finish_writing()
                    self._writing = single_core_pool("write", 1).submit(self._record, batch)
                self._finish_writing()
            finally:
                batches.close()
                wait(filter(None, [self._writing]))

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _select(self, listings: Iterator[Listing], has_keys: bool, fingerprints: Fingerprinter) -> Iterable[Listing]:
        """What there is to read. In a team the first rank finds that out, and the others take on its state."""
        collection, todo = self._collection, self._new_and_changed(listings, has_keys, fingerprints)
        if self._team.size == 1:
            return todo

        def plan() -> tuple[list[Listing], Manifest, list[Change]]:
            if found := [listing for listing in todo if len(listing)]:
                collection.commit_manifest()
            return found, collection.described(), self._moves

        shared, manifest, moves = self._team.broadcast_from_first(plan)
        if not self._team.is_first:
            collection.manifest = manifest
            collection.roots.replace(manifest.sources)
            self._table = apply_changes(Change(self._table), moves).added
        return shared

    def _new_and_changed(
        self, listings: Iterator[Listing], has_keys: bool, fingerprints: Fingerprinter
    ) -> Iterator[Listing]:
        """Files that have moved get their new names, and the sources count as unfinished."""
        manifest, selection, first_key, named = self._collection.manifest, self.selection, list[str](), None
        was_checked, held = bool(self._folder) and manifest.ranges_checked, list[Listing]()

        def ready(todo: Listing) -> Listing:
            # What a stopped job found of its value range holds only for its own sources.
            is_resumed = was_checked and self._left_unfinished in ([], manifest.unfinished_sources)
            # A few new files in an indexed source are no sample of their own, and may all be dark.
            are_few = 10 * selection.new <= selection.unchanged + selection.moved
            todo.facts["is_in_range"] = is_resumed or are_few or bool(self._collection.damaged)
            return todo

        for listing in listings:
            first_key = first_key or (listing.names[:1] if listing.in_memory or has_keys else [])
            if self._folder and named != (now := first_key + self.lister.named):
                manifest.unfinished_sources, named = list(dict.fromkeys(self._left_unfinished + now)), now
            todo = selection(listing)
            if listing.in_memory or not (len(todo) and len(self._table)):
                yield ready(todo)
            else:
                held.append(todo)  # whether a file has moved shows only when all are listed
        if held:
            change, held = follow_files(held, selection, self._absence(), fingerprints, self._collection.first_place)
            self._finish_writing()
            self._collection.record(change)
            self._moves, self._table = [change], apply_changes(Change(self._table), [change]).added
            yield from map(ready, held)

    def _absence(self) -> Absence:
        return Absence(self.lister, self.selection, self._collection.manifest.mounts)

    def _record(self, batch: Batch) -> None:
        table, manifest, ranges, facts = self._table, self._collection.manifest, batch.ranges, batch.pictures.facts
        manifest.ranges, manifest.whites = ranges.found, ranges.whites
        manifest.ranges_checked |= bool(self._folder and ranges.is_settled)
        manifest.has_stated_ranges |= ranges.stated not in (None, ranges.rules.value_range)
        # A file keeps its rows while it is out of reach, and loses them once its contents are known to differ.
        files = table.names.find(batch.pictures.names)
        earlier = table.files["digest"][files] if len(table.names) else 0
        is_usable = np.array([error is None for error in batch.pictures.errors])
        is_replaced = (files >= 0) & (is_usable | ((facts["digest"] != earlier) & (facts["digest"] != 0)))
        known = self.selection.skipped
        skipped: dict[str, str | None] = {name: why for name, why in batch.errors.items() if known.get(name) != why}
        dropped = table.slots[table.rows_of(files[is_replaced])]
        self._collection.record(Change(RowTable.of_batch(batch, table.tiled), dropped, skipped), batch.features)

    def tidy(self, prune: bool) -> int:
        """Forget the skips and stopped jobs that no longer count, and note which files are gone and what is mounted.

        If `prune`, the files that are gone lose their rows. Returns how many.
        """
        collection, table, manifest = self._collection, self.selection.table, self._collection.manifest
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
    """Run the whole job on a collection in memory. `how` are the keywords of `Adding.run`."""
    job = Adding(collection)
    collection.begin_epoch()
    job.run(images, resources, keys, **how)
    job.tidy(prune=False)
