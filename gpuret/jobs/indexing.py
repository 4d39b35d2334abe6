"""The job that adds pictures to an index. `Index.add` runs it in memory, and `index_into` on a folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuret.ingest.folders import Lister
from gpuret.ingest.listing import Listing
from gpuret.ingest.objects import Images
from gpuret.ingest.ranges import ValueRanges
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Range, Rules
from gpuret.ingest.sources import Naming, list_images
from gpuret.jobs.chunks import Chunk, SkipReporter
from gpuret.jobs.extraction import Extraction
from gpuret.jobs.selection import Reattacher, Selection
from gpuret.methods import Method, check_registered
from gpuret.methods.base import Calibrated
from gpuret.report.outputs import check_outside_indexes
from gpuret.runtime.device import DeviceLike, Resources
from gpuret.runtime.errors import GpuretError, StoreError
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log
from gpuret.runtime.ranks import Team
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.rows import Change, RowTable
from gpuret.store.settings import Settings, given_values

_LONGEST_LOT = 2048
_QUICK_TABLE_ROWS = 1 << 20  # a smaller row table is written after every job, so that it names every shard's rows


@dataclass(frozen=True)
class Summary:
    """What `index_into` did."""

    rows: int
    """Rows in the index after the job."""
    indexed: int
    """Files that were new or changed, and are now indexed."""
    unchanged: int
    skipped: dict[str, str]
    """Path -> why that picture has no rows."""
    pruned: int = 0
    """Files that were gone, and whose rows were dropped."""
    left_out: int = 0
    """Tiles and pages of the index's files that have no row, being mostly missing or too small."""
    passed_over: dict[str, int] = field(default_factory=dict)
    """Files that are not pictures, counted by suffix."""


def nothing_indexable(skipped: dict[str, str]) -> GpuretError:
    """The error for a job that ends without any row."""
    if not skipped:
        return GpuretError("found no pictures; give folders, image files, archives or a list of paths")
    name, reason = next(iter(skipped.items()))
    return GpuretError(f"none of the {len(skipped)} pictures can be indexed; {name}: {reason}")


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
        """What there is to read. A stored index numbers objects from 0, so that running its job again resumes it."""
        if keys is not None:
            self.lister.roots, self.lister.reattach = Roots(), None  # such files belong to no source
        names = self._table.names
        naming = Naming(keys) if self._folder else Naming(keys, len(names), lambda wanted: names.find(wanted) >= 0)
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


def index_into(
    path: PathLike,
    sources: Images,
    *,
    method: str | Method | None = None,
    keys: Sequence[str] | None = None,
    strict: bool = False,
    prune: bool = False,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    workers: int | None = None,
    team: Team | None = None,
    **settings: Any,
) -> Summary | None:
    """Index pictures into a stored index, committing as it goes. Run it again to resume, catch up or repair.

    The arguments are those of `Index.build`, and `settings` are its picture rules and the method's options.
    Those left out are the index's own. `prune` drops the rows of files that have gone from these sources.
    With a `team`, only its first rank gets the summary. Raises StoreError if the index has other settings.
    """
    check_outside_indexes(path)
    team, folder, resources = team or Team(), Folder(path), Resources.choose(device, memory)
    values = given_values(settings | {"method": method})
    with ExitStack() as stack:
        if team.is_first:
            stack.enter_context(folder.writing())
            stack.enter_context(_discarding_if_empty(folder))
            collection = _open_or_start(folder, values)
            earlier_shards = len(collection.manifest.shards)
        team.wait()
        if not team.is_first:
            collection = _open_or_start(folder, values)
        team.wait()  # every rank has read the index before any adds to it
        table = collection.table
        collection.write_through(folder)
        if not collection.manifest.unfinished:
            collection.begin_epoch()
            collection.manifest.unfinished = True
        stated = values.get("value_range")
        with closing(
            Adding(collection, resources, strict=strict, workers=workers, value_range=stated, folder=folder)
        ) as job:
            job.run(job.listings(sources, keys), team)
        team.wait()
        if not team.is_first:
            return None
        if not job.selection.listed and not (prune and len(table)):
            raise nothing_indexable({})
        pruned = job.tidy(prune)
        after = Collection.open(folder, folder.manifest(), salvage=True) if folder.exists() else collection
        if not len(after.table) and not len(table):
            raise nothing_indexable(after.skipped_paths())
        indexed, restamped = _count_files(after, earlier_shards, table)
        _finish(
            folder,
            after,
            collection,
            resources,
            prune,
            sum(shard.rows or 0 for shard in after.manifest.shards[earlier_shards:]),
        )
        unchanged, left_out = job.selection.unchanged + restamped, int(after.table.files["left_out"].sum())
        passed_over = dict(job.lister.passed_over.most_common())
        return Summary(len(after.table), indexed, unchanged, after.skipped_paths(), pruned, left_out, passed_over)


def _finish(
    folder: Folder, stored: Collection, job: Collection, resources: Resources, prune: bool, fresh_rows: int
) -> None:
    """Calibrate, store the row table and leave out damaged files. If there is nothing new, nothing is written."""
    manifest, before = stored.manifest, stored.described()
    stored.settings, stored.roots, manifest.unfinished, manifest.ranges_checked = job.settings, job.roots, False, False
    stored.damaged |= job.damaged
    table, lost = stored.table, stored.files_in_damaged_shards()
    names = table.names.strings(lost)
    if names and not prune:
        raise StoreError(
            f"a damaged shard of {folder.path} also held {len(names):,} other pictures, such as {names[0]!r}; "
            "index their sources too, or give --prune to go on without them"
        )
    epoch_rows = len(table.rows_of(np.flatnonzero(table.files["place"] >= job.first_place)))
    if (unnamed := stored.unlisted_rows - max(epoch_rows, fresh_rows)) > 0 and not prune:
        raise StoreError(
            f"a damaged shard of {folder.path} also held {unnamed:,} rows whose names are lost; "
            "index their sources too, or give --prune to go on without them"
        )
    reasons: dict[str, str | None] = dict.fromkeys(names, "its features were lost with a damaged shard; index it again")
    stored.record(Change(RowTable.empty(table.tiled), table.slots[table.rows_of(lost)], reasons))
    for name in sorted(stored.damaged):
        log.warning("%s was damaged or missing, and is being replaced", folder.path / name)
    lacks_calibration = isinstance(stored.settings.method, Calibrated) and not stored.projection
    if stored.described() != before or stored.damaged or lacks_calibration:
        stored.write(folder, device=resources.device, with_table=len(table) < _QUICK_TABLE_ROWS)


def _count_files(after: Collection, earlier_shards: int, earlier: RowTable) -> tuple[int, int]:
    """The files that all ranks have indexed in this job, and those that they found to be the same as before."""
    table = after.table
    first_slot = sum(shard.rows or 0 for shard in after.manifest.shards[:earlier_shards])
    is_new = table.slots[table.first_rows[:-1]] >= first_slot
    has_new_stamp = ~np.isin(table.files["stamp"][~is_new], earlier.files["stamp"])
    return int(is_new.sum()), int(has_new_stamp.sum())


def _open_or_start(folder: Folder, values: dict[str, Any]) -> Collection:
    if not folder.exists():
        collection = Collection(Settings.from_values(values))
        check_registered(collection.settings.method)
        return collection
    collection = Collection.open(folder, folder.manifest(), salvage=True)
    stored = collection.settings
    values = {name: value for name, value in values.items() if name != "value_range"}  # it is this job's alone
    inherited = (
        stored.values() if values.get("method", stored.method.name) == stored.method.name else vars(stored.rules)
    )
    wanted = Settings.from_values(inherited | values)
    if difference := stored.difference(wanted):
        raise StoreError(f"{folder.path} was made with {difference}; use its settings, or another output folder")
    collection.settings = wanted
    return collection


@contextmanager
def _discarding_if_empty(folder: Folder) -> Iterator[None]:
    """A first job that fails before it has indexed anything leaves no index behind."""
    is_new = not folder.exists()
    try:
        yield
    except GpuretError:
        if is_new and folder.exists() and not any(shard.rows for shard in folder.manifest().shards):
            folder.discard()
        raise
