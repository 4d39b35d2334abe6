"""Where a result may be written: over an earlier result, but never over an input or into an index."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from gpuret.ingest.archives.npy import read_header
from gpuret.ingest.decoders import HEAD_BYTES, sniff
from gpuret.runtime.errors import StoreError, require
from gpuret.runtime.files import PathLike, atomic, check_writable
from gpuret.store.manifest import FORMAT

OWN_HEADERS = (
    "query,rank,key,distance",
    "group,action,key,reason,similarity",
    "query,rank,picture,left,top,width,height,distance",
    "key,label,confidence,given_label,doubt",
    "rank,key,score,left,top,width,height",
    "key,cluster,typicality_rank",
    "method,retrieval_rate,precision_at_10,precision_at_20,mean_average_precision,mean_rank,"
    "indexing_seconds,ranking_seconds,bytes_each,disk_bytes_each",
    "kernel,variant,verdict,kernel_seconds,twin_seconds,fault",
)
"""The first line of each kind of table that gpuret writes. None may be one that a user's own list could have."""
OWN_RECORDS = (*OWN_HEADERS, "query,hits", "query,regions", "rank,key,score,box", "group,keep")
"""The first fields of each kind of record in the JSON lists that gpuret writes."""
PLOT_MARK = "gpuret plot"
"""In the metadata of each plot, which is otherwise a picture like any other."""

# Pages, vector plots and settings, which are never pictures or lists to gpuret.
_DOCUMENT_STARTS = (b"<!doctype", b"<html", b"<?xml", b"<svg", b"%pdf", b"%!ps", b"%% creator: matplotlib")
_PEEK_BYTES = 1 << 12
_JSON_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"(:?)')


def output_suffix(path: PathLike, *allowed: str) -> str:
    """A path's suffix in lower case. Raises UsageError unless it is one of those allowed."""
    suffix = Path(path).suffix.lower()
    require(suffix in allowed, f"{path} must end in {' or '.join(allowed)}")
    return suffix


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """The file to write for `path`, with links followed. Call this before the work.

    Raises StoreError if it cannot be written, lies inside an index, is one of `inputs`, or exists and is neither
    empty nor a kind of file that gpuret writes.
    """
    check_writable(Path(path))
    target = Path(os.path.realpath(path))
    check_writable(target)
    check_outside_indexes(path)
    if target.exists() and target.stat().st_size:
        is_input = any(os.path.exists(other) and target.samefile(other) for other in inputs)
        if what := "an input of this command" if is_input else _foreign_kind(target):
            raise StoreError(f"{path} is {what}, not an earlier output; choose another name, or delete it first")
    return target


@contextmanager
def output_file(path: PathLike, text: bool = False) -> Iterator[IO[Any]]:
    """`atomic` for a result that the user has named: checked, and written through a link."""
    with atomic(check_output(path), text) as file:
        yield file


def check_outside_indexes(path: PathLike) -> None:
    """Raise StoreError if a file or folder, or what it links to, lies below the folder of an index."""
    beside = Path(os.path.realpath(Path(path).parent), Path(path).name)
    for folder in {*beside.parents, *Path(os.path.realpath(path)).parents}:
        if _is_index(folder):
            raise StoreError(f"{path} is inside the index {folder}; write it somewhere else")


def _is_index(folder: Path) -> bool:
    """Also one whose manifest is damaged or not written yet, which its two lock files give away."""
    with suppress(OSError), open(folder / "manifest.json", "rb") as file:
        if f'"{FORMAT}"'.encode() in file.read(_PEEK_BYTES):
            return True
    return all(os.path.exists(folder / name) for name in ("writer.lock", "commit.lock"))


def _foreign_kind(path: Path) -> str | None:
    """What a file is, unless it is of a kind that gpuret writes."""
    with path.open("rb") as file:
        head = file.read(_PEEK_BYTES)
        if sniff(head[:HEAD_BYTES]):
            file.seek(max(0, path.stat().st_size - _PEEK_BYTES))  # where WebP and TIFF keep their metadata
            return None if PLOT_MARK.encode() in head + file.read() else "a picture"
        if head.startswith(b"\x93NUMPY"):
            return None if _is_matrix(file) else "an array of pictures or other data"
        if head.startswith(b"PK"):
            with suppress(zipfile.BadZipFile):
                return None if "keys.npy" in zipfile.ZipFile(file).namelist() else "an archive"
    if path.suffix.lower() == ".svgz" or _is_own_text(head):
        return None
    return "an archive or other data" if b"\0" in head else "a list or other text"


def _is_own_text(head: bytes) -> bool:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text[:1] == b"[":
        fields = b",".join(string for string, colon in _JSON_STRING.findall(text) if colon).decode(errors="replace")
        return text.split() == [b"[", b"]"] or f"{fields},".startswith(tuple(f"{own}," for own in OWN_RECORDS))
    first_line = text.partition(b"\n")[0].rstrip().decode(errors="replace")
    is_json = text[1:].lstrip().startswith((b'"', b"}"))  # a list may begin with a name such as {GUID}.png
    return first_line in OWN_HEADERS or (is_json if text[:1] == b"{" else text.lower().startswith(_DOCUMENT_STARTS))


def _is_matrix(file: BinaryIO) -> bool:
    file.seek(0)
    with suppress(ValueError):
        shape, _, dtype = read_header(file)
        return len(shape) == 2 and dtype == "<f4"
    return False
