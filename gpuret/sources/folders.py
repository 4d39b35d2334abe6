"""Walking a folder for its pictures and archives. A file with a picture's suffix is not even opened."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuret.decode import HEAD_BYTES, PICTURE_SUFFIXES, sniff
from gpuret.sources.archives import ARCHIVE_SUFFIXES, JUNK_FOLDERS
from gpuret.sources.listing import Listing
from gpuret.sources.path_lists import LIST_SUFFIXES
from gpuret.sources.remote import RemoteFile
from gpuret.sources.remote.folders import files_below
from gpuret.sources.roots import Roots
from gpuret.sources.source import File

_SIDECAR_SUFFIXES = (*LIST_SUFFIXES, ".json", ".xml", ".cls", ".xmp", ".yaml", ".md")  # never pictures in disguise


class Archive(NamedTuple):
    """An archive that is yet to be listed."""

    name: str
    file: File | RemoteFile


@dataclass
class Survey:
    """What the listing of one job's sources has met besides pictures."""

    walked: set[str] = field(default_factory=set)
    """The names of the folders that were listed."""
    whole_archives: set[str] = field(default_factory=set)
    """The names of the archives that were listed without a problem."""
    unlisted: set[str] = field(default_factory=set)
    """The names of the archives that had one, and of the web pages that listed nothing."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """Other files, counted by suffix."""


def walk(folder: str, roots: Roots, survey: Survey) -> Iterator[Listing | Archive]:
    """All below a folder in `roots`. Each folder is visited once, under its real path in preference to a link's."""
    queue = deque([(os.path.realpath(folder), str(roots.prefix(folder)))])
    seen = set()
    while queue:
        path, prefix = queue.popleft()
        if path in seen:
            continue
        seen.add(path)
        prefix = roots.label_of(path) or prefix
        try:
            with os.scandir(path) as entries:
                is_folder = {entry.name: _is_folder(entry) for entry in entries if entry.name[0] != "."}
        except OSError as error:
            yield Listing.of([prefix], [None], errors=[f"the folder cannot be listed: {error.strerror}"])
            continue
        survey.walked.add(prefix)
        start = os.path.join(path, "")
        files = sorted(name for name in is_folder if not is_folder[name])
        pictures = [name for name in files if name.lower().endswith(PICTURE_SUFFIXES)]
        archives = []
        for name in sorted(set(files).difference(pictures)) if len(pictures) < len(files) else ():
            if name.lower().endswith(ARCHIVE_SUFFIXES):
                archives.append(Archive(f"{prefix}/{name}", File(start + name)))
            elif not name.lower().endswith(_SIDECAR_SUFFIXES) and has_signature(start + name):
                pictures.append(name)
            else:
                survey.passed_over[os.path.splitext(name)[1].lower()] += 1
        if pictures:
            yield Listing.of([f"{prefix}/{name}" for name in pictures], [File(start + name) for name in pictures])
        yield from archives
        folders = (name for name in is_folder if is_folder[name] and name.lower() not in JUNK_FOLDERS)
        for name in sorted(folders, reverse=True):
            if not os.path.islink(start + name):
                queue.appendleft((start + name, f"{prefix}/{name}"))
            elif not Path(path).is_relative_to(target := os.path.realpath(start + name)):  # else it loops
                queue.append((target, f"{prefix}/{name}"))


def walk_remote(folder: str, roots: Roots, survey: Survey) -> Iterator[Listing | Archive]:
    """All below a URL in `roots`. Files go by their suffix alone. Raises GpuretError if it cannot be listed."""
    (files, empty), prefix = files_below(folder), str(roots.prefix(folder))
    survey.walked.add(prefix)
    survey.unlisted.update(f"{prefix}/{name}" for name in empty)
    pictures, archives = {}, []
    for name, file in files.items():
        *folders, base = name.lower().split("/")
        if not JUNK_FOLDERS.isdisjoint(folders):
            continue
        if base.endswith(PICTURE_SUFFIXES):
            pictures[f"{prefix}/{name}"] = file
        elif base.endswith(ARCHIVE_SUFFIXES):
            archives.append(Archive(f"{prefix}/{name}", file))
        else:
            survey.passed_over[os.path.splitext(base)[1]] += 1
    yield Listing.of(list(pictures), list(pictures.values()))
    yield from archives


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry))


def has_signature(path: str) -> bool:
    """Whether a local file begins as a picture does."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return sniff(file.read(HEAD_BYTES)) is not None
    except OSError:
        return False
