"""Rows of features that lie in several segments, such as the memory-mapped shards of an index."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.tensors import Features, allocate, as_slice, join, length, move, row_bytes, spans, take

_COPY_ROWS = 1 << 16
_LONG_RUN = 256  # rows side by side that are quicker to copy as a whole than to gather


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

    @property
    def device(self) -> torch.device | None:
        """Where the rows lie, or None if there are no segments."""
        return _device_of(self.segments[0].features) if self.segments else None

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether all rows lie side by side in one segment, so that `take` of a range copies nothing."""
        return len(self.segments) == 1 and (self.slots is None or bool((np.diff(self.slots) == 1).all()))

    def take(self, rows: range | Tensor | np.ndarray) -> Features:
        """Some rows, on the segments' device. Rows that lie side by side in one segment are views: do not write."""
        if not self.segments:
            return {}
        if self.slots is None and len(self.segments) == 1 and not isinstance(rows, np.ndarray):
            return take(self.segments[0].features, rows)
        slots = self._slots_of(rows)
        if not len(slots):
            return take(self.segments[0].features, range(0))
        jumps = np.flatnonzero(np.diff(slots) != 1) + 1
        if len(jumps) > len(slots) // _LONG_RUN:
            return self._gather(slots)
        runs = (range(slots[start], slots[stop - 1] + 1) for start, stop in pairwise([0, *jumps, len(slots)]))
        return _joined([part for run in runs for part in self._views(run)])

    def select(self, rows: np.ndarray) -> "FeatureTable":
        """A table of the rows numbered `rows`, (M,) int64. No features are copied."""
        return FeatureTable(self.segments, self._slots_of(rows))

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

    def _views(self, slots: range) -> Iterator[Features]:
        """Consecutive slots, as a view into each segment that they touch."""
        first, last = np.searchsorted(self._starts, [slots.start, slots.stop - 1], "right") - 1
        for number in range(first, last + 1):
            start = self._starts[number]
            yield take(self.segments[number].features, range(max(0, slots.start - start), slots.stop - start))

    def _gather(self, slots: np.ndarray) -> Features:
        """Slots in any order, with one gather from each segment."""
        if len(self.segments) == 1:
            return _rows_at(self.segments[0].features, slots)
        order = np.argsort(slots, kind="stable")
        ordered = slots[order]
        bounds = np.searchsorted(ordered, self._starts)
        parts = [
            _rows_at(
                self.segments[number].features, ordered[bounds[number] : bounds[number + 1]] - self._starts[number]
            )
            for number in np.flatnonzero(np.diff(bounds))
        ]
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return _rows_at(_joined(parts), inverse)


def _device_of(features: Features) -> torch.device:
    return next(iter(features.values())).device


def _joined(parts: list[Features]) -> Features:
    return join([parts[0], *(move(part, _device_of(parts[0])) for part in parts[1:])])


def _rows_at(features: Features, rows: np.ndarray) -> Features:
    return take(features, torch.tensor(rows, device="cpu").to(_device_of(features), non_blocking=True))
