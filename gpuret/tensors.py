"""Small helpers for named tensors that share their first axis."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Features = dict[str, Tensor]


def length(features: Features) -> int:
    return len(next(iter(features.values()))) if features else 0


def row_bytes(features: Features) -> int:
    return sum(value.shape[1:].numel() * value.element_size() for value in features.values())


def take(features: Features, rows: range | Tensor) -> Features:
    if isinstance(rows, range):
        return {name: value[rows.start : rows.stop] for name, value in features.items()}
    return {name: value.index_select(0, rows.to(value.device)) for name, value in features.items()}


def move(features: Features, to: torch.device | torch.dtype) -> Features:
    return {name: value.to(to) for name, value in features.items()}


def join(parts: Sequence[Features]) -> Features:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def allocate(like: Features, count: int, device: torch.device) -> Features:
    return {name: value.new_empty((count, *value.shape[1:]), device=device) for name, value in like.items()}


def padded(batches: Sequence[Tensor], value: float = 0) -> tuple[Tensor, Tensor]:
    """Batches whose last axes differ, as one filled up with `value`; and each row's own length, in float64."""
    counts = torch.cat([x.new_full((len(x),), x.shape[-1], dtype=torch.float64) for x in batches])
    if len(batches) == 1:
        return batches[0], counts
    longest = max(x.shape[-1] for x in batches)
    return torch.cat([torch.nn.functional.pad(x, (0, longest - x.shape[-1]), value=value) for x in batches]), counts


def spans(count: int, step: int) -> Iterator[range]:
    """Consecutive ranges of at most `step` (and at least 1) that cover 0..count."""
    step = max(1, step)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def cut(span: range) -> slice:
    return slice(span.start, span.stop)


class Workspace:
    """Named scratch tensors that a loop reuses: on a CPU, fresh large tensors cost a page fault per 4 KB."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def get(self, name: str, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = like.new_empty(size, dtype=dtype)
        return self._buffers[name][:size].view(*shape)


_working_bytes: ContextVar[int] = ContextVar("working_bytes", default=1 << 40)


@contextmanager
def working_limit(size: int) -> Iterator[None]:
    """Keep the temporaries of the kernels called inside within `size` bytes."""
    token = _working_bytes.set(size)
    try:
        yield
    finally:
        _working_bytes.reset(token)


def working_elements(device: torch.device) -> int:
    """Elements in one temporary of a chain of elementwise steps: cache-sized on a CPU."""
    ideal = 1 << 24 if device.type == "cuda" else min(torch.get_num_threads(), 8) * 600_000
    return max(1 << 12, min(ideal, _working_bytes.get() // 32))


def cache_blocks(matrix: Tensor, pair_elements: int) -> Iterator[tuple[slice, slice]]:
    """Blocks of a matrix small enough for temporaries of `pair_elements` for each entry."""
    pairs = working_elements(matrix.device) // pair_elements
    for columns in spans(matrix.shape[1], max(pairs // 32, pairs // max(1, len(matrix)))):
        for rows in spans(len(matrix), pairs // len(columns)):
            yield cut(rows), cut(columns)
