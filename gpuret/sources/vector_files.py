"""One array or file -> a VectorShard, which gives its vectors a batch at a time. No code in a file is ever run."""

import math
import os
import pickle
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import IO, Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from gpuret.decode.raster import to_numpy
from gpuret.runtime.errors import GpuretError, UsageError, require
from gpuret.runtime.tensors import as_slice, spans
from gpuret.sources import storage
from gpuret.sources.key_lists import key_likeness, named_keys, table_keys
from gpuret.sources.other_files import HEAD_BYTES, refuse_other_kind
from gpuret.sources.tables import ArrowTable

VECTOR_SUFFIXES = (".npy", ".npz", ".parquet", ".safetensors", ".pt", ".pth", ".fvecs")
VALUES_AT_ONCE = 1 << 20
_DAMAGE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class VectorShard:
    """The vectors of one array or file, in the shape and the type in which they were given."""

    path: str
    """Empty for an array."""
    shape: tuple[int, ...]
    """Empty if the file has only keys."""
    dtype: np.dtype
    batches: Callable[[int], Iterator[np.ndarray]]
    """Given a number of rows, yields arrays (rows or fewer, D), which must not be written to."""
    keys: Any = None

    @classmethod
    def of(cls, values: Any, path: str = "", keys: Any = None) -> "VectorShard":
        """From an array or a tensor."""
        shape, dtype = tuple(values.shape), to_numpy(values[:0]).dtype
        return cls(path, shape, dtype, partial(_batches, lambda: values, shape), keys)

    @classmethod
    def of_keys(cls, path: str, keys: Any) -> "VectorShard":
        """For a file that has only keys."""
        return cls(path, (), np.dtype(str), lambda rows: iter(()), keys)


def suffix_of(path: str) -> str:
    """The last suffix of a path or a URL, in lower case."""
    return os.path.splitext(storage.suffix_name(path))[1]


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """(N, D) for that shape, or for one with further axes of length 1, such as (N, 1, D) and (N, D, 1, 1)."""
    is_matrix = len(shape) > 1 and sum(side != 1 for side in shape[1:]) < 2
    return (shape[0], math.prod(shape[1:])) if is_matrix else None


def _batches(load: Callable[[], Any], shape: tuple[int, ...], rows: int) -> Iterator[np.ndarray]:
    """`load` is called for each batch, so that the pages of a file that it maps do not add up."""
    if len(shape) == 1:
        yield to_numpy(load())[None]
        return
    for span in spans(shape[0], rows):
        yield to_numpy(load()[as_slice(span)]).reshape(len(span), -1)


def as_array(vectors: Any) -> Any:
    """An array or a tensor, from anything that holds numbers. Raises UsageError."""
    if isinstance(vectors, dict) and len(vectors) == 1:  # as `Index.features` and `Index.transform` give them
        (vectors,) = vectors.values()
    if isinstance(vectors, np.ma.MaskedArray):
        require(not np.ma.is_masked(vectors), "some of the vectors' values are masked; fill them in")
    if isinstance(vectors, list | tuple):
        vectors = [to_numpy(one) if isinstance(one, Tensor) else one for one in vectors]
    try:
        values = vectors.to_dense() if isinstance(vectors, Tensor) else np.asarray(vectors)
    except ValueError:
        raise UsageError("the vectors differ in length; give an array (N, D)") from None
    require(
        values.ndim, f"a {type(vectors).__name__} is not an array (N, D) of vectors; give a dense array or a tensor"
    )
    return values


class VectorFiles:
    """Opens files of vectors, in which `array` names the array or column to use.

    They are read several times, so a remote file's vectors are kept in a temporary file that has no name.
    If there are `several` files, none is held in memory between its readings.
    """

    def __init__(self, array: str | None, with_keys: bool, several: bool) -> None:
        self._array, self._with_keys, self.several = array, with_keys, several
        self._fetched: IO[bytes] | None = None

    def open(self, path: str) -> VectorShard:
        """Raises GpuretError if the file holds neither vectors nor, in .npy or parquet, their keys."""
        if not storage.is_url(path):
            return self._open(path, path)
        with tempfile.TemporaryDirectory() as folder:
            with storage.open_file(path) as remote, open(local := os.path.join(folder, "vectors"), "wb") as copy:
                shutil.copyfileobj(remote, copy, 1 << 22)
            return self._kept(self._open(path, local))

    def _kept(self, shard: VectorShard) -> VectorShard:
        shape = shard.shape if len(shard.shape) == 1 else matrix_shape(shard.shape)
        if not (shape and math.prod(shape) and shard.dtype.kind in "biuf"):  # it is never read
            return shard
        kept = self._fetched = self._fetched or tempfile.TemporaryFile()  # noqa: SIM115
        start = kept.seek(0, os.SEEK_END)
        for batch in shard.batches(max(1, VALUES_AT_ONCE // shape[-1])):
            kept.write(np.ascontiguousarray(batch, shard.dtype).data)
        kept.flush()
        return replace(shard, batches=partial(_batches, lambda: np.memmap(kept, shard.dtype, "r", start, shape), shape))

    def _open(self, path: str, local: str) -> VectorShard:
        """`local` is where the file at `path` can be read and mapped."""
        suffix = suffix_of(path)
        with storage.open_file(local) as file:
            if suffix == ".parquet":
                return self._parquet(path, local, file)
            head = file.read(HEAD_BYTES)
        is_zip, is_torch = head.startswith(b"PK"), suffix in (".pt", ".pth")
        if suffix == ".fvecs":
            return _fvecs(path, local, head)
        if suffix == ".safetensors":
            load: Callable[[], Any] = partial(safetensors.torch.load_file, local)
        elif is_torch:
            load = partial(_torch, path, local, is_zip)
        elif head.startswith(b"\x93NUMPY") or (is_zip and b".npy" in head):
            load = partial(np.load, local, "r", allow_pickle=False)
        else:
            refuse_other_kind(path, head, "a file of vectors")
            raise GpuretError(f"{path} cannot be read as vectors; save them as one of {', '.join(VECTOR_SUFFIXES)}")
        values, keys = self._arrays(path, load, self._with_keys)
        shard = VectorShard.of(values, path, keys)
        if shard.dtype.kind in "SU" and len(shard.shape) == 1:
            return VectorShard.of_keys(path, np.array(values))

        def reloaded() -> Any:
            return self._arrays(path, load, with_keys=False)[0]

        if not (is_zip or is_torch):  # it is mapped at once, however large it is
            return replace(shard, batches=partial(_batches, reloaded, shard.shape))
        return replace(shard, batches=lambda rows: VectorShard.of(reloaded()).batches(rows)) if self.several else shard

    def _arrays(self, path: str, load: Callable[[], Any], with_keys: bool) -> tuple[Any, Any]:
        """A file's vectors as an array or a tensor, and its keys or None."""
        try:
            if not isinstance(loaded := load(), Mapping):
                require(self._array is None, f"{path} holds one array, which has no name; leave out --array")
                return as_array(loaded), None
            read = cache(loaded.__getitem__)  # an .npz file's arrays are read whenever they are asked for
            name = self._chosen(path, list(loaded), lambda name: _is_matrix(read(name)))
            others = [other for other in loaded if other != name]
            return as_array(read(name)), named_keys(others, read) if with_keys else None
        except UsageError:
            raise
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise GpuretError(f"{path} cannot be read ({cause}); save plain arrays of numbers and texts") from None

    def _chosen(self, path: str, names: list[str], is_matrix: Callable[[str], bool]) -> str:
        """The array that was asked for, or else `vector`, or else the only matrix of numbers."""
        listed = ", ".join(map(str, names[:_NAMES_SHOWN])) + " and more" * (len(names) > _NAMES_SHOWN) or "nothing"
        require(self._array is None or self._array in names, f"{path} has no array {self._array!r}; it holds {listed}")
        wanted = [self._array] if self._array else ["vector"] if "vector" in names else names
        wanted = wanted if len(wanted) == 1 else list(filter(is_matrix, wanted))
        require(len(wanted) == 1, f"{path} holds {listed}; name the array (N, D) of vectors with --array")
        return wanted[0]

    def _parquet(self, path: str, local: str, file: BinaryIO) -> VectorShard:
        from gpuret.sources.columns import number_lists, parquet_columns, vector_batches, vector_shape

        lists = number_lists(path, file)
        name = self._chosen(path, list(lists), lambda name: lists[name].kind == "f") if lists else None
        keys = None
        if self._with_keys:
            keys = table_keys(ArrowTable(path, parquet_columns(path, file), key_likeness), is_optional=bool(name))
        if name is None:
            return VectorShard.of_keys(path, keys)
        shape = vector_shape(path, file, name)

        def batches(rows: int) -> Iterator[np.ndarray]:
            with storage.open_file(local) as file:
                yield from vector_batches(path, file, name, shape[1], rows)

        return VectorShard(path, shape, lists[name], batches, keys)


def _is_matrix(value: Any) -> bool:
    is_numbers = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return is_numbers and matrix_shape(tuple(value.shape)) is not None


def _torch(path: str, local: str, is_zip: bool) -> Any:
    try:
        return torch.load(local, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, KeyError, IndexError):  # the last two for a file that is no pickle
        raise GpuretError(
            f"{path} holds more than tensors and texts, and loading it could run code; "
            "save a tensor (N, D) with torch.save, or a dict of it and a list of keys"
        ) from None


def _fvecs(path: str, local: str, head: bytes) -> VectorShard:
    """Each vector is its length as an int32, and then that many float32."""
    dims = int.from_bytes(head[:4], "little")
    count, rest = divmod(os.path.getsize(local), 4 + 4 * dims)
    fault = f"{path} is cut short, or its vectors differ in length; write it again"
    require(count and not rest, fault)

    def batches(rows: int) -> Iterator[np.ndarray]:
        shape = count, 1 + dims
        for batch in _batches(partial(np.memmap, local, "<f4", "r", shape=shape), shape, rows):
            require((batch[:, :1].view("<i4") == dims).all(), fault)
            yield batch[:, 1:]

    return VectorShard(path, (count, dims), np.dtype("<f4"), batches)
