"""Folders, files, path lists and tar archives -> named items, without decoding anything."""

import os
import posixpath
import stat
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

import xxhash

from gpuret.ingest.decoders import HEAD_BYTES, sniff
from gpuret.ingest.roots import Roots
from gpuret.ingest.sheets import cell_at, read_sheet
from gpuret.runtime.errors import GpuretError


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


# Camera raw files are TIFF containers whose first page is only a preview.
RAW = _suffixes("dng nef cr2 cr3 arw orf rw2 raf pef")
PICTURES = RAW + _suffixes("png jpg jpeg jpe jfif tif tiff webp gif bmp ppm pgm pbm pnm pfm jp2 j2k heic avif jxl")
ARCHIVES = _suffixes("tar tar.gz tgz")
LISTS = _suffixes("txt csv tsv lst list")
ARCHIVE_ERRORS = (tarfile.TarError, OSError, EOFError, zlib.error)
_JUNK_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(slots=True)
class Item:
    """One picture to read: a file, a member of an archive, or an object in memory."""

    name: str
    path: str | None = None
    member: tuple[int, int] | None = None
    """Offset and size within the archive at `path`."""
    stamp: int = 0
    """Changes when the file does. 0 if unknown."""
    place: int = 0
    """Rows added together are ordered by place, then by name."""
    value: Any = None
    problem: str | None = None


def digest(data: bytes) -> int:
    """A 53-bit hash, which any JSON reader holds exactly. Never 0."""
    return xxhash.xxh3_64_intdigest(data) >> 11 or 1


def _stamp(*facts: float) -> int:
    return digest(repr(facts).encode())


def _members(name: str, path: str, stamp: int) -> Iterator[Item]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                inner = posixpath.normpath(member.name).lstrip("/")
                wanted = inner.lower().endswith(PICTURES) and not posixpath.basename(inner).startswith("._")
                if wanted and member.isreg():
                    yield Item(f"{name}/{inner}", path, (member.offset_data, member.size), stamp)
                elif wanted and not member.isdir():
                    yield Item(f"{name}/{inner}", problem="a link inside an archive; store the file itself")
    except ARCHIVE_ERRORS as error:
        yield Item(name, path, problem=f"the archive is damaged or truncated: {str(error).splitlines()[0]}")


def file_items(name: str, path: str) -> Iterator[Item]:
    try:
        status = os.stat(path)
    except OSError as error:
        yield Item(name, path, problem="a dangling link" if os.path.islink(path) else error.strerror)
        return
    stamp = _stamp(status.st_size, status.st_mtime_ns)
    if not stat.S_ISREG(status.st_mode):
        yield Item(name, path, problem="not a regular file")
    elif path.lower().endswith(ARCHIVES):
        yield from _members(name, path, stamp)
    elif path.lower().endswith(RAW):
        yield Item(name, path, problem="a camera raw file; develop it to TIFF or PNG first")
    else:
        yield Item(name, path, stamp=stamp)


def item_at(path: str) -> list[Item]:
    """The item at a path that `Roots.locate` gave, if it is still there."""
    holder = next(place for place in (Path(path), *Path(path).parents) if os.path.lexists(place))
    return [item for item in _remembered(str(holder), os.lstat(holder).st_mtime_ns) if item.name == path][-1:]


@lru_cache(maxsize=8)
def _remembered(path: str, _modified: int) -> list[Item]:
    return list(file_items(path, path))


def _has_signature(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return sniff(file.read(HEAD_BYTES)) is not None
    except OSError:
        return False


def _walk(folder: str, roots: Roots) -> Iterator[Item]:
    """Each folder is visited once, under its real path in preference to a link's."""
    queue = deque([(folder, roots.prefix(folder))])
    seen = set()
    while queue:
        path, prefix = queue.popleft()
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        prefix = roots.prefix(real) if roots.label_of(real) else prefix
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            yield Item(str(prefix), path, problem=f"the folder cannot be listed: {error.strerror}")
            continue
        for entry in entries:
            name = f"{prefix}/{entry.name}"
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if entry.is_dir(follow_symlinks=False):
                queue.appendleft((entry.path, name))
            elif entry.is_symlink() and os.path.isdir(entry.path):
                if not Path(real).is_relative_to(os.path.realpath(entry.path)):  # else it loops
                    queue.append((entry.path, name))
            elif entry.name.lower().endswith(PICTURES + ARCHIVES) or (
                os.path.isfile(entry.path) and _has_signature(entry.path)
            ):
                yield from file_items(name, entry.path)


def read_list(path: str) -> list[str]:
    """The paths in a list. Relative ones start from the list's folder, or else the working directory."""
    bases = (os.path.dirname(os.path.abspath(path)), os.getcwd())

    def found(cell: str) -> str | None:
        slashed = cell.replace("\\", "/")
        spellings = dict.fromkeys([os.path.expanduser(cell), normalize("NFC", slashed), normalize("NFD", slashed)])
        options = (os.path.join(base, spelling) for base in bases for spelling in spellings)
        return next(filter(os.path.exists, options), None)

    def likeness(cell: str) -> float:
        pictured = cell.lower().endswith(PICTURES + ARCHIVES)
        # A label such as "cats" may well name a folder too, so folders weigh less than files.
        where = found(cell)
        return (1 if os.path.isfile(where) else 0.3) if where else 0.1 * pictured

    sheet = read_sheet(Path(path), likeness)
    cells = (cell_at(row, sheet.column) for _, row in sheet.rows)
    return [found(cell) or os.path.join(bases[0], cell) for cell in cells if cell]


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path) or "."


def list_groups(
    sources: Sequence[str], roots: Roots, reattach: Callable[[str], None] | None = None
) -> Iterator[Iterable[Item]]:
    """The items of each source in turn. `reattach` may first re-point a root at a folder that has moved."""
    expanded, folders = [], set()
    for source in sources:
        if not os.path.lexists(source) and not (len(sources) > 1 and source.lower().endswith(PICTURES)):
            raise GpuretError(f"{source} does not exist; check the path")
        listed = source.lower().endswith(LISTS) and os.path.isfile(source) and not _has_signature(source)
        paths = read_list(source) if listed else [source]
        parents = set(map(_folder_of, paths))
        present = [os.path.realpath(parent) for parent in parents if os.path.isdir(parent)]
        folders |= {os.path.commonpath(present)} if listed and present else parents
        expanded += paths
    if reattach:
        for folder in sorted(folders):
            reattach(folder)
    roots.admit(folders)
    prefix = cache(roots.prefix)
    for path in expanded:
        if os.path.isdir(path):
            yield _walk(path, roots)
        else:
            start = prefix(_folder_of(path))
            yield file_items(f"{start}/{os.path.basename(path)}" if start else path, path)
