"""Writing files so that a crash leaves the old content or the new, and locking them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from gpuret.runtime.errors import StoreError

PathLike = str | os.PathLike[str]
TEMPORARY = ".gpuret-tmp"


def sync_folder(folder: Path) -> None:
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
    if not path.parent.is_dir():
        raise StoreError(f"the folder {path.parent} does not exist; create it first")


@contextmanager
def atomic(path: PathLike, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    target = Path(path)
    check_writable(target)
    temporary = target.with_name(secrets.token_hex(8) + TEMPORARY)
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""} if text else {}
    try:
        with temporary.open("x" if text else "xb", **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
        sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def exclusive(lock: Path, what: Path) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies."""
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise StoreError(f"another process is writing {what}; wait for it to finish") from None
    with held:
        yield
