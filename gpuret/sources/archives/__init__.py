"""Files that hold many pictures: tar, zip, parquet and NumPy stacks. Listing one decodes nothing.

Worker processes run this package: it never imports torch, and imports a kind's module when a file first needs it.
"""

import errno
import io
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from msgspec import Struct

from gpuret.decode.raster import array_raster
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.sources.archives.contents import DAMAGED, JUNK_FOLDERS, Contents, Locator
from gpuret.sources.digests import counted_stamp
from gpuret.sources.remote import RemoteFile
from gpuret.sources.source import Content, File

if TYPE_CHECKING:
    from gpuret.sources.opening import Opener

__all__ = ["ARCHIVE_SUFFIXES", "JUNK_FOLDERS", "Contents", "Member", "MemberReader", "list_archive"]

# By the name of the module, which has `list_members(file, contents)` and `member_reader(file)`.
_KINDS = {
    "tar": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".tar.lz4"),
    "zip": (".zip",),
    "parquet": (".parquet",),
    "npy": (".npy",),
}
_REMOTE_RUN_BYTES = 64 << 20  # large beside what is read ahead, which the next run fetches again
ARCHIVE_SUFFIXES = tuple(suffix for suffixes in _KINDS.values() for suffix in suffixes)


class Member(Struct, frozen=True, gc=False):
    """The Source of a picture inside an archive."""

    archive: File | RemoteFile
    locator: Locator
    archive_stamp: int

    @staticmethod
    def all_of(archive: File | RemoteFile, contents: Contents) -> "list[Member | None]":
        """One for each name in an archive's contents, or None where it has an error."""
        stamp, errors = contents.stamp, contents.errors
        return [None if errors[i] else Member(archive, locator, stamp) for i, locator in enumerate(contents.locators)]

    @property
    def location(self) -> None:
        return None

    def stamp(self) -> int:
        return self.archive_stamp

    def open(self, opener: "Opener") -> tuple[Content, int]:
        found = opener.members.read(self.archive, self.locator)
        return io.BytesIO(found) if isinstance(found, bytes) else array_raster(np.atleast_3d(found)), self.archive_stamp


def reading_order(source: object) -> tuple[str, Locator]:
    """A sort key that puts each archive's members in turn, since a compressed one cannot be entered in the middle."""
    return (source.archive.path, source.locator) if isinstance(source, Member) else ("", (0, 0))


def list_archive(archive: File | RemoteFile) -> Contents:
    """The pictures in an archive. Damage is reported in the result, and never raised."""
    contents, module = Contents(is_remote=isinstance(archive, RemoteFile)), _module(archive)
    is_in_parts = False
    try:
        file, contents.stamp = archive.open_file()
        with file:
            is_in_parts = isinstance(file, io.BufferedReader)
            module.list_members(file, contents)
    except Exception as error:  # the libraries report damage with every kind of exception
        contents.problem = str(_explained(error))
    if contents.is_remote:
        contents.stamp = counted_stamp(contents.stamp, 0 if contents.problem else len(contents.names))
        # From a server that gives no parts, each run would download all of the archive again.
        contents.runs = (contents.runs or contents.runs_of(_REMOTE_RUN_BYTES)) if is_in_parts else [0]
    contents.number_repeats()
    return contents


class MemberReader:
    """Reads members, keeping the last archive open. It is for one thread, and must be closed."""

    def __init__(self) -> None:
        self._archive: File | RemoteFile | None = None
        self._file: BinaryIO | None = None
        self._read: Any = None
        self._problem = ""

    def read(self, archive: File | RemoteFile, locator: Locator) -> bytes | np.ndarray:
        """A member's encoded bytes, or its pixels (H, W) or (H, W, C) if the archive holds them as they are.

        Raises ImageError.
        """
        try:
            if archive != self._archive:
                self.close()
                self._archive = archive
                self._file = archive.open_file()[0]
                self._read = _module(archive).member_reader(self._file)
            if self._read:
                return self._read(locator)
        except Exception as error:
            self._problem = str(_explained(error))
        raise ImageError(self._problem)  # an archive that could not be opened is not tried again for each member

    def close(self) -> None:
        """Close the archive that is open, if any."""
        if self._file:
            self._file.close()
        self._archive = self._file = self._read = None


def _module(archive: File | RemoteFile) -> Any:
    kind = next((kind for kind, suffixes in _KINDS.items() if archive.path.lower().endswith(suffixes)), "tar")
    return import_module(f"{__name__}.{kind}")


def _is_system_error(error: Exception) -> bool:
    """Decompressors raise OSError too, without a number; and a damaged offset makes a seek invalid."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def _explained(error: Exception) -> ImageError:
    """What an error says of an archive. One that is not the archive's fault is raised again."""
    if isinstance(error, ImageError):
        return error
    if isinstance(error, ImportError | GpuretError):
        raise error
    if isinstance(error, OSError) and _is_system_error(error):
        return ImageError(error.strerror)
    first_line = str(error).partition("\n")[0]
    return ImageError(f"{DAMAGED}: {first_line or type(error).__name__}")
