"""Jobs that add to a stored index: they commit as they go, resume, and repair what is damaged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuret.jobs.adding import Adding
from gpuret.methods import Method, check_registered
from gpuret.methods.base import Calibrated
from gpuret.runtime.device import DeviceLike, Resources
from gpuret.runtime.errors import GpuretError, StoreError
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log
from gpuret.runtime.ranks import Team
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder, check_outside_indexes
from gpuret.store.rows import Change, RowTable
from gpuret.store.settings import Settings, given_values

_QUICK_TABLE_ROWS = 1 << 20  # a smaller row table is written after every job, so that it names every shard's rows


@dataclass(frozen=True)
class Summary:
    """What `index_into` or `import_vectors` did."""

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
    moved: int = 0
    """Files that were moved or renamed within their source, and kept their rows under new keys."""


def nothing_indexable(skipped: dict[str, str]) -> GpuretError:
    """The error for a job that ends without any row."""
    if not skipped:
        return GpuretError("found no pictures; give folders, files, archives or a list, and check any pattern")
    name, reason = next(iter(skipped.items()))
    return GpuretError(f"none of the {len(skipped)} pictures can be indexed; {name}: {reason}")


def index_into(
    path: PathLike,
    sources: Images,
    *,
    method: str | Method | None = None,
    keys: Sequence[str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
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
    team, folder, resources = team or Team(), Folder(path), Resources.choose(device, memory)
    values = given_values(settings | {"method": method})
    with stored_job(folder, lambda stored: _settings_for(stored, values), team) as collection:
        table, job = collection.table, Adding(collection, folder, team)
        job.run(
            sources,
            resources,
            keys,
            include=include,
            exclude=exclude,
            strict=strict,
            workers=workers,
            value_range=values.get("value_range"),
        )
        team.wait()
        if not team.is_first:
            return None
        if not job.selection.listed and not (prune and len(table)):
            raise nothing_indexable({})
        pruned = job.tidy(prune)
        summary = finish_job(folder, collection, resources, job.selection.unchanged, prune)
        passed_over = dict(job.lister.survey.passed_over.most_common())
        return replace(summary, pruned=pruned, passed_over=passed_over, moved=job.selection.moved)


@contextmanager
def stored_job(folder: Folder, choose: Callable[[Settings | None], Settings], team: Team) -> Iterator[Collection]:
    """Hold a stored index for a job, as a collection that commits each change. The first rank must `finish_job`.

    `choose` is given the index's settings, or None if it is new, and returns the job's.
    """

    def open_or_start() -> Collection:
        if not folder.exists():
            settings = choose(None)
            check_registered(settings.method)
            return Collection(settings)
        collection = Collection.open(folder, folder.manifest(), salvage=True)
        check_registered(collection.settings.method)
        settings = choose(collection.settings)
        if difference := collection.settings.difference(settings):
            raise StoreError(f"{folder.path} was made with {difference}; use its settings, or another output folder")
        collection.settings = settings
        return collection

    check_outside_indexes(folder.path)
    with ExitStack() as stack:
        if team.is_first:
            stack.enter_context(folder.writing())
            stack.enter_context(_discarding_if_empty(folder))
            collection = open_or_start()
        team.wait()
        if not team.is_first:
            collection = open_or_start()
        team.wait()  # every rank has read the index before any adds to it
        collection.write_through(folder)
        if not collection.manifest.unfinished:
            collection.begin_epoch()
            collection.manifest.unfinished = True
        yield collection


def finish_job(folder: Folder, job: Collection, resources: Resources, unchanged: int, prune: bool = False) -> Summary:
    """Sum up what all ranks have committed, and mark the job as finished. `unchanged` files were not read."""
    after = Collection.open(folder, folder.manifest(), salvage=True) if folder.exists() else job
    if not len(after.table) and not len(job.table):
        raise nothing_indexable(after.skipped_paths())
    earlier_shards = len(job.manifest.shards)  # the job's own manifest and table are as it found them
    first_slot = sum(shard.rows or 0 for shard in after.manifest.shards[:earlier_shards])
    indexed = int((after.table.slots[after.table.first_rows[:-1]] >= first_slot).sum())
    _finish(folder, after, job, resources, prune, sum(one.rows or 0 for one in after.manifest.shards[earlier_shards:]))
    left_out = int(after.table.files["left_out"].sum())
    return Summary(len(after.table), indexed, unchanged, after.skipped_paths(), left_out=left_out)


def _finish(
    folder: Folder, stored: Collection, job: Collection, resources: Resources, prune: bool, fresh_rows: int
) -> None:
    """Calibrate, store the row table and leave out damaged files. If there is nothing new, nothing is written."""
    manifest, before = stored.manifest, stored.described()
    stored.settings, stored.roots, manifest.unfinished, manifest.ranges_checked = job.settings, job.roots, False, False
    manifest.unfinished_sources = job.manifest.unfinished_sources
    if manifest.mounts != job.manifest.mounts:
        manifest.mounts, manifest.epoch = job.manifest.mounts, job.manifest.epoch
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


def _settings_for(stored: Settings | None, values: dict[str, Any]) -> Settings:
    """The settings that `values` ask for. Those that they leave out are the `stored` ones."""
    if stored:
        stored_name = stored.extractor.name  # this refuses an index of imported vectors
        is_same_method = values.get("method", stored_name) == stored_name
        # A value range that is given for an existing index is this job's alone.
        values = {name: value for name, value in values.items() if name != "value_range"}
        values = (stored.values() if is_same_method else vars(stored.rules)) | values
    wanted = Settings.from_values(values)
    # Nothing is downloaded for a method that the index is about to refuse.
    return wanted if stored and stored.method.name != wanted.method.name else wanted.pinned()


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
