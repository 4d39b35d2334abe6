"""Which pictures an index holds, and in what order, as the sum of its changes.

Every row of features ever added has a slot, numbered in the order of the changes. Slots are never
reused, so replacing or removing a picture touches no features.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from gpuret.jobs.pipeline import Chunk
from gpuret.runtime.errors import UsageError

_WHOLE = ("",)


class Change(Struct, forbid_unknown_fields=True):
    """One step of an index's history. The first six fields are columns with an entry for each picture."""

    names: list[str] = []
    epochs: list[int] = []
    places: list[int] = []
    stamps: list[int] = []
    digests: list[int] = []
    tiles: list[tuple[str, ...]] = []
    """What each of a picture's keys adds to its name."""
    removed: list[str] = []
    """Keys, dropped before the pictures are added."""
    skipped: dict[str, str | None] = {}
    """Name -> reason, or None to forget a skip."""

    @property
    def rows(self) -> int:
        return sum(map(len, self.tiles))

    def is_empty(self) -> bool:
        return not (self.names or self.removed or self.skipped)


class Picture(NamedTuple):
    epoch: int
    place: int
    name: str
    stamp: int
    digest: int
    tiles: tuple[str, ...]
    slots: Sequence[int]


def change_of(pictures: Sequence[Picture]) -> Change:
    if not pictures:
        return Change()
    epochs, places, names, stamps, digests, tiles, _ = map(list, zip(*pictures))
    return Change(names, epochs, places, stamps, digests, tiles)


class Catalog:
    def __init__(self, tiled: bool) -> None:
        self.tiled = tiled
        self.pictures: dict[str, Picture] = {}
        self.skipped: dict[str, str] = {}
        self.rows = self.slots = 0
        self.churn = 0
        """Rows added plus rows removed."""

    def name_of(self, key: str) -> str:
        return key.rpartition("#")[0] if self.tiled else key

    def apply(self, change: Change) -> None:
        if change.removed:
            self._remove(change.removed)
        pictures, slot = self.pictures, self.slots
        columns = (change.names, change.epochs, change.places, change.stamps, change.digests, change.tiles)
        for name, epoch, place, stamp, digest, tiles in zip(*columns, strict=True):
            if old := pictures.get(name):  # a changed picture keeps its position
                epoch, place = old.epoch, old.place
                self.rows -= len(old.tiles)
            slots = range(slot, slot := slot + len(tiles))
            pictures[name] = Picture(epoch, place, name, stamp, digest, tiles if self.tiled else _WHOLE, slots)
        self.rows += slot - self.slots
        self.churn += slot - self.slots + len(change.removed)
        self.slots = slot
        for name in change.names if self.skipped else ():
            self.skipped.pop(name, None)
        for name, reason in change.skipped.items():
            self.skipped.pop(name, None)
            if reason is not None:
                self.skipped[name] = reason

    def _remove(self, keys: Iterable[str]) -> None:
        gone: dict[str, set[str]] = {}
        for key in keys:
            name = self.name_of(key)
            gone.setdefault(name, set()).add(key[len(name) :])
        for name, suffixes in gone.items():
            picture = self.pictures.pop(name)
            kept = [pair for pair in zip(picture.tiles, picture.slots) if pair[0] not in suffixes]
            self.rows -= len(picture.tiles) - len(kept)
            if kept:  # without its stamp, the picture is read again when it is next added
                tiles, slots = zip(*kept)
                self.pictures[name] = picture._replace(stamp=0, tiles=tiles, slots=slots)

    def keys_of(self, name: str) -> list[str]:
        return [name + tile for tile in self.pictures[name].tiles]

    def removal(self, keys: Iterable[str]) -> Change:
        """The change that removes keys. A tiled picture's name stands for all its tiles."""
        removed: dict[str, None] = {}
        known: dict[str, set[str]] = {}
        for key in keys:
            name = self.name_of(str(key))
            if name in self.pictures and name not in known:
                known[name] = set(self.keys_of(name))
            if key in known.get(name, ()):
                removed[key] = None
            elif key in self.pictures:
                removed |= dict.fromkeys(self.keys_of(key))
            else:
                raise UsageError(f"key {key!r} is not in the index, so nothing was removed")
        return Change(removed=list(removed))

    def addition(self, chunk: Chunk, epoch: int) -> Change:
        """The change that adds a chunk. A file that changed into something unreadable loses its old rows."""
        change = change_of([Picture(epoch, p.place, p.name, p.stamp, p.digest, p.tiles, ()) for p in chunk.pictures])
        for item, reason in chunk.skipped:
            if self.skipped.get(item.name) != reason:
                change.skipped[item.name] = reason
            old = self.pictures.get(item.name)
            if old and old.stamp and item.stamp not in (0, old.stamp):
                change.removed += self.keys_of(item.name)
        return change

    def is_current(self, name: str, stamp: int) -> bool:
        picture = self.pictures.get(name)
        return picture is not None and picture.stamp == stamp != 0

    def ordered(self) -> list[Picture]:
        return sorted(self.pictures.values())


def slots_of(pictures: Iterable[Picture]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(picture.slots for picture in pictures), np.int64))
