"""Small helpers for named tensors that share their first axis."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Features = dict[str, Tensor]
"""Tensors by name, each (N, ...) with one row for each picture or tile."""


def length(features: Features) -> int:
    """The number of rows, N."""
    return len(next(iter(features.values()))) if features else 0


def row_bytes(features: Features) -> int:
    """The bytes that one row takes."""
    return sum(value.shape[1:].numel() * value.element_size() for value in features.values())


def take(features: Features, rows: range | Tensor) -> Features:
    """Some rows: views for a range, and copies for a tensor (M,) of row numbers."""
    if isinstance(rows, range):
        return {name: value[rows.start : rows.stop] for name, value in features.items()}
    return {name: value.index_select(0, rows.to(value.device)) for name, value in features.items()}


def move(features: Features, to: torch.device | torch.dtype) -> Features:
    """The same rows on another device, or in another type."""
    return {name: value.to(to) for name, value in features.items()}


def join(parts: Sequence[Features]) -> Features:
    """The rows of all parts in turn. A single part is returned as it is."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def allocate(like: Features, count: int, device: torch.device) -> Features:
    """Room for `count` rows shaped like those of `like`."""
    return {name: value.new_empty((count, *value.shape[1:]), device=device) for name, value in like.items()}


def padded(batches: Sequence[Tensor], value: float = 0) -> tuple[Tensor, Tensor]:
    """Batches (b, ..., n) whose n differ, as one (B, ..., longest) filled up with `value`; and each n, (B,) float64."""
    counts = torch.cat([x.new_full((len(x),), x.shape[-1], dtype=torch.float64) for x in batches])
    if len(batches) == 1:
        return batches[0], counts
    longest = max(x.shape[-1] for x in batches)
    return torch.cat([torch.nn.functional.pad(x, (0, longest - x.shape[-1]), value=value) for x in batches]), counts


def spans(count: int, step: int) -> Iterator[range]:
    """Consecutive ranges of at most `step` (and at least 1) that cover 0..count."""
    step = max(1, step)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def as_slice(span: range) -> slice:
    """A range of step 1 as a slice, which indexes a tensor without copying it."""
    return slice(span.start, span.stop)
