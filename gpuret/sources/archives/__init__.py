"""Files that hold many pictures: tar, zip, parquet and NumPy stacks. Listing one decodes nothing.

Worker processes run this package: it never imports torch, and imports a kind's module when a file first needs it.
"""

import errno
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

from gpuret.runtime.errors import ImageError
from gpuret.sources.archives.contents import DAMAGED, JUNK_FOLDERS, Contents, Locator

__all__ = ["ARCHIVE_SUFFIXES", "JUNK_FOLDERS", "Contents", "Locator", "MemberReader", "list_archive"]

# By the name of the module, which has `list_members(file, contents)` and `Reader(file).read(locator)`.
_KINDS = {
    "tar": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".tar.lz4"),
    "zip": (".zip",),
    "parquet": (".parquet",),
    "npy": (".npy",),
}
ARCHIVE_SUFFIXES = tuple(suffix for suffixes in _KINDS.values() for suffix in suffixes)


def list_archive(path: str) -> Contents:
    """The pictures in an archive. Damage is reported in the result, and never raised."""
    contents, module = Contents(), _module(path)
    try:
        with open(path, "rb") as file:
            module.list_members(file, contents)
    except Exception as error:  # the libraries report damage with every kind of exception
        contents.problem = str(_explained(error))
    contents.number_repeats()
    return contents


class MemberReader:
    """Reads members, keeping the last archive open. It is for one thread, and must be closed."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._reader: Any = None
        self._open_files = ExitStack()

    def read(self, path: str, locator: Locator) -> bytes | np.ndarray:
        """A member's encoded bytes, or its pixels (H, W) or (H, W, C) if the archive holds them as they are.

        Raises ImageError if the member is damaged, and OSError if the archive cannot be read at all.
        """
        try:
            if path != self._path:
                self.close()
                self._reader = _module(path).Reader(self._open_files.enter_context(open(path, "rb")))  # noqa: SIM115
                self._path = path
            return self._reader.read(locator)
        except ImportError:
            raise
        except Exception as error:
            if _is_system_error(error):
                self.close()
                raise
            raise _explained(error) from None

    def close(self) -> None:
        """Close the archive that is open, if any."""
        self._path = self._reader = None
        self._open_files.close()


def _module(path: str) -> Any:
    kind = next((kind for kind, suffixes in _KINDS.items() if path.lower().endswith(suffixes)), "tar")
    return import_module(f"{__name__}.{kind}")


def _is_system_error(error: Exception) -> bool:
    """Decompressors raise OSError too, without a number; and a damaged offset makes a seek invalid."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def _explained(error: Exception) -> ImageError:
    if isinstance(error, ImageError):
        return error
    if isinstance(error, OSError) and _is_system_error(error):
        return ImageError(error.strerror)
    first_line = str(error).partition("\n")[0]
    return ImageError(f"{DAMAGED}: {first_line or type(error).__name__}")
