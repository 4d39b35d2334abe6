"""An index's folder: reading verified shards, and committing new ones atomically."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from gpuret.runtime.errors import StoreError
from gpuret.runtime.files import TEMPORARY, PathLike, atomic, exclusive
from gpuret.runtime.tensors import Features
from gpuret.store.catalog import Catalog, Change
from gpuret.store.manifest import SHARD_NAME, Blob, Manifest, Shard, checksum, read_manifest, token

_CHANGE = "__change__"
_LOCKS = ("writer.lock", "commit.lock")

T = TypeVar("T")


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / "manifest.json"

    def exists(self) -> bool:
        return self.manifest_path.is_file()

    def manifest(self) -> Manifest:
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

    def _own(self, name: str) -> Path:
        path = self.path / name
        if path.is_symlink():
            raise StoreError(f"{path} is a link, and an index reads only its own folder; copy the file in")
        return path

    @contextmanager
    def _reading(self, blob: Blob) -> Iterator[Path]:
        path = self._own(blob.file)
        try:
            if path.stat().st_size != blob.size:
                raise ValueError(f"it has {path.stat().st_size} bytes, not {blob.size}")
            yield path
        except FileNotFoundError:
            raise StoreError(f"{path} is missing; if the index was rewritten, load it again") from None
        except (ValueError, KeyError, SafetensorError, msgspec.ValidationError) as error:
            raise StoreError(f"{path} is damaged ({error}); restore it from a copy, or index again") from None

    def tensors(self, blob: Blob) -> Features:
        with self._reading(blob) as path:
            tensors = safetensors.torch.load(_verified(path.read_bytes(), blob.checksum))
        return {name: tensors[name] for name in sorted(tensors) if name != _CHANGE}

    def replay(self, manifest: Manifest, tiled: bool) -> tuple[Catalog, list[range]]:
        """The catalog, and the slots that each shard holds. No features are read."""
        catalog, slots = Catalog(tiled), []
        for shard in manifest.shards:
            first = catalog.slots
            with self._reading(shard) as path, safe_open(path, "numpy") as file:
                if file.get_slice(_CHANGE).get_dtype() != "U8":
                    raise ValueError("its record of pictures has the wrong type")
                record = _verified(file.get_tensor(_CHANGE).tobytes(), shard.change_checksum)
                catalog.apply(msgspec.convert(json.loads(record), Change))
            slots.append(range(first, catalog.slots))
        return catalog, slots

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer. Afterwards nothing is left that the manifest does not name."""
        if self.path.exists() and not self.exists():
            if not self.path.is_dir() or not all(map(_is_scaffolding, os.listdir(self.path))):
                raise StoreError(f"{self.path} exists and is not an index; choose a new or empty folder")
        elif self.exists():
            self.manifest()
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with exclusive(self.path / _LOCKS[0], self.path):
            try:
                self._sweep()
                yield
            finally:
                self._sweep()
                if created and not self.exists():
                    shutil.rmtree(self.path, ignore_errors=True)

    def _sweep(self) -> None:
        with self._committing():
            manifest = self.manifest() if self.exists() else Manifest({})
            named = {blob.file for blob in (*manifest.shards, manifest.calibration) if blob}
            for name in os.listdir(self.path):
                if name.endswith(TEMPORARY) or (re.match(SHARD_NAME, name) and name not in named):
                    (self.path / name).unlink(missing_ok=True)

    def _committing(self) -> FileLock:
        return FileLock(self.path / _LOCKS[1])

    def write_tensors(self, tensors: Features) -> Blob:
        data = safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})
        blob = Blob(f"{token()}.safetensors", len(data), checksum(data))
        with atomic(self.path / blob.file) as file:
            file.write(data)
        return blob

    def write_shard(self, change: Change, features: Features) -> Shard:
        record = json.dumps(msgspec.structs.asdict(change), separators=(",", ":")).encode()
        blob = self.write_tensors(features | {_CHANGE: torch.frombuffer(bytearray(record), dtype=torch.uint8)})
        return Shard(blob.file, blob.size, blob.checksum, checksum(record))

    def commit(self, manifest: Manifest) -> None:
        manifest.revision = token()
        with atomic(self.manifest_path) as file:
            file.write(manifest.encode())

    @contextmanager
    def editing(self) -> Iterator[Manifest]:
        """Change the manifest and commit it. The ranks of one job take turns."""
        with self._committing():
            manifest = self.manifest()
            yield manifest
            if self.manifest_path.read_bytes() != manifest.encode():
                for blob in manifest.shards[-1:]:
                    with self._reading(blob):  # a failing job's first rank may have swept it away
                        pass
                self.commit(manifest)

    def append(self, change: Change, features: Features) -> None:
        if not change.is_empty():
            shard = self.write_shard(change, features)
            with self.editing() as manifest:
                manifest.shards.append(shard)


def _is_scaffolding(name: str) -> bool:
    return name in _LOCKS or name.endswith(TEMPORARY)


def _verified(data: bytes, expected: str) -> bytes:
    if checksum(data) != expected:
        raise ValueError("its checksum does not match")
    return data
