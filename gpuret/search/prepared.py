"""Rows as a distance wants them: prepared once if they fit their share of the budget, and else block by block."""

import threading
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.feature_table import FeatureTable, Segment
from gpuret.runtime.memory import working_elements
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, allocate, as_slice, join, length, move, row_bytes, spans

PREPARE_FACTOR = 12  # preparing a row takes this many times its prepared size


class PreparedRows:
    """The rows of a table, prepared for `distance` on the device. `room` is the bytes that may be kept.

    Several threads may use one at once.
    """

    def __init__(self, distance: Distance, features: FeatureTable, resources: Resources, room: int) -> None:
        self.distance, self.features, self.resources, self.room = distance, features, resources, room
        self._lock = threading.Lock()
        self._table: FeatureTable | None = None
        self._device_slots: Tensor | None = None
        self._recent: tuple[range, Features] | None = None
        # What was prepared before a change: row i lies in slot `_slots[i]` of `_segments`, or nowhere if that is -1.
        self._segments: list[Features] = []
        self._slots = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of one prepared row."""
        if self._needs_nothing or not len(self):
            return max(1, self.features.row_bytes)
        with true_float32():
            return max(1, row_bytes(self.distance.prepare(move(self.features.take(range(1)), self.resources.device))))

    @cached_property
    def _needs_nothing(self) -> bool:
        """Whether the features serve as they are, where they are."""
        return type(self.distance).prepare is Distance.prepare and self.features.device == self.resources.device

    @property
    def kept_bytes(self) -> int:
        """What all rows take once they are prepared, or 0 if they will not be kept."""
        size = 0 if self._needs_nothing else len(self) * self.row_bytes
        return size if size <= self.room else 0

    @property
    def holds_any(self) -> bool:
        """Whether some prepared rows are kept already."""
        return self._table is not None or bool(self._segments)

    def block(self, rows: range, remember: bool = False) -> Features:
        """Consecutive prepared rows, not to be written to. `remember` says that they will be asked for again."""
        if (table := self.table()) is not None:
            return table.take(rows)
        recent = self._recent
        if recent and recent[0] == rows:
            return recent[1]
        prepared = self._prepare(rows)
        if remember:
            self._recent = rows, prepared
        return prepared

    def pick(self, rows: Tensor, few: bool) -> tuple[Features, Tensor]:
        """Prepared rows that include `rows` (P,), and where these lie in them, (P,).

        `few` says that too few rows are wanted to make it worth preparing all.
        """
        table = self.table(few)
        if table is not None and len(table.segments) == 1:
            return table.segments[0].features, rows if table.slots is None else self._slots_at(table.slots, rows)
        distinct, where = rows.unique(return_inverse=True)
        return self._prepare(distinct) if table is None else table.take(distinct), where

    def _slots_at(self, slots: np.ndarray, rows: Tensor) -> Tensor:
        if rows.is_cpu:
            return torch.from_numpy(slots[rows.numpy()])
        if self._device_slots is None:
            self._device_slots = torch.tensor(slots, device="cpu").to(rows.device, non_blocking=True)
        return self._device_slots[rows]

    def table(self, few: bool = False) -> FeatureTable | None:
        """All prepared rows, or None if they are not kept. They are made now, unless `few` and none are there yet."""
        if self._needs_nothing:
            return self.features
        with self._lock:
            if self._table is None and self.kept_bytes and (self._segments or not few):
                self._table = self._completed() if self._segments else FeatureTable.of(self._prepare(range(len(self))))
            self._segments = []
            return self._table

    def select(self, rows: np.ndarray) -> "PreparedRows":
        """The rows numbered `rows`, (M,) int64, which share what is prepared with these."""
        return _Selection(self, rows)

    def updated(self, features: FeatureTable, earlier_rows: np.ndarray, room: int) -> "PreparedRows":
        """The rows after a change. Row i is row `earlier_rows[i]` of these, and only those at -1 will be prepared."""
        changed = PreparedRows(self.distance, features, self.resources, room)
        with self._lock:
            segments, slots = self._segments, self._slots
            if self._table is not None:
                segments = [segment.features for segment in self._table.segments]
                slots = np.arange(len(self)) if self._table.slots is None else self._table.slots
        if segments and len(features):
            changed.row_bytes = self.row_bytes
            if changed.kept_bytes:
                changed._segments, changed._slots = segments, np.where(earlier_rows < 0, -1, slots[earlier_rows])
        return changed

    def forget(self) -> None:
        """Give back the memory of what is prepared, and keep nothing from now on."""
        with self._lock:
            self.room, self._table, self._recent, self._segments = 0, None, None, []

    def _completed(self) -> FeatureTable:
        """The rows prepared before a change, and the new ones in a segment of their own."""
        segments, slots, new = list(self._segments), self._slots.copy(), np.flatnonzero(self._slots < 0)
        held = sum(map(length, segments)) + len(new)
        if len(new):
            slots[new] = np.arange(held - len(new), held)
            segments.append(self._prepare(new))
        # Joining segments of like size keeps them few, and copies a row only when those behind it have caught up.
        while len(segments) > 1 and length(segments[-2]) <= length(segments[-1]):
            if (held + length(segments[-2]) + length(segments[-1])) * self.row_bytes > self.room:
                break
            segments[-2:] = [join(segments[-2:])]
        table = FeatureTable([Segment.of(segment) for segment in segments], slots)
        if 4 * (held - len(self)) <= len(self):
            return table
        live = table.whole(self.resources.device)  # too many slots hold rows that are gone
        return FeatureTable.of({name: value.clone() for name, value in live.items()})  # views would keep them

    def _prepare(self, rows: range | Tensor | np.ndarray) -> Features:
        device = self.resources.device
        step = self.resources.count("block", PREPARE_FACTOR * self.row_bytes)
        step = max(1, min(step, 8 * working_elements(device) // self.row_bytes))
        if len(rows) <= step:
            return self.distance.prepare(move(self.features.take(rows), device))
        out: Features = {}
        with progress("preparing", len(rows), "images") as bar:
            for span in map(as_slice, spans(len(rows), step)):
                part = self.distance.prepare(move(self.features.take(rows[span]), device))
                out = out or allocate(part, len(rows), device)
                for name, value in out.items():
                    value[span] = part[name]
                bar.update(length(part))
        return out


class _Selection(PreparedRows):
    """Some of a parent's rows. It keeps nothing of its own."""

    def __init__(self, parent: PreparedRows, rows: np.ndarray) -> None:
        super().__init__(parent.distance, parent.features.select(rows), parent.resources, 0)
        self._parent, self._rows, self.row_bytes = parent, rows, parent.row_bytes

    def table(self, few: bool = False) -> FeatureTable | None:
        whole = self._parent.table(few)
        if whole is None:
            return None
        if self._table is None:
            self._table = whole.select(self._rows)
        return self._table

    def forget(self) -> None:
        super().forget()
        self._parent.forget()
