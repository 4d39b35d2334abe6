"""Folders, files and lists of paths -> listings. Nothing is decoded, and a picture's file is not even opened."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from gpuret.decode import HEAD_BYTES, PICTURE_SUFFIXES, sniff
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.sources.archives import ARCHIVE_SUFFIXES, JUNK_FOLDERS, Contents
from gpuret.sources.listing import Listing, Member
from gpuret.sources.opening import stamped_contents
from gpuret.sources.roots import Roots, folders_above
from gpuret.sources.tables import cell_at, read_sheet

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_SIDECAR_SUFFIXES = (*LIST_SUFFIXES, ".json", ".xml", ".cls", ".xmp", ".yaml", ".md")  # never pictures in disguise
_LISTING_LENGTH = 4096
_NAMED_SAMPLE = 256


class _Archive(NamedTuple):
    name: str
    path: str


@dataclass
class Lister:
    """Lists one job's paths, and notes what it met besides pictures.

    `reattach` is given each source folder first, and may point a root at it. Archives are listed by `reader`.
    """

    roots: Roots
    reader: Any
    reattach: Callable[[str], None] | None = None
    scopes: dict[str, bool] = field(default_factory=dict)
    """The keys that the sources speak for: prefix -> whether all below it, or only those directly in it."""
    named: list[str] = field(default_factory=list)
    """The names of the folders that the sources name, and of a sample of the files and archives that they name."""
    walked: set[str] = field(default_factory=set)
    """The names of the folders that were listed."""
    whole_archives: set[str] = field(default_factory=set)
    """The names of the archives that were listed without a problem."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """Other files, counted by suffix."""

    def expand(self, sources: Sequence[str]) -> list[str]:
        """Check the sources, replace each list by its paths, and make roots of their folders."""
        expanded, folders = [], dict[str, bool]()
        for source in sources:
            if not os.path.lexists(source) and not (len(sources) > 1 and source.lower().endswith(PICTURE_SUFFIXES)):
                is_key = re.search(r"#(\d+,\d+|page\d+)$", source)
                advice = "search for a row of the index with --key" if is_key else "check the path"
                raise GpuretError(f"{source} does not exist; {advice}")
            is_list = source.lower().endswith(LIST_SUFFIXES) and os.path.isfile(source) and not _has_signature(source)
            paths = read_list(source) if is_list else [source]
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

    def speaks_for(self, name: str, scopes: dict[str, bool] | None = None) -> bool:
        """Whether a file lies in the sources, or in some of their `scopes`."""
        above, scopes = list(folders_above(name)), self.scopes if scopes is None else scopes
        return any(scopes.get(folder) or folder in self.whole_archives for folder in above) or (
            bool(above) and above[0] in scopes
        )

    def listings(self, paths: Sequence[str], place: int, seen: set[str]) -> Iterator[Listing]:
        """The pictures at some expanded paths, less those `seen`, to which they are added.

        An empty listing means that archives are being listed.
        """
        for listing in self._listings(paths):
            if not seen.isdisjoint(listing.names) or len(set(listing.names)) < len(listing):
                firsts = {name: i for i, name in reversed(list(enumerate(listing.names))) if name not in seen}
                listing = listing[sorted(firsts.values())]
            seen.update(listing.names)
            listing.facts["place"] = place
            yield listing

    def in_order(self, paths: Sequence[str]) -> Iterator[tuple[list[Listing], np.ndarray]]:
        """Groups of listings in the order of the paths, with each picture's rank within its group.

        The pictures of a folder or an archive rank by name. A file that is named twice is listed twice.
        """
        for is_file, run in groupby(paths, lambda path: not (os.path.isdir(path) or _is_archive(path))):
            for group in [list(run)] if is_file else ([path] for path in run):
                listings = list(self._listings(group))
                names = [name for listing in listings for name in listing.names]
                order = range(len(names)) if is_file else sorted(range(len(names)), key=names.__getitem__)
                yield listings, np.argsort(np.array(order, np.int64))

    def _listings(self, paths: Sequence[str]) -> Iterator[Listing]:
        for is_archive, found in groupby(self._entries(paths), lambda entry: isinstance(entry, _Archive)):
            if is_archive:
                yield from self._members(found)  # type: ignore[arg-type]
                continue
            names: list[str] = []
            sources: list[Any] = []
            for more_names, more_sources in found:
                names += more_names
                sources += more_sources
                if len(names) >= _LISTING_LENGTH:
                    listing, names, sources = Listing.of(names, sources), [], []
                    yield from (listing[i : i + _LISTING_LENGTH] for i in range(0, len(listing), _LISTING_LENGTH))
            yield Listing.of(names, sources)

    def _entries(self, paths: Sequence[str]) -> Iterator[tuple[list[str], list[Any]] | _Archive]:
        prefix = cache(self.roots.prefix)
        for path in paths:
            if os.path.isdir(path):
                yield from self._walk(path)
                continue
            name = _name_of(path, prefix)
            yield _Archive(name, path) if _is_archive(path) else ([name], [os.path.abspath(path)])

    def _walk(self, folder: str) -> Iterator[tuple[list[str], list[Any]] | _Archive]:
        """Each folder is visited once, under its real path in preference to a link's."""
        queue = deque([(os.path.realpath(folder), self.roots.prefix(folder))])
        seen = set()
        while queue:
            path, prefix = queue.popleft()
            if path in seen:
                continue
            seen.add(path)
            prefix = self.roots.prefix(path) if self.roots.label_of(path) else prefix
            try:
                with os.scandir(path) as entries:
                    found = [
                        (
                            entry.name,
                            entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry)),
                        )
                        for entry in entries
                    ]
            except OSError as error:
                yield [str(prefix)], [ImageError(f"the folder cannot be listed: {error.strerror}")]
                continue
            self.walked.add(str(prefix))
            start = os.path.join(path, "")
            files = sorted(name for name, is_folder in found if not is_folder and name[0] != ".")
            pictures = [name for name in files if name.lower().endswith(PICTURE_SUFFIXES)]
            archives = []
            for name in sorted(set(files).difference(pictures)) if len(pictures) < len(files) else ():
                if _is_archive(name):
                    archives.append(_Archive(f"{prefix}/{name}", start + name))
                elif not name.lower().endswith(_SIDECAR_SUFFIXES) and _has_signature(start + name):
                    pictures.append(name)
                else:
                    self.passed_over[os.path.splitext(name)[1].lower()] += 1
            if pictures:
                yield [f"{prefix}/{name}" for name in pictures], [start + name for name in pictures]
            yield from archives
            folders = (name for name, is_folder in found if is_folder and name[0] != ".")
            for name in sorted((name for name in folders if name.lower() not in JUNK_FOLDERS), reverse=True):
                if not os.path.islink(start + name):
                    queue.appendleft((start + name, f"{prefix}/{name}"))
                elif not Path(path).is_relative_to(target := os.path.realpath(start + name)):  # else it loops
                    queue.append((target, f"{prefix}/{name}"))

    def _members(self, archives: Iterable[_Archive]) -> Iterator[Listing]:
        waiting: deque[_Archive] = deque()

        def arguments() -> Iterator[tuple[str]]:
            for archive in archives:
                waiting.append(archive)
                self.reader.weigh([archive.path])
                yield (archive.path,)

        for order in self.reader.calls(stamped_contents, arguments()):
            if order is None:
                yield Listing.of([], [])
                continue
            name, path = waiting.popleft()
            contents, stamps = order.result or (Contents(problem="it crashed the decoder twice"), (0, 0))
            self.passed_over += contents.passed_over
            if contents.problem:
                yield Listing.of([name], [ImageError(contents.problem)])
            else:
                self.whole_archives.add(name)
            path = os.path.abspath(path)
            step = len(contents.names) if contents.sequential else _LISTING_LENGTH
            for start in range(0, len(contents.names), max(1, step)):
                names, members = contents.names[start : start + step], contents.members[start : start + step]
                sources = [one if isinstance(one, ImageError) else Member(path, one, *stamps) for one in members]
                yield Listing.of([f"{name}/{member}" for member in names], sources, sequential=contents.sequential)


def _name_of(path: str, prefix: Callable[[str], str | None]) -> str:
    start = prefix(os.path.dirname(path) or ".")
    return f"{start}/{os.path.basename(path)}" if start else path


def _is_archive(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_SUFFIXES)


def _has_signature(path: str) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return sniff(file.read(HEAD_BYTES)) is not None
    except OSError:
        return False


def read_list(path: str) -> list[str]:
    """The paths in a list. Relative ones start from the list's folder, or else the working directory."""
    bases = (os.path.dirname(os.path.abspath(path)), os.getcwd())

    def found(cell: str) -> str | None:
        slashed = cell.replace("\\", "/")
        spellings = dict.fromkeys([os.path.expanduser(cell), normalize("NFC", slashed), normalize("NFD", slashed)])
        options = (os.path.join(base, spelling) for base in bases for spelling in spellings)
        return next(filter(os.path.exists, options), None)

    def likeness(cell: str) -> float:
        pictured = cell.lower().endswith(PICTURE_SUFFIXES + ARCHIVE_SUFFIXES)
        # A label such as "cats" may well name a folder too, so folders weigh less than files.
        where = found(cell)
        return (1 if os.path.isfile(where) else 0.3) if where else 0.1 * pictured

    sheet = read_sheet(Path(path), likeness)
    cells = (cell_at(row, sheet.column) for _, row in sheet.rows)
    return [found(cell) or os.path.join(bases[0], cell) for cell in cells if cell]


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path) or "."
