"""An index's folder: reading verified files, and committing new ones atomically."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from gpuret.runtime.device import cpu_by_default
from gpuret.runtime.errors import StoreError, require
from gpuret.runtime.files import TEMPORARY, PathLike, atomic, exclusive, exclusive_when_free
from gpuret.runtime.progress import log
from gpuret.runtime.tensors import Features, length
from gpuret.sources.urls import is_url
from gpuret.store.format1 import Record
from gpuret.store.manifest import FORMAT, SHARD_NAME, Blob, Manifest, Shard, checksum, read_manifest, token
from gpuret.store.rows import Change

CHANGE = "__change__"
MAPPED_FROM_BYTES = 1 << 20  # smaller files are read, since a process may hold only so many mappings
_WRITER_LOCK, _COMMIT_LOCK = _LOCKS = "writer.lock", "commit.lock"
_BEGUN = "begun" + TEMPORARY  # marks a folder whose first manifest is still to come

T = TypeVar("T")


class DamageError(StoreError):
    """One of an index's files is missing, or not as it was written."""


class Folder:
    """The folder of a stored index, which need not exist yet."""

    def __init__(self, path: PathLike) -> None:
        check_local(path)
        self.path = Path(path)
        self.manifest_path = self.path / "manifest.json"

    def exists(self) -> bool:
        """Whether the folder has a manifest."""
        return self.manifest_path.is_file()

    def manifest(self) -> Manifest:
        """The current manifest. Raises StoreError if there is none, or it is damaged."""
        if not self.exists():
            what = "has no manifest.json" if self.path.exists() else "does not exist"
            raise StoreError(f"{self.path} is not an index: it {what}; make one with gpuret index")
        return read_manifest(self._own(self.manifest_path.name))

    def consistently(self, read: Callable[[Manifest], T]) -> T:
        """Read one whole state, starting again if a writer rewrites the index meanwhile."""
        while True:
            manifest = self.manifest()
            try:
                return read(manifest)
            except StoreError:
                if self.manifest().revision == manifest.revision:
                    raise

    def warn_if_unfinished(self, manifest: Manifest) -> None:
        """Say so if the index lacks rows that a job has yet to add."""
        if not manifest.is_complete:
            log.warning("%s is still being indexed, or a job was stopped; gpuret info says what to finish", self.path)

    def _own(self, name: str) -> Path:
        path = self.path / name
        if path.is_symlink():
            raise StoreError(f"{path} is a link, and an index reads only its own folder; copy the file in")
        return path

    def damage(self, blob: Blob, problem: str) -> DamageError:
        """The error for one of the index's files, with the remedy."""
        remedy = "restore it from a copy, or run the same gpuret index command again to redo what it held"
        return DamageError(f"{self.path / blob.file} {problem}; {remedy}")

    @contextmanager
    def _naming_damage(self, blob: Blob) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.damage(blob, "is missing") from None
        except (ValueError, KeyError, SafetensorError, msgspec.ValidationError) as error:
            raise self.damage(blob, f"is damaged ({error})") from None

    def check_size(self, blob: Blob) -> Path:
        """The file's path. Raises DamageError unless it is there, and of the right size."""
        path = self._own(blob.file)
        with self._naming_damage(blob):
            if (size := path.stat().st_size) != blob.size:
                raise ValueError(f"it has {size} bytes, not {blob.size}")
        return path

    @cpu_by_default()
    def map(self, blob: Blob) -> Callable[[], Features]:
        """Take hold of a file, so that it stays readable even if a writer deletes it.

        The result checks the file's checksum and gives its tensors, which are memory-mapped unless it is small.
        """
        path = self.check_size(blob)
        with self._naming_damage(blob):
            if blob.size < MAPPED_FROM_BYTES:
                return _features(safetensors.torch.load(_verified(path.read_bytes(), blob.checksum))).copy
            try:
                held = [torch.from_file(str(path := path.absolute()), False, blob.size, dtype=torch.uint8)]
            except RuntimeError:
                path.stat()  # a writer may have deleted it just now
                raise
        tensors: Features = {}

        @cpu_by_default()
        def checked() -> Features:
            with self._naming_damage(blob):
                for whole in held[:1]:
                    data = _verified(whole.numpy().data, blob.checksum)
                    try:
                        tensors.update(safetensors.torch.load_file(path))
                    except (OSError, RuntimeError):  # torch opens it a second time, and raises the latter
                        if path.exists():
                            raise
                        # A writer has deleted it, so only this mapping still has it.
                        tensors.update(safetensors.torch.load(data.tobytes()))
                held.clear()
            return _features(tensors)

        return checked

    def change(self, shard: Shard) -> Change | Record:
        """A shard's change, whose added rows count their slots from the shard's first. No features are read."""
        with self._naming_damage(shard), safe_open(self.check_size(shard), "numpy") as file:
            if file.get_slice(CHANGE).get_dtype() != "U8":
                raise ValueError("its change has the wrong type")
            data = _verified(file.get_tensor(CHANGE).tobytes(), shard.change_checksum)
            return Record.parse(data) if shard.version == 1 else Change.from_arrays(safetensors.numpy.load(data))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer. Afterwards nothing is left that the manifest does not name."""
        if self.exists():
            self.manifest()
        elif self.path.exists() and not (self.path.is_dir() and _holds_only_scaffolding(self.path)):
            raise StoreError(f"{self.path} exists and is not an index; choose a new or empty folder")
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with exclusive(self.path / _WRITER_LOCK, self.path):
            try:
                self._sweep()
                if not self.exists():
                    (self.path / _BEGUN).touch()
                yield
            finally:
                self._sweep()
                if created and not self.exists():
                    shutil.rmtree(self.path, ignore_errors=True)

    def discard(self) -> None:
        """Delete the manifest, so that leaving `writing` deletes the rest."""
        (self.path / _BEGUN).touch()
        self.manifest_path.unlink(missing_ok=True)

    def _sweep(self) -> None:
        with self.committing():
            blobs = self.manifest().blobs() if self.exists() else []
            named = {blob.file for blob in blobs}
            if any(isinstance(blob, Shard) and blob.rows is None for blob in blobs):
                named = set(os.listdir(self.path))  # a format 1 manifest also names a calibration, which is not read
            for name in sorted(os.listdir(self.path), key=_BEGUN.__eq__):
                if name.endswith(TEMPORARY) or (re.match(SHARD_NAME, name) and name not in named):
                    with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is mapped
                        (self.path / name).unlink()

    def committing(self) -> AbstractContextManager[object]:
        """Held while the manifest is read, changed and replaced. The ranks of one job take turns."""
        return exclusive_when_free(self.path / _COMMIT_LOCK, self.path)

    @cpu_by_default()
    def write_tensors(self, tensors: Features) -> tuple[str, int, str]:
        """Write and sync a new file. Returns the fields of its Blob."""
        data = safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})
        name = f"{token()}.safetensors"
        with atomic(self.path / name) as file:
            file.write(data)
        return name, len(data), checksum(data)

    @cpu_by_default()
    def write_shard(self, change: Change, features: Features) -> Shard:
        """Write and sync a change with the features (N, ...) of its new rows. No manifest names it yet."""
        record = safetensors.numpy.save(change.as_arrays())
        fields = self.write_tensors(features | {CHANGE: torch.frombuffer(bytearray(record), dtype=torch.uint8)})
        return Shard(*fields, checksum(record), length(features), 2)

    def write_table(self, state: Change) -> tuple[str, int, str]:
        """Write and sync the sum of all changes. Returns the fields of its Blob."""
        arrays = {name: np.require(value, requirements="W") for name, value in state.as_arrays().items()}
        return self.write_tensors({name: torch.from_numpy(value) for name, value in arrays.items()})

    def table(self, blob: Blob) -> Change:
        """A stored sum of changes, verified and memory-mapped."""
        return Change.from_arrays({name: value.numpy() for name, value in self.map(blob)().items()})

    def commit(self, manifest: Manifest, compacted_from: str | None = None) -> None:
        """Make a manifest the folder's, under a new revision. `compacted_from` is a revision with the same rows."""
        manifest.revision, manifest.compacted_from = token(), compacted_from
        with atomic(self.manifest_path) as file:
            file.write(manifest.encode())


def _features(tensors: Features) -> Features:
    return {name: tensors[name] for name in sorted(tensors) if name != CHANGE}


def _holds_only_scaffolding(path: Path) -> bool:
    names = os.listdir(path)
    shards = {name for name in names if re.match(SHARD_NAME, name)} if _BEGUN in names else set()
    return all(name in _LOCKS or name in shards or name.endswith(TEMPORARY) for name in names)


def _verified(data: T, expected: str) -> T:
    if checksum(data) != expected:  # type: ignore[arg-type]
        raise ValueError("its checksum does not match")
    return data


def check_outside_indexes(path: PathLike) -> None:
    """Raise StoreError if a file or folder, or what it links to, lies below the folder of an index."""
    check_local(path)
    beside = Path(os.path.realpath(Path(path).parent), Path(path).name)
    for folder in {*beside.parents, *Path(os.path.realpath(path)).parents}:
        if _is_index(folder):
            raise StoreError(f"{path} is inside the index {folder}; write it somewhere else")


def _is_index(folder: Path) -> bool:
    """Also one whose manifest is damaged or not written yet, which its two lock files give away."""
    with suppress(OSError), open(folder / "manifest.json", "rb") as file:
        if f'"{FORMAT}"'.encode() in file.read(1 << 12):
            return True
    return all(os.path.exists(folder / name) for name in _LOCKS)


def check_local(path: PathLike) -> None:
    """Raise UsageError for a URL, where an index or an output is meant."""
    require(
        not is_url(os.fspath(path)), f"{path} is a URL, and indexes and outputs lie on a disk; copy them from there"
    )
