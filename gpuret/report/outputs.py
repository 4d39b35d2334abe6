"""Where a result may be written: over an earlier result, but never over an input or into an index.

A finished output carries a mark: the fraction of a second in its modification time is a hash of its name and size.
That suits every format, needs no second file, and is lost as soon as anyone edits, renames or copies the output.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import StoreError, require
from gpuret.runtime.files import PathLike, atomic, check_writable
from gpuret.sources.archives import ARCHIVE_SUFFIXES
from gpuret.store.folder import check_local, check_outside_indexes

_SECOND = 10**9
_TICK = 100  # nanoseconds, the finest time that NTFS and SMB keep


def _mark(name: str, size: int) -> int:
    """Nanoseconds within a second. Never 0, which is all that a file system with coarse times has."""
    return _TICK * (1 + xxh3_64_intdigest(os.fsencode(f"{name}/{size}")) % (_SECOND // _TICK - 1))


def set_mark(file: Path, name: str) -> None:
    """Mark a closed file that is about to get that name. Its time moves back by less than a second."""
    status = file.stat()
    time = status.st_mtime_ns - (status.st_mtime_ns - _mark(name, status.st_size)) % _SECOND
    with suppress(OSError):  # where times cannot be set, the file counts as anyone's
        os.utime(file, ns=(status.st_atime_ns, time))


def has_mark(file: Path) -> bool:
    """Whether this is a file that gpuret wrote under this name, and that has not changed since."""
    return file.is_file() and (status := file.stat()).st_mtime_ns % _SECOND == _mark(file.name, status.st_size)


def output_suffix(path: PathLike, *allowed: str) -> str:
    """A path's suffix in lower case. Raises UsageError unless it is one of those allowed."""
    suffix = Path(path).suffix.lower()
    require(suffix in allowed, f"{path} must end in {' or '.join(allowed)}")
    return suffix


def check_output(path: PathLike, inputs: Iterable[PathLike] = (), overwrite: bool = False) -> Path:
    """The file to write for `path`, with links followed. Call this before the work.

    Raises StoreError if it cannot be written, lies inside an index, or is one of `inputs` or a picture in one of
    them. Unless `overwrite`, it also does so for a file that is neither empty nor an unchanged output.
    """
    check_local(path)
    check_writable(Path(path))
    target = Path(os.path.realpath(path))
    check_writable(target)
    check_outside_indexes(path)
    if target.exists() and target.stat().st_size:
        is_ours = has_mark(target)
        is_source = not is_ours and target.name.lower().endswith(PICTURE_SUFFIXES + ARCHIVE_SUFFIXES)
        holders = [target, *Path(os.path.abspath(path)).parents, *target.parents] if is_source else [target]
        if not {_identity(holder) for holder in holders}.isdisjoint(filter(None, map(_identity, inputs))):
            raise StoreError(f"{path} is an input of this command; choose another name for the output")
        if not (is_ours or overwrite):
            raise StoreError(
                f"{path} exists, and is not an earlier output as gpuret left it; "
                "choose another name, or replace it with --overwrite (in Python, overwrite=True)"
            )
    return target


def _identity(path: PathLike) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


@contextmanager
def output_file(path: PathLike, text: bool = False, overwrite: bool = False) -> Iterator[IO[Any]]:
    """`atomic` for a result that the user has named: checked, written through a link, and marked."""
    target = check_output(path, overwrite=overwrite)
    with atomic(target, text, partial(set_mark, name=target.name)) as file:
        yield file
