"""An index's contents in memory: changes are recorded at once, and features gathered when asked for."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from gpuret.ingest.roots import Roots
from gpuret.methods.base import Calibrated
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.errors import StoreError
from gpuret.runtime.files import PathLike
from gpuret.runtime.tensors import Features, allocate, row_bytes, spans, take
from gpuret.store.catalog import Catalog, Change, Picture, change_of, slots_of
from gpuret.store.folder import Folder
from gpuret.store.manifest import Calibration, Manifest, Shard
from gpuret.store.settings import Settings

SHARD_ROWS = 1 << 14
RECALIBRATE_AFTER = 0.05  # of the rows added or removed
KEEP_FEATURES_BYTES = 256 << 20
_CPU = torch.device("cpu")


class Part(NamedTuple):
    """Rows of features and their slots. Those on disk are read each time they are needed."""

    slots: Tensor
    load: Callable[[], Features]
    on_disk: bool = False


class Fit(NamedTuple):
    """A calibration, with the catalog's size and churn when it was made."""

    tensors: Features
    rows: int
    churn: int


def _held(slots: Tensor, features: Features) -> Part:
    return Part(slots, lambda: features)


def _on_disk(slots: Tensor, folder: Folder, shard: Shard) -> Part:
    return Part(slots, partial(Folder(folder.path.resolve()).tensors, shard), True)


def _gather(parts: list[Part], slots: Tensor, total: int, home: Callable[[int], torch.device]) -> Features:
    """The features of the given slots, in their order."""
    row_of = torch.full((total,), -1, dtype=torch.int64)
    row_of[slots] = torch.arange(len(slots))
    out: Features = {}
    for part in parts:
        rows = row_of[part.slots]
        wanted = (rows >= 0).nonzero()[:, 0]
        if len(wanted):
            features = part.load() if len(wanted) == len(rows) else take(part.load(), wanted)
            out = out or allocate(features, len(slots), home(len(slots) * row_bytes(features)))
            for name, value in out.items():
                value.index_copy_(0, rows[wanted].to(value.device), features[name].to(value.device))
    return out


class Collection:
    def __init__(self, settings: Settings, manifest: Manifest | None = None) -> None:
        self.settings = settings
        self.manifest = manifest or Manifest(settings.values())
        self.roots = Roots(self.manifest.sources)
        self.catalog = Catalog(bool(settings.rules.tile))
        self.fit: Fit | None = None
        self._stored: list[Part] = []
        """What shards hold. For a calibrated method these are its statistics, not its features."""
        self._projected: list[Part] = []
        self._origin: Path | None = None
        self._unsaved: list[tuple[Change, Features]] = []
        self._fit_saved = False
        self._forgotten_churn = 0
        """The part of the catalog's churn that a rewrite has dropped from the stored history."""

    @classmethod
    def open(cls, folder: Folder, manifest: Manifest) -> "Collection":
        self = cls(manifest.parsed_settings(), manifest)
        self.catalog, ranges = folder.replay(manifest, self.catalog.tiled)
        self._origin = folder.path.resolve()
        shards = [
            (shard, torch.arange(slots.start, slots.stop)) for shard, slots in zip(manifest.shards, ranges) if slots
        ]
        self._stored = [_on_disk(slots, folder, shard) for shard, slots in shards]
        if stored := manifest.calibration:
            groups: dict[str, Features] = {}
            for name, value in folder.tensors(stored).items():
                file, _, feature = name.rpartition("/")
                groups.setdefault(file, {})[feature] = value
            self.fit, self._fit_saved = Fit(groups[""], stored.rows, stored.churn), True
            self._projected = [
                _held(slots, groups[shard.file]) if shard.file in groups else self._projecting(part)
                for (shard, slots), part in zip(shards, self._stored)
            ]
        return self

    def record(self, change: Change, features: Features) -> None:
        if change.is_empty():
            return
        first = self.catalog.slots
        self.catalog.apply(change)
        if self._origin:
            self._unsaved.append((change, features))
        if change.names:
            self._stored.append(_held(torch.arange(first, self.catalog.slots), features))
            if self.fit:
                self._projected.append(self._projecting(self._stored[-1]))

    def next_epoch(self) -> int:
        self.manifest.epoch += 1
        return self.manifest.epoch

    def project(self, statistics: Features) -> Features:
        """What extraction gives -> features that compare with this collection's."""
        method = self.settings.method
        if not isinstance(method, Calibrated) or self.fit is None:
            return statistics
        with true_float32():
            return method.project(statistics, self.fit.tensors)

    def _projecting(self, part: Part) -> Part:
        return Part(part.slots, lambda: self.project(part.load()))

    def calibrate(self) -> None:
        """Learn the calibration anew, from evenly spread rows, if there is none or it is out of date."""
        method, catalog = self.settings.method, self.catalog
        fresh = self.fit and catalog.churn - self.fit.churn <= RECALIBRATE_AFTER * self.fit.rows
        if not isinstance(method, Calibrated) or fresh or not catalog.rows:
            return
        count = min(catalog.rows, method.calibration_rows)
        # A golden-ratio walk, since a fixed stride could fall in step with the tiles of a picture.
        chosen = (torch.arange(catalog.rows, dtype=torch.float64) * 0.6180339887498949 % 1).argsort()[:count]
        sample = self.statistics(slots_of(catalog.ordered())[chosen.sort().values])
        with true_float32():
            tensors = method.calibrate(take(sample, rows) for rows in spans(count, 1024))
        self.fit, self._fit_saved = Fit(tensors, catalog.rows, catalog.churn), False
        self._projected = list(map(self._projecting, self._stored))

    def statistics(self, slots: Tensor) -> Features:
        return _gather(self._stored, slots, self.catalog.slots, lambda size: _CPU)

    def features(self, slots: Tensor, resources: Resources) -> Features:
        """The features of all live slots, which from now on are held as one part."""
        self.calibrate()
        parts = self._projected if self.fit else self._stored
        features = _gather(parts, slots, self.catalog.slots, resources.home)
        parts[:] = [_held(slots, features)]
        return features

    def features_for(self, other: "Collection", slots: Tensor, resources: Resources) -> Features:
        """This collection's rows under another's calibration."""
        return _gather(list(map(other._projecting, self._stored)), slots, self.catalog.slots, resources.home)

    def batches(self) -> Iterator[tuple[list[Picture], Features]]:
        """All pictures with what is stored for them, a shard's worth at a time."""
        batch: list[Picture] = []
        rows = 0
        pictures = sorted(self.catalog.pictures.values(), key=lambda picture: picture.slots[0])
        for picture in pictures:
            batch.append(picture)
            rows += len(picture.tiles)
            if rows >= SHARD_ROWS or picture is pictures[-1]:
                yield batch, self.statistics(slots_of(batch))
                batch, rows = [], 0

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        folder = Folder(path)
        with folder.writing():
            self.write(folder, overwrite=overwrite)

    def write(self, folder: Folder, *, overwrite: bool = False, whole: bool = False) -> None:
        """Append the unsaved changes if the folder holds this collection as it was read; else write all."""
        there = folder.manifest() if folder.exists() else None
        same = there is not None and there.revision == self.manifest.revision
        if there and not same and not overwrite:
            self._check_replaceable(folder, there)
        self.calibrate()
        manifest = msgspec.structs.replace(self.manifest, sources=dict(self.roots.places))
        if whole or not same or self._origin != folder.path.resolve():
            self._rewrite(folder, manifest)
        else:
            manifest.shards = manifest.shards + [folder.write_shard(*pair) for pair in self._unsaved]
            if self.fit and not self._fit_saved:
                manifest.calibration = self._write_fit(folder, manifest.shards, self._forgotten_churn)
            folder.commit(manifest)
        self.manifest, self._origin, self._unsaved, self._fit_saved = (manifest, folder.path.resolve(), [], True)

    def _check_replaceable(self, folder: Folder, there: Manifest) -> None:
        if difference := there.parsed_settings().difference(self.settings):
            raise StoreError(f"{folder.path} holds an index made with {difference}; pass overwrite=True to replace it")
        if there.identity == self.manifest.identity and self._origin == folder.path.resolve():
            raise StoreError(f"{folder.path} changed since it was loaded; load it again, or pass overwrite=True")

    def _rewrite(self, folder: Folder, manifest: Manifest) -> None:
        """Replace the folder's contents with the live rows."""
        manifest.shards, stored = [], []
        for pictures, features in self.batches():
            manifest.shards.append(folder.write_shard(change_of(pictures), features))
            stored.append(_on_disk(slots_of(pictures), folder, manifest.shards[-1]))
        if self.catalog.skipped:
            manifest.shards.append(folder.write_shard(Change(skipped=dict(self.catalog.skipped)), {}))
        forgotten = self.catalog.churn - self.catalog.rows
        manifest.calibration = self._write_fit(folder, manifest.shards, forgotten)
        folder.commit(manifest)
        self._forgotten_churn = forgotten
        if any(part.on_disk for part in self._stored):  # the old shards may be gone in a moment
            self._stored = stored
            self._projected = list(map(self._projecting, stored))

    def _write_fit(self, folder: Folder, shards: list[Shard], forgotten_churn: int) -> Calibration | None:
        """A large index keeps each shard's features here too, so that opening it reads no statistics."""
        if self.fit is None:
            return None
        tensors = dict(self.fit.tensors)
        for shard in shards if sum(shard.size for shard in shards) > KEEP_FEATURES_BYTES else ():
            if statistics := folder.tensors(shard):
                tensors |= {f"{shard.file}/{name}": value for name, value in self.project(statistics).items()}
        blob = folder.write_tensors(tensors)
        return Calibration(blob.file, blob.size, blob.checksum, self.fit.rows, self.fit.churn - forgotten_churn)
