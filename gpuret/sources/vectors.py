"""Arrays, tensors and NumPy files -> a checked matrix of vectors, with any keys that come with it."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gpuret.decode.raster import to_numpy
from gpuret.methods.vectors import MAX_DIMS, NO_PICTURES, Vectors
from gpuret.runtime.errors import GpuretError, UsageError, require
from gpuret.runtime.tensors import as_slice, spans

LARGEST, SMALLEST = 1e34, 1e-34
"""The limits on the largest magnitude among Euclidean vectors, which keep their distances within float32."""
_KEY_ARRAYS = ("keys", "key", "paths", "path", "filenames", "files", "names", "ids", "id")
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Matrix:
    """N vectors as they were given. `values` (N, D) may be memory-mapped, and is never written to."""

    values: np.ndarray
    keys: np.ndarray | None = None
    """(N,), if their file has any."""

    @classmethod
    def read(cls, vectors: Any, dims: int | None = None, array: str | None = None) -> "Matrix":
        """From an array, a tensor, nested lists, or a .npy or .npz file, in which `array` names the one to use.

        If they must have `dims` numbers each, a single vector (D,) and a list of files are taken too.
        Raises GpuretError.
        """
        is_list = isinstance(vectors, list | tuple) and len(vectors) > 0
        if dims and is_list and all(isinstance(one, str | os.PathLike) for one in vectors):
            parts = [cls.read(one, dims) for one in vectors]
            keys = [part.keys for part in parts if part.keys is not None]
            values = np.concatenate([part.values for part in parts])
            return cls(values, np.concatenate(keys) if len(keys) == len(parts) else None)
        if isinstance(vectors, str | os.PathLike):
            path = os.fsdecode(vectors)
            require(not dims or path.lower().endswith((".npy", ".npz")), f"{path}: {NO_PICTURES}")
            found = _load(path, array)
        else:
            found = cls(_as_array(vectors))
        return cls(_shaped(found.values, dims), found.keys)

    def __len__(self) -> int:
        return len(self.values)

    def method(self, metric: str) -> Vectors:
        """The method of a new index of these vectors. It holds them in float32 unless that would round them."""
        require(metric in ("euclidean", "cosine"), f"distance={metric!r} must be 'euclidean' or 'cosine'")
        with np.errstate(over="ignore"):
            is_exact = np.can_cast(self.values.dtype, np.float32) or all(
                np.array_equal(self.values[rows], self.values[rows].astype(np.float32)) for rows in self.parts()
            )
        return Vectors(self.values.shape[1], metric, "float32" if is_exact else "float64")  # type: ignore[arg-type]

    def parts(self) -> list[slice]:
        """The rows, in runs whose temporaries are small."""
        return list(map(as_slice, spans(len(self), _VALUES_AT_ONCE // self.values.shape[1])))

    def rows(self, which: slice | np.ndarray, dtype: str) -> np.ndarray:
        """Some rows, contiguous and in that type. They are a copy if `which` is an array of row numbers."""
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(self.values[which], dtype)

    def check(self, metric: str, dtype: str, is_whole_index: bool = False) -> None:
        """Raise UsageError for the first vector that `metric` cannot compare once it has that type."""
        largest = 0.0
        for rows in self.parts():
            part = self.rows(rows, dtype)
            size = float(np.maximum(part.max(), -part.min()))
            largest = max(largest, size)
            if not np.isfinite(size):
                _refuse_first(~np.isfinite(part).all(1), rows, f"holds NaN or a value that is infinite in {dtype}")
            if metric == "cosine":
                _refuse_first(~part.any(1), rows, "is all zeros, and so has no cosine with any other")
            elif size > LARGEST:
                _refuse_first(abs(part).max(1) > LARGEST, rows, f"has a value beyond the limit of {LARGEST:g}")
        is_too_small = is_whole_index and metric == "euclidean" and 0 < largest < SMALLEST
        require(not is_too_small, f"no value of the vectors reaches the limit of {SMALLEST:g}; scale them up")


def _refuse_first(is_bad: Any, rows: slice, fault: str) -> None:
    if is_bad.any():
        raise UsageError(f"vector {rows.start + is_bad.argmax()} (counting from 0) {fault}; mend it or leave it out")


def _as_array(vectors: Any) -> np.ndarray:
    if isinstance(vectors, dict) and len(vectors) == 1:  # as `Index.features` and `Index.transform` give them
        (vectors,) = vectors.values()
    if isinstance(vectors, Tensor):
        return to_numpy(vectors.to_dense())
    if isinstance(vectors, np.ma.MaskedArray):
        require(not np.ma.is_masked(vectors), "some of the vectors' values are masked; fill them in")
    if isinstance(vectors, list | tuple):
        vectors = [to_numpy(one) if isinstance(one, Tensor) else one for one in vectors]
    try:
        values = np.asarray(vectors)
    except ValueError:
        raise UsageError("the vectors differ in length; give an array (N, D)") from None
    require(
        values.ndim, f"a {type(vectors).__name__} is not an array (N, D) of vectors; give a dense array or a tensor"
    )
    return values


def _shaped(values: np.ndarray, dims: int | None) -> np.ndarray:
    require(values.dtype.kind in "biuf", f"the vectors have the type {values.dtype}; they must be real numbers")
    shape = values.shape
    values = values[None] if dims and values.ndim == 1 else values
    require(
        values.ndim == 2 and values.size and values.shape[1] == (dims or values.shape[1]),
        f"the vectors have the shape {shape}; give an array (N, {dims or 'D'}) with a row for each, and at least one",
    )
    require(values.shape[1] <= MAX_DIMS, f"the shape {shape} is over the limit of {MAX_DIMS:,} numbers in a vector")
    return values


def _load(path: str, array: str | None) -> Matrix:
    if not os.path.isfile(path):
        raise GpuretError(f"{path} is not a file; give a .npy or .npz file of vectors")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            require(array is None, f"{path} holds one array, which has no name; leave out --array")
            return Matrix(np.asarray(loaded))
        with loaded:
            return _from_archive(path, loaded, array)
    except UsageError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise GpuretError(
            f"{path} cannot be read ({str(error).partition('. ')[0]}); save numbers with numpy.save or numpy.savez"
        ) from None


def _from_archive(path: str, arrays: Any, array: str | None) -> Matrix:
    """The vectors in a .npz file: the array so named, or else `vector`, or else its only matrix of numbers."""
    keys_name = next((name for name in _KEY_ARRAYS if name in arrays), None)
    listed = ", ".join(arrays) or "nothing"
    require(array is None or array in arrays, f"{path} has no array {array!r}; it holds {listed}")
    wanted = [array] if array else ["vector"] if "vector" in arrays else [one for one in arrays if one != keys_name]
    found = [np.asarray(arrays[name]) for name in wanted]
    matrices = found if len(found) == 1 else [one for one in found if one.ndim == 2 and one.dtype.kind in "biuf"]
    require(len(matrices) == 1, f"{path} holds {listed}; name the array (N, D) of vectors with --array")
    return Matrix(matrices[0], arrays[keys_name] if keys_name else None)
