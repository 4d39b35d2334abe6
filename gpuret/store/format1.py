"""Format 1: its changes, which are JSON and name rows by their keys, and its stamps and digests of files."""

import json
import os
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from gpuret.store.rows import Change, RowTable

PLACES_IN_AN_EPOCH = 1 << 40
_DIGESTED_BYTES = 1 << 16


def old_stamp_of(status: os.stat_result) -> int:
    """The stamp that format 1 holds for a file."""
    return xxh3_64_intdigest(repr((status.st_size, status.st_mtime_ns)).encode()) >> 11 or 1


def old_digest_of(file: BinaryIO) -> tuple[int, bool]:
    """The digest that format 1 holds for a file, and whether it covers all of the file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return xxh3_64_intdigest(file.read(_DIGESTED_BYTES) + str(size).encode()) >> 11 or 1, size <= _DIGESTED_BYTES


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """One shard's change. The first six fields have an entry for each picture."""

    names: list[str] = []
    epochs: list[int] = []
    places: list[int] = []
    stamps: list[int] = []
    digests: list[int] = []
    tiles: list[list[str]] = []
    removed: list[str] = []
    skipped: dict[str, str | None] = {}

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        """From the bytes of a shard's change."""
        return msgspec.convert(json.loads(data), cls)

    @property
    def rows(self) -> int:
        """The rows that it adds."""
        return sum(map(len, self.tiles))


class _Picture(NamedTuple):
    place: int
    stamp: int
    digest: int
    slots: dict[str, int]
    """By what the row's key adds to the picture's name."""


def summed(records: Iterable[tuple[Record, int]], tile: int | None) -> Change:
    """The one change that has the effect of all records in turn. Each comes with its shard's first slot."""
    pictures: dict[str, _Picture] = {}
    skipped: dict[str, str | None] = {}
    for record, slot in records:
        for key in record.removed:
            name = key.rpartition("#")[0] if tile else key
            if picture := pictures.pop(name, None):
                picture.slots.pop(key[len(name) :], None)
                if picture.slots:
                    pictures[name] = picture._replace(stamp=0)
        columns = (record.names, record.epochs, record.places, record.stamps, record.digests, record.tiles)
        for name, epoch, place, stamp, digest, tiles in zip(*columns, strict=True):
            place = pictures[name].place if name in pictures else epoch * PLACES_IN_AN_EPOCH + place
            pictures[name] = _Picture(place, stamp, digest, dict(zip(tiles, range(slot, slot + len(tiles)))))
            slot += len(tiles)
            skipped.pop(name, None)
        skipped |= record.skipped
    found = list(pictures.values())
    files: dict[str, object] = {name: [getattr(one, name) for one in found] for name in ("place", "stamp", "digest")}
    rows: dict[str, object] = {
        "file": [number for number, one in enumerate(found) for _ in one.slots],
        "slot": [slot for one in found for slot in one.slots.values()],
    }
    if tile and found:
        corners = (suffix[1:].split(",") for one in found for suffix in one.slots)
        rows["box"] = [(int(left), int(top), tile, tile) for top, left in corners]
    return Change(RowTable.of(list(pictures), files, rows, bool(tile)), skipped=skipped)
