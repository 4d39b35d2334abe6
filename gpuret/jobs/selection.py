"""Comparing what a job lists with what the index holds: which files to read, and which it did not see."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from gpuret.runtime.errors import UsageError
from gpuret.sources.digests import ABSENT, COUNTS, counted_stamp
from gpuret.sources.folders import Archive
from gpuret.sources.lister import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.naming import Naming
from gpuret.sources.opening import Opener, content_digest, stamps_of
from gpuret.sources.remote import RemoteFile
from gpuret.sources.roots import folders_above
from gpuret.sources.urls import is_url
from gpuret.store.collection import Collection
from gpuret.store.folder import DamageError, Folder
from gpuret.store.manifest import shard_finder


class Selection:
    """Filters one job's listings down to what must be read, and remembers which of the index's files it saw.

    With the index's `folder`, the shards of files that need no reading are verified, objects are recognised
    by their contents, and whatever a damaged shard held is read again.
    """

    def __init__(self, collection: Collection, folder: Folder | None) -> None:
        self._collection, self._folder, self.table = collection, folder, collection.table
        self.skipped = collection.skipped
        """As they were when the job began."""
        self.is_seen = np.zeros(len(self.table.names), bool)
        self._shards = list(collection.manifest.shards)
        self._shard_of = shard_finder(self._shards)
        self._verified: set[int] = set()
        self.folders_with_pictures: set[str] = set()
        self._skips_seen: set[str] = set()
        self.listed = self.unchanged = self.moved = 0
        self.unlisted = set(collection.manifest.unfinished_sources)
        """What stopped jobs named, less the pictures that this one has listed."""
        self.missing: set[str] = set()
        """Listed files of the index that their remote store says are not there."""
        self.unanswered: set[str] = set()
        """Those of which it says nothing."""
        self.mended: list[str] = []
        """Names of skipped files that turn out to be indexed as they are."""

    @property
    def new(self) -> int:
        """The pictures listed so far that are neither unchanged nor moved, nor were skipped before."""
        return self.listed - self.unchanged - self.moved - len(self._skips_seen)

    def naming(self, keys: Sequence[str] | None) -> Naming:
        """Names for the job's objects. A stored index numbers them from 0, so that running its job again resumes it."""
        names = self.table.names
        return Naming(keys) if self._folder else Naming(keys, len(names), lambda wanted: names.find(wanted) >= 0)

    def __call__(self, listing: Listing) -> Listing:
        """The pictures to read, with their places."""
        table, facts, skipped = self.table, listing.facts, self.skipped
        self.listed += len(listing)
        facts["place"] += self._collection.first_place
        if self._folder and listing.in_memory and not facts["digest"].any():
            facts["stamp"] = facts["digest"] = _object_digests(listing)
        if skipped:
            self._skips_seen.update(skipped.keys() & listing.names)
        if self.unlisted:
            self.unlisted.difference_update(listing.names)
        if not len(table.names):
            self._note_folders(() if listing.in_memory else listing.names)
            return listing
        files = table.names.find(listing.names)
        known = np.flatnonzero(files >= 0)
        files = files[known]
        stored = {name: column[files] for name, column in table.files.items()}
        if listing.in_memory:
            stamps = facts["stamp"][known]
            for position in known[(stored["digest"] != stamps) & (stamps != 0)][:1]:
                name = listing.names[position]
                raise UsageError(
                    f"key {name!r} is in the index for another picture or vector; give keys, or remove it first"
                )
        else:
            stamps = stamps_of([listing.sources[position] for position in known.tolist()])
            self.missing.update(listing.names[position] for position in known[stamps == ABSENT].tolist())
            self.unanswered.update(listing.names[position] for position in known[stamps == 0].tolist())
            stamps[stamps == ABSENT] = 0
            absent = set(known[stamps == 0].tolist())
            self._note_folders(name for i, name in enumerate(listing.names) if i not in absent)
        self.is_seen[files[stamps != 0]] = True
        is_whole = self.are_whole(files)
        facts["place"][known] = stored["place"]
        current = known[is_whole & (stored["stamp"] == stamps)]
        self.unchanged += len(current)
        self.mended += [name for i in (current.tolist() if skipped else ()) if (name := listing.names[i]) in skipped]
        return listing[np.delete(np.arange(len(listing)), current).tolist()] if len(current) else listing

    def has_archive(self, archive: Archive) -> bool:
        """Whether the index has every member of a remote archive as it is now. If so, they count as seen."""
        if not (isinstance(archive.file, RemoteFile) and len(self.table)):
            return False
        stamps, first = self.table.files["stamp"], counted_stamp(archive.file.stamp(), 0)
        files = self._by_stamp[slice(*np.searchsorted(stamps, [first, first + COUNTS], sorter=self._by_stamp))]
        files = self.table.names.below(archive.name, files)
        if not (len(files) and (stamps[files] == first + len(files)).all() and self.are_whole(files).all()):
            return False
        names = self.table.names.strings(files)
        self.is_seen[files], self.listed, self.unchanged = True, self.listed + len(files), self.unchanged + len(files)
        self.mended += self.skipped.keys() & names
        self._note_folders(names)
        return True

    @cached_property
    def _by_stamp(self) -> np.ndarray:
        return np.argsort(self.table.files["stamp"])

    def _note_folders(self, names: Iterable[str]) -> None:
        self.folders_with_pictures.update(name.rpartition("/")[0] for name in names)

    def _are_sound(self, files: np.ndarray) -> np.ndarray:
        """Whether each file's features are in a shard that is undamaged."""
        if not self._folder:
            return np.ones(len(files), bool)
        numbers = self._shard_of(self.table.slots[self.table.first_rows[files]])
        for number in set(numbers.tolist()) - self._verified:
            self._verified.add(number)
            try:
                self._folder.map(self._shards[number])()
            except DamageError:
                self._collection.note_damage(self._shards[number])
        damaged = self._collection.damaged
        return ~np.isin(
            numbers, [n for n, shard in enumerate(self._shards) if shard.file in damaged] if damaged else []
        )

    def are_whole(self, files: np.ndarray) -> np.ndarray:
        """Whether each file has all its rows, in a shard that is undamaged."""
        return (self.table.files["stamp"][files] != 0) & self._are_sound(files)

    def stale_skips(self, lister: Lister) -> list[str]:
        """Skipped names that the job's sources speak for but did not list: they are gone, or hold pictures now."""
        unseen = self.skipped.keys() - self._skips_seen
        return [name for name in unseen if lister.speaks_for(name) and _is_listed_or_absent(lister, name)] + self.mended


def _is_listed_or_absent(lister: Lister, name: str) -> bool:
    path = lister.roots.locate(name) or ""
    if is_url(path):
        return lister.survey.unlisted.isdisjoint(folders_above(name))
    return name in lister.survey.whole_archives or os.path.isdir(path) or not os.path.lexists(path)


def _object_digests(listing: Listing) -> list[int]:
    """Of pictures in memory, or 0 where one cannot be read."""
    digests = [0] * len(listing)
    with Opener() as opener:
        opener.expect(listing.sources if isinstance(listing.sources, list) else ())
        for position, source in enumerate(listing.sources):
            with suppress(OSError, ValueError):
                digests[position] = content_digest(opener.open(source)[0]) if source else 0
    return digests
