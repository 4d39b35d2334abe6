"""Rows of features that lie in several segments, such as the memory-mapped shards of an index."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.tensors import Features, allocate, as_slice, length, move, row_bytes, spans, take

_COPY_ROWS = 1 << 16


class Segment:
    """`rows` rows of features, which `load` gives when they are first needed."""

    def __init__(self, rows: int, load: Callable[[], Features]) -> None:
        self.rows, self._load = rows, load

    @classmethod
    def of(cls, features: Features) -> "Segment":
        """A segment of features that are at hand."""
        return cls(length(features), features.copy)

    @cached_property
    def features(self) -> Features:
        """The rows, each tensor (rows, ...)."""
        return self._load()


class FeatureTable:
    """N rows, read from segments without joining them. The table never changes.

    A slot is a position in the segments laid end to end. Row i lies in `slots[i]`, (N,) int64, or if that
    is None in slot i.
    """

    def __init__(self, segments: Sequence[Segment], slots: np.ndarray | None = None) -> None:
        self.segments, self.slots = [segment for segment in segments if segment.rows], slots
        self._starts = np.cumsum([0, *(segment.rows for segment in self.segments)])

    @classmethod
    def of(cls, features: Features) -> "FeatureTable":
        """A table of features that are at hand."""
        return cls([Segment.of(features)])

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.slots is None else len(self.slots)

    @property
    def row_bytes(self) -> int:
        """The bytes that one row takes."""
        return row_bytes(self.segments[0].features) if self.segments else 0

    def take(self, rows: range | Tensor | np.ndarray) -> Features:
        """Some rows, on the segments' device. Rows that lie side by side in one segment are views: do not write."""
        if not self.segments:
            return {}
        if self.slots is None and len(self.segments) == 1 and not isinstance(rows, np.ndarray):
            return take(self.segments[0].features, rows)
        slots = self._slots_of(rows)
        if not len(slots):
            return take(self.segments[0].features, range(0))
        first, last = np.searchsorted(self._starts, [slots.min(), slots.max()], "right") - 1
        if first == last:
            return self._from_segment(first, slots)
        owners = np.searchsorted(self._starts, slots, "right") - 1
        order = np.argsort(owners, kind="stable")
        out: Features = {}
        for group in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            part = self._from_segment(owners[group[0]], slots[group])
            out = out or allocate(part, len(slots), next(iter(part.values())).device)
            for name, value in out.items():
                value.index_copy_(0, torch.from_numpy(group).to(value.device), part[name].to(value.device))
        return out

    def whole(self, device: torch.device) -> Features:
        """All rows as one tensor for each feature, (N, ...), on `device`."""
        if len(self.segments) == 1 or len(self) <= _COPY_ROWS:
            return move(self.take(range(len(self))), device)
        out = allocate(self.segments[0].features, len(self), device)
        for span in spans(len(self), _COPY_ROWS):
            for name, value in self.take(span).items():
                out[name][as_slice(span)] = value
        return out

    def _slots_of(self, rows: range | Tensor | np.ndarray) -> np.ndarray:
        if isinstance(rows, range):
            return np.arange(rows.start, rows.stop) if self.slots is None else self.slots[as_slice(rows)]
        numbers = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return numbers if self.slots is None else self.slots[numbers]

    def _from_segment(self, number: int, slots: np.ndarray) -> Features:
        local = slots - self._starts[number]
        side_by_side = bool((np.diff(local) == 1).all())
        rows = range(local[0], local[-1] + 1) if side_by_side else torch.from_numpy(local)
        return take(self.segments[number].features, rows)
