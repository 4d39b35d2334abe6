"""A stored index's shards and row table -> the sum of its changes."""

from collections.abc import Callable

import msgspec

from gpuret.store import format1
from gpuret.store.folder import DamageError, Folder
from gpuret.store.manifest import Manifest, Shard
from gpuret.store.rows import Change, RowTable, apply_changes


def replay(
    folder: Folder, manifest: Manifest, tile: int | None, on_damage: Callable[[Shard, DamageError], None]
) -> Change:
    """The stored row table, with the later shards' changes applied. No features are read.

    A shard whose change cannot be read is left out if `on_damage` returns. Format 1 shards get their `rows`.
    """
    state = folder.table(manifest.table) if manifest.table else Change(RowTable.empty(bool(tile)))
    covered = manifest.table.shards if manifest.table else 0
    slot = sum(shard.rows or 0 for shard in manifest.shards[:covered])
    records, changes = [], []
    for number, shard in enumerate(manifest.shards[covered:], covered):
        rows = shard.rows or 0
        try:
            change = folder.change(shard)
        except DamageError as error:
            on_damage(shard, error)
        else:
            if isinstance(change, Change):
                changes.append(change.shifted(slot) if rows else change)
            elif shard.rows in (None, change.rows):  # else its slots were given away while it was damaged
                records.append((change, slot))
                rows = change.rows
        if shard.rows is None:
            manifest.shards[number] = msgspec.structs.replace(shard, rows=rows)
        slot += rows
    return apply_changes(state, [format1.summed(records, tile), *changes] if records else changes)
