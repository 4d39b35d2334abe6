"""The row table: for each row of an index, the file, page and box that it shows, and where its features lie.

Every row of features ever stored has a slot, numbered through the shards in turn. Slots are never reused,
so replacing or removing a picture touches no features.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpuret.store.names import Names

if TYPE_CHECKING:
    from gpuret.pipeline.assembly import Batch

Columns = dict[str, np.ndarray]

FILE_COLUMNS = {"place": np.int64, "stamp": np.int64, "digest": np.int64, "left_out": np.int32}
"""Files are ordered by place and then by name. A file here may also be a member of an archive, or an array."""
ROW_COLUMNS = {"file": np.uint32, "slot": np.int64, "page": np.int32, "size": np.int32, "box": np.int32}
"""`size` is (N, 2): the upright page's height and width on disk, or 0 if unknown. `box` is (N, 4): a tile's left,
top, width and height in the page as it was cut. Without tiles it is (N, 0)."""


@dataclass(frozen=True, eq=False)
class RowTable:
    """Files, and their rows in the same order. Every file has at least one row. A table never changes."""

    names: Names
    files: Columns
    rows: Columns

    @classmethod
    def of(
        cls, names: Sequence[str], files: Mapping[str, object], rows: Mapping[str, object], tiled: bool
    ) -> "RowTable":
        """From any columns that NumPy can convert. Those left out are 0; `rows` needs at least `file`."""
        count = len(rows["file"])  # type: ignore[arg-type]
        shapes = {"size": (count, 2), "box": (count, 4 * tiled)}

        def column(values: object, shape: tuple[int, ...], dtype: type) -> np.ndarray:
            return np.broadcast_to(np.asarray(values, dtype), shape).copy()

        return cls(
            Names.of(names),
            {name: column(files.get(name, 0), (len(names),), dtype) for name, dtype in FILE_COLUMNS.items()},
            {name: column(rows.get(name, 0), shapes.get(name, (count,)), dtype) for name, dtype in ROW_COLUMNS.items()},
        )

    @classmethod
    def of_batch(cls, batch: "Batch", tiled: bool) -> "RowTable":
        """The pictures of a batch that have rows, and these rows, whose slots count from 0."""
        origins, facts = batch.origins, batch.pictures.facts
        numbers, files = np.unique(origins["number"], return_inverse=True)
        with_rows = np.searchsorted(facts["number"], numbers)
        rows = {
            "file": files,
            "slot": np.arange(len(origins)),
            "page": origins["page"],
            "size": np.stack([origins["picture_height"], origins["picture_width"]], 1),
            "box": np.stack([origins[name] for name in ("left", "top", "width", "height")], 1) if tiled else 0,
        }
        names = [batch.pictures.names[position] for position in with_rows.tolist()]
        return cls.of(names, {name: facts[name][with_rows] for name in FILE_COLUMNS}, rows, tiled)

    @classmethod
    def empty(cls, tiled: bool) -> "RowTable":
        """A table without rows."""
        return cls.of([], {}, {"file": []}, tiled)

    @classmethod
    def join(cls, parts: Sequence["RowTable"]) -> "RowTable":
        """The files of all parts in turn."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        files = {name: np.concatenate([part.files[name] for part in parts]) for name in FILE_COLUMNS}
        rows = {name: np.concatenate([part.rows[name] for part in parts]) for name in ROW_COLUMNS}
        firsts = np.cumsum([0, *(len(part.names) for part in parts[:-1])], dtype=np.uint32)
        rows["file"] += firsts.repeat(list(map(len, parts)))
        return cls(Names.join([part.names for part in parts]), files, rows)

    def __len__(self) -> int:
        return len(self.rows["slot"])

    @property
    def tiled(self) -> bool:
        """Whether its rows have boxes."""
        return bool(self.rows["box"].shape[1])

    @property
    def slots(self) -> np.ndarray:
        """Where each row's features lie, (N,)."""
        return self.rows["slot"]

    @cached_property
    def first_rows(self) -> np.ndarray:
        """(files + 1,): file i has the rows from `first_rows[i]` to `first_rows[i + 1]`."""
        return np.concatenate([[0], np.bincount(self.rows["file"], minlength=len(self.names)).cumsum()])

    def rows_of(self, files: np.ndarray) -> np.ndarray:
        """The rows of some files, in their order."""
        if not len(files):
            return np.empty(0, np.int64)
        starts, counts = self.first_rows[files], self.first_rows[files + 1] - self.first_rows[files]
        return np.arange(counts.sum()) + (starts - (counts.cumsum() - counts)).repeat(counts)

    def take(self, rows: np.ndarray) -> "RowTable":
        """Some rows, in which those of one file must be neighbours, with their files."""
        taken = {name: column[rows] for name, column in self.rows.items()}
        is_first = np.diff(taken["file"].astype(np.int64), prepend=-1) != 0
        files = taken["file"][is_first].astype(np.int64)
        taken["file"] = (is_first.cumsum() - 1).astype(np.uint32)
        return RowTable(self.names.take(files), {name: column[files] for name, column in self.files.items()}, taken)

    def with_slots(self, slots: np.ndarray) -> "RowTable":
        """The same rows in other slots, (N,)."""
        return replace(self, rows=self.rows | {"slot": slots})

    def with_files(self, **columns: np.ndarray) -> "RowTable":
        """The same rows with some file columns replaced."""
        return replace(self, files=self.files | columns)


@dataclass(frozen=True, eq=False)
class Change:
    """One step of an index's history, or the sum of all its steps."""

    added: RowTable
    """A file that is already there keeps its position if it keeps its place. A row that names a slot in use
    takes it over, which is how a file's stamp changes while its features stay."""
    dropped: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Slots, dropped before the rows are added."""
    skipped: dict[str, str | None] = field(default_factory=dict)
    """Name -> why it has no rows, or None to forget that."""

    def is_empty(self) -> bool:
        """Whether it changes nothing."""
        return not (len(self.added) or len(self.dropped) or self.skipped)

    def shifted(self, first_slot: int) -> "Change":
        """With the added rows' slots counted from `first_slot`."""
        return replace(self, added=self.added.with_slots(self.added.slots + first_slot))

    def as_arrays(self) -> Columns:
        """The form in which it is stored: see docs/format.md."""
        added, names = self.added, self.added.names
        skipped = np.frombuffer(json.dumps(self.skipped).encode(), np.uint8)
        own = {"names": names.text, "name_ends": names.ends, "name_hashes": names.hashes}
        return own | added.files | added.rows | {"dropped": self.dropped, "skipped": skipped}

    @classmethod
    def from_arrays(cls, arrays: Columns) -> "Change":
        """The reverse of `as_arrays`. The columns are not copied."""
        names = Names(arrays["names"], arrays["name_ends"], arrays["name_hashes"])
        added = RowTable(names, {n: arrays[n] for n in FILE_COLUMNS}, {n: arrays[n] for n in ROW_COLUMNS})
        return cls(added, arrays["dropped"], json.loads(arrays["skipped"].tobytes()))


def apply_changes(state: Change, changes: Sequence[Change]) -> Change:
    """The sum of an earlier sum and later changes. Its time is linear, besides sorting the new files' names."""
    if not changes:
        return state
    skipped = dict(state.skipped)
    for change in changes:
        for name in change.added.names.strings() if skipped else ():
            skipped.pop(name, None)
        skipped = skipped | change.skipped if change.skipped else skipped
    skipped = {name: reason for name, reason in skipped.items() if reason is not None}
    if not any(len(change.added) or len(change.dropped) for change in changes):
        return Change(state.added, skipped=skipped)
    new = RowTable.join([change.added for change in changes])
    table = RowTable.join([state.added, new])

    # A row lives if no later change names its slot.
    owner = np.full(1 + max(table.slots.max(initial=0), *(one.dropped.max(initial=0) for one in changes)), -1)
    row = 0
    for change in (state, *changes):
        owner[change.dropped] = -1
        owner[change.added.slots] = np.arange(row, row + len(change.added))
        row += len(change.added)
    is_live = owner[table.slots] == np.arange(len(table))
    del owner

    positions = _positions(state.added, new)
    if is_live.all() and (np.diff(positions, prepend=len(state.added.names) - 1) == 1).all():
        return Change(table, skipped=skipped)
    # A file that lost some rows is no longer whole, so it is read again when it is next added.
    is_whole = np.bincount(table.rows["file"][~is_live], minlength=len(table.names)) == 0
    table = table.with_files(stamp=table.files["stamp"] * is_whole)
    rows = np.flatnonzero(is_live)
    positions = np.concatenate([np.arange(len(state.added.names)), positions])
    return Change(table.take(rows[np.argsort(positions[table.rows["file"][rows]], kind="stable")]), skipped=skipped)


def _positions(old: RowTable, new: RowTable) -> np.ndarray:
    """Where each new file goes: to the old file that it replaces, or after all old files."""
    places = new.files["place"]
    order = np.arange(len(places))
    if (np.diff(places) <= 0).any():
        order = np.array(sorted(order.tolist(), key=new.names.strings().__getitem__), np.int64)
        order = order[np.argsort(places[order], kind="stable")]
    positions = np.empty_like(order)
    positions[order] = np.arange(len(old.names), len(old.names) + len(order))
    maybe = np.flatnonzero(places <= old.files["place"].max(initial=-1))
    earlier = old.names.find(new.names.take(maybe))
    keeps_place = (earlier >= 0) & (old.files["place"][earlier] == places[maybe])
    positions[maybe[keeps_place]] = earlier[keeps_place]
    return positions
