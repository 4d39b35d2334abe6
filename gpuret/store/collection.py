"""An index's contents: its row table and features, in memory, in a folder, or partly in each."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Range, Rules
from gpuret.methods import check_registered
from gpuret.methods.base import Calibrated
from gpuret.runtime.errors import GpuretError, StoreError, require
from gpuret.runtime.feature_table import FeatureTable, Segment
from gpuret.runtime.tensors import Features, join, length
from gpuret.sources.roots import Roots
from gpuret.store.calibration import Projection
from gpuret.store.folder import CHANGE, DamageError, Folder
from gpuret.store.format1 import PLACES_IN_AN_EPOCH
from gpuret.store.history import replay
from gpuret.store.manifest import Blob, Manifest, Shard, Table, shard_finder
from gpuret.store.rows import Change, RowTable, apply_changes
from gpuret.store.settings import Settings

MAX_ROWS = (1 << 32) - 1
SHARD_BYTES = 64 << 20
_SMALL_SEGMENT_ROWS = 1024
_CPU = torch.device("cpu")


class Collection:
    """All changes go through `record`, and reach a folder through `write`, or at once after `write_through`."""

    def __init__(self, settings: Settings, manifest: Manifest | None = None) -> None:
        self.settings = settings
        self.manifest = manifest or Manifest(settings.values())
        self.roots = Roots(self.manifest.sources)
        self.projection: Projection | None = None
        """For a calibrated method, once `calibrate` has been called."""
        self.damaged: frozenset[str] = frozenset()
        """The names of the folder's files that are known to be damaged."""
        self.unlisted_rows = 0
        """Rows of damaged shards of which not even the names are known."""
        self._state = Change(RowTable.empty(settings.has_boxes))
        self._unapplied: list[Change] = []
        self._segments: list[Segment] = []
        """What shards hold, slot by slot. For a calibrated method these are its statistics, not its features."""
        self._slot_count = 0
        self._unsaved: list[tuple[Change, Features]] = []
        self._origin: Path | None = None
        self._revisions: frozenset[str] = frozenset()
        """The stored states that this collection was read from or has written, and so may replace."""
        self._write_through: Folder | None = None

    @classmethod
    def open(cls, folder: Folder, manifest: Manifest, salvage: bool = False) -> "Collection":
        """Read a stored index. Its features are mapped, and checked when they are first used.

        Damage raises DamageError, unless `salvage`: then damaged shards are listed in `damaged`,
        and a damaged row table or calibration is left to be made again.
        """
        self = cls(manifest.parsed_settings(), manifest)
        self._origin, self._revisions = (
            folder.path.resolve(),
            frozenset(filter(None, [manifest.revision, manifest.compacted_from])),
        )

        def on_damage(blob: Blob, error: DamageError) -> None:
            if not salvage:
                raise error
            self.note_damage(blob)

        try:
            self._state, self.unlisted_rows = replay(folder, manifest, self.settings.rules.tile, on_damage)
        except DamageError as error:
            if not manifest.table:
                raise
            on_damage(manifest.table, error)
            manifest.table = None
            self._state, self.unlisted_rows = replay(folder, manifest, self.settings.rules.tile, on_damage)
        for shard in manifest.shards:
            self._add_segment(_segment(folder, shard, on_damage))
        method, stored = self.settings.method, manifest.calibration
        if isinstance(method, Calibrated) and stored and stored.version == method.calibration_version:
            try:
                projection = Projection.read(method, folder, stored)
                for segment in projection.segments if salvage else ():
                    segment.features  # noqa: B018
                self.projection = projection
            except DamageError as error:
                on_damage(stored, error)
        return self

    def note_damage(self, blob: Blob) -> None:
        """Remember that the next `write` must leave a file out."""
        self.damaged |= {blob.file}

    def files_in_damaged_shards(self) -> np.ndarray:
        """The files whose features are lost."""
        shards, table = self.manifest.shards, self.table
        is_damaged = np.array([shard.file in self.damaged for shard in shards], bool)
        if not is_damaged.any():
            return np.empty(0, np.int64)
        return np.unique(table.rows["file"][is_damaged[shard_finder(shards)(table.slots)]]).astype(np.int64)

    def copy(self) -> "Collection":
        """A collection that can be changed while this one is being searched. No rows are copied."""
        other = object.__new__(Collection)
        vars(other).update(vars(self))
        other.manifest, other.roots = msgspec.structs.replace(self.manifest), deepcopy(self.roots)
        other._unapplied, other._segments, other._unsaved = map(list, (self._unapplied, self._segments, self._unsaved))  # type: ignore
        return other

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the rows themselves, since a mapping does not travel."""
        manifest = msgspec.structs.replace(self.manifest, sources=dict(self.roots.folders), shards=[], table=None)
        projection = self.projection and (self.projection.tensors, self.projection.rows)
        batches = [(rows, {name: x.clone() for name, x in features.items()}) for rows, features in self.batches()]
        return _unpickled, (self.settings, manifest, batches, self.skipped, projection, self._revisions)

    def _summed(self) -> Change:
        self._state, self._unapplied = apply_changes(self._state, self._unapplied), []
        return self._state

    @property
    def table(self) -> RowTable:
        """The live rows, in order."""
        return self._summed().added

    @property
    def skipped(self) -> dict[str, str]:
        """Name -> why that picture has no rows."""
        return self._summed().skipped  # type: ignore[return-value]

    def skipped_paths(self) -> dict[str, str]:
        """The same by path, where a name has one."""
        return {self.roots.locate(name) or name: reason for name, reason in sorted(self.skipped.items())}

    def value_ranges(self, stated: Range | None = None) -> ValueRanges:
        """The index's value ranges, for a job or a query whose pictures may be `stated` to have another."""
        stated = None if stated is None else Rules(value_range=stated).value_range
        return ValueRanges(self.settings.rules, stated, self.manifest.ranges, self.manifest.whites)

    def begin_epoch(self) -> None:
        """Let the files added from now on come after all earlier ones."""
        self.manifest.epoch += 1

    @property
    def first_place(self) -> int:
        """The lowest place in the current epoch."""
        return self.manifest.epoch * PLACES_IN_AN_EPOCH

    def record(self, change: Change, features: Features | None = None) -> None:
        """Make a change. With `features`, the added rows' slots count from 0 in them; else they are slots in use."""
        features = features or {}
        require(not {CHANGE, "keys"} & set(features), f"a feature cannot be named keys or {CHANGE}; rename it")
        if change.is_empty():
            return
        if self._write_through:
            self._commit(self._write_through, [(change, features)])
            return
        if self._slot_count + length(features) > MAX_ROWS:
            raise GpuretError(f"an index holds at most {MAX_ROWS:,} rows, removed ones included; compact or split it")
        self._unapplied.append(change.shifted(self._slot_count) if features else change)
        self._add_segment(Segment.of(features))
        self.manifest.churn += length(features) + len(change.dropped)
        if self._origin:
            self._unsaved.append((change, features))

    def _add_segment(self, segment: Segment) -> None:
        self._segments.append(segment)
        self._slot_count += segment.rows

    def stored_rows(self) -> FeatureTable:
        """What is stored for the live rows: their features, or a calibrated method's statistics."""
        return FeatureTable(self._segments, self.table.slots)

    def calibrate(self, device: torch.device = _CPU) -> None:
        """If the method is calibrated, learn its map unless that is up to date, and give new rows their features."""
        method = self.settings.method
        if not isinstance(method, Calibrated):
            return
        if len(self.table) and (not self.projection or self.projection.is_stale(self.manifest.churn)):
            self.projection, self.manifest.churn = Projection.learn(method, self.stored_rows()), 0
        if self.projection:
            self.projection = self.projection.extended(FeatureTable(self._segments), device)

    def features(self) -> FeatureTable:
        """The live rows' features, with their checksums verified. Call `calibrate` first."""
        if not len(self.table):
            return FeatureTable([])
        if self.projection:
            self.projection = replace(self.projection, segments=tuple(_coalesced(self.projection.segments)))
        else:
            self._segments = _coalesced(self._segments)
        return FeatureTable(self.projection.segments if self.projection else self._segments, self.table.slots)

    def batches(self) -> Iterator[tuple[RowTable, Features]]:
        """Whole files with what is stored for them, a shard's worth at a time. Slots count from 0 in each."""
        table, stored = self.table, self.stored_rows()
        if not len(table):
            return
        row_bytes = sum(value.nbytes for value in stored.take(range(1)).values())
        step = max(1, min(SHARD_BYTES // max(1, row_bytes), 1 << 18))
        bounds = np.unique([*table.first_rows[table.rows["file"][::step]], len(table)]).tolist()
        for start, stop in pairwise(bounds):
            rows = table.take(np.arange(start, stop))
            yield rows.with_slots(np.arange(stop - start)), stored.take(range(start, stop))

    def write_through(self, folder: Folder) -> None:
        """From now on commit each change to the folder at once, beside those of other ranks, and hold none.

        The row table stays as it is now. Open the folder again to see the result.
        """
        self._summed()
        self._write_through = folder

    def commit_manifest(self) -> None:
        """After `write_through`, store the settings, sources and ranges without any change to the rows."""
        assert self._write_through
        self._commit(self._write_through, [])

    def _commit(self, folder: Folder, changes: list[tuple[Change, Features]]) -> None:
        written = [folder.write_shard(change, features) for change, features in changes]
        with folder.committing():
            there = folder.manifest() if folder.exists() else self.manifest
            for shard in written:
                folder.check_size(shard)  # a failing job's first rank may have swept it away
            mine = self.described()
            mine.shards = [*mine.shards, *there.shards[len(mine.shards) :], *written]
            mine.churn = there.churn + sum(length(features) + len(change.dropped) for change, features in changes)
            folder.commit(mine)

    def described(self) -> Manifest:
        """A copy of the manifest, with today's sources and settings."""
        return msgspec.structs.replace(self.manifest, sources=dict(self.roots.folders), settings=self.settings.values())

    def write(
        self,
        folder: Folder,
        *,
        overwrite: bool = False,
        whole: bool = False,
        with_table: bool = False,
        device: torch.device = _CPU,
    ) -> None:
        """Store the collection in a folder that is held for `writing`.

        Only the unsaved changes are written if the folder holds the rest, unless `whole`. The row table is written
        if `with_table`, and otherwise when it has fallen far behind.
        Raises StoreError if that would replace anything but this collection's own earlier state, unless `overwrite`.
        """
        check_registered(self.settings.method)
        there = folder.manifest() if folder.exists() else None
        if there and self._revisions.isdisjoint([there.revision, there.compacted_from]) and not overwrite:
            if there.identity == self.manifest.identity:
                raise StoreError(f"{folder.path} changed since it was loaded; load it again, or pass overwrite=True")
            difference = there.parsed_settings().difference(self.settings)
            what = f"an index made with {difference}" if difference else "another index"
            raise StoreError(f"{folder.path} holds {what}; pass overwrite=True to replace it")
        holds_the_rest = there and there.revision == self.manifest.revision and self._origin == folder.path.resolve()
        after = self.copy()  # a failure must leave this one as it was
        if whole or not holds_the_rest or self.damaged:
            after._rewrite(folder)
        else:
            after.manifest.shards = [*self.manifest.shards, *(folder.write_shard(*pair) for pair in self._unsaved)]
        after.calibrate(device)
        after.projection = after.projection and after.projection.written(folder)
        after.manifest.calibration = after.projection.stored if after.projection else None
        if with_table or after._needs_table():
            after.manifest.table = Table(*folder.write_table(after._summed()), len(after.manifest.shards))
        after.manifest = after.described()
        only_compacts = whole and holds_the_rest and not self._unsaved and not self.damaged
        folder.commit(after.manifest, there.compacted_from or there.revision if there and only_compacts else None)
        after._origin, after._unsaved = folder.path.resolve(), []
        after._revisions |= {after.manifest.revision}
        vars(self).update(vars(after))

    def _needs_table(self) -> bool:
        """Whether replaying the shards that the stored row table lacks would take long enough to matter."""
        manifest = self.manifest
        later = manifest.shards[manifest.table.shards :] if manifest.table else []
        is_behind = len(later) > 64 or sum(shard.rows or 0 for shard in later) > min(
            max(4096, len(self.table) // 10), 1 << 18
        )
        # While a job is unfinished, files may still be added in between the others.
        return not manifest.unfinished and (is_behind or not manifest.table)

    def _rewrite(self, folder: Folder) -> None:
        """Write the live rows as new shards, and take these as the collection's own."""
        shards = [folder.write_shard(Change(rows), features) for rows, features in self.batches()]
        table = self.table
        if self.skipped:
            shards.append(folder.write_shard(Change(RowTable.empty(table.tiled), skipped=dict(self.skipped)), {}))
        self.manifest.shards, self.manifest.table, self.damaged = shards, None, frozenset()
        self.projection = self.projection and self.projection.renumbered(table.slots)
        self._state = Change(table.with_slots(np.arange(len(table))), skipped=dict(self.skipped))
        self._segments, self._slot_count = [Segment(shard.rows or 0, folder.map(shard)) for shard in shards], len(table)


def _segment(folder: Folder, shard: Shard, on_damage: Callable[[Blob, DamageError], None]) -> Segment:
    try:
        return Segment(shard.rows or 0, folder.map(shard))
    except DamageError as error:
        on_damage(shard, error)
        message = str(error)

    def fail() -> Features:
        raise DamageError(message)

    return Segment(shard.rows or 0, fail)


def _coalesced(segments: Sequence[Segment]) -> list[Segment]:
    """The same slots, loaded, with runs of small segments joined."""
    runs: list[list[Segment]] = []
    rows = _SMALL_SEGMENT_ROWS
    for segment in (one for one in segments if one.rows):
        if rows + segment.rows > _SMALL_SEGMENT_ROWS:
            runs.append([])
            rows = 0
        runs[-1].append(segment)
        rows += segment.rows
    return [Segment.of(join([segment.features for segment in run])) for run in runs]


def _unpickled(
    settings: Settings,
    manifest: Manifest,
    batches: list[tuple[RowTable, Features]],
    skipped: dict[str, str | None],
    projection: tuple[Features, int] | None,
    revisions: frozenset[str],
) -> Collection:
    self, churn = Collection(settings, manifest), manifest.churn
    for rows, features in batches:
        self.record(Change(rows), features)
    self.record(Change(RowTable.empty(settings.has_boxes), skipped=skipped))
    manifest.churn, self._revisions = churn, revisions
    if projection and isinstance(settings.method, Calibrated):
        self.projection = Projection(settings.method, *projection)
    return self
