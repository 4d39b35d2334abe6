"""Whatever a caller passes as images -> listings in which every picture has a name and a place."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import GpuretError
from gpuret.sources.archives import ARCHIVE_SUFFIXES, Contents, Member
from gpuret.sources.folders import Archive, Survey, has_signature, walk
from gpuret.sources.listing import Listing
from gpuret.sources.naming import Naming
from gpuret.sources.objects import Images, object_listings, unpack
from gpuret.sources.path_lists import LIST_SUFFIXES, read_paths
from gpuret.sources.roots import Roots, folders_above
from gpuret.sources.source import File

_LISTING_LENGTH = 4096
_NAMED_SAMPLE = 256

ListArchives = Callable[[Iterable[File]], Iterator[Contents | None]]
"""Archives -> their contents in turn, and None now and then while it waits for workers."""


@dataclass
class Lister:
    """Lists one job's images. Files are named by `roots`, which gain the job's folders, and objects by `naming`."""

    roots: Roots = field(default_factory=Roots)
    naming: Naming = field(default_factory=Naming)
    in_order: bool = False
    """Whether paths keep the order given, as objects do. Otherwise those given together follow their names."""
    reattach: Callable[[str], None] | None = None
    """It is given each source folder first, and may point a root at it."""
    scopes: dict[str, bool] = field(default_factory=dict)
    """The keys that the sources speak for: prefix -> whether all below it, or only those directly in it."""
    named: list[str] = field(default_factory=list)
    """The names of the folders that the sources name, and of a sample of the files and archives that they name."""
    survey: Survey = field(default_factory=Survey)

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

    def _expand(self, sources: Sequence[str]) -> list[str]:
        """Check the sources, replace each list by its paths, and make roots of their folders."""
        expanded, folders = [], dict[str, bool]()
        for source in sources:
            if not os.path.lexists(source) and not (len(sources) > 1 and source.lower().endswith(PICTURE_SUFFIXES)):
                is_key = re.search(r"#(\d+,\d+|page\d+)$", source)
                advice = "search for a row of the index with --key" if is_key else "check the path"
                raise GpuretError(f"{source} does not exist; {advice}")
            is_list = source.lower().endswith(LIST_SUFFIXES) and os.path.isfile(source) and not has_signature(source)
            paths = read_paths(source) if is_list else [source]
            parents = set(map(_folder_of, paths))
            present = [os.path.realpath(parent) for parent in parents if os.path.isdir(parent)] if is_list else []
            for folder in [os.path.commonpath(present)] if present else parents:
                folders[folder] = folders.get(folder) or is_list or folder == source
            expanded += paths
        for folder in sorted(folders) if self.reattach else ():
            self.reattach(folder)  # type: ignore[misc]
        self.roots.admit(folders)
        for folder, deep in folders.items():
            prefix = self.roots.prefix(folder) or ""
            self.scopes[prefix] = self.scopes.get(prefix) or deep
        sample = [*expanded[:: 1 + len(expanded) // _NAMED_SAMPLE], *expanded[-1:]]
        prefix_of = cache(self.roots.prefix)
        for path in [*(source for source in sources if source in folders), *sample]:
            self.named.append((prefix_of(path) or path) if os.path.isdir(path) else _name_of(path, prefix_of))
        return expanded

    def _in_order(self, paths: Sequence[str], list_archives: ListArchives, place: int) -> Iterator[Listing]:
        """The pictures of a folder or an archive follow their names. A file that is named twice is listed twice."""
        for are_files, run in groupby(paths, lambda path: _kind_of(path) == "file"):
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
            yield from self._members(entries, list_archives) if are_archives else _evened(entries)

    def _entries(self, paths: Sequence[str]) -> Iterator[Listing | Archive]:
        prefix = cache(self.roots.prefix)
        for kind, run in groupby(paths, _kind_of):
            some = list(run)
            if kind == "folder":
                yield from (entry for folder in some for entry in walk(folder, self.roots, self.survey))
                continue
            names, files = [_name_of(path, prefix) for path in some], [File(os.path.abspath(path)) for path in some]
            yield from map(Archive, names, files) if kind == "archive" else [Listing.of(names, files)]

    def _members(self, archives: Iterable[Archive], list_archives: ListArchives) -> Iterator[Listing]:
        waiting: deque[Archive] = deque()

        def files() -> Iterator[File]:
            for archive in archives:
                waiting.append(archive)
                yield archive.file

        for contents in list_archives(files()):
            if contents is None:
                yield Listing.of([], [])
                continue
            name, file = waiting.popleft()
            self.survey.passed_over += contents.passed_over
            if contents.problem:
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


def _kind_of(path: str) -> str:
    return "folder" if os.path.isdir(path) else "archive" if path.lower().endswith(ARCHIVE_SUFFIXES) else "file"


def _name_of(path: str, prefix: Callable[[str], str | None]) -> str:
    start = prefix(os.path.dirname(path) or ".")
    return f"{start}/{os.path.basename(path)}" if start else path


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path) or "."
