"""Tar archives, plain or compressed, such as WebDataset shards. A locator is an offset and a size."""

import tarfile
from collections.abc import Callable
from typing import Any, BinaryIO

from gpuret.runtime.errors import ImageError
from gpuret.sources.archives.contents import DAMAGED, LINK, Contents, Locator
from gpuret.sources.archives.streams import plain_stream

_SPARSE = "a sparse file inside an archive; unpack it"
# tarfile has these, but does not export them.
_END_MARKER, _END_OF_FILE, _INVALID = (getattr(tarfile, f"{name}HeaderError") for name in ("EOF", "Empty", "Invalid"))


def list_members(file: BinaryIO, contents: Contents) -> None:
    """List past end markers, as in tars joined by cat, and past damaged headers, which are reported."""
    stream = plain_stream(file)
    contents.runs = [] if stream is file else [0]
    after_end_marker = False

    class Header(tarfile.TarInfo):
        """Sees the errors that tarfile takes for the archive's end, or passes over, without a word."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal after_end_marker
            start = stream.tell()
            try:
                header = super().fromtarfile(archive)
            except _END_MARKER:
                after_end_marker = True
                raise
            except _END_OF_FILE:
                raise
            except (tarfile.HeaderError, ValueError) as error:
                contents.problem = contents.problem or f"{DAMAGED}: {error} at byte {start:,}"
                raise _INVALID from None  # on which tarfile tries the next block
            after_end_marker = False
            return header

    archive: Any = tarfile.TarFile(fileobj=stream, tarinfo=Header, ignore_zeros=True)
    while (member := archive.next()) is not None:
        archive.members.clear()
        if not member.isdir():
            refusal = _SPARSE if member.issparse() else None if member.isreg() else LINK
            contents.add_file(member.name, member.size, (member.offset_data, member.size), refusal)
    if not (after_end_marker or contents.problem):
        contents.problem = f"{DAMAGED}: it has no end marker"


def member_reader(file: BinaryIO) -> Callable[[Locator], bytes]:
    """A function that gives the bytes of a tar's member."""
    stream = plain_stream(file)

    def read(locator: Locator) -> bytes:
        offset, size = locator
        stream.seek(offset)
        if len(data := stream.read(size)) < size:
            raise ImageError(f"{DAMAGED}: it ends inside this member")
        return data

    return read
