"""A stored index's shards and row table -> the sum of its changes."""

from collections.abc import Callable

import msgspec
import numpy as np

from gpuret.store import format1
from gpuret.store.folder import DamageError, Folder
from gpuret.store.manifest import Manifest, Shard
from gpuret.store.rows import Change, RowTable, apply_changes


def replay(
    folder: Folder, manifest: Manifest, tile: int | None, on_damage: Callable[[Shard, DamageError], None]
) -> tuple[Change, int]:
    """The stored row table, with the later shards' changes applied. No features are read.

    A shard whose change cannot be read is left out if `on_damage` returns; the second result counts the rows
    of such shards. Format 1 shards get their `rows`.
    """
    state = folder.table(manifest.table) if manifest.table else Change(RowTable.empty(bool(tile)))
    covered = manifest.table.shards if manifest.table else 0
    slot = sum(shard.rows or 0 for shard in manifest.shards[:covered])
    records, changes, lost = [], [], []
    for number, shard in enumerate(manifest.shards[covered:], covered):
        rows = shard.rows or 0
        try:
            change = folder.change(shard)
        except DamageError as error:
            on_damage(shard, error)
            lost.append(rows)
        else:
            if isinstance(change, Change):
                changes.append(change.shifted(slot) if rows else change)
            elif shard.rows in (None, change.rows):  # else its slots were given away while it was damaged
                records.append((change, slot))
                rows = change.rows
        if shard.rows is None:
            manifest.shards[number] = msgspec.structs.replace(shard, rows=rows)
        slot += rows
    state = apply_changes(state, [format1.summed(records, tile), *changes] if records else changes)
    return _latest_of_each_name(state) if lost else state, sum(lost)


def _latest_of_each_name(state: Change) -> Change:
    """A lost change may have dropped an earlier version of a file that a later change replaced again."""
    table, names = state.added, state.added.names.strings()
    latest = {names[file]: file for file in np.argsort(table.slots[table.first_rows[:-1]]).tolist()}
    return Change(table.take(table.rows_of(np.array(sorted(latest.values()), np.int64))), skipped=state.skipped)
