"""Whatever a caller passes as images -> listings in which every picture has a name and a place."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.sources import urls
from gpuret.sources.archives import Contents, Member
from gpuret.sources.folders import Archive, Survey, walk, walk_remote
from gpuret.sources.listing import Listing
from gpuret.sources.naming import Naming
from gpuret.sources.objects import Images, object_listings, unpack
from gpuret.sources.paths import expand, kind_of
from gpuret.sources.patterns import Patterns
from gpuret.sources.remote import RemoteFile
from gpuret.sources.roots import Roots, folders_above
from gpuret.sources.source import File
from gpuret.sources.storage import file_at
from gpuret.sources.urls import is_url

_LISTING_LENGTH = 4096
_NAMED_SAMPLE = 256

ListArchives = Callable[[Iterable[File | RemoteFile]], Iterator[Contents | None]]
"""Archives -> their contents in turn, and None now and then while it waits for workers."""


@dataclass
class Lister:
    """Lists one job's images. Files are named by `roots`, which gain the job's folders, and objects by `naming`."""

    roots: Roots = field(default_factory=Roots)
    naming: Naming = field(default_factory=Naming)
    in_order: bool = False
    """Whether paths keep the order given, as objects do. Otherwise those given together follow their names."""
    patterns: Patterns = field(default_factory=Patterns)
    has_archive: Callable[[Archive], bool] | None = None
    """Whether an index has all of an archive as it is now, so that it need not be listed."""
    reattach: Callable[[str], None] | None = None
    """It is given each source folder first, and may point a root at it."""
    scopes: dict[str, bool] = field(default_factory=dict)
    """The keys that the sources speak for: prefix -> whether all below it, or only those directly in it."""
    named: list[str] = field(default_factory=list)
    """The names of the folders that the sources name, and of a sample of the files and archives that they name."""
    survey: Survey = field(default_factory=Survey)
    _is_one_host: bool = False
    _queries: dict[str, str] = field(default_factory=dict, repr=False)

    def listings(self, images: Images, list_archives: ListArchives, banded: bool) -> Iterator[Listing]:
        """Stream the listings of all images. An empty one means that archives are being listed.

        `banded` says that bands will be picked, so that an array may have any number of them.
        """
        place, seen = 0, set[str]()
        for are_paths, run in groupby(unpack(images, banded), lambda one: isinstance(one, str)):
            given: Iterator[Any] = run
            if not are_paths:
                for listing in object_listings(given):
                    listing.names = self.naming.take(len(listing))
                    listing.facts["place"] = np.arange(place, place := place + len(listing))
                    yield listing
            elif self.in_order or self.naming.keys is not None:
                for listing in self._in_order(self._expand(list(given)), list_archives, place):
                    place += len(listing)
                    yield listing
            else:
                for listing in self._of_paths(self._expand(list(given)), list_archives):
                    listing.facts["place"] = place
                    yield _unseen(listing, seen)
                place += 1
        self.naming.finish()

    def speaks_for(self, name: str, scopes: dict[str, bool] | None = None) -> bool:
        """Whether a file lies in the sources, or in some of their `scopes`."""
        above, scopes = list(folders_above(name)), self.scopes if scopes is None else scopes
        return any(scopes.get(folder) or folder in self.survey.whole_archives for folder in above) or (
            bool(above) and above[0] in scopes
        )

    def admits(self, name: str, is_picture: bool = True) -> bool:
        """Whether the patterns let a file, or else a folder or an archive, be listed."""
        return not self.patterns or self.patterns.admit(name, (self.roots.split(name) or ("", name))[1], is_picture)

    def _expand(self, sources: Sequence[str]) -> list[str]:
        """`expand` the sources, and make roots of their folders."""
        paths, folders = expand(sources)
        for folder in sorted(folders) if self.reattach else ():
            self.reattach(folder)  # type: ignore[misc]
        self.roots.admit(folders)
        for folder, deep in folders.items():
            prefix = self.roots.prefix(folder) or ""
            self.scopes[prefix] = self.scopes.get(prefix) or deep
        hosts = {urls.split(folder)[0] if is_url(folder) else "" for folder in folders}
        self._is_one_host = len(hosts) == 1
        sample = [*paths[:: 1 + len(paths) // _NAMED_SAMPLE], *paths[-1:]]
        given = {urls.public(source) if is_url(source) else source for source in sources}
        named = [
            *(folder for folder in folders if folder in given),
            *(one for one in sample if kind_of(one) == "folder"),
        ]
        self.named += [self.roots.prefix(folder) or folder for folder in named]
        self.named += self._names([path for path in sample if kind_of(path) != "folder"])
        return paths

    def _names(self, paths: Sequence[str]) -> list[str]:
        """The names of some files. Of two URLs that differ only in what seems to grant access, each gets its own."""
        prefix, names = cache(self.roots.prefix), []
        for path in paths:
            if not is_url(path):
                start = prefix(os.path.dirname(path) or ".")
                names.append(f"{start}/{os.path.basename(path)}" if start else path)
                continue
            name = f"{prefix(urls.folder_of(path))}/{urls.file_name(path)}"
            if self._queries.setdefault(name, query := urls.split(path)[2]) != query:
                name = f"{name.rpartition('/')[0]}/{urls.file_name(path, whole_query=True)}"
            names.append(name)
        return names

    def _in_order(self, paths: Sequence[str], list_archives: ListArchives, place: int) -> Iterator[Listing]:
        """The pictures of a folder or an archive follow their names. A file that is named twice is listed twice."""
        for are_files, run in groupby(paths, lambda path: kind_of(path) == "file"):
            for group in [list(run)] if are_files else ([path] for path in run):
                listings = list(self._of_paths(group, list_archives))
                names = [name for listing in listings for name in listing.names]
                order = range(len(names)) if are_files else sorted(range(len(names)), key=names.__getitem__)
                ranks = np.argsort(np.array(order, np.int64))
                keys = None if self.naming.keys is None else self.naming.take(len(names))
                for listing in listings:
                    own, ranks = ranks[: len(listing)], ranks[len(listing) :]
                    listing.facts["place"] = place + own
                    listing.names = listing.names if keys is None else [keys[rank] for rank in own.tolist()]
                    yield listing
                place += len(names)

    def _of_paths(self, paths: Sequence[str], list_archives: ListArchives) -> Iterator[Listing]:
        for are_archives, run in groupby(self._entries(paths), lambda entry: isinstance(entry, Archive)):
            entries: Iterator[Any] = run
            for listing in self._members(entries, list_archives) if are_archives else _evened(entries):
                yield self._admitted(listing) if self.patterns else listing

    def _admitted(self, listing: Listing) -> Listing:
        """The error of a folder or an archive stays unless it is excluded, since it may hold what is included."""
        are_pictures = (
            bool(x) or name.lower().endswith(PICTURE_SUFFIXES) for name, x in zip(listing.names, listing.sources)
        )
        return listing[np.flatnonzero(list(map(self.admits, listing.names, are_pictures))).tolist()]

    def _entries(self, paths: Sequence[str]) -> Iterator[Listing | Archive]:
        for kind, run in groupby(paths, kind_of):
            some = list(run)
            if kind == "folder":
                for folder in some:
                    yield from (walk_remote if is_url(folder) else walk)(folder, self.roots, self.survey)
                continue
            names, files = self._names(some), [file_at(path, self._is_one_host) for path in some]
            yield from map(Archive, names, files) if kind == "archive" else [Listing.of(names, files)]

    def _members(self, archives: Iterable[Archive], list_archives: ListArchives) -> Iterator[Listing]:
        waiting: deque[Archive] = deque()

        def files() -> Iterator[File | RemoteFile]:
            for archive in archives:
                if self.has_archive and self.has_archive(archive):
                    self.survey.whole_archives.add(archive.name)
                elif self.admits(archive.name, is_picture=False):
                    waiting.append(archive)
                    yield archive.file

        for contents in list_archives(files()):
            if contents is None:
                yield Listing.of([], [])
                continue
            name, file = waiting.popleft()
            self.survey.passed_over += contents.passed_over
            if contents.problem:
                self.survey.unlisted.add(name)
                yield Listing.of([name], [None], errors=[contents.problem])
            else:
                self.survey.whole_archives.add(name)
            names = [f"{name}/{member}" for member in contents.names]
            members = Listing.of(names, Member.all_of(file, contents), errors=contents.errors)
            members.sequential = bool(contents.runs)
            starts = contents.runs or range(0, len(names), _LISTING_LENGTH)
            yield from (members[start:stop] for start, stop in zip(starts, [*starts[1:], len(names)]))


def _evened(listings: Iterable[Listing]) -> Iterator[Listing]:
    """The same pictures in listings of about _LISTING_LENGTH."""
    parts, count = [], 0
    for listing in listings:
        parts.append(listing)
        if (count := count + len(listing)) >= _LISTING_LENGTH:
            joined, parts, count = Listing.join(parts), [], 0
            yield from (joined[i : i + _LISTING_LENGTH] for i in range(0, len(joined), _LISTING_LENGTH))
    yield Listing.join(parts)


def _unseen(listing: Listing, seen: set[str]) -> Listing:
    """The first picture of each name that is not yet `seen`, and now is."""
    if not seen.isdisjoint(listing.names) or len(set(listing.names)) < len(listing):
        firsts = {name: i for i, name in reversed(list(enumerate(listing.names))) if name not in seen}
        listing = listing[sorted(firsts.values())]
    seen.update(listing.names)
    return listing
