"""Arrays, tensors, files and folders of shards -> a checked matrix of vectors, with its keys."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuret.methods.vectors import MAX_DIMS, NO_PICTURES, Vectors
from gpuret.runtime.errors import GpuretError, UsageError, require
from gpuret.runtime.tensors import spans
from gpuret.sources import storage
from gpuret.sources.vector_files import (
    VALUES_AT_ONCE,
    VECTOR_SUFFIXES,
    VectorFiles,
    VectorShard,
    as_array,
    matrix_shape,
)
from gpuret.sources.vector_shards import check_one_series, files_in, keys_of

LARGEST, SMALLEST = 1e34, 1e-34
"""The limits on the largest magnitude among Euclidean vectors, which keep their distances within float32."""


@dataclass(frozen=True)
class Matrix:
    """N vectors of D numbers as they were given, in one shard or several. Files are read when rows are asked for."""

    shards: list[VectorShard]
    counts: list[int]
    """The rows of each shard."""
    dims: int
    keys: list[str] | None
    """(N,), unless none were given and none came with the vectors."""
    keys_path: str
    """The first file that gave keys or else vectors, or empty."""
    values_at_once: int = VALUES_AT_ONCE

    @classmethod
    def read(cls, vectors: Any, dims: int | None = None, *, keys: Any = None, array: str | None = None) -> "Matrix":
        """From an array, a tensor, nested lists, or files and folders, in which `array` names the one to use.

        `keys` is a sequence, a file or a folder, and takes the place of those that come with the vectors.
        If they must have `dims` numbers each, a single vector (D,) is taken too. Raises GpuretError.
        """
        given = vectors if isinstance(vectors, list | tuple) and vectors else [vectors]
        if all(isinstance(one, str | os.PathLike) for one in given):
            found = _opened(list(map(os.fsdecode, given)), bool(dims), array, with_keys=keys is None)
        else:
            found = [VectorShard.of(as_array(vectors))]
        shards = [shard for shard in found if shard.shape]
        require(shards, f"{found[0].path} has no column or array of vectors; give a list of numbers in each row")
        shards = [shard for shard in shards if shard.shape[0]] or shards
        first = _shape(shards[0], dims, bool(dims))
        counts = [_shape(shard, first[1], bool(dims))[0] for shard in shards]
        tables = [shard for shard in found if not shard.shape]
        keys_path = os.fsdecode(keys) if isinstance(keys, str | os.PathLike) else (tables or shards)[0].path
        return cls(shards, counts, first[1], keys_of(shards, counts, tables, keys), keys_path)

    def __len__(self) -> int:
        return sum(self.counts)

    def method(self, metric: str, dtype: str | None = None) -> Vectors:
        """The method of an index of these vectors. By default it holds them in float32 unless that would round them."""
        require(metric in ("euclidean", "cosine"), f"distance={metric!r} must be 'euclidean' or 'cosine'")
        if dtype is None:
            wide = (shard for shard in self.shards if not np.can_cast(shard.dtype, np.float32))
            parts = (part for shard in wide for part in shard.batches(self._step))
            dtype = "float32" if all(np.array_equal(part, _converted(part, "float32")) for part in parts) else "float64"
        return Vectors(self.dims, metric, dtype)  # type: ignore[arg-type]

    @property
    def _step(self) -> int:
        return max(1, self.values_at_once // self.dims)

    def checked(self, metric: str, dtype: str, is_whole_index: bool = False) -> Iterator[np.ndarray]:
        """All rows in small contiguous runs of that type. Raises UsageError for one that `metric` cannot compare."""
        largest = 0.0
        for shard in self.shards:
            start = 0
            for batch in shard.batches(self._step):
                part = _converted(batch, dtype)
                size = float(np.maximum(part.max(), -part.min()))
                largest = max(largest, size)
                if not np.isfinite(size):
                    fault = f"holds NaN or a value that is infinite in {dtype}"
                    _refuse_first(~np.isfinite(part).all(1), shard, start, fault)
                if metric == "cosine":
                    _refuse_first(~part.any(1), shard, start, "is all zeros, and so has no cosine with any other")
                elif size > LARGEST:
                    fault = f"has a value beyond the limit of {LARGEST:g}"
                    _refuse_first(abs(part).max(1) > LARGEST, shard, start, fault)
                start += len(part)
                yield part
        is_too_small = is_whole_index and metric == "euclidean" and 0 < largest < SMALLEST
        require(not is_too_small, f"no value of the vectors reaches the limit of {SMALLEST:g}; scale them up")

    def take(self, numbers: np.ndarray, dtype: str, step: int) -> Iterator[np.ndarray]:
        """Copies of the rows with some ascending numbers (M,), in that type, as arrays (`step` or fewer, D)."""
        parts, part = self._parts(numbers), np.empty(0)
        for span in spans(len(numbers), step):
            rows, filled = np.empty((len(span), self.dims), dtype), 0
            while filled < len(span):
                part = part if len(part) else _converted(next(parts), dtype)
                taken, part = part[: len(span) - filled], part[len(span) - filled :]
                rows[filled : filled + len(taken)] = taken
                filled += len(taken)
            yield rows

    def _parts(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Those rows in small runs. A shard that has none of them is not read."""
        for shard, count, stop in zip(self.shards, self.counts, np.cumsum(self.counts).tolist()):
            start = stop - count
            for batch in shard.batches(self._step) if np.ptp(np.searchsorted(numbers, [start, stop])) else ():
                wanted = numbers[slice(*np.searchsorted(numbers, [start, start + len(batch)]))]
                yield batch if len(wanted) == len(batch) else batch[wanted - start]
                start += len(batch)


def _converted(values: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, dtype)


def _refuse_first(is_bad: Any, shard: VectorShard, start: int, fault: str) -> None:
    if is_bad.any():
        where = shard.path and f" of {shard.path}"
        raise UsageError(f"vector {start + is_bad.argmax()} (counting from 0){where} {fault}; mend it or leave it out")


def _shape(shard: VectorShard, dims: int | None, may_be_single: bool) -> tuple[int, int]:
    """(N, D). Raises UsageError unless these are real vectors, of `dims` numbers if that is given."""
    named, given = f"the vectors of {shard.path}" if shard.path else "the vectors", shard.shape
    require(shard.dtype.kind in "biuf", f"{named} have the type {shard.dtype}; they must be real numbers")
    count, width = matrix_shape((1, *given) if may_be_single and len(given) == 1 else given) or (0, 0)
    require(
        count and width and width == (dims or width),
        f"{named} have the shape {given}; give an array (N, {dims or 'D'}) with a row for each, and at least one",
    )
    require(width <= MAX_DIMS, f"the shape {given} is over the limit of {MAX_DIMS:,} numbers in a vector")
    return count, width


def _opened(paths: list[str], is_for_index: bool, array: str | None, with_keys: bool) -> list[VectorShard]:
    """The files, and those in the folders. What is given to an existing index may be pictures by mistake."""
    shards, kinds = [], ", ".join(VECTOR_SUFFIXES)
    files = VectorFiles(array, with_keys, several=len(paths) > 1)
    for path in paths:
        is_named_as_vectors = storage.suffix_name(path).endswith(VECTOR_SUFFIXES)
        if not (is_named_as_vectors and storage.is_file(path)) and storage.is_folder(path):
            files.several = True
            found = list(map(files.open, files_in(path, VECTOR_SUFFIXES)))
            require(found, f"{path}: {NO_PICTURES}" if is_for_index else f"{path} has no file of vectors ({kinds})")
            check_one_series(path, [shard for shard in found if shard.shape])
            shards += found
            continue
        require(is_named_as_vectors or not is_for_index, f"{path}: {NO_PICTURES}")
        if not (storage.is_url(path) or storage.is_file(path)):
            raise GpuretError(f"{path} is not a file; give files of vectors ({kinds}), or their folder")
        shards.append(files.open(path))
    return shards
