"""Writing files so that a crash leaves the old content or the new, and locking them."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from gpuret.runtime.errors import StoreError

PathLike = str | os.PathLike[str]
TEMPORARY = ".gpuret-tmp"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on disk."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Fail before the work, not after it."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder; name a file to write")
    if path.exists() and not path.is_file():
        raise StoreError(f"{path} is a device or a pipe; name a file to write")
    if not path.parent.is_dir():
        raise StoreError(f"the folder {path.parent} does not exist; create it first")


@contextmanager
def atomic(path: PathLike, text: bool = False, finish: Callable[[Path], None] | None = None) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole and on disk.

    Text is UTF-8, in which a file name that is not UTF-8 keeps its own bytes. A link at `path` is itself replaced.
    `finish` is given the closed file just before it takes that place.
    """
    target = Path(path)
    check_writable(target)
    temporary = target.with_name(secrets.token_hex(8) + TEMPORARY)
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""} if text else {}
    try:
        with temporary.open("x" if text else "xb", **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if finish:
            finish(temporary)
        temporary.replace(target)
        sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def exclusive(lock: Path, what: Path) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies. Raises StoreError if another holds it."""
    with _acquire(lock, what, timeout=0):
        yield


@contextmanager
def exclusive_when_free(lock: Path, what: Path) -> Iterator[None]:
    """Like `exclusive`, but wait for the lock. It is for short steps, such as a commit, and is not re-entrant."""
    with _acquire(lock, what, timeout=-1):
        yield


def _acquire(lock: Path, what: Path, timeout: int) -> AbstractContextManager[Any]:
    try:
        # Without flock, filelock would use a marker file, which outlives a writer that is killed.
        return FileLock(lock, timeout=timeout, fallback_to_soft=False).acquire()
    except Timeout:
        raise StoreError(f"another process is writing {what}; wait for it to finish") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise StoreError(
            f"the file system of {what} has no file locks (flock), which keep two writers apart; "
            "write to a local disk and copy the result, or mount it with flock"
        ) from None
